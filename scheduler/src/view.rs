//! What a site can tell its users from memory, without asking any other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use common::{Digest, JobNo, Level, Load, Period, RunId, SiteId, Ticket};
use policy::{Figures, Forecast, Waiting};

use crate::balance::{Scales, Verdict};
use crate::jobs::Repute;
use crate::{Job, Member, Roster, Site, Stage, Task};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub load_reports_sent: u64,
    pub jobs_forwarded: u64,
    pub jobs_received: u64,
}

/// Sums that the site keeps as it goes, so that they cost nothing to ask for.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub unfinished_jobs: usize,
    /// Attempts that some site has or may have.
    pub placed_tasks: usize,
    pub waiting_cores: u64,
    /// To runs here, whatever their origin.
    pub committed_cores: u64,
    entered: [u64; 6],
}

impl Workload {
    /// How many of this site's tasks have ended so since the agent started.
    pub fn ended(&self, stage: Stage) -> u64 {
        self.entered[stage as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoleView {
    pub epoch: u64,
    pub master: Option<SiteId>,
    pub backup: Option<SiteId>,
}

#[derive(Clone, Copy, Debug)]
pub struct MemberView<'a> {
    pub site: SiteId,
    pub member: &'a Member,
    pub up: bool,
    pub load: Load,
    pub level: Level,
    pub link: Link,
    pub traffic: Traffic,
}

/// Tasks that have moved between this site and another since the agent started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub sent: u64,
    pub received: u64,
}

/// Changes when roles, members, loads or traffic do, and costs the same in any size of grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revision {
    roles: RoleView,
    roster: u64,
    table: u64,
    load: Load,
    counters: Counters,
}

/// What has been measured of the way to another site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub round_trip: Option<Duration>,
    /// Bytes a second.
    pub bandwidth: Option<u64>,
}

/// Why a job's waiting tasks have not been given a site.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    /// The store went back in time, and the owner must decide.
    Held,
    Paused,
    /// Some of the jobs that it follows, and how many are unfinished in all.
    Parents(Vec<JobNo>, usize),
    /// It waits for this reservation to begin, or for its cores.
    Reserved(JobNo, Period),
    /// What its parents made is being stored as its input.
    Inputs,
    /// As many of its tasks have a site as its owner allows.
    Capped(u32),
    /// The agent has no keeper yet, or is checking or reading its store.
    Starting,
    /// Each site that it may go to, and what is in the way there.
    Sites(Vec<(SiteId, Obstacle)>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Busy,
    Draining,
    Unreachable,
    /// What it lacks, as in "has only 2 cores".
    Lacks(String),
    Unfit(String),
    /// It should end no sooner there than here.
    NoSooner(Figures),
    /// It would reach its time limit there.
    TooSlow(Figures),
    /// It is a cluster, and the tasks are too short for one.
    TooBrief,
    /// It has room, and the link to it is being probed.
    Unmeasured,
}

impl Site {
    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    pub fn workload(&self) -> Workload {
        Workload {
            unfinished_jobs: self.ledger.volume().jobs,
            placed_tasks: self.ledger.ticket_count(),
            waiting_cores: self.ledger.queue().demand().map(|(_, cores)| cores).sum(),
            committed_cores: self.runs.committed_cores(),
            entered: self.ledger.entered,
        }
    }

    pub fn roles(&self) -> RoleView {
        let master = self.role.leader();
        RoleView { epoch: self.role.term().epoch, master, backup: master.and(self.role.backup()) }
    }

    pub fn revision(&self) -> Revision {
        Revision {
            roles: self.roles(),
            roster: self.roster.digest(),
            table: self.role.table().version(),
            load: self.load_now(),
            counters: self.counters,
        }
    }

