//! Puts a run's files in their place at home, in two steps that each may be repeated after a crash.
//!
//! [`stage`] unpacks them into a hidden folder on the destination's file system, and [`land`] gives them their name.
//! Both block, and work with the caller's rights.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use rustix::io::Errno;

use super::unpack::fill;
use crate::copy::hash;
use crate::tree::{self, TreeNode};

/// The prefix of the name of a folder that results are still arriving in.
pub const STAGING: &str = ".gridlb-incoming-";
/// If a name has been taken in a destination that was empty, the results go into a folder of this name there.
const NAME_CLASH_FOLDER: &str = "gridlb-results";

/// Reads `input` to its end, and returns the hidden folder that then holds all of it on disk, with its inode number.
/// `key` is the same for each try at these files. New folders get `umask`, or else the agent's own.
pub fn stage(input: impl Read, dest: &Path, key: &str, umask: Option<u16>) -> io::Result<(PathBuf, u64)> {
    let [beside, within] = staging_places(dest, key)?;
    unstage(dest, key)?;
    // An empty destination is filled where it is, so that it keeps its mode, and a shell that is in it sees the files.
    let is_empty =
        dest.read_dir().is_ok_and(|mut all| all.all(|entry| entry.is_ok_and(|entry| is_staging(&entry))));
    let staging = if is_empty { within } else { beside };
    let made = make_folders(&staging, umask)?;
    let filled = fill(&staging, input).and_then(|()| {
        for dir in staging.ancestors().skip(1).take(made) {
            sync_folder(dir)?;
        }
        staging.metadata()
    });
    match filled {
        Ok(found) => Ok((staging, found.ino())),
        Err(error) => {
            let _ = tree::remove(&staging);
            Err(error)
        }
    }
}

/// Deletes whatever has been staged under this key.
pub fn unstage(dest: &Path, key: &str) -> io::Result<()> {
    for staging in staging_places(dest, key)? {
        if staging.symlink_metadata().is_ok() {
            tree::remove(&staging)?;
        }
    }
    Ok(())
}

/// Moves staged files to `dest`, or if that is taken to `dest.2` and so on, and returns where they are.
/// Fails with [`ErrorKind::NotFound`] if they are nowhere.
pub fn land(staging: &Path, inode: u64, dest: &Path) -> io::Result<PathBuf> {
    let holder = staging.parent().ok_or(Errno::INVAL)?;
    let is_within = holder == dest;
    let first_choice = if is_within { dest.join(NAME_CLASH_FOLDER) } else { dest.into() };
    let landed = if !staging.try_exists()? {
        // The agent died after it had moved them, and before it recorded that.
        let taken =
            places(&first_choice).map_while(|place| Some((place.symlink_metadata().ok()?.ino(), place)));
        let mut moved = taken.filter(|(found, _)| *found == inode).map(|(_, place)| place);
        moved.next().or((is_within && dest.exists()).then(|| dest.into())).ok_or(ErrorKind::NotFound)?
    } else if is_within && move_up(staging, dest)? {
        dest.into()
    } else {
        rename_to_free_place(staging, &first_choice)?
    };
    sync_folder(holder)?;
    Ok(landed)
}

/// Works like [`land`], for files whose staging nobody records. If an earlier try has put them there, that copy stays.
pub fn land_once(staging: &Path, inode: u64, dest: &Path) -> io::Result<PathBuf> {
    match places(dest).take_while(|place| place.exists()).find(|place| is_copy(staging, place)) {
        Some(copy) => tree::remove(staging).map(|()| copy),
        None => land(staging, inode, dest),
    }
}

/// Where results may go, best first: `dest`, `dest.2`, `dest.3` and so on.
pub fn places(dest: &Path) -> impl Iterator<Item = PathBuf> {
    [dest.into()].into_iter().chain((2..u32::MAX).map(|number| dest.with_added_extension(number.to_string())))
}

fn staging_places(dest: &Path, key: &str) -> io::Result<[PathBuf; 2]> {
    let (Some(parent), Some(_)) = (dest.parent(), dest.file_name()) else {
        return Err(io::Error::new(ErrorKind::InvalidInput, "the destination has no name"));
    };
    Ok([parent, dest].map(|dir| dir.join(format!("{STAGING}{key}"))))
}

