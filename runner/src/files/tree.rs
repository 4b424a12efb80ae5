//! Walks, syncs and removes trees that a job has made, by descriptor and without following links.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, RawDir, openat, renameat, syncfs, unlinkat};
use rustix::io::Errno;
use uuid::Uuid;

/// Bounds the stack and the open descriptors. What lies deeper is not part of a result.
pub(crate) const DEPTH: usize = 128;

pub(crate) enum Node {
    Dir(File),
    File(File),
    Link(OsString),
}

/// Visits each directory, plain file and link below `root`, parents first and in order of name.
pub(crate) fn walk(
    root: &File,
    visit: &mut impl FnMut(&Path, &Metadata, &Node) -> io::Result<()>,
) -> io::Result<()> {
    walk_below(root, Path::new(""), root.metadata()?.uid(), visit)
}

fn walk_below(
    dir: &File,
    path: &Path,
    owner: u32,
    visit: &mut impl FnMut(&Path, &Metadata, &Node) -> io::Result<()>,
) -> io::Result<()> {
    for name in names(dir)? {
        let pinned = pin(dir, &name)?;
        let metadata = pinned.metadata()?;
        // A job can link or move in a file that it cannot read, in the hope that root reads it out.
        if owner != 0 && metadata.uid() != owner && metadata.mode() & 0o004 == 0 {
            continue;
        }
        let node = match metadata.file_type() {
            kind if kind.is_dir() => Node::Dir(reopen(&pinned, &metadata, 0o700)?),
            kind if kind.is_file() => Node::File(reopen(&pinned, &metadata, 0o400)?),
            kind if kind.is_symlink() => {
                Node::Link(OsStr::from_bytes(rustix::fs::readlinkat(&pinned, "", [])?.as_bytes()).to_owned())
            }
            _ => continue,
        };
        let path = path.join(name);
        visit(&path, &metadata, &node)?;
        if let Node::Dir(dir) = &node
            && path.iter().count() < DEPTH
        {
            walk_below(dir, &path, owner, visit)?;
        }
    }
    Ok(())
}

/// Opens a directory that is no link, even if the job has taken its own rights on it away.
pub(crate) fn open_dir(parent: impl AsFd, name: impl AsRef<Path>) -> io::Result<File> {
    let pinned = pin(parent, name.as_ref().as_os_str())?;
    let metadata = pinned.metadata()?;
    if metadata.is_dir() { reopen(&pinned, &metadata, 0o700) } else { Err(Errno::NOTDIR.into()) }
}

pub(crate) fn names(dir: &File) -> io::Result<Vec<OsString>> {
    let mut buffer = [MaybeUninit::uninit(); 4096];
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
pub(crate) fn sync(root: &File) -> io::Result<()> {
    // Past this many files, one flush of the file system is quicker than one for each.
    const SINGLY: usize = 32;
    let mut count = 0;
    walk(root, &mut |_, _, node| {
        count += 1;
        match node {
            Node::Dir(file) | Node::File(file) if count <= SINGLY => file.sync_all(),
            _ => Ok(()),
        }
    })?;
    if count > SINGLY { Ok(syncfs(root)?) } else { root.sync_all() }
}

/// Holds on to whatever has this name now, without opening it: that could block, or wake a device.
fn pin(dir: impl AsFd, name: &OsStr) -> io::Result<File> {
    Ok(openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn reopen(pinned: &File, metadata: &Metadata, rights: u32) -> io::Result<File> {
    let path = format!("/proc/self/fd/{}", pinned.as_raw_fd());
    if metadata.mode() & rights != rights && metadata.uid() == rustix::process::geteuid().as_raw() {
        fs::set_permissions(&path, fs::Permissions::from_mode(metadata.mode() | rights))?;
    }
    File::open(path)
}
