//! The keeper's other threads: one for each run, kept a moment for the next, and one that deletes results.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use common::{Outcome, RunId, Wall};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use rustix::process::Rlimit;

use super::lock;
use super::procs::{Process, Reaper};
use super::run::{self, Stop};
use super::scratch::{self, Scratch};
use crate::sys::Stack;
use crate::{Dirs, Launch};

/// How long a thread waits for another run before it ends.
const LINGER: Duration = Duration::from_secs(2);

pub(super) enum Report {
    Started(RunId, Wall, Option<Process>),
    Ended(RunId, Outcome),
}

/// What the runs' threads share.
pub(super) struct Workshop {
    pub dirs: Dirs,
    pub scratch: Scratch,
    pub reaper: Reaper,
    /// The limit that the keeper had before it raised its own.
    pub open_files: Rlimit,
    queue: Mutex<Queue>,
    queued: Condvar,
    reports: Mutex<Vec<Report>>,
    bell: OwnedFd,
}

#[derive(Default)]
struct Queue {
    runs: VecDeque<(Launch, Arc<Stop>)>,
    idle: usize,
    closed: bool,
}

pub(super) struct Crew {
    shop: Arc<Workshop>,
    threads: Vec<JoinHandle<()>>,
    discards: Option<mpsc::Sender<RunId>>,
}

impl Crew {
    pub fn new(dirs: Dirs, open_files: Rlimit) -> io::Result<Self> {
        let shop = Arc::new(Workshop {
            scratch: Scratch::new(dirs.clone()),
            dirs: dirs.clone(),
            reaper: Reaper::new(),
            open_files,
            queue: Mutex::default(),
            queued: Condvar::new(),
            reports: Mutex::default(),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        });
        let (discards, doomed) = mpsc::channel();
        let janitor = thread::Builder::new()
            .spawn(move || doomed.iter().for_each(|run| scratch::discard(&dirs, run)))?;
        Ok(Self { shop, threads: vec![janitor], discards: Some(discards) })
    }

    /// Unless this fails, the run's end will be reported.
    pub fn start(&mut self, launch: Launch) -> io::Result<Arc<Stop>> {
        let stop = Arc::new(Stop::new()?);
        let mut queue = lock(&self.shop.queue);
        if queue.idle > queue.runs.len() {
            queue.runs.push_back((launch, stop.clone()));
            drop(queue);
            self.shop.queued.notify_one();
        } else {
            drop(queue);
            let (shop, first) = (self.shop.clone(), (launch, stop.clone()));
            self.threads.retain(|thread| !thread.is_finished());
            self.threads.push(thread::Builder::new().spawn(move || shop.work(first))?);
        }
        Ok(stop)
    }

    pub fn discard(&self, run: RunId) {
        self.discards.iter().for_each(|discards| _ = discards.send(run));
    }

    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(&self.shop.bell, PollFlags::IN)
    }

    pub fn reports(&self) -> Vec<Report> {
        let _ = rustix::io::read(&self.shop.bell, &mut [0; 8]);
        mem::take(&mut lock(&self.shop.reports))
    }

    /// Waits for the threads to finish cleaning up.
    pub fn dismiss(&mut self) {
        lock(&self.shop.queue).closed = true;
        self.shop.queued.notify_all();
        self.discards = None;
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl Workshop {
    pub fn report(&self, report: Report) {
        let mut reports = lock(&self.reports);
        reports.push(report);
        if reports.len() == 1 {
            drop(reports);
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    fn work(&self, first: (Launch, Arc<Stop>)) {
        let mut stack = Stack::new();
        let mut next = Some(first);
        while let Some((launch, stop)) = next.take() {
            run::carry_out(self, &launch, &stop, &mut stack);
            let mut queue = lock(&self.queue);
            queue.idle += 1;
            let waited =
                self.queued.wait_timeout_while(queue, LINGER, |queue| queue.runs.is_empty() && !queue.closed);
            let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
            queue.idle -= 1;
            next = queue.runs.pop_front();
        }
    }
}
