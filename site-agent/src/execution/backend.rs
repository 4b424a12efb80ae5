//! Stays connected to what runs the site's tasks: its keeper, which is started anew if it dies, or Slurm.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use common::{Exit, Outcome, RunId};
use runner::slurm::SlurmCluster;
use runner::{Backend, KeeperClient, KeeperDirs, KeeperEvent, KeeperSnapshot, LocalBackend};
use scheduler::{Event, KeeperState, StartRun};
use tokio::task::{AbortHandle, JoinSet};

use super::launch::{Launcher, PrepareError};
use crate::blocking;
use crate::core::{AgentCore, BackendCommand, BackendQueue};
use crate::resources::{GpuMonitor, monitor_cluster};

const RECONNECT_DELAY: Duration = Duration::from_secs(1);

/// Connects to the backend, and again whenever that fails, and passes commands and events between it and the core.
pub struct BackendSupervisor {
    core: Arc<AgentCore>,
    keeper_dirs: KeeperDirs,
    /// The cluster to which tasks go, if they do not run on this machine.
    slurm: Option<Arc<SlurmCluster>>,
    launcher: Arc<Launcher>,
    gpu_monitor: Arc<GpuMonitor>,
}

impl BackendSupervisor {
    pub fn new(
        core: &Arc<AgentCore>,
        keeper_dirs: &KeeperDirs,
        slurm: Option<Arc<SlurmCluster>>,
        launcher: Arc<Launcher>,
        gpu_monitor: Arc<GpuMonitor>,
    ) -> Arc<Self> {
        Arc::new(Self { core: core.clone(), keeper_dirs: keeper_dirs.clone(), slurm, launcher, gpu_monitor })
    }

    pub async fn run(self: Arc<Self>) {
        self.launcher.resume().await;
        // Nothing starts without a backend, so no job can take a GPU that the owner is using.
        self.gpu_monitor.clone().start().await;
        loop {
            match self.connect_and_serve().await {
                Ok(()) => tracing::warn!("the job keeper has died: starting another"),
                Err(error) => {
                    self.core.notices.set("keeper", format!("no job can start here: {error}"));
                    tokio::time::sleep(RECONNECT_DELAY).await;
                }
            }
        }
    }

    /// Returns `Ok` when a backend that was connected has gone.
    async fn connect_and_serve(&self) -> Result<(), Box<dyn Error + Send + Sync>> {
        if let Some(slurm) = &self.slurm {
            let (dirs, connecting) = (self.keeper_dirs.clone(), slurm.clone());
            let (submitter, snapshot) = blocking(move || connecting.connect(dirs)).await?;
            // The monitor starts only now, because a command that was started while the nodes' program was being
            // written could keep that program from running.
            tokio::select! {
                () = self.serve(submitter, snapshot) => {}
                () = monitor_cluster(&self.core, slurm) => {}
            }
        } else {
            // This still names the running program after an upgrade has replaced its file.
            let (keeper, snapshot, events) =
                KeeperClient::connect(&self.keeper_dirs, Path::new("/proc/self/exe")).await?;
            self.serve(LocalBackend(keeper, events), snapshot).await;
        }
        Ok(())
    }

    async fn serve(&self, backend: impl Backend, snapshot: KeeperSnapshot) {
        self.core.notices.clear("keeper");
        let mut session = BackendSession {
            core: &self.core,
            launcher: &self.launcher,
            backend,
            known_runs: snapshot.runs().collect(),
            preparing: HashMap::new(),
            preparations: JoinSet::new(),
        };
        let (queue, mut commands) = BackendQueue::open();
        let KeeperSnapshot { journal_id, older, waiting, running, ended } = snapshot;
        self.core.switch_backend(
            queue,
            Event::KeeperUp(KeeperState { journal_id, older, waiting, running, ended }),
        );
        loop {
            tokio::select! {
                Some(command) = commands.recv() => session.carry_out(command).await,
                Some(Ok((start, result))) = session.preparations.join_next() => {
                    session.on_prepared(start, result).await;
                }
                events = session.backend.next_events() => match events {
                    Some(events) => self.core.handle_all(events.into_iter().map(scheduler_event)),
                    None => return self.core.switch_backend(BackendQueue::default(), Event::KeeperDown),
                },
            }
        }
    }
}

fn scheduler_event(event: KeeperEvent) -> Event {
    match event {
        KeeperEvent::Parked(run, why) => Event::Parked(run, why),
        KeeperEvent::Short(run, cause) => Event::Short(run, cause),
        KeeperEvent::Started(run, at) => Event::Started(run, at),
        KeeperEvent::Ended(run, outcome) => Event::Ended(run, outcome),
    }
}

/// One connection to a backend. Preparations end with it, and the scheduler then starts their runs again.
struct BackendSession<'a, B> {
    core: &'a AgentCore,
    launcher: &'a Arc<Launcher>,
    backend: B,
    /// Only a run's first start counts, so that none is both given back and started.
    known_runs: HashSet<RunId>,
    /// The runs whose inputs, or whose accounts, are on their way. The backend has not heard of them.
    preparing: HashMap<RunId, AbortHandle>,
    preparations: JoinSet<(StartRun, Result<(), PrepareError>)>,
}

impl<B: Backend> BackendSession<'_, B> {
    async fn carry_out(&mut self, command: BackendCommand) {
        match command {
            BackendCommand::Start(start) if !self.known_runs.insert(start.run) => {}
            BackendCommand::Start(start) if self.launcher.is_ready(&start) => self.start(start).await,
            BackendCommand::Start(start) => self.spawn_preparation(start),
            BackendCommand::Stop(run) if self.abort_preparation(run) => self.end(run, Exit::Cancelled),
            BackendCommand::Stop(run) => self.backend.cancel(run),
            BackendCommand::Suspend(run, is_suspended) => self.backend.suspend(run, is_suspended),
            BackendCommand::Withdraw(run) if self.abort_preparation(run) => self.end(run, Exit::Returned),
            BackendCommand::Withdraw(run) => self.backend.withdraw(run),
            BackendCommand::Forget(run) => {
                self.abort_preparation(run);
                self.known_runs.remove(&run);
                self.backend.forget(run);
            }
        }
    }

    /// Prepares the run in a task of its own, so that it holds up no other command.
    fn spawn_preparation(&mut self, start: StartRun) {
        let run = start.run;
        let launcher = self.launcher.clone();
        let preparation = self.preparations.spawn(async move {
            let result = launcher.prepare(&start).await;
            (start, result)
        });
        self.preparing.insert(run, preparation);
    }

    async fn on_prepared(&mut self, start: StartRun, result: Result<(), PrepareError>) {
        if self.preparing.remove(&start.run).is_none() {
            return;
        }
        match result {
            Ok(()) => self.start(start).await,
            Err(PrepareError::Failed(cause)) => self.end(start.run, Exit::not_started(cause)),
            Err(PrepareError::Shortage(cause)) => {
                self.core.handle(Event::Short(start.run, cause));
                self.end(start.run, Exit::Returned);
            }
        }
    }

    /// Returns whether the run was still being prepared.
    fn abort_preparation(&mut self, run: RunId) -> bool {
        let Some(preparation) = self.preparing.remove(&run) else { return false };
        preparation.abort();
        true
    }

    async fn start(&mut self, start: StartRun) {
        let run = start.run;
        match self.launcher.launch(start).await {
            Ok(launch) => self.backend.start(launch),
            Err(cause) => self.end(run, Exit::not_started(cause)),
        }
    }

    fn end(&self, run: RunId, exit: Exit) {
        self.core.handle(Event::Ended(run, Outcome::bare(exit)));
    }
}
