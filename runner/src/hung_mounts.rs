//! Finds out whether the file systems on the way to a path answer, without hanging on one that does not.
//!
//! A call on a mount whose server is away waits in the kernel, perhaps for ever. So a thread of its own makes the
//! first call, and the caller waits only so long. Each mount has one such thread at most: while it is stuck,
//! every later check fails at once.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use common::cause::{CauseText, UnfitCause};
use rustix::fs::{AtFlags, CWD, StatxFlags, statvfs, statx};
use rustix::io::Errno;

/// How long a mount may take to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the list of mounts, and their answers, are taken to hold.
const CACHE_LIFETIME: Duration = Duration::from_secs(1);
/// Linux follows no more links in one path.
pub(crate) const MAX_LINK_HOPS: usize = 40;
/// The prefixes of the types of file system that depend on a server.
const NETWORK_FS_PREFIXES: [&str; 17] = [
    "9p", "afs", "autofs", "beegfs", "ceph", "cifs", "fuse", "gfs2", "gpfs", "lustre", "nfs", "ocfs2",
    "panfs", "pvfs2", "smb", "virtiofs", "wekafs",
];

static CACHE: Mutex<MountCache> = Mutex::new(MountCache {
    read_at: None,
    network_mounts: Vec::new(),
    links: BTreeMap::new(),
    in_progress: BTreeMap::new(),
});
static ANSWERED: Condvar = Condvar::new();

/// The error for a mount that does not answer, with its mount point.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the file system mounted at {} does not answer", .0.display())]
pub struct HungMount(PathBuf);

impl HungMount {
    /// The mount point, as a cause names it.
    pub fn mount(&self) -> CauseText {
        self.0.as_path().into()
    }
}

impl From<HungMount> for UnfitCause {
    fn from(hung: HungMount) -> Self {
        Self::MountHung { mount: hung.mount() }
    }
}

impl From<HungMount> for io::Error {
    fn from(hung: HungMount) -> Self {
        Self::new(io::ErrorKind::ResourceBusy, hung)
    }
}

/// What is known about the machine's network mounts.
struct MountCache {
    read_at: Option<Instant>,
    /// The mount points of the file systems that depend on a server.
    network_mounts: Vec<PathBuf>,
    /// The paths that have answered since `read_at`, each with its target if it is a link.
    links: BTreeMap<PathBuf, Option<PathBuf>>,
    /// The mounts that a thread is waiting for, and since when.
    in_progress: BTreeMap<PathBuf, Instant>,
}

/// Fails if a call on this absolute path would hang. It blocks for a few seconds at most, and the path need not exist.
pub fn check_mounts(path: &Path) -> Result<(), HungMount> {
    if !has_network_mounts() {
        return Ok(());
    }
    let (mut reached, mut rest, mut links) = (PathBuf::from("/"), path.to_owned(), 0);
    loop {
        let mut components = rest.components();
        let Some(component) = components.next() else { return Ok(()) };
        let mut after = components.as_path().to_owned();
        match component {
            Component::RootDir => reached = "/".into(),
            Component::ParentDir => {
                reached.pop();
            }
            Component::CurDir | Component::Prefix(_) => {}
            Component::Normal(name) => {
                reached.push(name);
                if let Some(target) = link_target(&reached)? {
                    links += 1;
                    if links > MAX_LINK_HOPS {
                        return Ok(());
                    }
                    reached.pop();
                    after = target.join(after);
                }
            }
        }
        rest = after;
    }
}

fn cache() -> MutexGuard<'static, MountCache> {
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn has_network_mounts() -> bool {
    let mut cache = cache();
    if cache.read_at.is_none_or(|at| at.elapsed() > CACHE_LIFETIME) {
        cache.network_mounts = parse_network_mounts(&fs::read("/proc/self/mounts").unwrap_or_default());
        cache.links.clear();
        cache.read_at = Some(Instant::now());
    }
    !cache.network_mounts.is_empty()
}

/// The folders on the way to `path` must be free of links.
fn link_target(path: &Path) -> Result<Option<PathBuf>, HungMount> {
    let known = cache();
    if let Some(target) = known.links.get(path) {
        return Ok(target.clone());
    }
    let holders = known.network_mounts.iter().filter(|mount| path.starts_with(mount));
    let mount = holders.max_by_key(|mount| mount.as_os_str().len()).cloned();
    drop(known);
    let target = match mount {
        Some(mount) => read_link_with_timeout(mount, path.to_owned())?,
        None => fs::read_link(path).ok(),
    };
    cache().links.insert(path.to_owned(), target.clone());
    Ok(target)
}

/// Reads a link on a mount that depends on a server.
fn read_link_with_timeout(mount: PathBuf, path: PathBuf) -> Result<Option<PathBuf>, HungMount> {
    let mut guard = cache();
    while let Some(since) = guard.in_progress.get(&mount) {
        let Some(left) = ANSWER_TIMEOUT.checked_sub(since.elapsed()) else { return Err(HungMount(mount)) };
        guard = ANSWERED.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner).0;
    }
    guard.in_progress.insert(mount.clone(), Instant::now());
    drop(guard);

    let (sender, answer) = mpsc::channel();
    let root = mount.clone();
    let checker = thread::Builder::new().name("mount-check".into()).spawn(move || {
        if path == root {
            reach_server(&root);
        }
        let _ = sender.send(fs::read_link(path).ok());
        finish_check(&root);
    });
    if checker.is_err() {
        // A shortage of threads says nothing about the mount.
        finish_check(&mount);
        return Ok(None);
    }
    answer.recv_timeout(ANSWER_TIMEOUT).map_err(|_| HungMount(mount))
}

fn finish_check(mount: &Path) {
    cache().in_progress.remove(mount);
    ANSWERED.notify_all();
}

/// Makes a call that the kernel cannot answer from its cache. An error is an answer too.
fn reach_server(mount: &Path) {
    if matches!(statx(CWD, mount, AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS), Err(Errno::NOSYS)) {
        let _ = statvfs(mount);
    }
}

/// Lists the mount points and types in a table in the form of fstab(5).
/// It parses by hand, because `procfs_core` refuses the whole table if one mount point is not UTF-8.
pub(crate) fn parse_mounts(table: &[u8]) -> impl Iterator<Item = (PathBuf, &[u8])> {
    table.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ').skip(1);
        Some((unescape(fields.next()?), fields.next()?))
    })
}

fn parse_network_mounts(table: &[u8]) -> Vec<PathBuf> {
    let needs_server = |kind: &[u8]| {
        NETWORK_FS_PREFIXES.iter().any(|name| kind.starts_with(name.as_bytes()))
            && !matches!(kind, b"fusectl" | b"nfsd")
    };
    parse_mounts(table).filter(|(_, kind)| needs_server(kind)).map(|(point, _)| point).collect()
}

/// The table gives white space and the backslash as a backslash and three octal digits.
fn unescape(mut text: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = text {
        let code = rest.get(..3).and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        let (byte, length) = match code {
            Some(code) if *first == b'\\' => (code, 4),
            _ => (*first, 1),
        };
        bytes.push(byte);
        text = &text[length..];
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mounts_that_depend_on_a_server_are_listed() {
        let table = b"/dev/sda1 / ext4 rw 0 0\n\
            nas:/lab /mnt/lab\\040data123 nfs4 rw 0 0\n\
            fusectl /sys/fs/fuse/connections fusectl rw 0 0\n\
            me@host: /home/me/far fuse.sshfs rw 0 0\n";
        assert_eq!(parse_network_mounts(table), ["/mnt/lab data123", "/home/me/far"].map(PathBuf::from));
    }
}
