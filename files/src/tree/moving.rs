//! Moves selected files from one tree to another, with the folders that lead to them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, renameat, statat, symlinkat, unlinkat};
use rustix::io::Errno;

use super::mode_and_time::{ModeAndTime, set_mode};
use crate::ResultSelection;
use crate::tree::{self, ParentDirCache};

/// Moves all that is selected to the same place under `to`. Returns what would not move, and why.
pub fn move_out(
    selection: &ResultSelection,
    from: &File,
    to: &File,
    owner: Option<(u32, u32)>,
) -> io::Result<Vec<(PathBuf, io::Error)>> {
    let (mut from, mut to) = (ParentDirCache::new(from), ParentDirCache::new(to));
    // The folders' times are read before anything is moved out of them, and set after all has been moved in.
    let mut folders = BTreeMap::new();
    let parents = selection.paths.iter().filter_map(|path| path.parent());
    for innermost in parents.chain(selection.folders.iter().map(PathBuf::as_path)) {
        for path in innermost.ancestors() {
            if path == Path::new("") || folders.contains_key(path) {
                break;
            }
            let (dir, name) = from.parent_of(path)?;
            folders.insert(path, ModeAndTime::of(&tree::pin(dir, name)?.metadata()?));
        }
    }
    for path in folders.keys() {
        let (dir, name) = to.parent_of(path)?;
        make_folder(dir, name, 0o700, owner)?;
    }
    let mut stuck = Vec::new();
    for path in &selection.paths {
        let ((old, name), (new, _)) = (from.parent_of(path)?, to.parent_of(path)?);
        if let Err(error) = rename(old, name, new, name) {
            stuck.push((path.clone(), error));
        }
    }
    for (path, attributes) in folders.iter().rev() {
        let (dir, name) = to.parent_of(path)?;
        attributes.apply(&tree::open_dir(dir, name)?);
    }
    Ok(stuck)
}

/// Moves what is in the folder `old` into the folder `new`, and removes `old`. It replaces nothing, so it may fail
/// with some left behind. `depth` is how many levels of folders the two may have in common.
pub fn merge(from: &File, old: &OsStr, to: &File, new: &OsStr, depth: usize) -> io::Result<()> {
    if statat(to, new, AtFlags::SYMLINK_NOFOLLOW).is_err_and(|error| error == Errno::NOENT) {
        return rename(from, old, to, new);
    }
    let depth = depth.checked_sub(1).ok_or(Errno::LOOP)?;
    let (source, target) = (tree::open_dir(from, old)?, tree::open_dir(to, new)?);
    for name in tree::names(&source)? {
        merge(&source, &name, &target, &name, depth)?;
    }
    Ok(unlinkat(from, old, AtFlags::REMOVEDIR)?)
}

/// Opens a folder of a job's account, which it makes if need be.
pub fn make_folder(parent: &File, name: &OsStr, mode: u32, owner: Option<(u32, u32)>) -> io::Result<File> {
    let dir = tree::enter(parent, name, mode)?;
    set_mode(&dir, mode | 0o700);
    tree::set_owner(&dir, owner)?;
    Ok(dir)
}

/// Moves a read-only folder too, which Linux lets pass to another parent only while it can be written.
pub fn rename(from: &File, old: &OsStr, to: &File, new: &OsStr) -> io::Result<()> {
    match renameat(from, old, to, new) {
        Err(Errno::ACCESS) => {
            let _writable = tree::open_dir_temporarily(from, old).map_err(|_| Errno::ACCESS)?;
            Ok(renameat(from, old, to, new)?)
        }
        moved => Ok(moved?),
    }
}

/// Gives the symbolic link at `path` another text, and changes no time.
pub fn relink(root: &File, path: &Path, text: &Path, owner: Option<(u32, u32)>) -> io::Result<()> {
    let mut parents = ParentDirCache::new(root);
    let (dir, name) = parents.parent_of(path)?;
    let (link, folder) = (ModeAndTime::of(&tree::pin(dir, name)?.metadata()?), dir.metadata()?.modified()?);
    unlinkat(dir, name, AtFlags::empty())?;
    symlinkat(text, dir, name)?;
    // The folder's owner could have put another account's file under that name meanwhile.
    let made = tree::pin(dir, name)?;
    if !made.metadata()?.is_symlink() {
        return Err(io::Error::other("it was replaced"));
    }
    tree::set_owner(&made, owner)?;
    link.apply_to_link(dir, name);
    let _ = dir.set_modified(folder);
    Ok(())
}
