//! Unpacks a run's files, which come from a site that is not trusted.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{CWD, symlinkat};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType};

use super::pour::{buffered, hash, pour};
use super::tree::{self, Node, enter};
use crate::{Account, disk};

/// The tar crate holds an entry's long names in memory, whatever size they claim.
const HEADER_BYTES: u64 = 128 << 10;
const ENTRIES: usize = 10_000_000;
const WEIGHED_BYTES: u64 = 1 << 20;
/// Begins the name of a folder that results are still arriving in.
pub(super) const STAGING: &str = ".gridlb-incoming-";

/// Blocks, and reads `input` to its end. The files appear all at once, on disk, or not at all.
/// An empty `dest` is filled where it is, entry by entry, so that it keeps its mode and its place.
/// If `dest` is taken they go to `dest.2`, `dest.3` and so on. Returns where they are.
/// `key` is the same for each try at these files, so that a crash leaves no litter for good.
pub fn unpack(
    input: impl Read + Send,
    dest: &Path,
    key: &str,
    account: Option<&Account>,
) -> io::Result<PathBuf> {
    let dest = std::path::absolute(dest)?;
    let (Some(parent), Some(name)) = (dest.parent(), dest.file_name()) else {
        return Err(io::Error::new(ErrorKind::InvalidInput, "the destination has no name"));
    };
    Account::act(account, || {
        let missing = parent.ancestors().take_while(|dir| !dir.exists()).count();
        fs::create_dir_all(parent)?;
        let hidden = format!("{STAGING}{key}");
        let in_place =
            dest.join(&hidden).exists() || dest.read_dir().is_ok_and(|mut all| all.next().is_none());
        let staging = if in_place { &dest } else { parent }.join(hidden);
        tree::remove(&staging)?;
        fs::create_dir(&staging)?;
        let landed = fill(&staging, input)
            .and_then(|()| if in_place { move_up(&staging, &dest) } else { land(&staging, parent, name) });
        let _ = tree::remove(&staging);
        let landed = landed?;
        // A directory that cannot be read cannot be synced, and the files are there all the same.
        for dir in parent.ancestors().take(missing + 1).filter_map(|dir| File::open(dir).ok()) {
            dir.sync_all()?;
        }
        Ok(landed)
    })?
}

fn fill(staging: &Path, input: impl Read) -> io::Result<()> {
    let root = tree::open_dir(CWD, staging)?;
    let budget = Cell::new(HEADER_BYTES);
    let mut archive = Archive::new(Strict { input, budget: &budget });
    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        if count >= ENTRIES {
            return Err(io::Error::new(ErrorKind::InvalidData, format!("there are over {ENTRIES} files")));
        }
        // A file that cannot fit must not fill the disk first.
        if entry.size() > WEIGHED_BYTES && disk::free_bytes(&root)?.is_some_and(|free| entry.size() > free) {
            let message = format!("{:?} is larger than the free space", entry.path()?);
            return Err(io::Error::new(ErrorKind::StorageFull, message));
        }
        budget.set(entry.size().saturating_add(HEADER_BYTES));
        create(&root, &mut entry)?;
        budget.set(HEADER_BYTES);
    }
    // The transport may report a bad checksum only at its end.
    io::copy(&mut archive.into_inner().input.take(HEADER_BYTES), &mut io::sink())?;
    tree::sync(&root).map(drop)
}

