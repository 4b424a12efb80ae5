//! The keeper's main thread: takes requests, records what happens, tells the agent, and knows when to go.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::{Exit, Outcome, Output, RunId};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::Rlimit;

use super::crew::{Crew, Report};
use super::journal::{Journal, State};
use super::link::Link;
use super::run::Stop;
use super::{capture, procs, scratch, wall_now};
use crate::protocol::{Hello, Request, VERSION};
use crate::{Dirs, Event, Launch};

/// How long a new keeper waits for the agent that started it.
const FIRST_CONTACT: Duration = Duration::from_secs(5);
/// How often a full disk is tried again.
const RETRY: Duration = Duration::from_millis(250);

pub(super) struct Server {
    dirs: Dirs,
    /// `None` once told to terminate.
    listener: Option<UnixListener>,
    terminate: OwnedFd,
    agent: Option<Link>,
    expected_until: Option<Instant>,
    journal: Journal,
    retry_at: Instant,
    crew: Crew,
    live: BTreeMap<RunId, Live>,
    /// Launches that wait for room on the disk. They go with the agent that sent them: the next
    /// snapshot lacks them, and so promises that they will not start.
    held: VecDeque<Launch>,
}

struct Live {
    stop: Arc<Stop>,
    /// Whether a snapshot has shown it as running.
    announced: bool,
}

impl Server {
    /// Ends what a dead keeper left running.
    pub fn recover(
        dirs: Dirs,
        listener: UnixListener,
        terminate: OwnedFd,
        open_files: Rlimit,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let mut journal = Journal::load(dirs.journal())?;
        let orphans: Vec<_> = (journal.runs().iter())
            .filter_map(|(&run, state)| match *state {
                State::Live { since, process } => Some((run, since, process)),
                State::Ended(_) => None,
            })
            .collect();
        procs::kill_survivors(orphans.iter().map(|&(run, _, process)| (procs::tag(&dirs, run), process)));
        for (run, since, _) in orphans {
            let exit = Exit::Lost("its keeper or its machine stopped while it ran".into());
            let output = capture::salvage(&dirs, run, scratch::salvage(&dirs, run));
            journal.ended(run, Outcome { started: Some(since), output, ..Outcome::bare(exit) });
        }
        scratch::tidy(&dirs, journal.runs().keys());
        match journal.catch_up() {
            Err(error) if !is_full(&error) => return Err(error),
            _ => {}
        }
        Ok(Self {
            crew: Crew::new(dirs.clone(), open_files)?,
            dirs,
            listener: Some(listener),
            terminate,
            agent: None,
            expected_until: Some(Instant::now() + FIRST_CONTACT),
            journal,
            retry_at: Instant::now(),
            live: BTreeMap::new(),
            held: VecDeque::new(),
        })
    }

    pub fn serve(mut self) -> io::Result<()> {
        while self.is_needed() {
            let [reported, terminated, called, asked] = self.wait()?;
            if reported {
                self.crew.reports().into_iter().for_each(|report| self.handle_report(report));
            }
            if asked {
                self.receive();
            }
            if called {
                self.accept();
            }
            if terminated {
                self.wind_down();
            }
            self.retry();
            self.agent.iter_mut().for_each(Link::flush);
        }
        // An agent that is connecting just now sees the socket close, and starts another keeper.
        self.stop_listening();
        self.crew.dismiss();
        scratch::tidy(&self.dirs, self.journal.runs().keys());
        self.journal.close()
    }

    fn is_needed(&mut self) -> bool {
        if !self.live.is_empty() || self.listener.is_none() {
            return !self.live.is_empty();
        }
        self.agent.is_some()
            || self.expected_until.is_some_and(|deadline| Instant::now() < deadline)
            // Outcomes that only this process holds are worth waiting for room.
            || !self.journal.runs().is_empty() && self.journal.catch_up().is_err_and(|error| is_full(&error))
    }

