//! Works out where chosen links lead from their text alone, so that none is ever followed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

/// As many links in a row as the kernel follows.
pub(super) const HOPS: usize = 40;
const NOTES: usize = 10;

/// Each link in a job's directory, and its text.
pub(super) type Links = BTreeMap<PathBuf, PathBuf>;

/// What else must come home for the links within `chosen` to lead somewhere, and notes on those that
/// will not. `root` is the directory's absolute path.
pub(super) fn targets(links: &Links, chosen: &[PathBuf], root: &Path) -> (BTreeSet<PathBuf>, Vec<String>) {
    let (mut targets, mut seen, mut notes) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    let mut pending = chosen.to_vec();
    while let Some(path) = pending.pop() {
        let within = links.range(path.clone()..).take_while(|(link, _)| link.starts_with(&path));
        for (link, text) in within.filter(|(link, _)| seen.insert(*link)) {
            let mut passed = Vec::new();
            let end = resolve(links, root, PathBuf::new(), link, &mut passed);
            let fault = match end {
                None => Some("is not within the job's directory: copy it in instead"),
                Some(_) if text.is_absolute() => {
                    Some("comes home under another path: make the link relative")
                }
                Some(_) => None,
            };
            if let Some(fault) = fault.filter(|_| notes.len() < NOTES) {
                notes.push(format!("{link:?} is a link to {text:?}, which {fault}"));
            }
            // A link to the directory itself does not ask for all that is in it.
            let needed = passed.into_iter().chain(end).filter(|path| path != link && path != Path::new(""));
            pending.extend(needed.filter(|path| targets.insert(path.clone())));
        }
    }
    (targets, notes)
}

/// Where `path` leads from the folder `at`, unless it leaves the directory or goes in circles.
fn resolve(
    links: &Links,
    root: &Path,
    mut at: PathBuf,
    path: &Path,
    passed: &mut Vec<PathBuf>,
) -> Option<PathBuf> {
    if path.is_absolute() {
        return resolve(links, root, PathBuf::new(), path.strip_prefix(root).ok()?, passed);
    }
    for part in path.components() {
        match part {
            Component::Normal(name) => at.push(name),
            Component::ParentDir if !at.pop() => return None,
            _ => continue,
        }
        if let Some(text) = links.get(&at) {
            if passed.len() == HOPS {
                return None;
            }
            passed.push(at.clone());
            at.pop();
            at = resolve(links, root, at, text, passed)?;
        }
    }
    Some(at)
}
