//! Starts runs as Slurm's batch jobs.
//!
//! Each batch job is this program again, which supervises its one run as a keeper would (`compute_node`). The agent
//! and the nodes share only files in the state directory (`spool`), and those alone decide whether a run starts. So no
//! lost reply, requeue or outage can start one twice. The `tracker` submits, and asks Slurm about all runs at once.

mod cluster_load;
mod commands;
mod compute_node;
mod exit_cause;
mod job_request;
mod partition;
mod script_task;
mod spool;
mod tracker;

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use common::RunId;
pub(crate) use compute_node::node_main;
pub use partition::Partition;
pub use script_task::SlurmScriptTask;
pub use slurm_dialect::replies::errors::SlurmError;
use spool::RunSpool;
use tracker::{BatchJobTracker, TrackerInput};

use crate::{Backend, KeeperDirs, KeeperEvent, KeeperSnapshot, Launch};

/// How the site's owner wants jobs to be submitted.
#[derive(Clone, Debug)]
pub struct SlurmOptions {
    /// The partition to submit to. `None` means the cluster's default.
    pub partition: Option<String>,
    pub account: Option<String>,
    /// The time limit for a job that has none. `None` means the longest that the partition allows.
    pub time: Option<Duration>,
    /// Further options for every `sbatch`.
    pub options: Vec<String>,
    /// The least time between two calls to `squeue`.
    pub poll: Duration,
}

/// One partition of a cluster, and how to submit to it.
#[derive(Debug)]
pub struct SlurmCluster {
    pub options: SlurmOptions,
    pub partition: Partition,
}

/// The [`Backend`] of a Slurm site. Jobs go on when it is dropped.
pub struct SlurmBackend {
    // The channel is unbounded, but the scheduler sends a bounded number of orders for each run that it holds.
    orders: mpsc::Sender<TrackerInput>,
    events: tokio::sync::mpsc::UnboundedReceiver<Vec<KeeperEvent>>,
}

/// Whether this state directory is a Slurm site's.
pub fn is_used(dirs: &KeeperDirs) -> bool {
    dirs.slurm().exists()
}

impl SlurmCluster {
    /// Asks the cluster what it has. In an outage, the answer that was saved at the last start is used.
    pub async fn find(dirs: &KeeperDirs, options: SlurmOptions) -> Result<Self, SlurmError> {
        let wanted = options.partition.as_deref();
        let saved = Partition::load(dirs).filter(|saved| wanted.is_none_or(|name| name == saved.name));
        let has_run_before = saved.is_some();
        let partition = match (Partition::find(wanted).await, saved) {
            (Err(SlurmError::Unreachable(_) | SlurmError::OutcomeUnknown(_)), Some(partition)) => {
                return Ok(Self { options, partition });
            }
            (found, _) => found?,
        };
        let cluster = Self { options, partition };
        // A trial submit shows a wrong account or option at once. A site that has run before waits out any
        // failure that an outage or maintenance could explain.
        if let Err(error) = cluster.predict_wait().await
            && (!has_run_before || matches!(error, SlurmError::Refused(_)) && cluster.has_idle_core().await)
        {
            return Err(error);
        }
        cluster
            .partition
            .save(dirs)
            .map_err(|error| SlurmError::Refused(format!("cannot write to the state directory: {error}")))?;
        Ok(cluster)
    }

    /// Adopts the runs of earlier agents, and starts the tracker. It blocks, and must be called within a runtime.
    pub fn connect(self: Arc<Self>, dirs: KeeperDirs) -> io::Result<(SlurmBackend, KeeperSnapshot)> {
        let (orders, inbox) = mpsc::channel();
        let (outbox, events) = tokio::sync::mpsc::unbounded_channel();
        let (tracker, snapshot) = BatchJobTracker::recover(self, RunSpool::new(dirs), orders.clone())?;
        std::thread::Builder::new().name("slurm".into()).spawn(move || tracker.run(&inbox, &outbox))?;
        Ok((SlurmBackend { orders, events }, snapshot))
    }
}

impl Backend for SlurmBackend {
    fn start(&mut self, launch: Launch) {
        let _ = self.orders.send(TrackerInput::Start(launch.into()));
    }

    fn cancel(&mut self, run: RunId) {
        let _ = self.orders.send(TrackerInput::Cancel(run));
    }

    fn withdraw(&mut self, run: RunId) {
        let _ = self.orders.send(TrackerInput::Withdraw(run));
    }

    /// Only Slurm's admins can suspend a job, so the scheduler suspends nothing at a cluster.
    fn suspend(&mut self, _: RunId, _: bool) {}

    fn forget(&mut self, run: RunId) {
        let _ = self.orders.send(TrackerInput::Forget(run));
    }

    async fn next_events(&mut self) -> Option<Vec<KeeperEvent>> {
        self.events.recv().await
    }
}
