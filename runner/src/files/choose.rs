//! Decides which of the files in a job's directory come home.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek};
use std::path::{Component, Path, PathBuf};

use common::limits::OUTPUTS;
use glob::{MatchOptions, Pattern};

use super::manifest::{invalid, plain};
use super::stock::{State, Stock};
use super::tree::{self, Node};

/// `*` stays within one name, and matches a leading dot too.
const MATCHING: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// What comes home from one folder.
#[derive(Default)]
pub(crate) struct Choice {
    /// These come with all that they hold. None lies within another.
    pub paths: BTreeSet<PathBuf>,
    /// Input folders that come without the untouched inputs in them.
    pub folders: Vec<PathBuf>,
    /// Each symbolic link, chosen or not, and its text.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// The `--output` patterns that matched nothing.
    pub unmatched: Vec<String>,
    pub too_deep: bool,
    /// Whether the inputs, untouched, are just what stays behind.
    pub leaves_stock: bool,
}

impl Choice {
    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && self.folders.is_empty()
    }

    /// Only for the path that a walk has just reached.
    pub fn covers(&self, path: &Path) -> bool {
        self.paths.last().is_some_and(|chosen| path.starts_with(chosen))
    }

    pub fn record_link(&mut self, path: &Path, node: &Node) {
        if let Node::Link(text) = node {
            self.links.insert(path.into(), text.into());
        }
    }
}

/// Says what is wrong with a job's `--output` patterns.
pub fn check_outputs(outputs: &[String]) -> io::Result<()> {
    patterns(outputs).map(drop)
}

fn patterns(outputs: &[String]) -> io::Result<Vec<Pattern>> {
    if outputs.len() > OUTPUTS {
        return Err(invalid(format!(
            "a job has at most {OUTPUTS} --output paths: name a folder or a pattern"
        )));
    }
    let parse = |text: &String| {
        let refuse = |why: String| invalid(format!("--output {text:?} {why}"));
        let path = plain(text.as_ref());
        if text.is_empty() || !path.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(refuse("is not within the job's directory: give a relative path without ..".into()));
        }
        let whole = path.as_os_str().is_empty();
        Pattern::new(&if whole { "*".into() } else { path.to_string_lossy() }).map_err(|error| {
            refuse(format!("is a bad pattern ({}): use *, ?, [a-z] and **/, or [[] for a bracket", error.msg))
        })
    };
    outputs.iter().map(parse).collect()
}

/// What `outputs` match, and `targets`. Unless there are patterns and each matches, also all that is new or changed.
pub(crate) fn choose(
    work: &File,
    stock: &Stock,
    outputs: &[String],
    targets: &BTreeSet<PathBuf>,
) -> io::Result<Choice> {
    let choice = select(work, stock, outputs, targets, outputs.is_empty())?;
    if choice.unmatched.is_empty() {
        return Ok(choice);
    }
    // It is most likely a typing mistake, which must not cost the work.
    Seek::rewind(&mut &*work)?;
    select(work, stock, outputs, targets, true)
}

fn select(
    work: &File,
    stock: &Stock,
    outputs: &[String],
    targets: &BTreeSet<PathBuf>,
    takes_changes: bool,
) -> io::Result<Choice> {
    let (patterns, mut choice) = (patterns(outputs)?, Choice::default());
    let mut matched = vec![false; patterns.len()];
    let (mut untouched, mut unopened, mut has_litter) = (0, 0, false);
    let mut stays = |dir: &File, name: &OsStr, path: &Path| {
        let stays = stock.is_untouched_file(dir, name, path)
            && !targets.contains(path)
            && !patterns.iter().any(|pattern| is_match(pattern, path));
        unopened += usize::from(stays);
        stays
    };
    let walked = tree::walk_except(work, &mut stays, &mut |path, found, node| {
        if tree::is_leftover(found) {
            has_litter = true;
            return Ok(());
        }
        choice.record_link(path, node);
        let mut is_named = targets.contains(path);
        for (pattern, matched) in patterns.iter().zip(&mut matched) {
            if is_match(pattern, path) {
                (is_named, *matched) = (true, true);
            }
        }
        if choice.covers(path) {
            return Ok(());
        }
        let state = if is_named { State::Changed } else { stock.state(path, found, node)? };
        match state {
            State::Untouched => untouched += 1,
            State::Changed if is_named || takes_changes => _ = choice.paths.insert(path.into()),
            State::FolderChanged if takes_changes => choice.folders.push(path.into()),
            State::Changed | State::FolderChanged => has_litter = true,
        }
        Ok(())
    })?;
    if takes_changes {
        let emptied = walked.empty_folders.into_iter().filter(|path| stock.has_entries_in(path));
        let emptied: Vec<_> =
            emptied.filter(|path| !path.ancestors().any(|path| choice.paths.contains(path))).collect();
        choice.folders.extend(emptied);
    }
    for (text, matched) in outputs.iter().zip(matched) {
        if !matched {
            choice.unmatched.push(text.clone());
        }
    }
    choice.too_deep = walked.too_deep;
    choice.leaves_stock = !has_litter && !walked.too_deep && untouched + unopened == stock.len();
    Ok(choice)
}

fn is_match(pattern: &Pattern, path: &Path) -> bool {
    let text = path.to_string_lossy();
    pattern.as_str() == text || pattern.matches_with(&text, MATCHING)
}
