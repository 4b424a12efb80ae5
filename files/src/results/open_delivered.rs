//! Opens results that have come home. Others may since have put links among them, or in their place.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::CWD;
use rustix::io::Errno;

use super::symlinks::MAX_LINK_HOPS;
use crate::tree;

/// Opens a folder that is no link. On the way to it, no link is followed that a guest could have made in one of
/// the `shared` directories, or another user in one like `/tmp`.
pub fn open_results(dir: &Path, shared: &[PathBuf]) -> io::Result<File> {
    let (way, name) = dir.parent().zip(dir.file_name()).ok_or(Errno::INVAL)?;
    let check_link = |holder: &File, link: &File| {
        let (place, maker) = (fs::read_link(tree::path_of(holder))?, link.metadata()?.uid());
        let is_foreign = maker != 0 && maker != rustix::process::geteuid().as_raw();
        if shared.iter().any(|dir| place.starts_with(dir))
            || is_foreign && holder.metadata()?.mode() & 0o002 != 0
        {
            return Err(io::Error::other(format!(
                "the way to it has a link in {place:?}, where others can write"
            )));
        }
        Ok(())
    };
    let root = tree::pin(CWD, "/".as_ref())?;
    tree::open_dir(
        PathResolver { open_dirs: vec![root], is_confined: false, hops: 0, check_link }.open_path(way)?,
        name,
    )
}

/// Opens a plain file below `results`. Every failure is the same, or it would tell which paths exist outside.
pub fn open_result(results: File, path: &Path) -> io::Result<File> {
    let check_link = |_: &File, _: &File| Ok(());
    let found = PathResolver { open_dirs: vec![results], is_confined: true, hops: 0, check_link }
        .open_path(path)
        .ok();
    let file = found.filter(|pinned| pinned.metadata().is_ok_and(|found| found.is_file()));
    let pinned = file.ok_or(ErrorKind::NotFound)?;
    File::open(tree::path_of(&pinned))
}

/// Resolves a path one name at a time, so that nothing can change between a check and an open.
struct PathResolver<F> {
    /// The open directories from the start down to the current one.
    open_dirs: Vec<File>,
    /// Whether the path must stay below the start, which is then not the file system's root.
    is_confined: bool,
    hops: usize,
    /// Approves each link. It is given the directory that holds the link, and then the link.
    check_link: F,
}

impl<F: Fn(&File, &File) -> io::Result<()>> PathResolver<F> {
    fn open_path(mut self, path: &Path) -> io::Result<File> {
        self.follow(path)?;
        Ok(self.open_dirs.pop().ok_or(Errno::NOENT)?)
    }

    fn follow(&mut self, path: &Path) -> io::Result<()> {
        for part in path.components() {
            match part {
                Component::ParentDir if self.open_dirs.len() > 1 => drop(self.open_dirs.pop()),
                Component::ParentDir | Component::RootDir if self.is_confined => {
                    return Err(Errno::XDEV.into());
                }
                Component::RootDir => self.open_dirs.truncate(1),
                Component::Normal(name) => {
                    let holder = self.open_dirs.last().ok_or(Errno::NOENT)?;
                    let pinned = tree::pin(holder, name)?;
                    if !pinned.metadata()?.is_symlink() {
                        self.open_dirs.push(pinned);
                    } else if self.hops == MAX_LINK_HOPS {
                        return Err(Errno::LOOP.into());
                    } else {
                        (self.check_link)(holder, &pinned)?;
                        self.hops += 1;
                        self.follow(tree::read_link(&pinned)?.as_ref())?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}
