//! Rebuilds the tracker from the spool when an agent starts.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use common::{Exit, Outcome, RunId};
use tokio::runtime::Handle;

use super::{BatchJobTracker, RunStage, TrackedRun, TrackerInput};
use crate::slurm::SlurmCluster;
use crate::slurm::spool::RunSpool;
use crate::{KeeperSnapshot, keeper};

impl BatchJobTracker {
    /// Returns a tracker for the runs that earlier agents left, and a snapshot of those runs for this agent.
    pub fn recover(
        slurm: Arc<SlurmCluster>,
        spool: RunSpool,
        replies: mpsc::Sender<TrackerInput>,
    ) -> io::Result<(Self, KeeperSnapshot)> {
        let (runs, snapshot) = read_runs(&spool)?;
        if runs.is_empty() {
            keeper::tidy(&spool.dirs, [].iter());
        }
        let now = Instant::now();
        let tracker = Self {
            batch_command: spool.install_batch_command(runs.is_empty())?,
            slurm,
            spool,
            runs,
            unsent: VecDeque::new(),
            to_cancel: BTreeSet::new(),
            is_submit_paused: false,
            launch_failures_left: 0,
            may_have_strays: true,
            is_calling: false,
            next_poll: now,
            next_submit: now,
            next_spool_scan: now,
            last_activity: now,
            events: Vec::new(),
            replies,
            runtime: Handle::current(),
        };
        Ok((tracker, snapshot))
    }
}

fn read_runs(spool: &RunSpool) -> io::Result<(BTreeMap<RunId, TrackedRun>, KeeperSnapshot)> {
    let mut snapshot = KeeperSnapshot { journal_id: spool.journal_id()?, ..KeeperSnapshot::default() };
    let mut runs = BTreeMap::new();
    // A listing can miss a file that is renamed meanwhile. That happens once to each, so a second listing has it.
    let mut all = spool.list()?;
    all.extend(spool.list()?.into_iter().filter(|(_, found)| found.launch_suffix.is_some()));
    for (name, found) in all {
        let Some(launch_suffix) = &found.launch_suffix else {
            spool.remove(&name, None);
            continue;
        };
        let id = spool.read_run_id(&name, launch_suffix)?;
        let stage = if let Some(at) = found.taken {
            snapshot.running.push((id, at));
            RunStage::Taken(at)
        } else if found.is_withdrawn() {
            snapshot.ended.push((id, Outcome::bare(Exit::Returned)));
            RunStage::Ended
        } else {
            snapshot.waiting.push(id);
            RunStage::Sent
        };
        runs.insert(id, TrackedRun { launch_suffix: found.launch_suffix, ..TrackedRun::new(stage) });
    }
    Ok((runs, snapshot))
}
