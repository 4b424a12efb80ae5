//! The keeper's main thread: takes requests, keeps time, and knows when to go.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::{Exit, Outcome, Output, RunId};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::crew::Workshop;
use super::desk::Desk;
use super::journal::{Journal, State};
use super::link::Link;
use super::{procs, scratch};
use crate::disk::is_full;
use crate::protocol::{Request, identify};
use crate::{KeeperDirs, Launch};

/// How long a new keeper waits for the agent that started it.
const FIRST_CONTACT: Duration = Duration::from_secs(5);

pub(super) struct Server {
    shop: Arc<Workshop>,
    /// `None` once told to terminate.
    listener: Option<UnixListener>,
    terminate: OwnedFd,
    expected_until: Option<Instant>,
}

impl Server {
    /// Ends what a dead keeper left running.
    pub fn recover(dirs: KeeperDirs, listener: UnixListener, terminate: OwnedFd) -> io::Result<Self> {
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
            journal.ended(run, super::salvage(&dirs, run, since, exit));
        }
        scratch::tidy(&dirs, journal.runs().keys());
        match journal.catch_up() {
            Err(error) if !is_full(&error) => return Err(error),
            _ => {}
        }
        let shop =
            Workshop::new(dirs.clone(), Desk::new(dirs, journal, identify("/proc/self/exe".as_ref())?))?;
        // A journal that is behind is tried again.
        shop.at_desk(|_| ());
        Ok(Self {
            shop,
            listener: Some(listener),
            terminate,
            expected_until: Some(Instant::now() + FIRST_CONTACT),
        })
    }

    pub fn serve(mut self) -> io::Result<()> {
        while self.shop.look(|desk| self.is_needed(desk)) {
            let [rung, terminated, called, asked] = self.wait()?;
            self.expected_until.take_if(|deadline| Instant::now() >= *deadline);
            if rung {
                self.shop.bell.silence();
            }
            let (mut done, shop) = (Vec::new(), self.shop.clone());
            shop.at_desk(|desk| {
                if asked {
                    self.receive(desk, &mut done);
                }
                if called {
                    self.accept(desk, &mut done);
                }
                if terminated {
                    self.wind_down(desk);
                }
                desk.tick();
            });
            done.into_iter().for_each(|run| shop.discard(run));
        }
        // An agent that is connecting just now sees the socket close, and starts another keeper.
        self.stop_listening();
        self.shop.dismiss();
        self.shop.look(|desk| {
            scratch::tidy(&self.shop.bench.dirs, desk.journal.runs().keys());
            desk.journal.close()
        })
    }

    fn is_needed(&self, desk: &mut Desk) -> bool {
        if desk.has_live_runs() || self.listener.is_none() {
            return desk.has_live_runs();
        }
        desk.agent.is_some()
            || self.expected_until.is_some()
            // Outcomes that only this process holds are worth waiting for room.
            || !desk.journal.runs().is_empty() && desk.journal.catch_up().is_err_and(|error| is_full(&error))
    }

    fn wait(&self) -> io::Result<[bool; 4]> {
        let (agent, deadline) =
            self.shop.look(|desk| (desk.agent.as_ref().map(Link::interest), desk.deadline()));
        let sources = [
            Some(PollFd::new(self.shop.bell.fd(), PollFlags::IN)),
            Some(PollFd::new(&self.terminate, PollFlags::IN)),
            self.listener.as_ref().map(|listener| PollFd::new(listener, PollFlags::IN)),
            agent.as_ref().map(|(stream, flags)| PollFd::new(stream, *flags)),
        ];
        let timeout = deadline.into_iter().chain(self.expected_until).min();
        let timeout = timeout.and_then(|at| at.saturating_duration_since(Instant::now()).try_into().ok());
        let mut fds: Vec<_> = sources.iter().flatten().cloned().collect();
        match poll(&mut fds, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut ready = fds.iter().map(|fd| !fd.revents().is_empty());
        Ok(sources.map(|source| source.is_some() && ready.next() == Some(true)))
    }

    fn accept(&mut self, desk: &mut Desk, done: &mut Vec<RunId>) {
        let Some(Ok((stream, _))) = self.listener.as_ref().map(UnixListener::accept) else { return };
        let Ok(link) = Link::admit(stream) else { return };
        // No request of the old agent may take effect after the snapshot.
        desk.agent.iter_mut().for_each(Link::cut_off);
        while desk.agent.is_some() {
            self.receive(desk, done);
        }
        desk.greet(link);
        self.expected_until = None;
    }

    /// Runs whose files are no longer needed are added to `done`.
    fn receive(&self, desk: &mut Desk, done: &mut Vec<RunId>) {
        for request in desk.agent.as_mut().map(Link::receive).unwrap_or_default() {
            match request {
                Request::Start(Launch { run, .. }) | Request::Reject(run, _) if desk.knows(run) => {}
                // The next keeper's snapshot will lack it, and the agent will ask again.
                Request::Start(_) if self.listener.is_none() => {}
                Request::Start(launch) => desk.hold(launch),
                Request::Reject(run, cause) => desk.end(run, Outcome::bare(Exit::NotStarted(cause))),
                Request::Cancel(run) => desk.cancel(run),
                Request::Withdraw(run) => desk.withdraw(run),
                Request::Suspend(run, is_suspended) => desk.suspend(run, is_suspended),
                Request::Forget(run) => {
                    let Some(State::Ended(outcome)) = desk.journal.runs().get(&run) else { continue };
                    done.extend((outcome.output != Output::default()).then_some(run));
                    desk.journal.forget(run);
                }
            }
        }
        if desk.agent.take_if(|agent| !agent.is_open()).is_some() {
            desk.drop_held();
        }
    }

    fn wind_down(&mut self, desk: &mut Desk) {
        let _ = rustix::io::read(&self.terminate, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        self.stop_listening();
        desk.stop_all(&Exit::Lost("its keeper was told to stop".into()));
    }

    fn stop_listening(&mut self) {
        if self.listener.take().is_some() {
            let _ = fs::remove_file(self.shop.bench.dirs.socket());
        }
    }
}
