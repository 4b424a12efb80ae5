//! The keeper's table of runs, and the file from which the next keeper rebuilds it.
//!
//! Appends are not synced. They outlive the keeper, but perhaps not the machine: so the file counts as
//! complete only within the boot that wrote it, or if it was closed with a sync.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Instant;

use common::{Outcome, RunId, WallTime};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::journal_erasure::{ErasureTimer, has_user_text};
use super::processes::ProcessIdentity;
use crate::KeeperSnapshot;
use crate::protocol::push_line;

/// How much the file may grow, beyond doubling, before it is written afresh.
const COMPACTION_SLACK_BYTES: u64 = 2 << 20;

/// What the journal knows of one run.
#[derive(Clone, Debug)]
pub(super) enum RunRecord {
    Live { since: WallTime, process: Option<ProcessIdentity> },
    Ended(Outcome),
}

/// One line of the journal's file.
#[derive(Serialize, Deserialize)]
pub(super) enum JournalLine<'a> {
    Opened {
        #[serde(rename = "lineage")]
        journal_id: Uuid,
        boot: Option<Uuid>,
    },
    Intent(RunId, WallTime),
    Spawned(RunId, ProcessIdentity),
    Ended(RunId, Cow<'a, Outcome>),
    Forgotten(RunId),
    Closed,
}

/// The runs that a keeper has begun and has not forgotten, in memory and in an append-only file.
pub(super) struct Journal {
    path: PathBuf,
    journal_id: Uuid,
    boot: Option<Uuid>,
    runs: BTreeMap<RunId, RunRecord>,
    /// The open file, or `None` while it lacks some of what is in `runs`.
    file: Option<File>,
    length: u64,
    /// Lines for the next write.
    unwritten: Vec<u8>,
    compact_at: u64,
    pub erasure: ErasureTimer,
}