fn is_staging(entry: &fs::DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(STAGING.as_bytes())
}

/// Makes a folder and those above it, and returns how many were missing.
fn make_folders(path: &Path, umask: Option<u16>) -> io::Result<usize> {
    let mut missing = Vec::new();
    for dir in path.ancestors() {
        if dir.try_exists()? {
            break;
        }
        missing.push(dir);
    }
    // The owner's own rights stay, or no file could be put there.
    let mode = umask.map(|umask| 0o777 & !u32::from(umask) | 0o700);
    for dir in missing.iter().rev() {
        match DirBuilder::new().mode(mode.unwrap_or(0o777)).create(dir) {
            // Another task of the job has been quicker.
            Err(error) if error.kind() == ErrorKind::AlreadyExists && dir.is_dir() => continue,
            other => other?,
        }
        let made = dir.metadata()?.mode() & 0o7777;
        if let Some(mode) = mode.filter(|mode| mode & !made != 0) {
            // The agent's own umask has taken rights away. Some file systems have no modes to set.
            let _ = fs::set_permissions(dir, Permissions::from_mode(made | mode));
        }
    }
    Ok(missing.len())
}

/// A folder that cannot be read cannot be synced, and the files are there all the same.
fn sync_folder(dir: &Path) -> io::Result<()> {
    File::open(dir).map_or(Ok(()), |dir| dir.sync_all())
}

/// Empties `staging` into `dest` and removes it. Returns `false`, with nothing moved, if any name is taken.
fn move_up(staging: &Path, dest: &Path) -> io::Result<bool> {
    let names = tree::names(&File::open(staging)?)?;
    if names.iter().any(|name| dest.join(name).symlink_metadata().is_ok()) {
        return Ok(false);
    }
    for name in names {
        let (from, to) = (staging.join(&name), dest.join(&name));
        let found = from.symlink_metadata()?;
        // To give a folder another parent takes the right to write to it.
        let is_read_only = found.is_dir() && found.mode() & 0o200 == 0;
        if is_read_only {
            fs::set_permissions(&from, Permissions::from_mode(found.mode() | 0o200))?;
        }
        fs::rename(from, &to)?;
        if is_read_only {
            fs::set_permissions(to, found.permissions())?;
        }
    }
    fs::remove_dir(staging).map(|()| true)
}

/// A folder can be renamed over nothing but an empty folder.
fn rename_to_free_place(staging: &Path, first_choice: &Path) -> io::Result<PathBuf> {
    for place in places(first_choice) {
        match rustix::fs::rename(staging, &place) {
            Ok(()) => return Ok(place),
            Err(Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR) => {}
            Err(_) if place.symlink_metadata().is_ok() && staging.exists() => {}
            Err(error) => return Err(error.into()),
        }
    }
    Err(ErrorKind::AlreadyExists.into())
}

/// Whether `other` holds the same files with the same times, and nothing else.
fn is_copy(staging: &Path, other: &Path) -> bool {
    let same_count = |path: &Path| -> io::Result<bool> {
        Ok(staging.join(path).read_dir()?.count() == other.join(path).read_dir()?.count())
    };
    let mut compare = |path: &Path, ours: &fs::Metadata, node: &TreeNode| {
        let (twin, theirs) = (other.join(path), other.join(path).symlink_metadata()?);
        let same = ours.file_type() == theirs.file_type()
            && match node {
                TreeNode::Dir(_) => same_count(path)?,
                TreeNode::Link(target) => twin.read_link()? == *target,
                TreeNode::File(file) => {
                    (ours.len(), ours.modified()?) == (theirs.len(), theirs.modified()?)
                        && hash(file)?.finalize() == hash(&File::open(twin)?)?.finalize()
                }
                TreeNode::Other => false,
            };
        if same { Ok(()) } else { Err(ErrorKind::AlreadyExists.into()) }
    };
    same_count(Path::new("")).unwrap_or(false)
        && tree::open_dir(CWD, staging).and_then(|root| tree::walk(&root, &mut compare)).is_ok()
}
