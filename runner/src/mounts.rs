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

use rustix::fs::{AtFlags, CWD, StatxFlags, statvfs, statx};
use rustix::io::Errno;

/// How long a mount may take to answer.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long the list of mounts, and their answers, are taken to hold.
const MEMORY: Duration = Duration::from_secs(1);
/// Linux follows no more links in one path.
const LINKS: usize = 40;
/// How the names begin of the types of file system that depend on a server.
const SERVED: [&str; 17] = [
    "9p", "afs", "autofs", "beegfs", "ceph", "cifs", "fuse", "gfs2", "gpfs", "lustre", "nfs", "ocfs2",
    "panfs", "pvfs2", "smb", "virtiofs", "wekafs",
];

static STATE: Mutex<State> =
    Mutex::new(State { read_at: None, served: Vec::new(), links: BTreeMap::new(), asked: BTreeMap::new() });
static ANSWERED: Condvar = Condvar::new();

#[derive(Clone, Debug, thiserror::Error)]
#[error("the file system mounted at {} does not answer", .0.display())]
pub struct HungMount(PathBuf);

impl From<HungMount> for io::Error {
    fn from(hung: HungMount) -> Self {
        Self::new(io::ErrorKind::ResourceBusy, hung)
    }
}

struct State {
    read_at: Option<Instant>,
    /// The mount points of the file systems that depend on a server.
    served: Vec<PathBuf>,
    /// The paths that have answered since then, each with its target if it is a link.
    links: BTreeMap<PathBuf, Option<PathBuf>>,
    /// The mounts that a thread is waiting for, and since when.
    asked: BTreeMap<PathBuf, Instant>,
}

/// Fails if a call on this absolute path would hang. It blocks for a few seconds at most, and the path need not exist.
pub fn check_mounts(path: &Path) -> Result<(), HungMount> {
    if !has_served_mounts() {
        return Ok(());
    }
    let (mut reached, mut rest, mut links) = (PathBuf::from("/"), path.to_owned(), 0);
    loop {
        let mut components = rest.components();
        let Some(component) = components.next() else { return Ok(()) };
        let mut after = components.as_path().to_owned();
        match component {
            Component::RootDir => reached = "/".into(),
            Component::ParentDir => _ = reached.pop(),
            Component::CurDir | Component::Prefix(_) => {}
            Component::Normal(name) => {
                reached.push(name);
                if let Some(target) = link_target(&reached)? {
                    links += 1;
                    if links > LINKS {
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

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn has_served_mounts() -> bool {
    let mut state = state();
    if state.read_at.is_none_or(|at| at.elapsed() > MEMORY) {
        state.served = served_mounts(&fs::read("/proc/self/mounts").unwrap_or_default());
        state.links.clear();
        state.read_at = Some(Instant::now());
    }
    !state.served.is_empty()
}

/// The folders on the way to `path` must be free of links.
fn link_target(path: &Path) -> Result<Option<PathBuf>, HungMount> {
    let known = state();
    if let Some(target) = known.links.get(path) {
        return Ok(target.clone());
    }
    let holders = known.served.iter().filter(|mount| path.starts_with(mount));
    let mount = holders.max_by_key(|mount| mount.as_os_str().len()).cloned();
    drop(known);
    let target = match mount {
        Some(mount) => ask(mount, path.to_owned())?,
        None => fs::read_link(path).ok(),
    };
    state().links.insert(path.to_owned(), target.clone());
    Ok(target)
}

/// Reads a link on a mount that depends on a server.
fn ask(mount: PathBuf, path: PathBuf) -> Result<Option<PathBuf>, HungMount> {
    let mut turn = state();
    while let Some(since) = turn.asked.get(&mount) {
        let Some(left) = PATIENCE.checked_sub(since.elapsed()) else { return Err(HungMount(mount)) };
        turn = ANSWERED.wait_timeout(turn, left).unwrap_or_else(PoisonError::into_inner).0;
    }
    turn.asked.insert(mount.clone(), Instant::now());
    drop(turn);

    let (sender, answer) = mpsc::channel();
    let root = mount.clone();
    let asker = thread::Builder::new().name("mount-check".into()).spawn(move || {
        if path == root {
            reach_server(&root);
        }
        let _ = sender.send(fs::read_link(path).ok());
        end_turn(&root);
    });
    if asker.is_err() {
        // A shortage of threads says nothing about the mount.
        end_turn(&mount);
        return Ok(None);
    }
    answer.recv_timeout(PATIENCE).map_err(|_| HungMount(mount))
}

fn end_turn(mount: &Path) {
    state().asked.remove(mount);
    ANSWERED.notify_all();
}

/// Makes a call that the kernel cannot answer from its cache. An error is an answer too.
fn reach_server(mount: &Path) {
    if matches!(statx(CWD, mount, AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS), Err(Errno::NOSYS)) {
        let _ = statvfs(mount);
    }
}

/// From a table in the form of fstab(5).
fn served_mounts(table: &[u8]) -> Vec<PathBuf> {
    let mut served = Vec::new();
    for line in table.split(|&byte| byte == b'\n') {
        let mut fields = line.split(|&byte| byte == b' ').skip(1);
        if let (Some(point), Some(kind)) = (fields.next(), fields.next())
            && SERVED.iter().any(|name| kind.starts_with(name.as_bytes()))
            && !matches!(kind, b"fusectl" | b"nfsd")
        {
            served.push(unescape(point));
        }
    }
    served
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
        assert_eq!(served_mounts(table), ["/mnt/lab data123", "/home/me/far"].map(PathBuf::from));
    }
}
