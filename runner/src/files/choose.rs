//! Decides which of the files in a job's directory come home, and moves them out of it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Component, Path, PathBuf};

use common::limits::OUTPUTS;
use glob::{MatchOptions, Pattern};

use super::links::{self, Links};
use super::manifest::{invalid, plain};
use super::stock::{State, Stock};
use super::tree::{self, Node, Trail, Walked};

/// `*` stays within one name, and matches a leading dot too.
const MATCHING: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

pub(crate) struct Choice {
    /// None lies within another.
    pub paths: Vec<PathBuf>,
    /// Lines for the job's standard error.
    pub notes: Vec<String>,
    pub too_deep: bool,
    /// Whether the inputs, untouched, are just what stays behind.
    pub leaves_stock: bool,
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

/// What `outputs` match and what the links among that lead to, or without any, all that is new or changed.
pub(crate) fn choose(work: &File, stock: &Stock, outputs: &[String]) -> io::Result<Choice> {
    let (mut choice, links) = select(work, stock, outputs, &BTreeSet::new())?;
    if !outputs.is_empty() && choice.paths.is_empty() {
        // Most likely a typing mistake, which must not cost the work.
        Seek::rewind(&mut &*work)?;
        let (all, _) = select(work, stock, &[], &BTreeSet::new())?;
        choice.notes.extend((!all.paths.is_empty()).then(|| "so all that the job created comes home".into()));
        return Ok(Choice { notes: choice.notes, ..all });
    }
    if !outputs.is_empty() && !links.is_empty() {
        let (targets, notes) = links::targets(&links, &choice.paths, &fs::read_link(tree::path_of(work))?);
        if !targets.is_empty() {
            // The first walk has read the directory to its end.
            Seek::rewind(&mut &*work)?;
            (choice, _) = select(work, stock, outputs, &targets)?;
        }
        choice.notes.extend(notes);
    }
    Ok(choice)
}

fn select(
    work: &File,
    stock: &Stock,
    outputs: &[String],
    targets: &BTreeSet<PathBuf>,
) -> io::Result<(Choice, Links)> {
    let (patterns, mut links) = (patterns(outputs)?, Links::new());
    let (mut paths, mut matched) = (Vec::<PathBuf>::new(), vec![false; patterns.len()]);
    let (mut untouched, mut litter) = (0, false);
    let (is_match, mut unopened) =
        (|pattern: &Pattern, text: &str| pattern.as_str() == text || pattern.matches_with(text, MATCHING), 0);
    let mut stays = |dir: &File, name: &OsStr, path: &Path| {
        let stays = stock.is_untouched_file(dir, name, path)
            && !targets.contains(path)
            && !patterns.iter().any(|pattern| is_match(pattern, &path.to_string_lossy()));
        unopened += usize::from(stays);
        stays
    };
    let Walked { too_deep } = tree::walk_except(work, &mut stays, &mut |path, found, node| {
        let (text, can_travel) = (path.to_string_lossy(), !matches!(node, Node::Other));
        let mut named = can_travel && targets.contains(path);
        if let Node::Link(target) = node {
            links.insert(path.into(), target.into());
        }
        for (pattern, matched) in patterns.iter().zip(&mut matched).filter(|_| can_travel) {
            if is_match(pattern, &text) {
                (named, *matched) = (true, true);
            }
        }
        if paths.last().is_some_and(|chosen| path.starts_with(chosen)) {
            return Ok(());
        }
        match if named { State::Changed } else { stock.state(path, found, node)? } {
            State::Untouched => untouched += 1,
            State::Changed if named || patterns.is_empty() && can_travel => paths.push(path.into()),
            State::Changed | State::Handled => litter = true,
        }
        Ok(())
    })?;
    let idle = outputs.iter().zip(matched).filter(|(_, matched)| !matched);
    let notes = idle.map(|(text, _)| format!("--output {text:?} matched nothing")).collect();
    let leaves_stock = !litter && !too_deep && untouched + unopened == stock.len();
    Ok((Choice { paths, notes, too_deep, leaves_stock }, links))
}

/// Moves each path to the same place under `to`.
pub(crate) fn move_out(
    paths: &[PathBuf],
    from: &File,
    to: &File,
    owner: Option<(u32, u32)>,
) -> io::Result<()> {
    let mut from = Trail::new(from, tree::open_child);
    let mut to = Trail::new(to, |dir, name| {
        let made = tree::enter(dir, name, 0o755)?;
        tree::give(&made, owner).map(|()| made)
    });
    paths.iter().try_for_each(|path| {
        let ((old, name), (new, _)) = (from.parent_of(path)?, to.parent_of(path)?);
        Ok(rustix::fs::renameat(old, name, new, name)?)
    })
}
