//! Measures the disk space that a tree takes, while a job may be changing it.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::mem::MaybeUninit;
use std::ops::AddAssign;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, FileType, RawDir, Stat, statat};

use super::{MAX_DEPTH, TemporaryAccess, path_of, pin_dir};

/// The kernel counts a file's blocks in this unit, whatever the disk's own.
const SECTOR_BYTES: u64 = 512;
/// A result may be [`MAX_DEPTH`] deep, and lies a few levels down in its run directory.
const MAX_MEASURED_DEPTH: usize = MAX_DEPTH + 8;

/// An amount of both things that a disk can run out of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskAmount {
    pub bytes: u64,
    pub inodes: u64,
}

impl AddAssign for DiskAmount {
    fn add_assign(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.inodes = self.inodes.saturating_add(other.inodes);
    }
}

/// What some files take of their disk.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskUsage {
    pub all: DiskAmount,
    /// The part that is in files which have changed lately.
    pub recent: DiskAmount,
    /// Whether some folders lie too deep to be measured.
    pub is_partial: bool,
}

impl AddAssign for DiskUsage {
    fn add_assign(&mut self, other: Self) {
        self.all += other.all;
        self.recent += other.recent;
        self.is_partial |= other.is_partial;
    }
}

impl DiskUsage {
    /// The usage of one file. It is recent if it has changed since `recent_since`.
    #[allow(clippy::unnecessary_cast, reason = "the types differ between processors")]
    pub fn of_file(found: &Stat, recent_since: SystemTime) -> Self {
        let all = DiskAmount { bytes: (found.st_blocks as u64).saturating_mul(SECTOR_BYTES), inodes: 1 };
        let since = recent_since.duration_since(UNIX_EPOCH);
        let is_recent = found.st_ctime as u64 >= since.unwrap_or_default().as_secs();
        Self { all, recent: if is_recent { all } else { DiskAmount::default() }, is_partial: false }
    }

    /// The usage of a file or a tree. What vanishes meanwhile counts as nothing, and a hard-linked file counts once.
    pub fn of_tree(path: &Path, recent_since: SystemTime) -> Self {
        let mut walk = UsageWalk { usage: Self::default(), recent_since, linked: HashSet::new() };
        if let (Some(Ok(parent)), Some(name)) = (path.parent().map(File::open), path.file_name()) {
            walk.add(&parent, name, 0);
        }
        walk.usage
    }
}

struct UsageWalk {
    usage: DiskUsage,
    recent_since: SystemTime,
    /// The inodes that have several names, and have been counted.
    linked: HashSet<u64>,
}

impl UsageWalk {
    fn add(&mut self, parent: &File, name: &OsStr, depth: usize) {
        let Ok(found) = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) else { return };
        let is_dir = FileType::from_raw_mode(found.st_mode).is_dir();
        if is_dir || found.st_nlink <= 1 || self.linked.insert(found.st_ino) {
            self.usage += DiskUsage::of_file(&found, self.recent_since);
        }
        if is_dir && depth == MAX_MEASURED_DEPTH {
            self.usage.is_partial = true;
        } else if is_dir {
            self.add_contents(parent, name, depth);
        }
    }

    fn add_contents(&mut self, parent: &File, name: &OsStr, depth: usize) -> Option<()> {
        let (pinned, metadata) = pin_dir(parent, name).ok()?;
        // A job must not be able to hide its files by taking away its own right to list them.
        let access = TemporaryAccess::new(pinned, &metadata, 0o500).ok()?;
        let dir = File::open(path_of(&access)).ok()?;
        let mut buffer = vec![MaybeUninit::uninit(); 16 << 10];
        let mut entries = RawDir::new(&dir, &mut buffer);
        while let Some(Ok(entry)) = entries.next() {
            match entry.file_name().to_bytes() {
                b"." | b".." => {}
                name => self.add(&dir, OsStr::from_bytes(name), depth + 1),
            }
        }
        Some(())
    }
}
