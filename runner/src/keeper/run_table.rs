//! Which runs wait, which are live, and what the agent has yet to hear. All threads share it, under one lock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::cause::{StartDelay, StartStep};
use common::{Exit, Outcome, Resources, RunId, WallTime};
use policy::StartQueue;

use super::agent_connection::AgentConnection;
use super::journal::Journal;
use super::run_control::RunControl;
use super::shortage::{DiskCheck, StartShortage};
use super::waiting_launch::{RETRY_INTERVAL, StartRetry, WaitingLaunch};
use super::wall_now;
use crate::protocol::{KeeperHello, VERSION};
use crate::{KeeperEvent, Launch};

/// While enough runs are queued, events gather for this long, so that the agent wakes and writes once for all of them.
const EVENT_BATCH_DELAY: Duration = Duration::from_millis(50);

/// The keeper's waiting and live runs, with its journal and its connection to the agent.
pub(super) struct RunTable {
    disks: DiskCheck,
    binary: String,
    pub journal: Journal,
    pub agent: Option<AgentConnection>,
    /// Launches that wait for cores, or for the end of a shortage. They go with the agent that sent
    /// them: the next snapshot lacks them, and so promises that they will not start.
    waiting: StartQueue<WaitingLaunch, Instant>,
    live: BTreeMap<RunId, LiveRun>,
    used: Resources,
    /// Live runs that no thread has taken yet.
    pub ready: VecDeque<(Launch, Arc<RunControl>)>,
    events: Vec<KeeperEvent>,
    send_events_at: Option<Instant>,
    /// When a journal that is behind is tried again.
    retry_at: Option<Instant>,
    /// A launch has been paused, and the main thread has yet to learn until when.
    has_new_pause: bool,
    pub is_closing: bool,
}

/// A run whose start is in the journal, and which has not ended.
struct LiveRun {
    control: Arc<RunControl>,
    size: Resources,
    /// The part of `size` that it holds now. A suspended run holds no cores.
    in_use: Resources,
    /// Whether a snapshot has shown it as running.
    announced: bool,
    retry: StartRetry,
}

impl RunTable {
    pub fn new(disks: DiskCheck, journal: Journal, binary: String) -> Self {
        Self {
            disks,
            binary,
            journal,
            agent: None,
            waiting: StartQueue::default(),
            live: BTreeMap::new(),
            used: Resources::default(),
            ready: VecDeque::new(),
            events: Vec::new(),
            send_events_at: None,
            retry_at: None,
            has_new_pause: false,
            is_closing: false,
        }
    }

    pub fn has_live_runs(&self) -> bool {
        !self.live.is_empty()
    }

    pub fn knows(&self, run: RunId) -> bool {
        self.journal.runs().contains_key(&run) || self.waiting.contains(run)
    }

    pub fn attach_agent(&mut self, mut connection: AgentConnection) {
        connection.queue(&KeeperHello {
            version: VERSION,
            binary: self.binary.clone(),
            snapshot: self.journal.snapshot(),
        });
        for live in self.live.values_mut() {
            live.announced = true;
        }
        self.events.clear();
        self.agent = Some(connection);
    }

    pub fn enqueue(&mut self, launch: Launch) {
        self.waiting.push_back(WaitingLaunch::new(launch).into_queued(None));
        self.start_waiting();
    }

    pub fn drop_waiting(&mut self) {
        self.waiting.clear();
    }

    pub fn cancel(&mut self, run: RunId) {
        if let Some(live) = self.live.get(&run) {
            live.control.request(Exit::Cancelled);
        } else {
            self.end_waiting(run, Exit::Cancelled);
        }
    }

    pub fn withdraw(&mut self, run: RunId) {
        if let Some(live) = self.live.get(&run) {
            live.control.withdraw();
        } else {
            self.end_waiting(run, Exit::Returned);
        }
    }

    fn end_waiting(&mut self, run: RunId, exit: Exit) {
        if self.waiting.remove(run).is_some() {
            self.end(run, Outcome::bare(exit));
        }
    }

    /// Takes back a live run whose command could not begin for a shortage.
    pub fn defer(&mut self, launch: Launch, shortage: StartShortage) {
        let run = launch.run;
        let Some(live) = self.live.remove(&run) else { return };
        self.used = self.used - live.in_use;
        if let Some(exit) = live.control.instead_of_starting() {
            return self.end(run, Outcome::bare(exit));
        }
        // An agent that believes it to be running would take it for lost if a later snapshot lacked it.
        if live.announced {
            return self.end(run, Outcome::bare(Exit::Returned));
        }
        self.journal.forget(run);
        if self.agent.is_some() {
            let mut retry = live.retry;
            let retry_at = retry.back_off(&shortage);
            if retry.update_cause(&shortage.cause) {
                self.events.push(KeeperEvent::Short(run, shortage.cause));
            }
            self.waiting.push_front(WaitingLaunch { launch, retry }.into_queued(Some(retry_at)));
            self.has_new_pause = true;
        }
    }

