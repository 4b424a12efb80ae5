//! Copies a job's inputs into its directory, and tells afterwards which of them it has changed.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use common::Digest;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx, symlinkat};

use super::blobs::Blobs;
use super::manifest::{Content, Entry, Manifest, invalid};
use super::pour::hash;
use super::tree::{self, Node, Trail, give};

/// Copied between looks at whether the run is still wanted.
const STEP_BYTES: u64 = 16 << 20;
/// The coarsest clock of any file system.
const LONGEST_TICK: Duration = Duration::from_secs(2);

/// The inputs in one directory, as they were left there.
#[derive(Default)]
pub(crate) struct Stock {
    manifest: Manifest,
    stamps: HashMap<OsString, Stamp>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Untouched,
    /// It holds what it did, but another task could tell that it has been used.
    Handled,
    /// Or new.
    Changed,
}

/// No job can set a file's time of change. A directory's moves with each entry, and is left out.
#[derive(PartialEq, Eq)]
struct Stamp {
    inode: u64,
    mode: u32,
    changed: Option<(i64, i64)>,
}

impl Stamp {
    fn of(found: &Metadata) -> Self {
        let changed = found.is_file().then(|| changed(found));
        Self { inode: found.ino(), mode: found.mode(), changed }
    }
}

impl Stock {
    /// Fills the empty directory `work`. Gives up with an error once `stopped`.
    pub fn lay(
        blobs: &Blobs,
        manifest: Digest,
        work: &Path,
        owner: Option<(u32, u32)>,
        stopped: &dyn Fn() -> bool,
    ) -> io::Result<Self> {
        let (manifest, root) = (blobs.manifest(manifest)?, tree::open_dir(CWD, work)?);
        // Until all is there, the account's other processes are kept out.
        owner.map_or(Ok(()), |_| fchown(&root, Some(rustix::process::geteuid().as_raw()), None))?;
        let (mut trail, mut stamps) = (Trail::new(&root, tree::open_child), HashMap::new());
        for (path, entry) in manifest.entries() {
            let (dir, name) = trail.parent_of(path)?;
            let made = match entry {
                Entry::Dir => tree::enter(dir, name, 0o755)?,
                Entry::Link(target) => {
                    symlinkat(target, dir, name)?;
                    tree::pin(dir, name)?
                }
                Entry::File(content) => {
                    let file = tree::create(dir, name, if content.executable { 0o755 } else { 0o644 })?;
                    copy(blobs, content, &file, stopped)?;
                    file
                }
            };
            give(&made, owner)?;
            stamps.insert(path.into(), Stamp::of(&made.metadata()?));
        }
        give(&root, owner)?;
        await_tick(&root, stamps.values().filter_map(|stamp| stamp.changed).max())?;
        Ok(Self { manifest, stamps })
    }

    /// Inputs that another process laid, which only their content can tell from changed ones.
    pub fn recall(blobs: &Blobs, manifest: Digest) -> io::Result<Self> {
        Ok(Self { manifest: blobs.manifest(manifest)?, stamps: HashMap::new() })
    }

    pub(super) fn len(&self) -> usize {
        self.stamps.len()
    }

    /// Whether `path`, which is `name` in `dir`, is a file just as it was laid. It takes one system call.
    pub(super) fn is_untouched_file(&self, dir: &File, name: &OsStr, path: &Path) -> bool {
        let wanted = StatxFlags::INO | StatxFlags::TYPE | StatxFlags::MODE | StatxFlags::CTIME;
        self.stamps.get(path.as_os_str()).is_some_and(|laid| {
            statx(dir, name, AtFlags::SYMLINK_NOFOLLOW, wanted).is_ok_and(|found| {
                let changed = Some((found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec.into()));
                *laid == Stamp { inode: found.stx_ino, mode: found.stx_mode.into(), changed }
            })
        })
    }

    pub(super) fn state(&self, path: &Path, found: &Metadata, node: &Node) -> io::Result<State> {
        let untouched = self.stamps.get(path.as_os_str()) == Some(&Stamp::of(found));
        let same = match (self.manifest.entries().get(path), node) {
            (Some(Entry::Dir), Node::Dir(_)) => true,
            (Some(Entry::Link(target)), Node::Link(now)) => target.as_os_str() == now,
            (Some(Entry::File(content)), Node::File(file)) => {
                (found.len(), found.mode() & 0o100 != 0) == (content.size, content.executable)
                    && (untouched || hash(file)?.finalize() == content.digest.0)
            }
            _ => false,
        };
        Ok(match (same, untouched) {
            (true, true) => State::Untouched,
            (true, false) => State::Handled,
            (false, _) => State::Changed,
        })
    }
}

/// Between files, `io::copy` stays in the kernel, which shares the blocks where it can.
fn copy(blobs: &Blobs, content: &Content, mut file: &File, stopped: &dyn Fn() -> bool) -> io::Result<()> {
    let blob = File::open(blobs.blob(content.digest))?;
    if blob.metadata()?.len() != content.size {
        return Err(invalid("a stored file has the wrong size".into()));
    }
    for _ in 0..content.size.div_ceil(STEP_BYTES) {
        if stopped() {
            return Err(ErrorKind::Interrupted.into());
        }
        io::copy(&mut (&blob).take(STEP_BYTES), &mut file)?;
    }
    // A time that this file system cannot hold is no reason to fail.
    let _ = file.set_modified(UNIX_EPOCH + Duration::from_nanos(content.modified));
    Ok(())
}

/// Waits until the file system's clock has passed `latest`, so that any write shows in a file's time.
fn await_tick(root: &File, latest: Option<(i64, i64)>) -> io::Result<()> {
    let start = Instant::now();
    loop {
        root.set_modified(SystemTime::now())?;
        if Some(changed(&root.metadata()?)) > latest || start.elapsed() > LONGEST_TICK {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn changed(found: &Metadata) -> (i64, i64) {
    (found.ctime(), found.ctime_nsec())
}