    pub fn members(&self) -> impl Iterator<Item = MemberView<'_>> {
        self.roster.iter().map(|(site, member)| {
            let reported = || self.role.table().get(site).unwrap_or_default().load;
            let load = if site == self.me { self.load_now() } else { reported() };
            let link = self.peers.peek(site).map_or_else(Link::default, |peer| Link {
                round_trip: Some(peer.rtt.mean()).filter(|trip| !trip.is_zero()),
                bandwidth: peer.route.bandwidth.map(|(rate, _)| rate),
            });
            MemberView {
                site,
                member,
                up: self.is_up(site),
                load,
                level: self.config.thresholds.level(load),
                link,
                traffic: self.peers.peek(site).map(|peer| peer.traffic).unwrap_or_default(),
            }
        })
    }

    /// Whether this process has found that the store went back in time.
    pub fn went_back(&self) -> bool {
        self.own.mark.generation >= self.own.mark.session
    }

    pub fn is_unfinished(&self, job: JobNo) -> bool {
        self.ledger.get(job).is_some()
    }

    /// Whether a run's output is still wanted here.
    pub fn awaits(&self, site: SiteId, ticket: Ticket) -> bool {
        self.ledger.holder(site, ticket).is_some()
    }

    /// Whether the task that a site holds under this ticket has been cancelled.
    pub fn is_cancelled(&self, site: SiteId, ticket: Ticket) -> bool {
        self.ledger.holder(site, ticket).is_some_and(|(.., task)| task.is_cancelling())
    }

    /// The inputs of the task that a site holds under this ticket.
    pub fn inputs_of(&self, site: SiteId, ticket: Ticket) -> Option<Digest> {
        self.ledger.get(self.ledger.holder(site, ticket)?.0)?.job.spec.inputs
    }

    /// The inputs of an origin's runs at this site.
    pub fn inputs_in_use(&self, origin: SiteId) -> impl Iterator<Item = Digest> {
        self.runs.specs_of(origin).filter_map(|spec| spec.inputs)
    }

    /// The GPUs, by position, that runs hold.
    pub fn held_gpus(&self) -> BTreeSet<u32> {
        self.runs.held_gpus()
    }

    /// The unfinished jobs that these follow, directly or through others.
    pub fn unfinished_ancestors(&self, jobs: &[Arc<Job>]) -> Vec<Arc<Job>> {
        let mut found = BTreeMap::new();
        let mut open: Vec<_> = jobs.iter().flat_map(|job| job.after.iter().copied()).collect();
        while let Some(number) = open.pop() {
            if let Some(live) = self.ledger.get(number)
                && found.insert(number, live.job.clone()).is_none()
            {
                open.extend(&live.parents);
            }
        }
        found.into_values().collect()
    }

    /// The jobs whose results others have yet to take as inputs. A submit names any ancestor that makes one as a parent.
    pub fn awaited_makers(&self) -> std::collections::BTreeSet<JobNo> {
        self.ledger
            .all()
            .filter(|job| !job.late_inputs.is_empty())
            .flat_map(|job| &job.after)
            .copied()
            .collect()
    }

    /// How many of this site's tasks `site` has or may have.
    pub fn tasks_at(&self, site: SiteId) -> usize {
        self.ledger.tickets_at(site).len()
    }

    pub fn hosts(&self, run: RunId) -> bool {
        self.runs.has(run)
    }

    pub fn is_out_of_reach(&self, task: &Task) -> bool {
        task.placing().is_some_and(|(site, _)| site != self.me && self.peers.is_silent(self.now.time, site))
    }

    /// The sites out of reach that have some of this site's tasks.
    pub fn silent_hosts(&self) -> impl Iterator<Item = SiteId> {
        self.ledger.sites().filter(|&site| site != self.me && self.peers.is_silent(self.now.time, site))
    }

    /// The stage of each of a job's tasks that is out of reach.
    pub fn out_of_reach(&self, job: JobNo) -> impl Iterator<Item = Stage> {
        let tickets = self
            .silent_hosts()
            .flat_map(|site| self.ledger.tickets_at(site).into_iter().map(move |ticket| (site, ticket)));
        tickets.filter_map(move |(site, ticket)| {
            let (number, _, task) = self.ledger.holder(site, ticket)?;
            (number == job && task.placing() == Some((site, ticket))).then(|| task.stage())
        })
    }

    /// When a waiting job should start here, if it can run here.
    pub fn forecast(&self, job: JobNo) -> Option<Forecast> {
        let live = self.ledger.get(job).filter(|live| live.class().suits_home(self.open_kit()))?;
        let forecast = self.timeline().of(job).filter(|_| live.has_waiting() && live.allowance() > 0)?;
        Some(Forecast { is_guess: forecast.is_guess || self.is_shared(), ..forecast })
    }

    /// What one of the job's tasks should take on an idle core here.
    pub fn expected_length(&self, job: JobNo) -> Option<Duration> {
        self.ledger.shape(self.ledger.get(job)?).expected
    }

    /// Turns the obstacle of a site that only seems busy into the prediction that keeps the job from it, if one does.
    pub fn weigh_obstacles(&self, job: JobNo, sites: &mut [(SiteId, Obstacle)]) {
        let Some(entry): Option<Waiting> = self.ledger.movable_entry(job) else { return };
        let mut scales = Scales::new(self);
        for (site, obstacle) in
            sites.iter_mut().filter(|(site, it)| *site != self.me && *it == Obstacle::Busy)
        {
            match scales.verdict(entry, *site) {
                Some(Verdict::Stay(figures)) => *obstacle = Obstacle::NoSooner(figures),
                Some(Verdict::TooSlow(figures)) => *obstacle = Obstacle::TooSlow(figures),
                Some(Verdict::TooBrief) => *obstacle = Obstacle::TooBrief,
                Some(Verdict::Unmeasured)
                    if self.peers.peek(*site).is_some_and(|peer| peer.route.outlook.is_some()) =>
                {
                    *obstacle = Obstacle::Unmeasured
                }
                _ => {}
            }
        }
    }

    /// The cluster that holds up this task of a job, or else any, and its reason.
    pub fn why_parked(&self, job: JobNo, only: Option<u32>) -> Option<(SiteId, &str)> {
        let (_, parked) = self.ledger.parking.of(job, only).next()?;
        Some((parked.site, &parked.why))
    }

    /// How many of a job's tasks are suspended, or whether `only` that one is.
    pub fn suspended(&self, job: JobNo, only: Option<u32>) -> u64 {
        self.ledger.suspended.range((job, only.unwrap_or(0))..=(job, only.unwrap_or(u32::MAX))).count() as u64
    }

    pub fn has_bids(&self) -> bool {
        self.teller.has_bids()
    }

    pub fn mixes_classes(&self) -> bool {
        self.config.disk.is_some()
    }

    /// Of this site's cores, now.
    pub fn reserved_cores(&self) -> u32 {
        self.calendar.in_force.values().fold(0, |sum, &cores| sum.saturating_add(cores))
    }

    pub fn why_waiting(&self, job: JobNo) -> Option<Wait> {
        if self.is_unread(job) {
            return Some(Wait::Starting);
        }
        let live = self.ledger.get(job).filter(|live| live.has_waiting())?;
        let hold = match live.job.at_once {
            _ if live.progress.held => Some(Wait::Held),
            _ if live.progress.paused => Some(Wait::Paused),
            _ if !live.parents.is_empty() => {
                Some(Wait::Parents(live.parents.iter().copied().take(5).collect(), live.parents.len()))
            }
            _ if !live.job.late_inputs.is_empty() => Some(Wait::Inputs),
            _ if let Some(number) = live.job.spec.reservation.filter(|_| live.is_reserved) => {
                self.reservation(number).map(|row| Wait::Reserved(number, row.period))
            }
            Some(most) if live.allowance() == 0 => Some(Wait::Capped(most)),
            _ => (!self.may_place() || self.ledger.is_deferred(job)).then_some(Wait::Starting),
        };
        if hold.is_some() {
            return hold;
        }
        let class = live.class();
        let allowed = |&(site, _): &(SiteId, &Member)| {
            if site == self.me {
                matches!(class.reach, policy::Reach::Home | policy::Reach::Anywhere)
            } else {
                class.allows(site)
            }
        };
        let obstacle = |(site, member): (SiteId, &Member)| match live.repute.get(&site) {
            _ if let Some(shortfall) =
                if site == self.me { &self.config.kit } else { &member.profile.kit }
                    .shortfall(&class.kit) =>
            {
                (site, Obstacle::Lacks(shortfall))
            }
            Some(Repute::Barred(cause)) => (site, Obstacle::Unfit(cause.clone())),
            _ if member.draining => (site, Obstacle::Draining),
            _ if site != self.me && !(self.is_up(site) && self.can_connect(site)) => {
                (site, Obstacle::Unreachable)
            }
            _ => (site, Obstacle::Busy),
        };
        Some(Wait::Sites(self.roster.iter().filter(allowed).map(obstacle).collect()))
    }

    /// By the master's word, or with no master by this site's own links.
    pub(crate) fn is_up(&self, site: SiteId) -> bool {
        match self.role.leader() {
            _ if site == self.me => true,
            Some(master) => site == master || self.role.table().get(site).is_some_and(|entry| entry.up),
            None => site != self.role.term().master && self.peers.answers(self.now.time, site),
        }
    }
}