    fn wait(&self) -> io::Result<[bool; 4]> {
        let sources = [
            Some(self.crew.interest()),
            Some(PollFd::new(&self.terminate, PollFlags::IN)),
            self.listener.as_ref().map(|listener| PollFd::new(listener, PollFlags::IN)),
            self.agent.as_ref().map(Link::interest),
        ];
        let timeout = if self.journal.is_behind() || !self.held.is_empty() {
            Some(RETRY)
        } else {
            self.expected_until.map(|deadline| deadline.saturating_duration_since(Instant::now()))
        };
        let mut fds: Vec<_> = sources.iter().flatten().cloned().collect();
        match poll(&mut fds, timeout.and_then(|span| span.try_into().ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut ready = fds.iter().map(|fd| !fd.revents().is_empty());
        Ok(sources.map(|source| source.is_some() && ready.next() == Some(true)))
    }

    fn accept(&mut self) {
        let Some(Ok((stream, _))) = self.listener.as_ref().map(UnixListener::accept) else { return };
        let Ok(mut link) = Link::admit(stream) else { return };
        // No request of the old agent may take effect after the snapshot.
        self.agent.iter_mut().for_each(Link::cut_off);
        while self.agent.is_some() {
            self.receive();
        }
        link.queue(&Hello { version: VERSION, snapshot: self.journal.snapshot() });
        self.live.values_mut().for_each(|live| live.announced = true);
        self.agent = Some(link);
        self.expected_until = None;
    }

    fn receive(&mut self) {
        for request in self.agent.as_mut().map(Link::receive).unwrap_or_default() {
            self.handle_request(request);
        }
        if self.agent.take_if(|agent| !agent.is_open()).is_some() {
            self.held.clear();
        }
    }

    fn handle_request(&mut self, request: Request) {
        match request {
            Request::Start(Launch { run, .. }) | Request::Reject(run, _) if self.knows(run) => {}
            // The next keeper's snapshot will lack it, and the agent will ask again.
            Request::Start(_) if self.listener.is_none() => {}
            Request::Start(launch) => {
                self.held.push_back(launch);
                if self.held.len() == 1 {
                    self.start_held();
                }
            }
            Request::Reject(run, cause) => self.end(run, Outcome::bare(Exit::NotStarted(cause))),
            Request::Cancel(run) => {
                if let Some(live) = self.live.get(&run) {
                    live.stop.request(Exit::Cancelled);
                } else if let Some(position) = self.held.iter().position(|launch| launch.run == run) {
                    self.held.remove(position);
                    self.end(run, Outcome::bare(Exit::Cancelled));
                }
            }
            Request::Forget(run) => {
                let Some(State::Ended(outcome)) = self.journal.runs().get(&run) else { return };
                if outcome.output != Output::default() {
                    self.crew.discard(run);
                }
                self.journal.forget(run);
            }
        }
    }

    fn knows(&self, run: RunId) -> bool {
        self.journal.runs().contains_key(&run) || self.held.iter().any(|launch| launch.run == run)
    }

    fn start_held(&mut self) {
        while let Some(launch) = self.held.pop_front() {
            let run = launch.run;
            if self.dirs.is_short_of_room() || self.journal.intend(run, wall_now()).is_err() {
                return self.held.push_front(launch);
            }
            match self.crew.start(launch) {
                Ok(stop) => drop(self.live.insert(run, Live { stop, announced: false })),
                Err(error) => self.end(run, Outcome::bare(Exit::NotStarted(format!("the keeper: {error}")))),
            }
        }
    }

    fn retry(&mut self) {
        if (self.journal.is_behind() || !self.held.is_empty()) && Instant::now() >= self.retry_at {
            self.retry_at = Instant::now() + RETRY;
            if self.journal.catch_up().is_ok() {
                self.start_held();
            }
        }
    }

    fn handle_report(&mut self, report: Report) {
        match report {
            Report::Started(run, since, process) => {
                process.into_iter().for_each(|process| self.journal.spawned(run, process));
                if self.live.get(&run).is_some_and(|live| !live.announced) {
                    self.tell(&Event::Started(run, since));
                }
            }
            Report::Ended(run, outcome) => self.end(run, outcome),
        }
    }

    fn end(&mut self, run: RunId, outcome: Outcome) {
        self.live.remove(&run);
        self.journal.ended(run, outcome.clone());
        self.tell(&Event::Ended(run, outcome));
    }

    fn tell(&mut self, event: &Event) {
        self.agent.iter_mut().for_each(|agent| agent.queue(event));
    }

    fn wind_down(&mut self) {
        let _ = rustix::io::read(&self.terminate, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        self.stop_listening();
        self.held.clear();
        for live in self.live.values() {
            live.stop.request(Exit::Lost("its keeper was told to stop".into()));
        }
    }

    fn stop_listening(&mut self) {
        if self.listener.take().is_some() {
            let _ = fs::remove_file(self.dirs.socket());
        }
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge)
}
