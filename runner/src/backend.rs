//! Where a site's runs go: to processes of this machine, or to a Slurm cluster.

use common::RunId;

use crate::{KeeperClient, KeeperEvent, KeeperEvents, Launch};

/// Starts and stops a site's runs. Each backend comes with a [`KeeperSnapshot`](crate::KeeperSnapshot) of the runs that
/// it has from earlier agents.
pub trait Backend: Send {
    /// Starts a run, unless the backend already knows it.
    fn start(&mut self, launch: Launch);
    fn cancel(&mut self, run: RunId);
    /// Gives back a run that waits in a cluster's queue or for the end of a shortage, unless it has started.
    fn withdraw(&mut self, run: RunId);
    /// Frees a started run's cores, or with `false` gives them back.
    fn suspend(&mut self, run: RunId, is_suspended: bool);
    /// Drops an ended run's record, output and files, once its result is durable elsewhere.
    fn forget(&mut self, run: RunId);
    /// Waits for the next burst of events, and is cancel-safe. `None` means that the backend is gone, and the caller
    /// must connect again.
    fn next_events(&mut self) -> impl Future<Output = Option<Vec<KeeperEvent>>> + Send;
}

/// The backend that runs jobs on this machine, through its keepers.
pub struct LocalBackend(pub KeeperClient, pub KeeperEvents);

impl Backend for LocalBackend {
    fn start(&mut self, launch: Launch) {
        self.0.start(launch);
    }

    fn cancel(&mut self, run: RunId) {
        self.0.cancel(run);
    }

    fn withdraw(&mut self, run: RunId) {
        self.0.withdraw(run);
    }

    fn suspend(&mut self, run: RunId, is_suspended: bool) {
        self.0.suspend(run, is_suspended);
    }

    fn forget(&mut self, run: RunId) {
        self.0.forget(run);
    }

    async fn next_events(&mut self) -> Option<Vec<KeeperEvent>> {
        let mut burst = vec![self.1.next().await?];
        while self.1.is_ready()
            && let Some(event) = self.1.next().await
        {
            burst.push(event);
        }
        Some(burst)
    }
}
