//! Which runs wait, which are live, and what the agent has yet to hear. All threads share it, under one lock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::{Exit, Outcome, Resources, RunId, Wall};

use super::journal::Journal;
use super::link::Link;
use super::wall_now;
use super::watch::Stop;
use crate::protocol::{Hello, VERSION};
use crate::{Dirs, Event, Launch};

/// How often a full disk is tried again.
const RETRY: Duration = Duration::from_millis(250);
/// While enough runs are queued, news gathers for this long, so that the agent wakes and writes once for all of it.
const GATHER: Duration = Duration::from_millis(50);

pub(super) struct Desk {
    dirs: Dirs,
    pub journal: Journal,
    pub agent: Option<Link>,
    /// Launches that wait for cores or for room on the disk, and since when. They go with the agent that sent
    /// them: the next snapshot lacks them, and so promises that they will not start.
    held: VecDeque<(Launch, Instant)>,
    is_held: BTreeSet<RunId>,
    live: BTreeMap<RunId, Live>,
    used: Resources,
    /// Live runs that no thread has taken yet.
    pub ready: VecDeque<(Launch, Arc<Stop>)>,
    news: Vec<Event>,
    tell_at: Option<Instant>,
    retry_at: Option<Instant>,
    pub is_closing: bool,
}

struct Live {
    stop: Arc<Stop>,
    size: Resources,
    /// What it holds of that now.
    held: Resources,
    /// Whether a snapshot has shown it as running.
    announced: bool,
}

impl Desk {
    pub fn new(dirs: Dirs, journal: Journal) -> Self {
        let (held, is_held, live, used, ready, news, tell_at, retry_at) = Default::default();
        Self {
            dirs,
            journal,
            agent: None,
            held,
            is_held,
            live,
            used,
            ready,
            news,
            tell_at,
            retry_at,
            is_closing: false,
        }
    }

    pub fn has_live_runs(&self) -> bool {
        !self.live.is_empty()
    }

    pub fn knows(&self, run: RunId) -> bool {
        self.journal.runs().contains_key(&run) || self.is_held.contains(&run)
    }

    pub fn greet(&mut self, mut link: Link) {
        link.queue(&Hello { version: VERSION, snapshot: self.journal.snapshot() });
        self.live.values_mut().for_each(|live| live.announced = true);
        self.news.clear();
        self.agent = Some(link);
    }

    pub fn hold(&mut self, launch: Launch) {
        self.is_held.insert(launch.run);
        self.held.push_back((launch, Instant::now()));
        self.admit();
    }

    pub fn drop_held(&mut self) {
        (self.held, self.is_held) = Default::default();
    }

    pub fn cancel(&mut self, run: RunId) {
        if let Some(live) = self.live.get(&run) {
            live.stop.request(Exit::Cancelled);
        } else if self.is_held.remove(&run) {
            self.held.iter().position(|(launch, _)| launch.run == run).and_then(|at| self.held.remove(at));
            self.end(run, Outcome::bare(Exit::Cancelled));
        }
    }

    pub fn suspend(&mut self, run: RunId, is_suspended: bool) {
        let Some(live) = self.live.get_mut(&run) else { return };
        let held = if is_suspended { Resources { cores: 0, ..live.size } } else { live.size };
        self.used = self.used - std::mem::replace(&mut live.held, held) + held;
        live.stop.suspend(is_suspended);
    }

    pub fn stop_all(&mut self, exit: &Exit) {
        self.is_closing = true;
        self.drop_held();
        self.live.values().for_each(|live| live.stop.request(exit.clone()));
    }

    pub fn started(&mut self, run: RunId, since: Wall) {
        if self.live.get(&run).is_some_and(|live| !live.announced) {
            self.news.push(Event::Started(run, since));
        }
    }

    pub fn end(&mut self, run: RunId, outcome: Outcome) {
        self.used = self.used - self.live.remove(&run).map(|live| live.held).unwrap_or_default();
        self.journal.ended(run, outcome.clone());
        if let Some(at) =
            self.news.iter().rposition(|event| matches!(event, Event::Started(other, _) if *other == run))
        {
            self.news.remove(at);
        }
        self.news.push(Event::Ended(run, outcome));
    }

    /// When [`Self::tick`] or [`Self::settle`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let returns =
            self.held.iter().filter_map(|(launch, since)| since.checked_add(launch.patience?)).min();
        [returns, self.tell_at, self.retry_at].into_iter().flatten().min()
    }

    pub fn tick(&mut self) {
        let now = Instant::now();
        self.retry_at.take_if(|at| now >= *at);
        let is_late = |(launch, since): &(Launch, Instant)| {
            launch.patience.is_some_and(|patience| now - *since >= patience)
        };
        if self.held.iter().any(is_late) {
            let late: VecDeque<_>;
            (late, self.held) = std::mem::take(&mut self.held).into_iter().partition(is_late);
            for (launch, _) in late {
                self.is_held.remove(&launch.run);
                self.end(launch.run, Outcome::bare(Exit::Returned));
            }
        }
    }

    /// Starts what fits, writes the journal, and tells the agent if it is time.
    /// Returns whether the main thread has something new to wait for.
    pub fn settle(&mut self) -> bool {
        let before = (self.tell_at, self.retry_at, self.agent.as_ref().is_some_and(Link::is_blocked));
        self.admit();
        let _ = self.journal.flush();
        if self.retry_at.is_none() && self.journal.is_behind() && self.journal.catch_up().is_err() {
            self.retry_at = Some(Instant::now() + RETRY);
        }
        let now = Instant::now();
        if self.news.len() >= self.held.len() || self.tell_at.is_some_and(|at| now >= at) {
            self.tell_at = None;
            self.news.drain(..).for_each(|event| self.agent.iter_mut().for_each(|agent| agent.queue(&event)));
        } else if !self.news.is_empty() {
            self.tell_at.get_or_insert(now + GATHER);
        }
        self.agent.iter_mut().for_each(Link::flush);
        before.0.is_none() && self.tell_at.is_some()
            || before.1.is_none() && self.retry_at.is_some()
            || !before.2 && self.agent.as_ref().is_some_and(Link::is_blocked)
    }

    fn admit(&mut self) {
        while self.retry_at.is_none()
            && let Some((launch, since)) = self.held.pop_front()
        {
            let (run, size) = (launch.run, launch.spec.kit.resources);
            let fits = self.live.is_empty() || launch.room.is_none_or(|room| room.covers(self.used + size));
            if !fits || self.dirs.is_short_of_room() || self.journal.intend(run, wall_now()).is_err() {
                self.retry_at = fits.then(|| Instant::now() + RETRY);
                return self.held.push_front((launch, since));
            }
            self.is_held.remove(&run);
            match Stop::new().map(Arc::new) {
                Ok(stop) => {
                    self.used = self.used + size;
                    self.live.insert(run, Live { stop: stop.clone(), size, held: size, announced: false });
                    self.ready.push_back((launch, stop));
                }
                Err(error) => self.fail(run, &error),
            }
        }
    }

    pub fn fail(&mut self, run: RunId, error: &std::io::Error) {
        self.end(run, Outcome::bare(Exit::NotStarted(format!("the keeper: {error}"))));
    }
}
