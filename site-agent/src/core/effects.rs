//! How the scheduler's effects leave the core.

use common::RunId;
use scheduler::{Effect, StartRun};
use tokio::sync::mpsc;

/// Carries out the scheduler's effects.
pub trait EffectHandler: Send + Sync {
    /// This is called under the scheduler's lock, for each effect in order. It must not wait or call the core, so
    /// it queues or spawns all but the slightest work.
    fn carry_out(&self, effect: Effect, backend: &BackendQueue);
}

/// An effect that is meant for whatever runs the site's tasks: the keeper, or Slurm.
pub enum BackendCommand {
    Start(StartRun),
    Stop(RunId),
    Withdraw(RunId),
    /// Suspends the run, or with `false` resumes it.
    Suspend(RunId, bool),
    Forget(RunId),
}

/// The queue of commands to the backend that is connected. The default stands for no backend.
#[derive(Default)]
pub struct BackendQueue(Option<mpsc::UnboundedSender<BackendCommand>>);

impl BackendQueue {
    /// The queue has no bound, but the scheduler gives only a few commands for each run that it holds.
    pub fn open() -> (Self, mpsc::UnboundedReceiver<BackendCommand>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(Some(sender)), receiver)
    }

    /// With no backend, the command is dropped. The next one's snapshot shows the scheduler what is still to do.
    pub fn send(&self, command: BackendCommand) {
        if let Some(sender) = &self.0 {
            let _ = sender.send(command);
        }
    }
}
