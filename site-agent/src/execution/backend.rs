//! Stays connected to what runs the site's jobs: its keeper, started anew if it dies, or Slurm.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use common::{Exit, Outcome, RunId};
use runner::{Backend, KeeperClient, KeeperSnapshot, LocalBackend};
use scheduler::{Event, KeeperState, StartRun};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

use crate::agent::Agent;

const RETRY: Duration = Duration::from_secs(1);

pub enum Order {
    Start(StartRun),
    Stop(RunId),
    Withdraw(RunId),
    Suspend(RunId, bool),
    Forget(RunId),
}

impl Agent {
    pub async fn attend_keeper(self: Arc<Self>) {
        loop {
            match self.work_a_shift().await {
                Ok(()) => tracing::warn!("the job keeper has died: starting another"),
                Err(error) => {
                    self.notice("keeper", Some(format!("no job can start here: {error}")));
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    }

    async fn work_a_shift(self: &Arc<Self>) -> Result<(), Box<dyn Error + Send + Sync>> {
        if let Some(slurm) = self.slurm.clone() {
            let (dirs, connecting) = (self.runner.clone(), slurm.clone());
            let (submitter, snapshot) = crate::blocking(move || connecting.connect(dirs)).await?;
            // Only now: a command started while the nodes' program was being written could keep that from running.
            tokio::select! {
                () = self.work_with(submitter, snapshot) => {}
                () = self.survey_cluster(&slurm) => {}
            }
        } else {
            // This still names the running program after an upgrade has replaced its file.
            let (keeper, snapshot, events) =
                KeeperClient::connect(&self.runner, Path::new("/proc/self/exe")).await?;
            self.work_with(LocalBackend(keeper, events), snapshot).await;
        }
        Ok(())
    }

    async fn work_with(self: &Arc<Self>, keeper: impl Backend, snapshot: KeeperSnapshot) {
        self.notice("keeper", None);
        // Unbounded, but the scheduler gives only a few orders for each run that it holds.
        let (sender, mut orders) = mpsc::unbounded_channel();
        let taken = snapshot.runs().collect();
        let KeeperSnapshot { journal_id, older, waiting, running, ended } = snapshot;
        let mut shift =
            Shift { agent: self, keeper, taken, fetching: HashMap::new(), fetches: JoinSet::new() };
        self.set_keeper(
            Some(sender),
            Event::KeeperUp(KeeperState { journal_id, older, waiting, running, ended }),
        );
        loop {
            tokio::select! {
                Some(order) = orders.recv() => shift.obey(order).await,
                Some(Ok((start, fetched))) = shift.fetches.join_next() => shift.fetched(start, fetched).await,
                news = shift.keeper.news() => match news {
                    Some(burst) => self.hear(burst),
                    None => return self.set_keeper(None, Event::KeeperDown),
                },
            }
        }
    }

    /// Events come in bursts, and the scheduler decides once for each.
    fn hear(self: &Arc<Self>, burst: Vec<runner::KeeperEvent>) {
        self.handle_all(burst.into_iter().map(|event| match event {
            runner::KeeperEvent::Parked(run, why) => Event::Parked(run, why),
            runner::KeeperEvent::Short(run, cause) => Event::Short(run, cause),
            runner::KeeperEvent::Started(run, at) => Event::Started(run, at),
            runner::KeeperEvent::Ended(run, outcome) => Event::Ended(run, outcome),
        }));
    }
}

/// The agent's dealings with one keeper. Fetches end with it, and the scheduler starts their runs again.
struct Shift<'a, B> {
    agent: &'a Arc<Agent>,
    keeper: B,
    /// Only a run's first start counts, so none is both given back and started.
    taken: HashSet<RunId>,
    /// Runs whose inputs, or whose accounts, are on their way. The keeper has not heard of them.
    fetching: HashMap<RunId, AbortHandle>,
    fetches: JoinSet<(StartRun, Result<(), Unready>)>,
}

/// Why a run cannot be given to the keeper.
enum Unready {
    Failed(String),
    /// This site is short of something that a guest's inputs need.
    Short(String),
}

impl<B: Backend> Shift<'_, B> {
    async fn obey(&mut self, order: Order) {
        match order {
            Order::Start(start) if !self.taken.insert(start.run) => {}
            Order::Start(start) => self.prepare(start).await,
            Order::Stop(run) if self.abandon(run) => self.end(run, Exit::Cancelled),
            Order::Stop(run) => self.keeper.cancel(run),
            Order::Suspend(run, is_suspended) => self.keeper.suspend(run, is_suspended),
            Order::Withdraw(run) if self.abandon(run) => self.end(run, Exit::Returned),
            Order::Withdraw(run) => self.keeper.withdraw(run),
            Order::Forget(run) => {
                self.abandon(run);
                self.taken.remove(&run);
                self.keeper.forget(run);
            }
        }
    }

    /// Starts a run, unless it has something to wait for, which must not hold up other orders.
    async fn prepare(&mut self, start: StartRun) {
        let (agent, run) = (self.agent.clone(), start.run);
        let inputs = start.spec.inputs.filter(|_| run.origin != agent.id);
        if inputs.is_none() && agent.knows_rights(run.origin, &start.spec.user) {
            return self.start(start).await;
        }
        let fetch = async move {
            let mut ready = agent.await_rights(run.origin, &start.spec.user).await.map_err(Unready::Failed);
            if let (Ok(()), Some(manifest)) = (&ready, inputs) {
                ready = agent.fetch_inputs(run, manifest).await.map_err(|error| {
                    let cause = format!("its inputs could not be fetched: {error}");
                    if runner::is_shortage(&error) { Unready::Short(cause) } else { Unready::Failed(cause) }
                });
            }
            (start, ready)
        };
        self.fetching.insert(run, self.fetches.spawn(fetch));
    }

    async fn fetched(&mut self, start: StartRun, fetched: Result<(), Unready>) {
        match (self.fetching.remove(&start.run), fetched) {
            (None, _) => {}
            (Some(_), Ok(())) => self.start(start).await,
            (Some(_), Err(Unready::Failed(cause))) => self.end(start.run, Exit::NotStarted(cause)),
            (Some(_), Err(Unready::Short(cause))) => {
                self.agent.handle(Event::Short(start.run, cause));
                self.end(start.run, Exit::Returned);
            }
        }
    }

    async fn start(&mut self, start: StartRun) {
        let run = start.run;
        match self.agent.launch(start).await {
            Ok(launch) => self.keeper.start(launch),
            Err(cause) => self.end(run, Exit::NotStarted(cause)),
        }
    }

    /// Returns whether the run's inputs were still being fetched.
    fn abandon(&mut self, run: RunId) -> bool {
        self.fetching.remove(&run).map(|fetch| fetch.abort()).is_some()
    }

    fn end(&self, run: RunId, exit: Exit) {
        self.agent.handle(Event::Ended(run, Outcome::bare(exit)));
    }
}
