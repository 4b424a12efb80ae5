//! Turns what a run by hand has left into the results folder that the manual promises for it.
//!
//! Every difference that the comparison allows between the two is a rule here, and is in the manual.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use crate::folder_contents::{Entry, Kind, Listing};
use crate::output_patterns::Output;

/// The places of a run by hand, from its root.
pub const WORK: &str = "parent/work";
pub const HOME: &str = "home";
/// Each place whose files come home, and its name among the results. `TMPDIR` is not one.
const PLACES: [(&str, &str); 3] = [(WORK, ""), ("parent", "gridlb-parent"), (HOME, "gridlb-home")];

/// The files of a run by hand.
pub struct ByHand {
    pub root: PathBuf,
    pub before: Listing,
    pub after: Listing,
}

impl ByHand {
    /// What the command has made or changed in its directory, by the paths from there.
    pub fn written(&self) -> Vec<&Path> {
        self.within(WORK)
            .filter(|path| self.is_written(path))
            .map(|path| path.strip_prefix(WORK).unwrap())
            .collect()
    }

    pub fn results(&self, outputs: &[Output], has_failed: bool, umask: u32) -> Listing {
        let mut chosen = self.choose_in_work(if has_failed { &[] } else { outputs });
        chosen.extend(self.within("parent").filter(|path| !path.starts_with(WORK)));
        chosen.extend(self.within(HOME).filter(|path| !path.starts_with("home/.cache")));

        let mut results = Listing::new();
        for path in chosen {
            // Named pipes and sockets hold no data.
            if self.after[path].kind == Kind::Special {
                continue;
            }
            let (place, name) = place_of(path).unwrap();
            for path in path.ancestors().take_while(|path| *path != place) {
                results.insert(name_in_results(path).unwrap(), self.as_it_arrives(path));
            }
            // gridlb makes these folders itself.
            let made = Entry { mode: 0o777 & !umask, ..self.after[place].clone() };
            results.insert(name.into(), made.clone());
            results.insert(PathBuf::new(), made);
        }
        results
    }

    /// What the patterns match. Unless there are some and each matches, also all that was written.
    fn choose_in_work(&self, outputs: &[Output]) -> BTreeSet<&Path> {
        let (mut chosen, mut takes_all) = (BTreeSet::new(), outputs.is_empty());
        for output in outputs {
            let mut has_matched = false;
            for path in self.within(WORK).filter(|path| self.after[*path].kind != Kind::Special) {
                if output.matches(path.strip_prefix(WORK).unwrap()) {
                    chosen.extend(self.within(path).chain([path]));
                    has_matched = true;
                }
            }
            takes_all |= !has_matched;
        }
        if takes_all {
            chosen.extend(self.within(WORK).filter(|path| self.is_written(path)));
        }
        if !outputs.is_empty() {
            self.add_link_targets(&mut chosen);
        }
        chosen
    }

    fn add_link_targets<'a>(&'a self, chosen: &mut BTreeSet<&'a Path>) {
        let outside = self.after.keys().filter(|path| !path.starts_with(WORK)).map(PathBuf::as_path);
        let mut pending: Vec<&Path> = chosen.iter().copied().chain(outside).collect();
        while let Some(link) = pending.pop() {
            let Some(target) = self.target_of(link).filter(|target| target.starts_with(WORK)) else {
                continue;
            };
            for path in self.after.keys().filter(|path| path.starts_with(&target)) {
                if chosen.insert(path) {
                    pending.push(path);
                }
            }
        }
    }

    /// An input counts once it is written, touched, linked or given a mode, even if its bytes are the same.
    fn is_written(&self, path: &Path) -> bool {
        let (Some(old), new) = (self.before.get(path), &self.after[path]) else { return true };
        if old.kind != Kind::Folder || new.kind != Kind::Folder {
            return (old.inode, old.changed) != (new.inode, new.changed);
        }
        let had_entries = self.before.keys().any(|inner| inner.parent() == Some(path));
        old.mode != new.mode || had_entries && self.within(path).next().is_none()
    }

    fn as_it_arrives(&self, path: &Path) -> Entry {
        let mut entry = self.after[path].clone();
        match &mut entry.kind {
            // A file loses setuid and setgid.
            Kind::File { .. } => entry.mode &= 0o777,
            // A link to another of the task's files still leads there, wherever the two have been put.
            Kind::Link(text) => {
                if let Some(target) = self.target_of(path)
                    && let Some(new_target) = name_in_results(&target)
                    && (text.is_absolute() || place_of(&target) != place_of(path))
                {
                    *text = relative(name_in_results(path).unwrap().parent().unwrap(), &new_target);
                }
            }
            Kind::Folder | Kind::Special => {}
        }
        entry
    }

    /// What a link names, from the root. `None` if it is no link, or leads out of the root.
    fn target_of(&self, link: &Path) -> Option<PathBuf> {
        let Kind::Link(text) = &self.after[link].kind else { return None };
        let mut target = PathBuf::new();
        for part in self.root.join(link).parent()?.join(text).components() {
            if part == Component::ParentDir {
                target.pop();
            } else {
                target.push(part);
            }
        }
        target.strip_prefix(&self.root).ok().map(PathBuf::from)
    }

    /// All that lies below `folder` after the run.
    fn within(&self, folder: impl AsRef<Path>) -> impl Iterator<Item = &Path> {
        let paths = self.after.keys().map(PathBuf::as_path);
        paths.filter(move |path| path.starts_with(&folder) && *path != folder.as_ref())
    }
}

fn place_of(path: &Path) -> Option<(&'static Path, &'static str)> {
    let (place, name) = PLACES.into_iter().find(|(place, _)| path.starts_with(place))?;
    Some((Path::new(place), name))
}

fn name_in_results(path: &Path) -> Option<PathBuf> {
    let (place, name) = place_of(path)?;
    Some(Path::new(name).join(path.strip_prefix(place).ok()?))
}

fn relative(from: &Path, to: &Path) -> PathBuf {
    let common = from.iter().zip(to).take_while(|(one, other)| one == other).count();
    from.iter().skip(common).map(|_| "..".as_ref()).chain(to.iter().skip(common)).collect()
}
