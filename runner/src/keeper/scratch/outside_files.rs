//! Decides which of the files that a job left outside its directory come home.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use files::ResultSelection;
use files::tree::{self, TreeNode};

/// What programs leave in any home directory, and can make again. `docs/reference/task-files.md` lists these.
const CACHES: [&str; 13] = [
    ".cache",
    ".conda/environments.txt",
    ".cupy",
    ".fontconfig",
    ".java",
    ".keras/keras.json",
    ".matplotlib",
    ".npm",
    ".nv",
    ".parallel",
    ".python_history",
    ".triton",
    ".wget-hsts",
];

/// Selects all in a job's `HOME` but hidden folders that hold only caches. The `targets` of links never count as
/// caches.
pub(super) fn select_in_home(home: &File, targets: &BTreeSet<PathBuf>) -> io::Result<ResultSelection> {
    let mut selection = ResultSelection::default();
    tree::walk(home, &mut |path, found, node| {
        selection.record_link(path, node);
        if tree::is_socket_or_pipe(found) || selection.covers(path) {
            return Ok(());
        }
        let top = Path::new(path.iter().next().unwrap_or_default());
        let is_hidden = top.as_os_str().as_encoded_bytes().starts_with(b".");
        // The walk does not show what the deepest folders hold.
        let holds_data = !matches!(node, TreeNode::Dir(_)) || path.iter().count() == tree::MAX_DEPTH;
        if !is_hidden || holds_data && !CACHES.iter().any(|cache| path.starts_with(cache)) {
            selection.paths.retain(|selected| !selected.starts_with(top));
            selection.paths.insert(top.into());
        } else if targets.contains(path) {
            selection.paths.insert(path.into());
        }
        Ok(())
    })?;
    Ok(selection)
}

/// Selects all in `dir` but the folders that `is_own` accepts.
pub(super) fn select_except(dir: &File, is_own: impl Fn(&Path) -> bool) -> io::Result<ResultSelection> {
    let mut selection = ResultSelection::default();
    let mut skip = |dir: &File, name: &_, path: &Path| {
        is_own(path)
            && tree::pin(dir, name).and_then(|pinned| pinned.metadata()).is_ok_and(|found| found.is_dir())
    };
    tree::walk_except(dir, &mut skip, &mut |path, found, node| {
        selection.record_link(path, node);
        if !tree::is_socket_or_pipe(found) && !selection.covers(path) {
            selection.paths.insert(path.into());
        }
        Ok(())
    })?;
    Ok(selection)
}
