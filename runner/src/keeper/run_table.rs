//! Which runs wait, which are live, and what the agent has yet to hear. All threads share it, under one lock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::{Exit, Outcome, Resources, RunId, WallTime};

use super::agent_connection::AgentConnection;
use super::journal::Journal;
use super::shortage::{DiskCheck, StartShortage};
use super::supervisor::RunControl;
use super::waiting_launch::{Held, RETRY_INTERVAL, Wait};
use super::wall_now;
use crate::protocol::{KeeperHello, VERSION};
use crate::{KeeperDirs, KeeperEvent, Launch};

/// While enough runs are queued, news gathers for this long, so that the agent wakes and writes once for all of it.
const EVENT_BATCH_DELAY: Duration = Duration::from_millis(50);

pub(super) struct RunTable {
    disks: DiskCheck,
    binary: String,
    pub journal: Journal,
    pub agent: Option<AgentConnection>,
    /// Launches that wait for cores, or for the end of a shortage. They go with the agent that sent
    /// them: the next snapshot lacks them, and so promises that they will not start.
    held: VecDeque<Held>,
    is_held: BTreeSet<RunId>,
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

struct LiveRun {
    control: Arc<RunControl>,
    size: Resources,
    /// What it holds of that now.
    held: Resources,
    /// Whether a snapshot has shown it as running.
    announced: bool,
    /// If its start fails for a shortage, it is given back and not tried again.
    is_withdrawn: bool,
    wait: Wait,
}

impl RunTable {
    pub fn new(dirs: KeeperDirs, journal: Journal, binary: String) -> Self {
        let (held, is_held, live, used, ready, events, send_events_at, retry_at) = Default::default();
        Self {
            disks: DiskCheck::new(dirs),
            binary,
            journal,
            agent: None,
            held,
            is_held,
            live,
            used,
            ready,
            events,
            send_events_at,
            retry_at,
            has_new_pause: false,
            is_closing: false,
        }
    }

    pub fn has_live_runs(&self) -> bool {
        !self.live.is_empty()
    }

    pub fn knows(&self, run: RunId) -> bool {
        self.journal.runs().contains_key(&run) || self.is_held.contains(&run)
    }

    pub fn attach_agent(&mut self, mut link: AgentConnection) {
        link.queue(&KeeperHello {
            version: VERSION,
            binary: self.binary.clone(),
            snapshot: self.journal.snapshot(),
        });
        self.live.values_mut().for_each(|live| live.announced = true);
        self.events.clear();
        self.agent = Some(link);
    }

    pub fn hold(&mut self, launch: Launch) {
        self.is_held.insert(launch.run);
        self.held.push_back(Held::new(launch));
        self.admit();
    }

    pub fn drop_held(&mut self) {
        (self.held, self.is_held) = Default::default();
    }

    pub fn cancel(&mut self, run: RunId) {
        if let Some(live) = self.live.get(&run) {
            live.control.request(Exit::Cancelled);
        } else {
            self.end_held(run, Exit::Cancelled);
        }
    }

    pub fn withdraw(&mut self, run: RunId) {
        if let Some(live) = self.live.get_mut(&run) {
            live.is_withdrawn = true;
        } else {
            self.end_held(run, Exit::Returned);
        }
    }

    fn end_held(&mut self, run: RunId, exit: Exit) {
        if self.is_held.remove(&run) {
            self.held.retain(|held| held.launch.run != run);
            self.end(run, Outcome::bare(exit));
        }
    }

    /// Takes back a live run whose command could not begin for a shortage.
    pub fn defer(&mut self, launch: Launch, shortage: StartShortage) {
        let run = launch.run;
        let Some(live) = self.live.remove(&run) else { return };
        self.used = self.used - live.held;
        if let Some(exit) = live.control.requested() {
            return self.end(run, Outcome::bare(exit.clone()));
        }
        // An agent that believes it to be running would take it for lost if a later snapshot lacked it.
        if live.is_withdrawn || live.announced {
            return self.end(run, Outcome::bare(Exit::Returned));
        }
        self.journal.forget(run);
        if self.agent.is_some() {
            let mut held = Held { launch, wait: live.wait };
            self.events.extend(held.back_off(shortage).map(|cause| KeeperEvent::Short(run, cause)));
            self.is_held.insert(run);
            self.held.push_front(held);
            self.has_new_pause = true;
        }
    }

