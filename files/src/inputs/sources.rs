//! Finds and opens the files that a user names as inputs. This runs with the user's rights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use common::cause::InputFault;

use super::manifest::{clash, invalid, normalized, stays_inside};
use crate::results::deliver::STAGING;
use crate::tree::{self, TreeNode};

/// A file or folder, and its path in the job's directory.
pub struct InputSource {
    pub path: PathBuf,
    pub name: PathBuf,
}

/// The files and folders to read.
#[derive(Clone, Copy)]
pub struct InputSelection<'a> {
    pub sources: &'a [InputSource],
    /// Whether to leave out a folder that lies within a source. It is asked with and without the links in its path.
    pub leaves_out: &'a (dyn Fn(&Path) -> bool + Sync),
}

/// Gives `found` each directory, file and link, until it fails.
pub(super) fn find(
    InputSelection { sources, leaves_out }: InputSelection<'_>,
    state: &Path,
    found: &mut dyn FnMut(InputSource, TreeNode) -> io::Result<()>,
) -> io::Result<()> {
    let mut named = BTreeMap::new();
    for InputSource { path, name } in sources {
        if named.insert(normalized(name), path).is_some_and(|other| other != path) {
            return Err(clash(name));
        }
    }
    let mut search = InputSearch { named: &named, state: identity(&state.metadata()?), leaves_out, found };
    for (name, &path) in &named {
        let pinned = follow(path, state).map_err(|error| unreadable(path, error))?;
        search.visit(&pinned, path, name, 0)?;
    }
    // The folders on the way to an input that keeps its path, such as `data` for `data/a.csv`, keep their modes.
    let mut seen = BTreeSet::new();
    for (name, path) in &named {
        for (name, path) in name.ancestors().zip(path.ancestors()).skip(1) {
            if name == Path::new("") || name.file_name() != path.file_name() || !seen.insert(name) {
                break;
            }
            if let Ok(dir) = File::open(path) {
                (search.found)(InputSource { path: path.into(), name: name.into() }, TreeNode::Dir(dir))?;
            }
        }
    }
    Ok(())
}

/// One walk through the files and folders that a user has named.
struct InputSearch<'a> {
    named: &'a BTreeMap<PathBuf, &'a PathBuf>,
    state: (u64, u64),
    leaves_out: &'a dyn Fn(&Path) -> bool,
    found: &'a mut dyn FnMut(InputSource, TreeNode) -> io::Result<()>,
}

impl InputSearch<'_> {
    /// `depth` counts from the input that the user named.
    fn visit(&mut self, pinned: &File, path: &Path, name: &Path, depth: usize) -> io::Result<()> {
        let failed = |error| unreadable(path, error);
        let refuse = |why: &str| Err(invalid(format!("the input {} {why}", path.display())));
        let source = || InputSource { path: path.into(), name: name.into() };
        let open = || File::open(tree::path_of(pinned)).map_err(failed);
        let metadata = pinned.metadata().map_err(failed)?;
        if metadata.is_file() {
            (self.found)(source(), TreeNode::File(open()?))
        } else if metadata.is_symlink() {
            // To follow it would let whoever made the folder, such as another site, pick any of the user's files.
            let target = tree::read_link(pinned).map_err(failed)?;
            match self.named.get(name) {
                Some(&named) if named == path => Ok(()),
                _ if stays_inside(target.as_ref(), depth) => (self.found)(source(), TreeNode::Link(target)),
                _ => {
                    let fault =
                        InputFault::OuterLink { input: path.into(), target: format!("{target:?}").into() };
                    Err(io::Error::new(ErrorKind::InvalidData, fault))
                }
            }
        } else if !metadata.is_dir() {
            refuse("is a pipe, a socket or a device: put its data in a plain file, or leave it out")
        } else if identity(&metadata) == self.state || depth > 0 && self.is_left_out(pinned, path) {
            Ok(())
        } else if depth > tree::MAX_DEPTH {
            refuse(&format!("is over {} folders deep: move it up", tree::MAX_DEPTH))
        } else {
            let mut names = tree::names(&open()?).map_err(failed)?;
            names.retain(|name| !name.as_encoded_bytes().starts_with(STAGING.as_bytes()));
            (self.found)(source(), TreeNode::Dir(open()?))?;
            names.iter().try_for_each(|child| {
                let path = path.join(child);
                let pinned = tree::pin(pinned, child).map_err(|error| unreadable(&path, error))?;
                self.visit(&pinned, &path, &name.join(child), depth + 1)
            })
        }
    }

    fn is_left_out(&self, pinned: &File, path: &Path) -> bool {
        (self.leaves_out)(path)
            || fs::read_link(tree::path_of(pinned)).is_ok_and(|real| real != path && (self.leaves_out)(&real))
    }
}

/// Pins the file that `path` leads to, unless it is part of the site's state or of `/proc`.
pub(super) fn follow(path: &Path, state: &Path) -> io::Result<File> {
    let pinned = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let real = fs::read_link(tree::path_of(&pinned))?;
    // Results that could not be written in their place are the user's own.
    if real.starts_with(state) && !real.starts_with(state.join("results")) {
        return Err(io::Error::other("it is part of this site's state"));
    }
    // `/proc/self` is the agent here, and leads to whatever it has open.
    if real.starts_with("/proc") || identity(&real.metadata()?) != identity(&pinned.metadata()?) {
        return Err(ErrorKind::PermissionDenied.into());
    }
    Ok(pinned)
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

fn unreadable(path: &Path, error: io::Error) -> io::Error {
    let advice = match error.kind() {
        ErrorKind::NotFound => "check the path",
        ErrorKind::PermissionDenied => "make it readable, or leave it out",
        _ => "leave it out",
    };
    invalid(format!("cannot read the input {}: {error}: {advice}", path.display()))
}