fn create(root: &File, entry: &mut Entry<impl Read>) -> io::Result<()> {
    let path = entry.path()?.into_owned();
    let refuse = |why: &str| io::Error::new(ErrorKind::InvalidData, format!("{path:?} {why}"));
    let mut names = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(name) if names.len() < tree::DEPTH => names.push(name),
            Component::Normal(_) => return Err(refuse("is nested too deeply")),
            Component::CurDir => {}
            _ => return Err(refuse("lies outside the job's directory")),
        }
    }
    let Some(name) = names.pop() else { return Ok(()) };
    let mut dir = root.try_clone()?;
    for name in names {
        dir = enter(&dir, name, 0o777)?;
    }
    let mode = entry.header().mode()? & 0o777;
    match entry.header().entry_type() {
        EntryType::Directory => enter(&dir, name, mode).map(drop),
        EntryType::Symlink => {
            let target = entry.link_name()?.ok_or_else(|| refuse("is a link to nothing"))?;
            Ok(symlinkat(&*target, &dir, name)?)
        }
        EntryType::Regular => {
            let (file, size) = (tree::create(&dir, name, mode)?, entry.size());
            pour(buffered(&mut *entry, size), &file, |_| ())?;
            let modified = UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime().unwrap_or(0)));
            // A time that this file system cannot hold is no reason to lose the file.
            let _ = modified.map(|time| file.set_modified(time));
            Ok(())
        }
        _ => Err(refuse("is not a plain file, a directory or a symbolic link")),
    }
}

/// If any name has been taken meanwhile, all the files go to a folder within `dest` instead.
fn move_up(staging: &Path, dest: &Path) -> io::Result<PathBuf> {
    let names = staging.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    if names.iter().any(|name| dest.join(name).symlink_metadata().is_ok()) {
        return land(staging, dest, "gridlb-results".as_ref());
    }
    names.iter().try_for_each(|name| fs::rename(staging.join(name), dest.join(name)))?;
    File::open(dest)?.sync_all()?;
    Ok(dest.into())
}

/// A directory can be renamed over nothing but an empty directory.
fn land(staging: &Path, parent: &Path, name: &OsStr) -> io::Result<PathBuf> {
    for dest in places(&parent.join(name)) {
        match rustix::fs::rename(staging, &dest) {
            Ok(()) => return Ok(dest),
            Err(Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR) => {}
            Err(_) if dest.symlink_metadata().is_ok() && staging.exists() => {}
            Err(error) => return Err(error.into()),
        }
        // The agent may have died after it put them there, and before it recorded that.
        if is_copy(staging, &dest) {
            return Ok(dest);
        }
    }
    Err(ErrorKind::AlreadyExists.into())
}

/// Where results may go, best first: `dest`, `dest.2`, `dest.3` and so on.
pub fn places(dest: &Path) -> impl Iterator<Item = PathBuf> {
    [dest.into()].into_iter().chain((2..u32::MAX).map(|number| dest.with_added_extension(number.to_string())))
}

/// Whether `other` holds the same files with the same times, and nothing else.
fn is_copy(staging: &Path, other: &Path) -> bool {
    let same_count = |path: &Path| -> io::Result<bool> {
        Ok(staging.join(path).read_dir()?.count() == other.join(path).read_dir()?.count())
    };
    let mut compare = |path: &Path, ours: &fs::Metadata, node: &Node| {
        let (twin, theirs) = (other.join(path), other.join(path).symlink_metadata()?);
        let same = ours.file_type() == theirs.file_type()
            && match node {
                Node::Dir(_) => same_count(path)?,
                Node::Link(target) => twin.read_link()? == *target,
                Node::File(file) => {
                    (ours.len(), ours.modified()?) == (theirs.len(), theirs.modified()?)
                        && hash(file)?.finalize() == hash(&File::open(twin)?)?.finalize()
                }
                Node::Other => false,
            };
        if same { Ok(()) } else { Err(ErrorKind::AlreadyExists.into()) }
    };
    same_count(Path::new("")).unwrap_or(false)
        && tree::open_dir(CWD, staging).and_then(|root| tree::walk(&root, &mut compare)).is_ok()
}

/// Fails at the end of its input, which the tar crate would take for the end of the archive.
struct Strict<'a, R> {
    input: R,
    budget: &'a Cell<u64>,
}

impl<R: Read> Read for Strict<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the files were cut short"));
        }
        let left = self.budget.get().checked_sub(count as u64);
        self.budget.set(left.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "a header is too long"))?);
        Ok(count)
    }
}
