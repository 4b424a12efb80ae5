//! The keeper's worker threads: one for each run, which waits briefly for another, and one that deletes results.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use common::RunId;
use common::cause::StartStep;

use super::execute::{self, RunContext};
use super::lock;
use super::processes::ProcessIdentity;
use super::run_control::RunControl;
use super::run_table::RunTable;
use super::scratch;
use super::shortage::StartShortage;
use super::waker::PollWaker;
use crate::Launch;
use crate::sys::Spawner;

/// How long a thread waits for another run before it ends.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// The worker threads, and all that they share with the main thread.
pub(super) struct WorkerPool {
    pub context: RunContext,
    /// This wakes the main thread.
    pub waker: PollWaker,
    shared: Mutex<PoolState>,
    queued: Condvar,
    this: Weak<Self>,
}

struct PoolState {
    table: RunTable,
    threads: Vec<JoinHandle<()>>,
    /// Threads that are waiting for a run, or about to.
    idle: usize,
    discards: Option<mpsc::Sender<RunId>>,
}

impl WorkerPool {
    pub fn new(context: RunContext, table: RunTable) -> io::Result<Arc<Self>> {
        let (discards, to_delete) = mpsc::channel();
        let own = context.dirs.clone();
        let deleter = thread::Builder::new().spawn(move || {
            for run in to_delete {
                scratch::discard(&own, run);
            }
        })?;
        let waker = PollWaker::new()?;
        Ok(Arc::new_cyclic(|this| Self {
            context,
            waker,
            shared: Mutex::new(PoolState {
                table,
                threads: vec![deleter],
                idle: 0,
                discards: Some(discards),
            }),
            queued: Condvar::new(),
            this: this.clone(),
        }))
    }

    /// Changes the run table, and then starts the runs and sends the events that follow from the change.
    pub fn update<T>(&self, change: impl FnOnce(&mut RunTable) -> T) -> T {
        let mut shared = lock(&self.shared);
        let result = change(&mut shared.table);
        self.follow_up(shared, false);
        result
    }

    /// Gives access to the run table, and starts nothing afterwards.
    pub fn inspect<T>(&self, inspect: impl FnOnce(&mut RunTable) -> T) -> T {
        inspect(&mut lock(&self.shared).table)
    }

    pub fn discard(&self, run: RunId) {
        if let Some(discards) = &lock(&self.shared).discards {
            let _ = discards.send(run);
        }
    }

    /// Waits for the threads to finish cleaning up.
    pub fn shut_down(&self) {
        let mut shared = lock(&self.shared);
        shared.discards = None;
        let threads = std::mem::take(&mut shared.threads);
        drop(shared);
        self.queued.notify_all();
        for thread in threads {
            let _ = thread.join();
        }
    }

    /// Finds a thread for each run that may start. A caller that `is_free` gets the first.
    fn follow_up(
        &self,
        mut shared: MutexGuard<'_, PoolState>,
        is_free: bool,
    ) -> Option<(Launch, Arc<RunControl>)> {
        let mut wake = shared.table.settle();
        let own = if is_free { shared.table.ready.pop_front() } else { None };
        if is_free && own.is_none() {
            shared.idle += 1;
        }
        while shared.table.ready.len() > shared.idle {
            let workers = self.this.upgrade();
            match thread::Builder::new().spawn(move || {
                if let Some(workers) = workers {
                    workers.work();
                }
            }) {
                Ok(thread) => {
                    shared.threads.retain(|thread| !thread.is_finished());
                    shared.threads.push(thread);
                    shared.idle += 1;
                }
                Err(error) => {
                    let Some((launch, _)) = shared.table.ready.pop_back() else { break };
                    shared.table.defer(launch, StartShortage::new(StartStep::StartThread, &error));
                    wake |= shared.table.settle();
                }
            }
        }
        let ready = shared.table.ready.len();
        drop(shared);
        for _ in 0..ready {
            self.queued.notify_one();
        }
        if wake {
            self.waker.wake();
        }
        own
    }

    fn work(&self) {
        let mut spawner = Spawner::new();
        let mut next = None;
        while let Some((launch, control)) = next.take().or_else(|| self.wait_for_run()) {
            let on_start = |at, process: Option<ProcessIdentity>| {
                self.update(|table| {
                    if let Some(process) = process {
                        table.journal.spawned(launch.run, process);
                    }
                    table.started(launch.run, at);
                })
            };
            let (outcome, dirty) =
                execute::execute_run(&self.context, &launch, &control, &mut spawner, on_start);
            let mut shared = lock(&self.shared);
            match outcome {
                Ok(outcome) => shared.table.end(launch.run, outcome),
                Err(shortage) => shared.table.defer(launch, shortage),
            }
            // The keeper may be free to exit now.
            if (shared.table.agent.is_none() || shared.table.is_closing) && !shared.table.has_live_runs() {
                self.waker.wake();
            }
            next = self.follow_up(shared, dirty.is_none());
            if let Some(run_dir) = dirty {
                run_dir.remove();
                lock(&self.shared).idle += 1;
            }
        }
    }

    fn wait_for_run(&self) -> Option<(Launch, Arc<RunControl>)> {
        let is_idle = |shared: &mut PoolState| shared.table.ready.is_empty() && shared.discards.is_some();
        let waited = self.queued.wait_timeout_while(lock(&self.shared), IDLE_TIMEOUT, is_idle);
        let (mut shared, _) = waited.unwrap_or_else(PoisonError::into_inner);
        shared.idle -= 1;
        shared.table.ready.pop_front()
    }
}
