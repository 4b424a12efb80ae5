//! The keeper's other threads: one for each run, kept a moment for the next, and one that deletes results.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use common::RunId;

use super::bell::Bell;
use super::desk::Desk;
use super::lock;
use super::procs::Process;
use super::run::{self, Bench};
use super::scratch;
use super::shortage::Shortage;
use super::watch::Stop;
use crate::sys::Spawner;
use crate::{KeeperDirs, Launch};

/// How long a thread waits for another run before it ends.
const LINGER: Duration = Duration::from_secs(2);

/// What the keeper's threads share.
pub(super) struct Workshop {
    pub bench: Bench,
    /// Wakes the main thread.
    pub bell: Bell,
    shared: Mutex<Shared>,
    queued: Condvar,
    this: Weak<Self>,
}

struct Shared {
    desk: Desk,
    threads: Vec<JoinHandle<()>>,
    /// Threads that are waiting for a run, or about to.
    idle: usize,
    discards: Option<mpsc::Sender<RunId>>,
}

impl Workshop {
    pub fn new(dirs: KeeperDirs, desk: Desk) -> io::Result<Arc<Self>> {
        let ((discards, doomed), own) = (mpsc::channel(), dirs.clone());
        let janitor = thread::Builder::new()
            .spawn(move || doomed.iter().for_each(|run| scratch::discard(&own, run)))?;
        let bell = Bell::new()?;
        Ok(Arc::new_cyclic(|this| Self {
            bench: Bench::new(dirs),
            bell,
            shared: Mutex::new(Shared { desk, threads: vec![janitor], idle: 0, discards: Some(discards) }),
            queued: Condvar::new(),
            this: this.clone(),
        }))
    }

    /// Changes the desk, and carries out what follows.
    pub fn at_desk<T>(&self, change: impl FnOnce(&mut Desk) -> T) -> T {
        let mut shared = lock(&self.shared);
        let result = change(&mut shared.desk);
        self.follow_up(shared, false);
        result
    }

    pub fn look<T>(&self, look: impl FnOnce(&mut Desk) -> T) -> T {
        look(&mut lock(&self.shared).desk)
    }

    pub fn discard(&self, run: RunId) {
        lock(&self.shared).discards.iter().for_each(|discards| _ = discards.send(run));
    }

    /// Waits for the threads to finish cleaning up.
    pub fn dismiss(&self) {
        let mut shared = lock(&self.shared);
        shared.discards = None;
        let threads = std::mem::take(&mut shared.threads);
        drop(shared);
        self.queued.notify_all();
        threads.into_iter().for_each(|thread| _ = thread.join());
    }

    /// Finds a thread for each run that may start. A caller that `is_free` gets the first.
    fn follow_up(&self, mut shared: MutexGuard<'_, Shared>, is_free: bool) -> Option<(Launch, Arc<Stop>)> {
        let mut ring = shared.desk.settle();
        let own = is_free.then(|| shared.desk.ready.pop_front()).flatten();
        shared.idle += usize::from(is_free && own.is_none());
        while shared.desk.ready.len() > shared.idle {
            let shop = self.this.upgrade();
            match thread::Builder::new().spawn(move || shop.iter().for_each(|shop| shop.work())) {
                Ok(thread) => {
                    shared.threads.retain(|thread| !thread.is_finished());
                    shared.threads.push(thread);
                    shared.idle += 1;
                }
                Err(error) => {
                    let Some((launch, _)) = shared.desk.ready.pop_back() else { break };
                    shared
                        .desk
                        .defer(launch, Shortage::new(format!("the keeper cannot start a thread: {error}")));
                    ring |= shared.desk.settle();
                }
            }
        }
        let ready = shared.desk.ready.len();
        drop(shared);
        (0..ready).for_each(|_| self.queued.notify_one());
        if ring {
            self.bell.ring();
        }
        own
    }

    fn work(&self) {
        let (mut spawner, mut next) = (Spawner::new(), None);
        while let Some((launch, stop)) = next.take().or_else(|| self.wait_for_run()) {
            let on_start = |at, process: Option<Process>| {
                self.at_desk(|desk| {
                    process.into_iter().for_each(|process| desk.journal.spawned(launch.run, process));
                    desk.started(launch.run, at);
                })
            };
            let (outcome, dirty) = run::carry_out(&self.bench, &launch, &stop, &mut spawner, on_start);
            let mut shared = lock(&self.shared);
            match outcome {
                Ok(outcome) => shared.desk.end(launch.run, outcome),
                Err(shortage) => shared.desk.defer(launch, shortage),
            }
            // The keeper may be free to go now.
            if (shared.desk.agent.is_none() || shared.desk.is_closing) && !shared.desk.has_live_runs() {
                self.bell.ring();
            }
            next = self.follow_up(shared, dirty.is_none());
            if let Some(slot) = dirty {
                slot.remove();
                lock(&self.shared).idle += 1;
            }
        }
    }

    fn wait_for_run(&self) -> Option<(Launch, Arc<Stop>)> {
        let is_idle = |shared: &mut Shared| shared.desk.ready.is_empty() && shared.discards.is_some();
        let waited = self.queued.wait_timeout_while(lock(&self.shared), LINGER, is_idle);
        let (mut shared, _) = waited.unwrap_or_else(PoisonError::into_inner);
        shared.idle -= 1;
        shared.desk.ready.pop_front()
    }
}
