//! The keeper's main thread, which takes requests, runs the timers, and decides when the keeper exits.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::cause::LossCause;
use common::{Exit, Outcome, Output, RunId};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::agent_connection::AgentConnection;
use super::cgroups::TaskCgroups;
use super::execute::RunContext;
use super::journal::{Journal, RunRecord};
use super::run_table::RunTable;
use super::shortage::DiskCheck;
use super::workers::WorkerPool;
use super::{processes, scratch};
use crate::protocol::{KeeperRequest, binary_identity};
use crate::{KeeperDirs, Launch};
use files::disk::is_full;

/// How long a new keeper waits for the agent that started it.
const FIRST_CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);

/// The state of the keeper's main thread.
pub(super) struct KeeperServer {
    workers: Arc<WorkerPool>,
    /// This is `None` once the keeper has been told to terminate.
    listener: Option<UnixListener>,
    terminate: OwnedFd,
    expected_until: Option<Instant>,
}

impl KeeperServer {
    /// Reads the journal, and ends what a dead keeper left running.
    pub fn recover(dirs: KeeperDirs, listener: UnixListener, terminate: OwnedFd) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let mut journal = Journal::load(dirs.journal())?;
        let orphans: Vec<_> = (journal.runs().iter())
            .filter_map(|(&run, state)| match *state {
                RunRecord::Live { since, process } => Some((run, since, process)),
                RunRecord::Ended(_) => None,
            })
            .collect();
        processes::kill_survivors(
            orphans.iter().map(|&(run, _, process)| (processes::tag(&dirs, run), process)),
        );
        for (run, since, _) in orphans {
            let exit = Exit::lost(LossCause::KeeperDied);
            journal.ended(run, super::salvage(&dirs, run, since, exit));
        }
        scratch::tidy(&dirs, journal.runs().keys());
        match journal.catch_up() {
            Err(error) if !is_full(&error) => return Err(error),
            _ => {}
        }
        let context =
            RunContext { cgroups: TaskCgroups::from_systemd(), ..RunContext::new(dirs.clone(), None) };
        let disks = DiskCheck::new(dirs, context.disk_watch.clone());
        let table = RunTable::new(disks, journal, binary_identity("/proc/self/exe".as_ref())?);
        let workers = WorkerPool::new(context, table)?;
        // A journal that is behind is tried again.
        workers.update(|_| ());
        Ok(Self {
            workers,
            listener: Some(listener),
            terminate,
            expected_until: Some(Instant::now() + FIRST_CONNECTION_TIMEOUT),
        })
    }

    pub fn serve(mut self) -> io::Result<()> {
        while self.workers.inspect(|table| self.is_needed(table)) {
            let [woken, terminated, has_connection, has_requests] = self.wait()?;
            self.expected_until.take_if(|deadline| Instant::now() >= *deadline);
            if woken {
                self.workers.waker.reset();
            }
            let mut forgotten = Vec::new();
            let workers = self.workers.clone();
            workers.update(|table| {
                if has_requests {
                    self.receive(table, &mut forgotten);
                }
                if has_connection {
                    self.accept(table, &mut forgotten);
                }
                if terminated {
                    self.begin_shutdown(table);
                }
                table.tick();
            });
            for run in forgotten {
                workers.discard(run);
            }
        }
        // An agent that is connecting just now sees the socket close, and starts another keeper.
        self.stop_listening();
        self.workers.shut_down();
        self.workers.inspect(|table| {
            scratch::tidy(&self.workers.context.dirs, table.journal.runs().keys());
            table.journal.close()
        })
    }

    fn is_needed(&self, table: &mut RunTable) -> bool {
        if table.has_live_runs() || self.listener.is_none() {
            return table.has_live_runs();
        }
        table.agent.is_some()
            || self.expected_until.is_some()
            // Outcomes that only this process holds are worth waiting for room.
            || !table.journal.runs().is_empty() && table.journal.catch_up().is_err_and(|error| is_full(&error))
    }

    fn wait(&self) -> io::Result<[bool; 4]> {
        let (agent, deadline) = self
            .workers
            .inspect(|table| (table.agent.as_ref().map(AgentConnection::interest), table.deadline()));
        let sources = [
            Some(PollFd::new(self.workers.waker.fd(), PollFlags::IN)),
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

    fn accept(&mut self, table: &mut RunTable, forgotten: &mut Vec<RunId>) {
        let Some(Ok((stream, _))) = self.listener.as_ref().map(UnixListener::accept) else { return };
        let Ok(connection) = AgentConnection::admit(stream) else { return };
        // No request of the old agent may take effect after the snapshot.
        if let Some(old) = &mut table.agent {
            old.cut_off();
        }
        while table.agent.is_some() {
            self.receive(table, forgotten);
        }
        table.attach_agent(connection);
        self.expected_until = None;
    }

    /// Handles the agent's requests. Runs whose files are no longer needed are added to `forgotten`.
    fn receive(&self, table: &mut RunTable, forgotten: &mut Vec<RunId>) {
        for request in table.agent.as_mut().map(AgentConnection::receive).unwrap_or_default() {
            match request {
                KeeperRequest::Start(Launch { run, .. }) | KeeperRequest::Reject(run, _)
                    if table.knows(run) => {}
                // The next keeper's snapshot will lack it, and the agent will ask again.
                KeeperRequest::Start(_) if self.listener.is_none() => {}
                KeeperRequest::Start(launch) => table.enqueue(launch),
                KeeperRequest::Reject(run, cause) => table.end(run, Outcome::bare(Exit::not_started(cause))),
                KeeperRequest::Cancel(run) => table.cancel(run),
                KeeperRequest::Withdraw(run) => table.withdraw(run),
                KeeperRequest::Suspend(run, is_suspended) => table.suspend(run, is_suspended),
                KeeperRequest::Forget(run) => {
                    let Some(RunRecord::Ended(outcome)) = table.journal.runs().get(&run) else { continue };
                    if outcome.output != Output::default() {
                        forgotten.push(run);
                    }
                    table.journal.forget(run);
                }
            }
        }
        if table.agent.take_if(|agent| !agent.is_open()).is_some() {
            table.drop_waiting();
        }
    }

    fn begin_shutdown(&mut self, table: &mut RunTable) {
        let _ = rustix::io::read(&self.terminate, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        self.stop_listening();
        table.stop_all(&Exit::lost(LossCause::KeeperStopped));
    }

    fn stop_listening(&mut self) {
        if self.listener.take().is_some() {
            let _ = fs::remove_file(self.workers.context.dirs.socket());
        }
    }
}
