//! Decides which of the files in a job's directory come home.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek};
use std::path::{Component, Path, PathBuf};

use common::limits::OUTPUTS;
use glob::{MatchOptions, Pattern};

use crate::inputs::manifest::normalized;
use crate::inputs::staged::{InputState, StagedInputs};
use crate::tree::{self, TreeNode};

/// `*` stays within one name, and matches a leading dot too.
const MATCH_OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// The files in one folder that go home as results.
#[derive(Default)]
pub struct ResultSelection {
    /// These paths go with all that they hold. None lies within another.
    pub paths: BTreeSet<PathBuf>,
    /// Input folders that come without the untouched inputs in them.
    pub folders: Vec<PathBuf>,
    /// Each symbolic link, selected or not, and its text.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// The `--output` patterns that matched nothing.
    pub unmatched: Vec<String>,
    pub too_deep: bool,
    /// Whether the folder will hold its untouched inputs and nothing else, once the results are moved out.
    pub leaves_only_inputs: bool,
}

impl ResultSelection {
    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && self.folders.is_empty()
    }

    /// Whether `path` lies in a selected folder. It is right only for the path that a walk has just reached.
    pub fn covers(&self, path: &Path) -> bool {
        self.paths.last().is_some_and(|chosen| path.starts_with(chosen))
    }

    pub fn record_link(&mut self, path: &Path, node: &TreeNode) {
        if let TreeNode::Link(text) = node {
            self.links.insert(path.into(), text.into());
        }
    }
}

/// What is wrong with a job's output patterns.
#[derive(Debug, thiserror::Error)]
pub enum BadOutputs {
    #[error("a job has at most {OUTPUTS} output patterns")]
    TooMany,
    #[error("the output pattern {0:?} is not within the job's directory")]
    Outside(String),
    #[error("the output pattern {pattern:?} is malformed ({fault})")]
    Malformed { pattern: String, fault: &'static str },
}

/// Checks a job's output patterns.
pub fn check_outputs(outputs: &[String]) -> Result<(), BadOutputs> {
    patterns(outputs).map(drop)
}

fn patterns(outputs: &[String]) -> Result<Vec<Pattern>, BadOutputs> {
    if outputs.len() > OUTPUTS {
        return Err(BadOutputs::TooMany);
    }
    let parse = |text: &String| {
        let path = normalized(text.as_ref());
        if text.is_empty() || !path.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(BadOutputs::Outside(text.clone()));
        }
        let whole = path.as_os_str().is_empty();
        Pattern::new(&if whole { "*".into() } else { path.to_string_lossy() })
            .map_err(|error| BadOutputs::Malformed { pattern: text.clone(), fault: error.msg })
    };
    outputs.iter().map(parse).collect()
}

/// Selects `targets` and what the `outputs` patterns match. If there are no patterns, or one matches nothing, it also
/// selects all that is new or changed.
pub fn select_results(
    work: &File,
    staged: &StagedInputs,
    outputs: &[String],
    targets: &BTreeSet<PathBuf>,
) -> io::Result<ResultSelection> {
    let selection = select_in_one_walk(work, staged, outputs, targets, outputs.is_empty())?;
    if selection.unmatched.is_empty() {
        return Ok(selection);
    }
    // A pattern that matches nothing is most likely a typing mistake, which must not cost the user the results.
    Seek::rewind(&mut &*work)?;
    select_in_one_walk(work, staged, outputs, targets, true)
}

fn select_in_one_walk(
    work: &File,
    staged: &StagedInputs,
    outputs: &[String],
    targets: &BTreeSet<PathBuf>,
    takes_changes: bool,
) -> io::Result<ResultSelection> {
    let patterns = patterns(outputs).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
    let mut selection = ResultSelection::default();
    let mut matched = vec![false; patterns.len()];
    let (mut untouched, mut unopened, mut has_other_files) = (0, 0, false);
    let mut stays = |dir: &File, name: &OsStr, path: &Path| {
        let stays = staged.is_untouched_file(dir, name, path)
            && !targets.contains(path)
            && !patterns.iter().any(|pattern| is_match(pattern, path));
        unopened += usize::from(stays);
        stays
    };
    let walked = tree::walk_except(work, &mut stays, &mut |path, found, node| {
        if tree::is_socket_or_pipe(found) {
            has_other_files = true;
            return Ok(());
        }
        selection.record_link(path, node);
        let mut is_named = targets.contains(path);
        for (pattern, matched) in patterns.iter().zip(&mut matched) {
            if is_match(pattern, path) {
                is_named = true;
                *matched = true;
            }
        }
        if selection.covers(path) {
            return Ok(());
        }
        let state = if is_named { InputState::Changed } else { staged.state(path, found, node)? };
        match state {
            InputState::Untouched => untouched += 1,
            InputState::Changed if is_named || takes_changes => {
                selection.paths.insert(path.into());
            }
            InputState::FolderChanged if takes_changes => selection.folders.push(path.into()),
            InputState::Changed | InputState::FolderChanged => has_other_files = true,
        }
        Ok(())
    })?;
    if takes_changes {
        let emptied = walked.empty_folders.into_iter().filter(|path| staged.has_entries_in(path));
        let emptied: Vec<_> =
            emptied.filter(|path| !path.ancestors().any(|path| selection.paths.contains(path))).collect();
        selection.folders.extend(emptied);
    }
    for (text, matched) in outputs.iter().zip(matched) {
        if !matched {
            selection.unmatched.push(text.clone());
        }
    }
    selection.too_deep = walked.too_deep;
    selection.leaves_only_inputs =
        !has_other_files && !walked.too_deep && untouched + unopened == staged.len();
    Ok(selection)
}

fn is_match(pattern: &Pattern, path: &Path) -> bool {
    let text = path.to_string_lossy();
    pattern.as_str() == text || pattern.matches_with(&text, MATCH_OPTIONS)
}
