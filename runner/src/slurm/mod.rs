//! Runs as Slurm's batch jobs.
//!
//! Each job is this program again, on the compute node (`node`), which keeps the one run as a keeper would. Agent
//! and node share only files in the state directory (`papers`), and those alone decide whether a run starts. So no
//! lost reply, requeue or outage can start one twice. The `shepherd` submits, and asks Slurm about all runs at once.

mod cluster_load;
mod commands;
mod compute_node;
mod exit_cause;
mod job_request;
mod partition;
mod spool;
mod time;
mod tracker;

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

pub use commands::SlurmError;
use common::RunId;
pub use compute_node::NODE_NAMES;
pub(crate) use compute_node::node_main;
pub use partition::Partition;
use spool::RunSpool;
pub use time::parse_time;
use tracker::{BatchJobTracker, TrackerInput};
pub use {SlurmCluster as Slurm, SlurmError as Trouble};

use crate::{Backend, KeeperDirs, KeeperEvent, KeeperSnapshot, Launch};

/// What the site's owner chooses.
#[derive(Clone, Debug)]
pub struct SlurmOptions {
    /// Without one, the cluster's default.
    pub partition: Option<String>,
    pub account: Option<String>,
    /// The limit for a job that has none. Without one, the partition's longest.
    pub time: Option<Duration>,
    /// Further options for every `sbatch`.
    pub options: Vec<String>,
    /// The least time between two looks at the queue.
    pub poll: Duration,
}

/// One partition of a cluster, and how to submit to it.
#[derive(Debug)]
pub struct SlurmCluster {
    pub terms: SlurmOptions,
    pub partition: Partition,
}

/// The [`Backend`] of a Slurm site. Jobs go on when it is dropped.
pub struct SlurmBackend {
    // Unbounded, but the scheduler sends a bounded number of orders for each run that it holds.
    orders: mpsc::Sender<TrackerInput>,
    events: tokio::sync::mpsc::UnboundedReceiver<Vec<KeeperEvent>>,
}

/// Whether this state directory is a Slurm site's.
pub fn is_used(dirs: &KeeperDirs) -> bool {
    dirs.slurm().exists()
}

impl SlurmCluster {
    /// Asks the cluster what it has. In an outage, the answer from the last start serves.
    pub async fn find(dirs: &KeeperDirs, terms: SlurmOptions) -> Result<Self, SlurmError> {
        let wanted = terms.partition.as_deref();
        let known = Partition::load(dirs).filter(|known| wanted.is_none_or(|name| name == known.name));
        let (partition, has_run) = match (Partition::find(wanted).await, known) {
            (Err(SlurmError::Unreachable(_) | SlurmError::OutcomeUnknown(_)), Some(partition)) => {
                return Ok(Self { terms, partition });
            }
            (found, known) => (found?, known.is_some()),
        };
        let slurm = Self { terms, partition };
        // A wrong account or option is best heard of now. A site that has run before waits out all else.
        match slurm.predict_wait().await {
            Err(error)
                if !has_run || matches!(error, SlurmError::Refused(_)) && slurm.has_idle_core().await =>
            {
                return Err(error);
            }
            _ => {}
        }
        slurm
            .partition
            .save(dirs)
            .map_err(|error| SlurmError::Refused(format!("cannot write to the state directory: {error}")))?;
        Ok(slurm)
    }

    /// Adopts the runs of earlier agents. Blocks, and must be called within a runtime.
    pub fn connect(self: Arc<Self>, dirs: KeeperDirs) -> io::Result<(SlurmBackend, KeeperSnapshot)> {
        let ((orders, inbox), (news, events)) = (mpsc::channel(), tokio::sync::mpsc::unbounded_channel());
        let (tracker, snapshot) = BatchJobTracker::recover(self, RunSpool::new(dirs), orders.clone())?;
        std::thread::Builder::new().name("slurm".into()).spawn(move || tracker.run(&inbox, &news))?;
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

    /// Only Slurm's admins can, so the scheduler suspends nothing at a cluster.
    fn suspend(&mut self, _: RunId, _: bool) {}

    fn forget(&mut self, run: RunId) {
        let _ = self.orders.send(TrackerInput::Forget(run));
    }

    async fn news(&mut self) -> Option<Vec<KeeperEvent>> {
        self.events.recv().await
    }
}