impl Journal {
    /// Reads what the last keeper left, and writes nothing yet.
    pub fn load(path: PathBuf) -> io::Result<Self> {
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            other => other?,
        };
        let boot = crate::boot_id();
        let mut journal = Self {
            path,
            journal_id: Uuid::new_v4(),
            boot,
            runs: BTreeMap::new(),
            file: None,
            length: 0,
            unwritten: Vec::new(),
            compact_at: 0,
            erasure: ErasureTimer::default(),
        };
        let (mut previous, mut same_boot, mut closed, mut intact) = (None, false, false, true);
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            closed = false;
            match serde_json::from_slice(line) {
                Ok(JournalLine::Opened { journal_id, boot }) => {
                    previous = Some(journal_id);
                    same_boot = boot.is_some() && boot == journal.boot;
                }
                Ok(JournalLine::Closed) => closed = true,
                // After a reboot, the same id and start time can belong to anything.
                Ok(JournalLine::Spawned(..)) if !same_boot => {}
                Ok(line) => journal.apply(line),
                Err(_) => intact = false,
            }
        }
        if let Some(previous) = previous
            && intact
            && (same_boot || closed)
        {
            journal.journal_id = previous;
        }
        Ok(journal)
    }

    pub fn runs(&self) -> &BTreeMap<RunId, RunRecord> {
        &self.runs
    }

    pub fn snapshot(&self) -> KeeperSnapshot {
        let mut snapshot = KeeperSnapshot { journal_id: self.journal_id, ..KeeperSnapshot::default() };
        for (&run, state) in &self.runs {
            match state {
                RunRecord::Live { since, .. } => snapshot.running.push((run, *since)),
                RunRecord::Ended(outcome) => snapshot.ended.push((run, outcome.clone())),
            }
        }
        snapshot
    }

    /// Records that a run is about to start. It may start only if this succeeds, and otherwise stays unknown.
    pub fn intend(&mut self, run: RunId, since: WallTime) -> io::Result<()> {
        self.catch_up()?;
        push_line(&mut self.unwritten, &JournalLine::Intent(run, since))?;
        self.flush()?;
        self.apply(JournalLine::Intent(run, since));
        Ok(())
    }

    pub fn spawned(&mut self, run: RunId, process: ProcessIdentity) {
        self.record(JournalLine::Spawned(run, process));
    }

    pub fn ended(&mut self, run: RunId, outcome: Outcome) {
        self.record(JournalLine::Ended(run, Cow::Owned(outcome)));
    }

    pub fn forget(&mut self, run: RunId) {
        if matches!(self.runs.get(&run), Some(RunRecord::Ended(outcome)) if has_user_text(outcome)) {
            self.erasure.request(Instant::now());
        }
        self.record(JournalLine::Forgotten(run));
    }

    /// Writes the file afresh if it is behind or has grown too long.
    pub fn catch_up(&mut self) -> io::Result<()> {
        if self.file.is_none() || self.length > self.compact_at { self.rewrite(false) } else { Ok(()) }
    }

    /// Writes the file afresh if it is time to erase what forgotten runs printed.
    pub fn erase_if_due(&mut self, now: Instant) {
        if self.erasure.take_if_due(now) && self.rewrite(false).is_err() {
            self.erasure.request(now);
        }
    }

    pub fn is_behind(&self) -> bool {
        self.file.is_none()
    }

    /// Nothing may be recorded after this.
    pub fn close(&mut self) -> io::Result<()> {
        self.rewrite(true)
    }

    /// Records a fact, which cannot be refused: if the disk is full, it is kept in memory until there is room.
    fn record(&mut self, line: JournalLine) {
        let _ = push_line(&mut self.unwritten, &line);
        self.apply(line);
    }

    fn apply(&mut self, line: JournalLine) {
        match line {
            JournalLine::Intent(run, since) => {
                drop(self.runs.insert(run, RunRecord::Live { since, process: None }))
            }
            JournalLine::Spawned(run, spawned) => {
                if let Some(RunRecord::Live { process, .. }) = self.runs.get_mut(&run) {
                    *process = Some(spawned);
                }
            }
            JournalLine::Ended(run, outcome) => {
                drop(self.runs.insert(run, RunRecord::Ended(outcome.into_owned())))
            }
            JournalLine::Forgotten(run) => drop(self.runs.remove(&run)),
            JournalLine::Opened { .. } | JournalLine::Closed => {}
        }
    }

    /// Writes what has been recorded. If that fails, the file is behind.
    pub fn flush(&mut self) -> io::Result<()> {
        let bytes = std::mem::take(&mut self.unwritten);
        if bytes.is_empty() {
            return Ok(());
        }
        let file = self.file.take().ok_or(ErrorKind::NotConnected)?;
        // Half a line would make the next keeper distrust the file, and take a new journal id.
        file.write_all_at(&bytes, self.length).inspect_err(|_| drop(file.set_len(self.length)))?;
        self.length += bytes.len() as u64;
        self.file = Some(file);
        Ok(())
    }

    fn rewrite(&mut self, closed: bool) -> io::Result<()> {
        let mut bytes = Vec::new();
        push_line(&mut bytes, &JournalLine::Opened { journal_id: self.journal_id, boot: self.boot })?;
        for (&run, state) in &self.runs {
            match state {
                RunRecord::Ended(outcome) => {
                    push_line(&mut bytes, &JournalLine::Ended(run, Cow::Borrowed(outcome)))?
                }
                RunRecord::Live { since, process } => {
                    push_line(&mut bytes, &JournalLine::Intent(run, *since))?;
                    if let Some(process) = *process {
                        push_line(&mut bytes, &JournalLine::Spawned(run, process))?;
                    }
                }
            }
        }
        if closed {
            push_line(&mut bytes, &JournalLine::Closed)?;
        }
        // This is not `files::write_atomically`, because the file stays open for appends, and the table must know
        // whether a failure has left the old file in place.
        let draft = self.path.with_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all(&bytes)
            .and_then(|()| file.sync_all())
            .inspect_err(|_| drop(fs::remove_file(&draft)))?;
        self.file = None;
        self.unwritten = Vec::new();
        fs::rename(&draft, &self.path)?;
        // Otherwise a power cut could bring back a closed file that lacks the runs to come.
        File::open(self.path.with_file_name("."))?.sync_all()?;
        self.erasure = ErasureTimer::default();
        self.length = bytes.len() as u64;
        self.compact_at = 2 * self.length + COMPACTION_SLACK_BYTES;
        self.file = Some(file);
        Ok(())
    }
}
