//! Lets the agent talk to the site's keepers as if they were one.
//!
//! Only a keeper that runs the agent's own binary is given new runs. After an upgrade, the older ones keep the
//! runs that they have, each in a directory of its own, and leave when the last has been forgotten.

mod connection;
mod events;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use common::RunId;
use tokio::sync::mpsc;

use self::connection::KeeperConnection;
pub use self::events::KeeperEvents;
use crate::keeper::lock;
use crate::protocol::{KeeperRequest, binary_identity};
use crate::{KeeperDirs, KeeperSnapshot, Launch};

/// The channel is unbounded, but the scheduler sends only a few requests for each run that it holds.
type RequestSender = mpsc::UnboundedSender<KeeperRequest>;

/// Why the agent could not connect to a keeper.
#[derive(Debug, thiserror::Error)]
pub enum KeeperError {
    #[error("cannot run {} as the job keeper: {source}", exe.display())]
    Spawn { exe: PathBuf, source: io::Error },
    #[error("the job keeper could not start: {0}")]
    Startup(String),
    #[error("the job keeper does not answer: look for a stopped gridlb-keeper process, and continue it")]
    Silent,
    #[error("a newer gridlb keeps this site's jobs (protocol {0}): run that one, or let the jobs end")]
    Newer(u32),
    #[error("the job keeper's answer is unreadable: {0}")]
    Garbled(#[from] serde_json::Error),
}

/// A handle on the site's keepers. The connections close when the last clone is dropped; jobs go on.
#[derive(Clone, Debug)]
pub struct KeeperClient {
    current: RequestSender,
    /// The runs of older keepers. The connection to each closes with its last entry here.
    older: Arc<Mutex<HashMap<RunId, RequestSender>>>,
}

impl KeeperClient {
    /// Adopts the keepers that serve this state directory, and sees to it that one of them runs `exe`.
    pub async fn connect(
        dirs: &KeeperDirs,
        exe: &Path,
    ) -> Result<(Self, KeeperSnapshot, KeeperEvents), KeeperError> {
        let binary =
            binary_identity(exe).map_err(|source| KeeperError::Spawn { exe: exe.to_owned(), source })?;
        // A directory whose keeper has gone gets a new one, which answers for what the last one left.
        let mut all = Vec::new();
        for number in dirs.keepers().map_err(|error| KeeperError::Startup(error.to_string()))? {
            all.push(KeeperConnection::open(dirs, number, exe).await?);
        }
        let own = all.iter().enumerate().filter(|(_, keeper)| keeper.hello.binary == binary);
        let current = match own.min_by_key(|(_, keeper)| keeper.hello.snapshot.running.is_empty()) {
            Some((at, _)) => all.remove(at),
            None => {
                let number = all.iter().map(|keeper| keeper.number.saturating_add(1)).max().unwrap_or(0);
                KeeperConnection::open(dirs, number, exe).await?
            }
        };

        let mut snapshot = current.hello.snapshot;
        let mut events = KeeperEvents { current: current.reader, older: Vec::new() };
        let (mut older, mut numbers) = (HashMap::new(), HashMap::new());
        for KeeperConnection { number, hello, requests, reader } in all {
            for run in hello.snapshot.runs() {
                older.insert(run, requests.clone());
                numbers.insert(run, number);
            }
            events.older.push((reader, requests.downgrade()));
            snapshot.older.push(hello.snapshot.journal_id);
            snapshot.running.extend(hello.snapshot.running);
            snapshot.ended.extend(hello.snapshot.ended);
        }
        dirs.locate_runs(current.number, numbers);
        Ok((Self { current: current.requests, older: Arc::new(Mutex::new(older)) }, snapshot, events))
    }

    /// Starts a run, unless a keeper already knows it.
    pub fn start(&self, launch: Launch) {
        self.send(launch.run, KeeperRequest::Start(launch));
    }

    /// Sends TERM to all of the run's processes, and KILL to those left after a grace.
    pub fn cancel(&self, run: RunId) {
        self.send(run, KeeperRequest::Cancel(run));
    }

    /// Ends a run as [`Returned`](common::Exit::Returned), unless it starts first.
    pub fn withdraw(&self, run: RunId) {
        self.send(run, KeeperRequest::Withdraw(run));
    }

    /// Stops all of a started run's processes, and its time limit's clock. `false` lets them go on.
    pub fn suspend(&self, run: RunId, is_suspended: bool) {
        self.send(run, KeeperRequest::Suspend(run, is_suspended));
    }

    /// Drops an ended run's record, output and files, once its result is durable elsewhere.
    pub fn forget(&self, run: RunId) {
        self.send(run, KeeperRequest::Forget(run));
        lock(&self.older).remove(&run);
    }

    fn send(&self, run: RunId, request: KeeperRequest) {
        // If the keeper is gone, `KeeperEvents` ends, and the next snapshot shows what is left to do.
        let _ = lock(&self.older).get(&run).unwrap_or(&self.current).send(request);
    }
}
