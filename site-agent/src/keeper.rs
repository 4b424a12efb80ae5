//! Stays connected to the keeper, and starts a new one if it dies.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use common::{Exit, Outcome, RunId};
use runner::{Keeper, Snapshot};
use scheduler::{Event, KeeperState, Start};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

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
        let taken = running.iter().map(|(run, _)| *run).chain(ended.iter().map(|(run, _)| *run)).collect();
        let mut shift =
            Shift { agent: self, keeper, taken, fetching: HashMap::new(), fetches: JoinSet::new() };
        self.set_keeper(Some(sender), Event::KeeperUp(KeeperState { lineage, running, ended }));
        loop {
            tokio::select! {
                            Some(order) = orders.recv() => shift.obey(order).await,
                            Some(Ok((start, fetched))) = shift.fetches.join_next() => shift.fetched(start, fetched).await,
                            event = events.next() => match event {
                                Some(first) => self.hear(first, &mut events).await,
            None => return self.set_keeper(None, Event::KeeperDown),
                            },
                        }
        }
    }

    /// Events come in bursts, and the scheduler decides once for each.
    async fn hear(self: &Arc<Self>, first: runner::Event, events: &mut runner::Events) {
        let mut burst = vec![first];
        while events.is_ready()
            && let Some(event) = events.next().await
        {
            burst.push(event);
        }
        self.handle_all(burst.into_iter().map(|event| match event {
            runner::Event::Started(run, at) => Event::Started(run, at),
            runner::Event::Ended(run, outcome) => Event::Ended(run, outcome),
        }));
    }
}

/// The agent's dealings with one keeper. Fetches end with it, and the scheduler starts their runs again.
struct Shift<'a> {
    agent: &'a Arc<Agent>,
    keeper: Keeper,
    /// Only a run's first start counts, so none is both given back and started.
    taken: HashSet<RunId>,
    /// Guests whose inputs are on their way. The keeper has not heard of them.
    fetching: HashMap<RunId, AbortHandle>,
    fetches: JoinSet<(Start, Result<(), String>)>,
}

impl Shift<'_> {
    async fn obey(&mut self, order: Order) {
        match order {
            Order::Start(start) if !self.taken.insert(start.run) => {}
            Order::Start(start) => match start.spec.inputs.filter(|_| start.run.origin != self.agent.id) {
                Some(manifest) => {
                    let (agent, run) = (self.agent.clone(), start.run);
                    let fetch = async move { (start, agent.fetch_inputs(run, manifest).await) };
                    self.fetching.insert(run, self.fetches.spawn(fetch));
                }
                None => self.start(start).await,
            },
            Order::Stop(run) if self.abandon(run) => self.end(run, Exit::Cancelled),
            Order::Stop(run) => self.keeper.cancel(run),
            Order::Forget(run) => {
                self.abandon(run);
                self.taken.remove(&run);
                self.keeper.forget(run);
            }
        }
    }

    async fn fetched(&mut self, start: Start, fetched: Result<(), String>) {
        match (self.fetching.remove(&start.run), fetched) {
            (None, _) => {}
            (Some(_), Ok(())) => self.start(start).await,
            (Some(_), Err(cause)) => self.end(start.run, Exit::NotStarted(cause)),
        }
    }

    async fn start(&self, start: Start) {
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
