//! Walks, builds, syncs and removes trees that a job has made, by descriptor and without following links.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, RawDir, Uid};
use rustix::fs::{chownat, mkdirat, openat, renameat, syncfs, unlinkat};
use rustix::io::Errno;
use uuid::Uuid;

/// Bounds the stack and the open descriptors. What lies deeper is not part of a result.
pub(crate) const DEPTH: usize = 128;
/// Past this many files, one flush of the file system is quicker than one for each.
pub(super) const SYNCED_SINGLY: usize = 32;

pub(crate) enum Node {
    Dir(File),
    File(File),
    Link(OsString),
    /// A pipe, a socket, a device, or what is not the job's to read.
    Other,
}

pub(crate) struct Walked {
    /// Whether anything lies below [`DEPTH`], and was left out.
    pub too_deep: bool,
}

/// Visits all that is below `root`, parents first and in order of name.
pub(crate) fn walk(
    root: &File,
    visit: &mut impl FnMut(&Path, &Metadata, &Node) -> io::Result<()>,
) -> io::Result<Walked> {
    walk_except(root, &mut |_, _, _| false, visit)
}

/// Does not even open what `known` accepts, which is given its directory, its name and its path.
pub(super) fn walk_except(
    root: &File,
    known: &mut impl FnMut(&File, &OsStr, &Path) -> bool,
    visit: &mut impl FnMut(&Path, &Metadata, &Node) -> io::Result<()>,
) -> io::Result<Walked> {
    walk_below(root, Path::new(""), root.metadata()?.uid(), known, visit)
}

fn walk_below(
    dir: &File,
    path: &Path,
    owner: u32,
    known: &mut impl FnMut(&File, &OsStr, &Path) -> bool,
    visit: &mut impl FnMut(&Path, &Metadata, &Node) -> io::Result<()>,
) -> io::Result<Walked> {
    let (names, mut too_deep) = (names(dir)?, false);
    if path.iter().count() == DEPTH {
        return Ok(Walked { too_deep: !names.is_empty() });
    }
    for name in names {
        let path = path.join(&name);
        if known(dir, &name, &path) {
            continue;
        }
        let pinned = pin(dir, &name)?;
        let metadata = pinned.metadata()?;
        let node = match metadata.file_type() {
            // A job can link or move in a file that it cannot read, in the hope that root reads it out.
            _ if owner != 0 && metadata.uid() != owner && metadata.mode() & 0o004 == 0 => Node::Other,
            kind if kind.is_dir() => Node::Dir(reopen(&pinned, &metadata, 0o700)?),
            kind if kind.is_file() => Node::File(reopen(&pinned, &metadata, 0o400)?),
            kind if kind.is_symlink() => Node::Link(read_link(&pinned)?),
            _ => Node::Other,
        };
        visit(&path, &metadata, &node)?;
        if let Node::Dir(dir) = &node {
            too_deep |= walk_below(dir, &path, owner, known, visit)?.too_deep;
        }
    }
    Ok(Walked { too_deep })
}

/// Reaches paths below a root one name at a time. Neighbours in a row cost nothing more.
pub(super) struct Trail<'a, F> {
    root: &'a File,
    step: F,
    last: Option<(PathBuf, File)>,
}

impl<'a, F: Fn(&File, &OsStr) -> io::Result<File>> Trail<'a, F> {
    pub fn new(root: &'a File, step: F) -> Self {
        Self { root, step, last: None }
    }

    /// The directory that holds `path`, which must be made of plain names, and its name there.
    pub fn parent_of<'p>(&mut self, path: &'p Path) -> io::Result<(&File, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let dir = match self.last.take().filter(|(last, _)| last == parent) {
            Some((_, dir)) => dir,
            None => parent.iter().try_fold(self.root.try_clone()?, |dir, name| (self.step)(&dir, name))?,
        };
        Ok((&self.last.insert((parent.into(), dir)).1, name))
    }
}

pub(super) fn open_child(parent: &File, name: &OsStr) -> io::Result<File> {
    open_dir(parent, name)
}

