//! Works out where links lead from their text alone, so that none is ever followed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

/// The most links in a row that the kernel follows.
pub(super) const MAX_LINK_HOPS: usize = 40;

/// The symbolic links in one tree. All paths but `roots` are relative to its top.
pub struct SymlinkMap<'a> {
    /// Each link, and its text.
    pub texts: BTreeMap<PathBuf, PathBuf>,
    /// The absolute paths by which the tree is known.
    pub roots: [&'a Path; 2],
}

impl SymlinkMap<'_> {
    /// The links that are, or lie below, `path`.
    pub fn within(&self, path: &Path) -> impl Iterator<Item = (&PathBuf, &PathBuf)> {
        self.texts.range(path.to_owned()..).take_while(move |(link, _)| link.starts_with(path))
    }

    /// All that the links within `selected` need in order to lead somewhere, and what the links within that need.
    pub fn targets(&self, mut chosen: Vec<PathBuf>) -> BTreeSet<PathBuf> {
        let (mut targets, mut seen) = (BTreeSet::new(), BTreeSet::new());
        while let Some(path) = chosen.pop() {
            for (link, _) in self.within(&path) {
                if !seen.insert(link.clone()) {
                    continue;
                }
                let mut passed = Vec::new();
                let end = self.resolve(PathBuf::new(), link, &mut passed);
                for needed in passed.into_iter().chain(end) {
                    if needed != *link && targets.insert(needed.clone()) {
                        chosen.push(needed);
                    }
                }
            }
        }
        targets
    }

    /// What the link's own text names, which may be another link. `None` if that lies outside the tree.
    pub fn named_by(&self, link: &Path, text: &Path) -> Option<PathBuf> {
        let from = link.parent()?.to_owned();
        let through_links = match text.parent().zip(text.file_name()) {
            Some((way, name)) => self.resolve(from.clone(), way, &mut Vec::new()).map(|dir| dir.join(name)),
            None => self.resolve(from.clone(), text, &mut Vec::new()),
        };
        // A path may enter the tree, and leave it again by another link.
        through_links
            .or_else(|| SymlinkMap { texts: BTreeMap::new(), ..*self }.resolve(from, text, &mut Vec::new()))
    }

    /// Where `path` leads from the folder `at`, unless it leaves the tree or goes in circles.
    fn resolve(&self, mut at: PathBuf, path: &Path, passed: &mut Vec<PathBuf>) -> Option<PathBuf> {
        if path.is_absolute() {
            let inside = self.roots.iter().find_map(|root| path.strip_prefix(root).ok())?;
            return self.resolve(PathBuf::new(), inside, passed);
        }
        for part in path.components() {
            match part {
                Component::Normal(name) => at.push(name),
                Component::ParentDir if !at.pop() => return None,
                _ => continue,
            }
            if let Some(text) = self.texts.get(&at) {
                if passed.len() == MAX_LINK_HOPS {
                    return None;
                }
                passed.push(at.clone());
                at.pop();
                at = self.resolve(at, text, passed)?;
            }
        }
        Some(at)
    }
}

/// The text of a link at `link` that leads to `target`. Both are relative to the same folder.
pub fn relative_text(link: &Path, target: &Path) -> PathBuf {
    let from = link.parent().unwrap_or(link);
    let shared = from.iter().zip(target).take_while(|(ours, theirs)| ours == theirs).count();
    let climbs = from.iter().skip(shared).map(|_| "..".as_ref());
    let text: PathBuf = climbs.chain(target.iter().skip(shared)).collect();
    if text == Path::new("") { ".".into() } else { text }
}

/// Whether a link `depth` names below a folder leads where it does wherever that folder is moved.
pub fn is_portable(text: &Path, mut depth: usize) -> bool {
    for part in text.components() {
        match part {
            Component::Normal(_) => depth += 1,
            Component::CurDir => {}
            Component::ParentDir if depth > 1 => depth -= 1,
            _ => return false,
        }
    }
    true
}
