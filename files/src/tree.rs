//! Walks, builds, syncs and removes trees that a job has made, by descriptor and without following links.

pub(crate) mod mode_and_time;
pub mod moving;
pub(crate) mod sparse;
pub mod usage;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, RawDir, Uid};
use rustix::fs::{chownat, mkdirat, openat, renameat, syncfs, unlinkat};
use rustix::io::Errno;
use uuid::Uuid;

/// This depth bounds the stack and the open descriptors. What lies deeper is not part of a result.
pub const MAX_DEPTH: usize = 128;
/// Past this many files, one flush of the file system is quicker than one for each.
pub(crate) const MAX_FILES_SYNCED_SINGLY: usize = 32;

/// What a walk has found under one name, already opened or read.
pub enum TreeNode {
    Dir(File),
    File(File),
    Link(OsString),
    /// A pipe, a socket, a device, or what is not the job's to read.
    Other,
}

/// What a walk noticed besides the nodes that it visited.
#[derive(Default)]
pub struct WalkSummary {
    /// Whether anything lies below [`MAX_DEPTH`], and was left out.
    pub too_deep: bool,
    /// The first [`TreeNode::Other`] that is neither a socket nor a pipe.
    pub unreadable: Option<PathBuf>,
    pub empty_folders: Vec<PathBuf>,
}

/// Whether it is a socket or a pipe, which holds no data once its job has ended.
pub fn is_socket_or_pipe(found: &Metadata) -> bool {
    found.file_type().is_socket() || found.file_type().is_fifo()
}

/// Visits all that is below `root`, parents first and in order of name. Modes are left as they were.
pub fn walk(
    root: &File,
    visit: &mut impl FnMut(&Path, &Metadata, &TreeNode) -> io::Result<()>,
) -> io::Result<WalkSummary> {
    walk_except(root, &mut |_, _, _| false, visit)
}

/// Works like [`walk`], but does not even open what `known` accepts. That is given the directory, the name and the
/// path.
pub fn walk_except(
    root: &File,
    known: &mut impl FnMut(&File, &OsStr, &Path) -> bool,
    visit: &mut impl FnMut(&Path, &Metadata, &TreeNode) -> io::Result<()>,
) -> io::Result<WalkSummary> {
    let mut walked = WalkSummary::default();
    walk_below(root, Path::new(""), root.metadata()?.uid(), &mut walked, known, visit)?;
    Ok(walked)
}

fn walk_below(
    dir: &File,
    path: &Path,
    owner: u32,
    walked: &mut WalkSummary,
    known: &mut impl FnMut(&File, &OsStr, &Path) -> bool,
    visit: &mut impl FnMut(&Path, &Metadata, &TreeNode) -> io::Result<()>,
) -> io::Result<()> {
    let names = names(dir)?;
    if names.is_empty() {
        walked.empty_folders.push(path.into());
    } else if path.iter().count() == MAX_DEPTH {
        walked.too_deep = true;
        return Ok(());
    }
    for name in names {
        let path = path.join(&name);
        if known(dir, &name, &path) {
            continue;
        }
        let pinned = pin(dir, &name)?;
        let metadata = pinned.metadata()?;
        let pinned = TemporaryAccess::new(pinned, &metadata, if metadata.is_dir() { 0o500 } else { 0o400 })?;
        let node = open_node(&pinned, &metadata, owner)?;
        if matches!(node, TreeNode::Other) && !is_socket_or_pipe(&metadata) {
            walked.unreadable.get_or_insert_with(|| path.clone());
        }
        visit(&path, &metadata, &node)?;
        if let TreeNode::Dir(dir) = &node {
            walk_below(dir, &path, owner, walked, known, visit)?;
        }
    }
    Ok(())
}

fn open_node(pinned: &File, metadata: &Metadata, owner: u32) -> io::Result<TreeNode> {
    let for_all = if metadata.is_dir() { 0o005 } else { 0o004 };
    let opened = match metadata.file_type() {
        // A job can link or move in a file that it cannot read, in the hope that root reads it out.
        _ if owner != 0 && metadata.uid() != owner && metadata.mode() & for_all != for_all => {
            Ok(TreeNode::Other)
        }
        kind if kind.is_dir() => File::open(path_of(pinned)).map(TreeNode::Dir),
        kind if kind.is_file() => File::open(path_of(pinned)).map(TreeNode::File),
        kind if kind.is_symlink() => read_link(pinned).map(TreeNode::Link),
        _ => Ok(TreeNode::Other),
    };
    match opened {
        Err(error) if error.kind() == ErrorKind::PermissionDenied && metadata.uid() != owner => {
            Ok(TreeNode::Other)
        }
        other => other,
    }
}

/// Something open or pinned, whose owner has rights that its mode denies until this is dropped.
pub(crate) struct TemporaryAccess {
    file: File,
    true_mode: Option<u32>,
}

impl TemporaryAccess {
    fn new(file: File, metadata: &Metadata, rights: u32) -> io::Result<Self> {
        let true_mode = grant(&file, metadata, rights)?.then(|| metadata.mode());
        Ok(Self { file, true_mode })
    }
}

