//! A short path to the run directories, for `TMPDIR`. Programs put sockets there, whose paths hold only 107 bytes.
//!
//! It is a link in a directory of ours under `/tmp`, so the jobs' temporary files stay in their private run
//! directories, and go with them. The scratch directory records it, so that the next keeper can remove it after a
//! crash.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::root_dir::{is_ours, is_public, make_dir};

pub(super) const TMPDIR_BYTES: usize = 40;
/// Guests have a `/dev/shm` of their own, so that would not do.
const BASES: [&str; 2] = ["/tmp", "/var/tmp"];
/// The prefix of the name of a record, which is a link to the short path's directory.
pub(super) const RECORD: &str = "shortcut-";
const LINK: &str = "j";
const TRIES: usize = 4;

/// A short path to the scratch directory. It is removed when this is dropped.
pub(super) struct ShortTmpPath {
    dir: PathBuf,
    record: PathBuf,
    /// The lock on the open directory keeps `systemd-tmpfiles` away.
    _lock: File,
}

impl ShortTmpPath {
    /// Returns `None` on a machine where no base can be written.
    pub fn create(root: &Path) -> Option<Self> {
        let bases = BASES.iter().map(Path::new).filter(|base| is_public(base));
        bases.flat_map(|base| [base; TRIES]).find_map(|base| Self::create_in(base, root).ok())
    }

    fn create_in(base: &Path, root: &Path) -> io::Result<Self> {
        let name = format!("{:07x}", Uuid::new_v4().as_u128() as u32 >> 4);
        let (dir, record) = (base.join(format!("gridlb-{name}")), root.join(format!("{RECORD}{name}")));
        // The record comes first, so that a crash leaves nothing that the next keeper cannot find.
        symlink(&dir, &record)?;
        let made = make_dir(&dir, 0o711).and_then(|()| symlink(root, dir.join(LINK)));
        let lock = made.and_then(|()| File::open(&dir)).inspect_err(|_| remove(&record))?;
        let _ = lock.try_lock_shared();
        Ok(Self { dir, record, _lock: lock })
    }

    /// The link that leads to the scratch directory.
    pub fn path(&self) -> PathBuf {
        self.dir.join(LINK)
    }

    /// Once a cleaner of `/tmp` has removed it, anyone could plant something under its name.
    pub fn is_intact(&self) -> bool {
        is_ours(&self.dir) && self.path().exists()
    }
}

impl Drop for ShortTmpPath {
    fn drop(&mut self) {
        remove(&self.record);
    }
}

/// Removes a record, and the short path that it names.
pub(super) fn remove(record: &Path) {
    if let Ok(dir) = fs::read_link(record)
        && is_ours(&dir)
    {
        // A copy of a state directory must not take the original's short path for its own.
        if fs::read_link(dir.join(LINK)).ok().as_deref() == record.parent() {
            let _ = fs::remove_file(dir.join(LINK));
        }
        let _ = fs::remove_dir(dir);
    }
    let _ = fs::remove_file(record);
}
