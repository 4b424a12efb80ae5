//! Stays connected to the keeper, and starts a new one if it dies.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use common::{Exit, Outcome, RunId};
use runner::{Keeper, Snapshot};
use scheduler::{Event, KeeperState, Start};
use tokio::sync::mpsc;

use crate::agent::Agent;

const RETRY: Duration = Duration::from_secs(1);

pub enum Order {
    Start(Start),
    Stop(RunId),
    Forget(RunId),
}

impl Agent {
    pub async fn attend_keeper(self: Arc<Self>) {
        loop {
            // This still names the running program after an upgrade has replaced its file.
            match Keeper::connect(&self.runner, Path::new("/proc/self/exe")).await {
                Ok((keeper, snapshot, events)) => {
                    self.notice("keeper", None);
                    self.work_with(keeper, snapshot, events).await;
                    tracing::warn!("the job keeper has died: starting another");
                }
                Err(error) => {
                    self.notice("keeper", Some(format!("no job can start here: {error}")));
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    }

    async fn work_with(self: &Arc<Self>, keeper: Keeper, snapshot: Snapshot, mut events: runner::Events) {
        // Unbounded, but there are at most three orders for each run that the scheduler holds.
        let (sender, mut orders) = mpsc::unbounded_channel();
        let Snapshot { lineage, running, ended } = snapshot;
        self.set_keeper(Some(sender), Event::KeeperUp(KeeperState { lineage, running, ended }));
        loop {
            tokio::select! {
                Some(order) = orders.recv() => match order {
                    Order::Start(start @ Start { run, .. }) => match self.launch(start).await {
                        Ok(launch) => keeper.start(launch),
                        Err(cause) => self.handle(Event::Ended(run, Outcome::bare(Exit::NotStarted(cause)))),
                    },
                    Order::Stop(run) => keeper.cancel(run),
                    Order::Forget(run) => keeper.forget(run),
                },
                event = events.next() => match event {
                    Some(runner::Event::Started(run, at)) => self.handle(Event::Started(run, at)),
                    Some(runner::Event::Ended(run, outcome)) => self.handle(Event::Ended(run, outcome)),
                    None => return self.set_keeper(None, Event::KeeperDown),
                },
            }
        }
    }
}