    pub fn suspend(&mut self, run: RunId, is_suspended: bool) {
        let Some(live) = self.live.get_mut(&run) else { return };
        let in_use = if is_suspended { Resources { cores: 0, ..live.size } } else { live.size };
        self.used = self.used - live.in_use + in_use;
        live.in_use = in_use;
        live.control.suspend(is_suspended);
    }

    pub fn stop_all(&mut self, exit: &Exit) {
        self.is_closing = true;
        self.drop_waiting();
        for live in self.live.values() {
            live.control.request(exit.clone());
        }
    }

    pub fn started(&mut self, run: RunId, since: WallTime) {
        if self.live.get(&run).is_some_and(|live| !live.announced) {
            self.events.push(KeeperEvent::Started(run, since));
        }
    }

    pub fn end(&mut self, run: RunId, outcome: Outcome) {
        if let Some(live) = self.live.remove(&run) {
            self.used = self.used - live.in_use;
        }
        self.journal.ended(run, outcome.clone());
        if let Some(at) = self
            .events
            .iter()
            .rposition(|event| matches!(event, KeeperEvent::Started(other, _) if *other == run))
        {
            self.events.remove(at);
        }
        self.events.push(KeeperEvent::Ended(run, outcome));
    }

    /// When [`Self::tick`] or [`Self::settle`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        [self.waiting.deadline(), self.send_events_at, self.retry_at, self.journal.erasure.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn tick(&mut self) {
        let now = Instant::now();
        self.retry_at.take_if(|at| now >= *at);
        self.journal.erase_if_due(now);
        for overdue in self.waiting.advance(now) {
            self.end(overdue.run, Outcome::bare(Exit::Returned));
        }
    }

    /// Starts what fits, writes the journal, and tells the agent if it is time.
    /// Returns whether the main thread has something new to wait for.
    pub fn settle(&mut self) -> bool {
        let had_send_timer = self.send_events_at.is_some();
        let had_retry_timer = self.retry_at.is_some();
        let was_blocked = self.is_agent_blocked();
        self.start_waiting();
        let _ = self.journal.flush();
        if self.retry_at.is_none() && self.journal.is_behind() && self.journal.catch_up().is_err() {
            self.retry_at = Some(Instant::now() + RETRY_INTERVAL);
        }
        self.send_events_if_due();
        std::mem::take(&mut self.has_new_pause)
            || !had_send_timer && self.send_events_at.is_some()
            || !had_retry_timer && self.retry_at.is_some()
            || !was_blocked && self.is_agent_blocked()
    }

    fn is_agent_blocked(&self) -> bool {
        self.agent.as_ref().is_some_and(AgentConnection::is_blocked)
    }

    fn send_events_if_due(&mut self) {
        let now = Instant::now();
        if self.events.len() >= self.waiting.len() || self.send_events_at.is_some_and(|at| now >= at) {
            self.send_events_at = None;
            for event in self.events.drain(..) {
                if let Some(agent) = &mut self.agent {
                    agent.queue(&event);
                }
            }
        } else if !self.events.is_empty() {
            self.send_events_at.get_or_insert(now + EVENT_BATCH_DELAY);
        }
        if let Some(agent) = &mut self.agent {
            agent.flush();
        }
    }

    /// Makes live, in order, each waiting launch that fits. One that meets a shortage is paused.
    fn start_waiting(&mut self) {
        while let Some(next) = self.waiting.next_startable(self.used, self.live.is_empty()) {
            let run = next.run;
            match record_intent(&mut self.disks, &mut self.journal, &next.request) {
                Ok(control) => self.make_live(run, control),
                Err(cause) => {
                    next.paused_until = Some(Instant::now() + RETRY_INTERVAL);
                    if next.request.retry.update_cause(&cause) {
                        self.events.push(KeeperEvent::Short(run, cause));
                    }
                    self.has_new_pause = true;
                }
            }
        }
    }

    fn make_live(&mut self, run: RunId, control: Arc<RunControl>) {
        let Some(start) = self.waiting.remove(run) else { return };
        let WaitingLaunch { launch, retry } = start.request;
        let size = start.size;
        self.used = self.used + size;
        self.ready.push_back((launch, control.clone()));
        self.live.insert(run, LiveRun { control, size, in_use: size, announced: false, retry });
    }
}

/// Records in the journal that a launch is about to start. The error tells the agent why it must wait instead.
fn record_intent(
    disks: &mut DiskCheck,
    journal: &mut Journal,
    waiting: &WaitingLaunch,
) -> Result<Arc<RunControl>, StartDelay> {
    disks.admits(waiting)?;
    let control =
        RunControl::new().map_err(|error| StartShortage::new(StartStep::OpenDescriptor, &error).cause)?;
    let intended = journal.intend(waiting.launch.run, wall_now());
    intended.map_err(|error| StartShortage::new(StartStep::WriteJournal, &error).cause)?;
    Ok(Arc::new(control))
}
