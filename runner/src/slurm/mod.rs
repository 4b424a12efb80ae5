//! Runs as Slurm's batch jobs.
//!
//! Each job is this program again, on the compute node (`node`), which keeps the one run as a keeper would. Agent
//! and node share only files in the state directory (`papers`), and those alone decide whether a run starts. So no
//! lost reply, requeue or outage can start one twice. The `shepherd` submits, and asks Slurm about all runs at once.

mod ending;
mod node;
mod papers;
mod partition;
mod request;
mod shepherd;
mod survey;
mod time;
mod tools;

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use common::RunId;
pub use node::NODE_NAMES;
pub(crate) use node::node_main;
use papers::Papers;
pub use partition::Partition;
use shepherd::{Input, Shepherd};
pub use time::parse_time;
pub use tools::Trouble;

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
pub struct Slurm {
    pub terms: SlurmOptions,
    pub partition: Partition,
}

/// The [`Backend`] of a Slurm site. Jobs go on when it is dropped.
pub struct Submitter {
    // Unbounded, but the scheduler sends a bounded number of orders for each run that it holds.
    orders: mpsc::Sender<Input>,
    events: tokio::sync::mpsc::UnboundedReceiver<Vec<KeeperEvent>>,
}

/// Whether this state directory is a Slurm site's.
pub fn is_used(dirs: &KeeperDirs) -> bool {
    dirs.slurm().exists()
}

impl Slurm {
    /// Asks the cluster what it has. In an outage, the answer from the last start serves.
    pub async fn find(dirs: &KeeperDirs, terms: SlurmOptions) -> Result<Self, Trouble> {
        let wanted = terms.partition.as_deref();
        let known = Partition::recall(dirs).filter(|known| wanted.is_none_or(|name| name == known.name));
        let (partition, has_run) = match (Partition::find(wanted).await, known) {
            (Err(Trouble::Unreached(_) | Trouble::Unsure(_)), Some(partition)) => {
                return Ok(Self { terms, partition });
            }
            (found, known) => (found?, known.is_some()),
        };
        let slurm = Self { terms, partition };
        // A wrong account or option is best heard of now. A site that has run before waits out all else.
        match slurm.predict().await {
            Err(trouble) if !has_run || matches!(trouble, Trouble::Refused(_)) && slurm.is_open().await => {
                return Err(trouble);
            }
            _ => {}
        }
        slurm
            .partition
            .remember(dirs)
            .map_err(|error| Trouble::Refused(format!("cannot write to the state directory: {error}")))?;
        Ok(slurm)
    }

    /// Adopts the runs of earlier agents. Blocks, and must be called within a runtime.
    pub fn connect(self: Arc<Self>, dirs: KeeperDirs) -> io::Result<(Submitter, KeeperSnapshot)> {
        let ((orders, inbox), (news, events)) = (mpsc::channel(), tokio::sync::mpsc::unbounded_channel());
        let (shepherd, snapshot) = Shepherd::recover(self, Papers::new(dirs), orders.clone())?;
        std::thread::Builder::new().name("slurm".into()).spawn(move || shepherd.work(&inbox, &news))?;
        Ok((Submitter { orders, events }, snapshot))
    }
}

impl Backend for Submitter {
    fn start(&mut self, launch: Launch) {
        let _ = self.orders.send(Input::Start(launch.into()));
    }

    fn cancel(&mut self, run: RunId) {
        let _ = self.orders.send(Input::Cancel(run));
    }

    fn withdraw(&mut self, run: RunId) {
        let _ = self.orders.send(Input::Withdraw(run));
    }

    /// Only Slurm's admins can, so the scheduler suspends nothing at a cluster.
    fn suspend(&mut self, _: RunId, _: bool) {}

    fn forget(&mut self, run: RunId) {
        let _ = self.orders.send(Input::Forget(run));
    }

    async fn news(&mut self) -> Option<Vec<KeeperEvent>> {
        self.events.recv().await
    }
}
