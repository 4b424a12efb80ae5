//! What a replay is given, and what it gives back. Sites are numbered from 0.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use common::SiteName;
use policy::sharing::SharingRules;

#[derive(Clone, Debug, Default)]
pub struct GridModel {
    pub sites: Vec<SiteModel>,
    /// Pairs whose link is not what their two sites' own add up to. The lower number comes first.
    pub links: BTreeMap<(usize, usize), LinkModel>,
    pub failures: Vec<SiteOutage>,
}

#[derive(Clone, Debug)]
pub struct SiteModel {
    pub name: SiteName,
    pub cores: u32,
    /// A job runs for its `run` divided by this, wherever it was submitted.
    pub speed: f64,
    /// If empty, the sites with the shortest round trip.
    pub neighbours: Vec<usize>,
    /// Its way to the rest. Between two sites, delays add and the lower bandwidth holds.
    pub link: LinkModel,
    /// Their members are users' numbers.
    pub queues: Arc<SharingRules>,
    /// In any order.
    pub jobs: Vec<TraceJob>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LinkModel {
    /// One way.
    pub delay: Duration,
    /// Bytes a second. `None` takes no time.
    pub bandwidth: Option<u64>,
}

/// The site's machine goes down with all that runs on it, and comes back with its store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SiteOutage {
    pub site: usize,
    pub at: Duration,
    pub lasts: Duration,
}

/// Times are on the traces' own clock, which all sites share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceJob {
    pub number: u64,
    pub submit: Duration,
    /// Only the simulated machine sees this, never the scheduler.
    pub run: Duration,
    pub estimate: Option<Duration>,
    pub cores: u32,
    pub user: u32,
    /// Bytes that must reach another site before the job can start there.
    pub input: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplayPolicy {
    Isolated,
    Published,
    Default,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplaySchedule {
    /// For each site, and each of its `jobs`: the run that finished. `None` if no site open to it is large enough.
    pub runs: Vec<Vec<Option<FinishedRun>>>,
    /// Runs that a failure cut short, and that were made again.
    pub reruns: u64,
    pub reports: u64,
    /// Reports, requests and handoffs between sites. Heartbeats and greetings are not counted.
    pub messages: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FinishedRun {
    pub site: usize,
    pub start: Duration,
    pub end: Duration,
    /// When it was suspended, in order.
    pub pauses: Box<[Range<Duration>]>,
}

impl FinishedRun {
    /// When it held its cores.
    pub fn stretches(&self) -> impl Iterator<Item = Range<Duration>> {
        let starts = [self.start].into_iter().chain(self.pauses.iter().map(|pause| pause.end));
        let ends = self.pauses.iter().map(|pause| pause.start).chain([self.end]);
        starts.zip(ends).map(|(start, end)| start..end)
    }

    /// For how long it held them.
    pub fn length(&self) -> Duration {
        self.end.saturating_sub(self.start + self.paused())
    }

    pub fn paused(&self) -> Duration {
        self.pauses.iter().map(|pause| pause.end - pause.start).sum()
    }
}

impl SiteModel {
    /// `None` if no queue will have this user.
    pub fn queue_of(&self, user: u32) -> Option<&str> {
        self.queues.choose(None, &user.to_string(), false).ok()
    }
}

impl GridModel {
    pub fn link(&self, a: usize, b: usize) -> LinkModel {
        self.links.get(&(a.min(b), a.max(b))).copied().unwrap_or_else(|| {
            let (a, b) = (self.sites[a].link, self.sites[b].link);
            LinkModel {
                delay: a.delay + b.delay,
                bandwidth: a.bandwidth.into_iter().chain(b.bandwidth).min(),
            }
        })
    }
}