    pub fn suspend(&mut self, run: RunId, is_suspended: bool) {
        let Some(live) = self.live.get_mut(&run) else { return };
        let held = if is_suspended { Resources { cores: 0, ..live.size } } else { live.size };
        self.used = self.used - std::mem::replace(&mut live.held, held) + held;
        live.control.suspend(is_suspended);
    }

    pub fn stop_all(&mut self, exit: &Exit) {
        self.is_closing = true;
        self.drop_held();
        self.live.values().for_each(|live| live.control.request(exit.clone()));
    }

    pub fn started(&mut self, run: RunId, since: WallTime) {
        if self.live.get(&run).is_some_and(|live| !live.announced) {
            self.events.push(KeeperEvent::Started(run, since));
        }
    }

    pub fn end(&mut self, run: RunId, outcome: Outcome) {
        self.used = self.used - self.live.remove(&run).map(|live| live.held).unwrap_or_default();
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
        let held = self.held.iter().filter_map(Held::deadline).min();
        [held, self.send_events_at, self.retry_at, self.journal.erasure.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn tick(&mut self) {
        let (now, mut late) = (Instant::now(), Vec::new());
        self.retry_at.take_if(|at| now >= *at);
        self.journal.erase_if_due(now);
        for held in &mut self.held {
            if held.advance(now) {
                late.push(held.launch.run);
            }
        }
        for run in late {
            self.end_held(run, Exit::Returned);
        }
    }

    /// Starts what fits, writes the journal, and tells the agent if it is time.
    /// Returns whether the main thread has something new to wait for.
    pub fn settle(&mut self) -> bool {
        let before = (
            self.send_events_at,
            self.retry_at,
            self.agent.as_ref().is_some_and(AgentConnection::is_blocked),
        );
        self.admit();
        let _ = self.journal.flush();
        if self.retry_at.is_none() && self.journal.is_behind() && self.journal.catch_up().is_err() {
            self.retry_at = Some(Instant::now() + RETRY_INTERVAL);
        }
        let now = Instant::now();
        if self.events.len() >= self.held.len() || self.send_events_at.is_some_and(|at| now >= at) {
            self.send_events_at = None;
            self.events
                .drain(..)
                .for_each(|event| self.agent.iter_mut().for_each(|agent| agent.queue(&event)));
        } else if !self.events.is_empty() {
            self.send_events_at.get_or_insert(now + EVENT_BATCH_DELAY);
        }
        self.agent.iter_mut().for_each(AgentConnection::flush);
        std::mem::take(&mut self.has_new_pause)
            || before.0.is_none() && self.send_events_at.is_some()
            || before.1.is_none() && self.retry_at.is_some()
            || !before.2 && self.agent.as_ref().is_some_and(AgentConnection::is_blocked)
    }

    /// Launches start in order, but one that is paused holds up no other.
    fn admit(&mut self) {
        while let Some(at) = self.held.iter().position(|held| !held.is_paused())
            && self.has_cores_for(&self.held[at].launch)
            && let Some(mut held) = self.held.remove(at)
        {
            let (run, size) = (held.launch.run, held.launch.spec.requirements.resources);
            match self.prepare(&held) {
                Ok(control) => {
                    self.is_held.remove(&run);
                    self.used = self.used + size;
                    self.ready.push_back((held.launch, control.clone()));
                    let (announced, is_withdrawn, wait) = (false, false, held.wait);
                    self.live
                        .insert(run, LiveRun { control, size, held: size, announced, is_withdrawn, wait });
                }
                Err(cause) => {
                    self.events.extend(held.pause(cause).map(|cause| KeeperEvent::Short(run, cause)));
                    self.held.insert(at, held);
                    self.has_new_pause = true;
                }
            }
        }
    }

    /// A launch that cannot be given back must start some day. One that can may be waiting for another keeper's cores.
    fn has_cores_for(&self, launch: &Launch) -> bool {
        self.live.is_empty() && launch.patience.is_none()
            || launch.room.is_none_or(|room| room.covers(self.used + launch.spec.requirements.resources))
    }

    /// Records the intent to start. The error says why the launch must wait.
    fn prepare(&mut self, held: &Held) -> Result<Arc<RunControl>, String> {
        self.disks.admits(held)?;
        let control =
            RunControl::new().map_err(|error| format!("the keeper cannot open a descriptor: {error}"))?;
        let intended = self.journal.intend(held.launch.run, wall_now());
        intended.map_err(|error| format!("the keeper cannot write its journal: {error}"))?;
        Ok(Arc::new(control))
    }
}
