//! Decides when to rewrite the journal in order to erase what forgotten runs printed.
//!
//! That costs two syncs, so it waits for a pause, and one rewrite serves many runs.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use common::{Exit, Outcome, Output};

use super::journal::JournalLine;
use crate::KeeperDirs;

/// The rewrite comes once no such run has been forgotten for this long, and at most [`MAX_DELAY`] after the first.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
const MAX_DELAY: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The times of the first and the last request for erasure since the journal was rewritten.
#[derive(Default)]
pub(super) struct ErasureTimer(Option<(Instant, Instant)>);

impl ErasureTimer {
    pub fn request(&mut self, now: Instant) {
        self.0.get_or_insert((now, now)).1 = now;
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.map(|(first, last)| (first + MAX_DELAY).min(last + QUIET_PERIOD))
    }

    pub fn take_if_due(&mut self, now: Instant) -> bool {
        let is_due = self.deadline().is_some_and(|at| now >= at);
        if is_due {
            self.0 = None;
        }
        is_due
    }
}

/// Whether an outcome holds any of the user's text.
pub(super) fn has_user_text(outcome: &Outcome) -> bool {
    let has_output = matches!(outcome.output, Output::Inline { .. }) && outcome.output != Output::default();
    has_output || !outcome.notes.is_empty() || matches!(outcome.exit, Exit::NotStarted(_))
}

/// Blocks until the site's keepers have erased the runs that they have forgotten so far, or until they should have.
pub fn await_erasure(dirs: &KeeperDirs) {
    let deadline = Instant::now() + MAX_DELAY + QUIET_PERIOD;
    for path in dirs.journals() {
        let Ok(journal) = File::open(&path) else { continue };
        if !holds_forgotten(&journal) {
            continue;
        }
        // A rewrite puts another file in this one's place.
        let inode = journal.metadata().ok().map(|file| file.ino());
        while path.metadata().is_ok_and(|file| Some(file.ino()) == inode) && Instant::now() < deadline {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

fn holds_forgotten(journal: &File) -> bool {
    let mut private = BTreeSet::new();
    for line in BufReader::new(journal).lines().map_while(Result::ok) {
        match serde_json::from_str(&line) {
            Ok(JournalLine::Ended(run, outcome)) if has_user_text(&outcome) => {
                private.insert(run);
            }
            Ok(JournalLine::Forgotten(run)) if private.contains(&run) => return true,
            _ => {}
        }
    }
    false
}
