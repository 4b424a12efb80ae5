//! Puts a run's files in their place at home.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use rustix::io::Errno;

use super::pour::hash;
use super::tree::{self, Node};
use super::unpack::fill;
use crate::Account;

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