/// Opens a directory, which it makes if need be.
pub(super) fn enter(parent: &File, name: &OsStr, mode: u32) -> io::Result<File> {
    match mkdirat(parent, name, Mode::from_raw_mode(mode | 0o700)) {
        Ok(()) | Err(Errno::EXIST) => open_dir(parent, name),
        Err(error) => Err(error.into()),
    }
}

/// Makes a file. A link that has the name already is refused like anything else.
pub(super) fn create(parent: &File, name: &OsStr, mode: u32) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::from_raw_mode(mode | 0o400))?.into())
}

/// Hands something open or pinned to a job's account. `None` is the keeper's own.
pub(super) fn give(made: &File, owner: Option<(u32, u32)>) -> io::Result<()> {
    let Some((uid, gid)) = owner else { return Ok(()) };
    Ok(chownat(made, "", Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)), AtFlags::EMPTY_PATH)?)
}

/// Opens a directory that is no link, even if the job has taken its own rights on it away.
pub(crate) fn open_dir(parent: impl AsFd, name: impl AsRef<Path>) -> io::Result<File> {
    let pinned = pin(parent, name.as_ref().as_os_str())?;
    let metadata = pinned.metadata()?;
    if metadata.is_dir() { reopen(&pinned, &metadata, 0o700) } else { Err(Errno::NOTDIR.into()) }
}

pub(crate) fn names(dir: &File) -> io::Result<Vec<OsString>> {
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut entries = RawDir::new(dir, &mut buffer);
    let mut names = Vec::new();
    while let Some(entry) = entries.next() {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name => names.push(OsStr::from_bytes(name).to_owned()),
        }
    }
    names.sort_unstable();
    Ok(names)
}

/// Removes a file or a tree of any depth and modes. It need not exist.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    match rustix::fs::unlink(path) {
        Ok(()) | Err(Errno::NOENT) => return Ok(()),
        Err(_) => {}
    }
    loop {
        let root = open_dir(CWD, path)?;
        if !clear(&root, &root, 0)? {
            return fs::remove_dir(path);
        }
    }
}

/// Lifts what lies too deep up to `root`, and says whether it did.
fn clear(root: &File, dir: &File, depth: usize) -> io::Result<bool> {
    let mut lifted = false;
    for name in names(dir)? {
        if matches!(unlinkat(dir, &name, AtFlags::empty()), Ok(()) | Err(Errno::NOENT)) {
            continue;
        }
        let child = open_dir(dir, &name)?;
        if depth < DEPTH {
            lifted |= clear(root, &child, depth + 1)?;
            unlinkat(dir, &name, AtFlags::REMOVEDIR)?;
        } else {
            renameat(dir, &name, root, Uuid::new_v4().to_string())?;
            lifted = true;
        }
    }
    Ok(lifted)
}

/// Puts a whole tree on disk.
pub(crate) fn sync(root: &File) -> io::Result<Walked> {
    let mut count = 0;
    let walked = walk(root, &mut |_, _, node| {
        count += 1;
        match node {
            Node::Dir(file) | Node::File(file) if count <= SYNCED_SINGLY => file.sync_all(),
            _ => Ok(()),
        }
    })?;
    if count > SYNCED_SINGLY {
        syncfs(root)?
    } else {
        root.sync_all()?
    }
    Ok(walked)
}

/// Holds on to whatever has this name now, without opening it: that could block, or wake a device.
pub(super) fn pin(dir: impl AsFd, name: &OsStr) -> io::Result<File> {
    Ok(openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?.into())
}

pub(super) fn read_link(pinned: &File) -> io::Result<OsString> {
    Ok(OsStr::from_bytes(rustix::fs::readlinkat(pinned, "", [])?.as_bytes()).to_owned())
}

/// A path that leads to just what is pinned.
pub(super) fn path_of(pinned: &File) -> String {
    format!("/proc/self/fd/{}", pinned.as_raw_fd())
}

fn reopen(pinned: &File, metadata: &Metadata, rights: u32) -> io::Result<File> {
    let path = path_of(pinned);
    if metadata.mode() & rights != rights && metadata.uid() == rustix::process::geteuid().as_raw() {
        fs::set_permissions(&path, fs::Permissions::from_mode(metadata.mode() | rights))?;
    }
    File::open(path)
}