impl Deref for TemporaryAccess {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

impl Drop for TemporaryAccess {
    fn drop(&mut self) {
        if let Some(mode) = self.true_mode {
            let _ = fs::set_permissions(path_of(&self.file), fs::Permissions::from_mode(mode));
        }
    }
}

/// Works like [`open_dir`], but the directory gets its mode back when the result is dropped.
pub(crate) fn open_dir_temporarily(parent: &File, name: &OsStr) -> io::Result<TemporaryAccess> {
    let (pinned, metadata) = pin_dir(parent, name)?;
    let mut access = TemporaryAccess::new(pinned, &metadata, 0o700)?;
    access.file = File::open(path_of(&access))?;
    Ok(access)
}

/// Opens a pinned file for reading, even if its mode denies that to its owner.
pub(crate) fn open_file(pinned: &File, metadata: &Metadata) -> io::Result<File> {
    let access = TemporaryAccess::new(pinned.try_clone()?, metadata, 0o400)?;
    File::open(path_of(&access))
}

/// Opens the parent directories of paths below a root, one name at a time and whatever their modes. It keeps the last
/// one open, so a second path in the same directory costs nothing.
pub(crate) struct ParentDirCache<'a> {
    root: &'a File,
    last: Option<(PathBuf, TemporaryAccess)>,
}

impl<'a> ParentDirCache<'a> {
    pub fn new(root: &'a File) -> Self {
        Self { root, last: None }
    }

    /// The directory that holds `path`, which must be made of plain names, and its name there.
    pub fn parent_of<'p>(&mut self, path: &'p Path) -> io::Result<(&File, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        self.last.take_if(|(last, _)| last != parent);
        if self.last.is_none() {
            let mut dir = None;
            for name in parent {
                dir = Some(open_dir_temporarily(dir.as_deref().unwrap_or(self.root), name)?);
            }
            self.last = dir.map(|dir| (parent.into(), dir));
        }
        Ok((self.last.as_ref().map_or(self.root, |(_, dir)| dir), name))
    }
}

/// Opens a directory, which it makes if need be.
pub(crate) fn enter(parent: &File, name: &OsStr, mode: u32) -> io::Result<File> {
    match mkdirat(parent, name, Mode::from_raw_mode(mode | 0o700)) {
        Ok(()) | Err(Errno::EXIST) => open_dir(parent, name),
        Err(error) => Err(error.into()),
    }
}

/// Makes a file. A link that has the name already is refused like anything else.
pub(crate) fn create(parent: &File, name: &OsStr, mode: u32) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::from_raw_mode(mode | 0o400))?.into())
}

/// Hands something open or pinned to a job's account. `None` is the keeper's own.
pub(crate) fn set_owner(made: &File, owner: Option<(u32, u32)>) -> io::Result<()> {
    let Some((uid, gid)) = owner else { return Ok(()) };
    Ok(chownat(made, "", Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)), AtFlags::EMPTY_PATH)?)
}

/// Opens a directory that is no link, even if the job has taken its own rights on it away.
pub fn open_dir(parent: impl AsFd, name: impl AsRef<Path>) -> io::Result<File> {
    let (pinned, metadata) = pin_dir(parent, name.as_ref().as_os_str())?;
    grant(&pinned, &metadata, 0o700)?;
    File::open(path_of(&pinned))
}

fn pin_dir(parent: impl AsFd, name: &OsStr) -> io::Result<(File, Metadata)> {
    let pinned = pin(parent, name)?;
    let metadata = pinned.metadata()?;
    if metadata.is_dir() { Ok((pinned, metadata)) } else { Err(Errno::NOTDIR.into()) }
}

/// The names in a directory, in order.
pub fn names(dir: &File) -> io::Result<Vec<OsString>> {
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
pub fn remove(path: &Path) -> io::Result<()> {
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

/// Empties `dir`. What lies too deep is moved up to `root` instead, and the result says whether anything was.
fn clear(root: &File, dir: &File, depth: usize) -> io::Result<bool> {
    let mut lifted = false;
    for name in names(dir)? {
        if matches!(unlinkat(dir, &name, AtFlags::empty()), Ok(()) | Err(Errno::NOENT)) {
            continue;
        }
        let child = open_dir(dir, &name)?;
        if depth < MAX_DEPTH {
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
pub fn sync(root: &File) -> io::Result<WalkSummary> {
    let mut count = 0;
    let walked = walk(root, &mut |_, _, node| {
        count += 1;
        match node {
            TreeNode::Dir(file) | TreeNode::File(file) if count <= MAX_FILES_SYNCED_SINGLY => file.sync_all(),
            _ => Ok(()),
        }
    })?;
    if count > MAX_FILES_SYNCED_SINGLY {
        syncfs(root)?
    } else {
        root.sync_all()?
    }
    Ok(walked)
}

/// Holds on to whatever has this name now, without opening it: that could block, or wake a device.
pub fn pin(dir: impl AsFd, name: &OsStr) -> io::Result<File> {
    Ok(openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?.into())
}

pub(crate) fn read_link(pinned: &File) -> io::Result<OsString> {
    Ok(OsStr::from_bytes(rustix::fs::readlinkat(pinned, "", [])?.as_bytes()).to_owned())
}

/// A path that leads to just what is pinned.
pub(crate) fn path_of(pinned: &File) -> String {
    format!("{}/{}", own_descriptors(), pinned.as_raw_fd())
}

/// Adds to the owner's rights on something of our own, and says whether it had to.
fn grant(pinned: &File, metadata: &Metadata, rights: u32) -> io::Result<bool> {
    if metadata.mode() & rights == rights || metadata.uid() != rustix::process::geteuid().as_raw() {
        return Ok(false);
    }
    fs::set_permissions(path_of(pinned), fs::Permissions::from_mode(metadata.mode() | rights))?;
    Ok(true)
}

/// The directory in `/proc` that lists the calling thread's descriptors.
pub fn own_descriptors() -> String {
    format!("/proc/self/task/{}/fd", rustix::thread::gettid().as_raw_pid())
}
