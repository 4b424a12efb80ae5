//! The input and the result of a replay. Sites are numbered from 0.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use common::SiteName;
use policy::sharing::SharingRules;

/// The sites to simulate, with their jobs, their links and their outages.
#[derive(Clone, Debug, Default)]
pub struct GridModel {
    pub sites: Vec<SiteModel>,
    /// The links that are set for a pair of sites, in place of the sum of their own. The lower number comes first.
    pub links: BTreeMap<(usize, usize), LinkModel>,
    pub failures: Vec<SiteOutage>,
}

/// One simulated site, and the jobs that are submitted to it.
#[derive(Clone, Debug)]
pub struct SiteModel {
    pub name: SiteName,
    pub cores: u32,
    /// A job runs for its `run` divided by this, wherever it was submitted.
    pub speed: f64,
    /// The sites that it asks directly for room. If this is empty, it asks those with the shortest round trip.
    pub neighbours: Vec<usize>,
    /// The site's link to the network. Between two sites, the delays add and the lower bandwidth applies.
    pub link: LinkModel,
    /// The site's queues, whose members are given as users' numbers.
    pub queues: Arc<SharingRules>,
    /// Whether the site suspends guests for its own jobs, under the default policy.
    pub suspends_guests: bool,
    /// The jobs may be in any order.
    pub jobs: Vec<TraceJob>,
}

/// The delay and bandwidth of a network link.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LinkModel {
    /// The delay in one direction.
    pub delay: Duration,
    /// The rate in bytes a second. With `None`, a transfer takes no time.
    pub bandwidth: Option<u64>,
}

/// The site's machine goes down with all that runs on it, and comes back with its store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SiteOutage {
    pub site: usize,
    pub at: Duration,
    pub lasts: Duration,
}

/// One job of a trace or a generated workload. Its times are on the traces' clock, which all sites share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceJob {
    pub number: u64,
    pub submit: Duration,
    /// The true run time, which only the simulated machine sees, and never the scheduler.
    pub run: Duration,
    pub estimate: Option<Duration>,
    pub cores: u32,
    pub user: u32,
    /// Bytes that must reach another site before the job can start there.
    pub input: u64,
}

/// The rule by which jobs move between sites.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplayPolicy {
    /// No job moves.
    Isolated,
    /// A site over 80% load hands jobs to one that stays at or under 80%.
    Published,
    /// Jobs move as they do between real agents.
    Default,
}

/// The result of a replay: where and when each job ran.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplaySchedule {
    /// The run that finished, for each of each site's `jobs`. It is `None` if no site could run the job.
    pub runs: Vec<Vec<Option<FinishedRun>>>,
    /// How many runs an outage cut short, so that they were run again.
    pub reruns: u64,
    pub reports: u64,
    /// How many reports, requests and handoff messages were sent. Heartbeats and greetings are not counted.
    pub messages: u64,
}

/// Where and when a job ran to its end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FinishedRun {
    pub site: usize,
    pub start: Duration,
    pub end: Duration,
    /// The periods in which it was suspended, in order.
    pub pauses: Box<[Range<Duration>]>,
}

impl FinishedRun {
    /// The periods in which the job held its cores.
    pub fn stretches(&self) -> impl Iterator<Item = Range<Duration>> {
        let starts = [self.start].into_iter().chain(self.pauses.iter().map(|pause| pause.end));
        let ends = self.pauses.iter().map(|pause| pause.start).chain([self.end]);
        starts.zip(ends).map(|(start, end)| start..end)
    }

    /// How long the job held its cores in all.
    pub fn length(&self) -> Duration {
        self.end.saturating_sub(self.start + self.paused())
    }

    pub fn paused(&self) -> Duration {
        self.pauses.iter().map(|pause| pause.end - pause.start).sum()
    }
}

impl SiteModel {
    /// The queue for this user's jobs, or `None` if no queue accepts them.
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
