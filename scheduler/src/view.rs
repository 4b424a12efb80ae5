//! What a site can tell its users from memory, without asking any other.

use std::collections::BTreeSet;
use std::time::Duration;

use common::message::SuspensionCause;
use common::{Digest, JobNo, Load, LoadLevel, RunId, SiteId, Ticket};

use crate::{Member, Roster, Site, Task, TaskStage};

/// Counts of what a site has done since its agent started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SiteCounters {
    pub load_reports_sent: u64,
    pub jobs_forwarded: u64,
    pub jobs_received: u64,
}

/// Sums that the site keeps as it goes, so that they cost nothing to ask for.
#[derive(Clone, Copy, Debug)]
pub struct WorkloadTotals {
    pub unfinished_jobs: usize,
    /// The attempts that some site has or may have.
    pub placed_tasks: usize,
    pub waiting_cores: u64,
    /// The cores that are promised to runs here, whatever their origin.
    pub committed_cores: u64,
    entered: [u64; 6],
}

impl WorkloadTotals {
    /// How many of this site's tasks have ended in this stage since the agent started.
    pub fn ended(&self, stage: TaskStage) -> u64 {
        self.entered[stage as usize]
    }
}

/// The master and the backup, as this site knows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoleView {
    pub epoch: u64,
    pub master: Option<SiteId>,
    pub backup: Option<SiteId>,
}

/// One member of the grid, as this site sees it.
#[derive(Clone, Copy, Debug)]
pub struct MemberView<'a> {
    pub site: SiteId,
    pub member: &'a Member,
    pub up: bool,
    pub load: Load,
    pub level: LoadLevel,
    pub link: LinkQuality,
    pub traffic: TaskTraffic,
}

/// Tasks that have moved between this site and another since the agent started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TaskTraffic {
    pub sent: u64,
    pub received: u64,
}

/// A value that changes when roles, members, loads or traffic do. It costs the same to make in any size of grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GridRevision {
    roles: RoleView,
    roster: u64,
    table: u64,
    load: Load,
    counters: SiteCounters,
}

/// What has been measured of the link to another site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkQuality {
    pub round_trip: Option<Duration>,
    /// In bytes a second.
    pub bandwidth: Option<u64>,
}

impl Site {
    pub fn id(&self) -> SiteId {
        self.me
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    pub fn counters(&self) -> SiteCounters {
        self.counters
    }

    pub fn workload(&self) -> WorkloadTotals {
        WorkloadTotals {
            unfinished_jobs: self.job_table.usage().jobs,
            placed_tasks: self.job_table.tickets.count(),
            waiting_cores: self.job_table.queue().demand().map(|(_, cores)| cores).sum(),
            committed_cores: self.runs.committed_cores(),
            entered: self.job_table.entered,
        }
    }

    pub fn roles(&self) -> RoleView {
        let master = self.role.leader();
        RoleView { epoch: self.role.term().epoch, master, backup: master.and(self.role.backup()) }
    }

    pub fn revision(&self) -> GridRevision {
        GridRevision {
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
            let link = self.peers.peek(site).map_or_else(LinkQuality::default, |peer| LinkQuality {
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
        self.own.position.generation >= self.own.position.session
    }

    /// Whether a run's output is still wanted here.
    pub fn awaits(&self, site: SiteId, ticket: Ticket) -> bool {
        self.job_table.holder(site, ticket).is_some()
    }

    /// Whether the task that a site holds under this ticket has been cancelled.
    pub fn is_cancelled(&self, site: SiteId, ticket: Ticket) -> bool {
        self.job_table.holder(site, ticket).is_some_and(|(.., task)| task.is_cancelling())
    }

    /// The inputs of an origin's unfinished runs at this site.
    pub fn inputs_in_use(&self, origin: SiteId) -> impl Iterator<Item = Digest> {
        self.runs.unfinished_specs_of(origin).filter_map(|spec| spec.inputs)
    }

    /// The GPUs, by position, that runs hold.
    pub fn held_gpus(&self) -> BTreeSet<u32> {
        self.runs.held_gpus()
    }

    /// How many of this site's tasks `site` has or may have.
    pub fn tasks_at(&self, site: SiteId) -> usize {
        self.job_table.tickets.at(site).len()
    }

    pub fn hosts(&self, run: RunId) -> bool {
        self.runs.has(run)
    }

    /// Whether the site's owner has had this guest's output and files deleted. What is read of them from then on may
    /// be incomplete.
    pub fn is_cleared(&self, run: RunId) -> bool {
        self.runs.is_cleared(run)
    }

    /// Whether any task has cores here, whoever submitted it.
    pub fn is_running_tasks(&self) -> bool {
        self.runs.held_cores() > 0
    }

    pub fn is_out_of_reach(&self, task: &Task) -> bool {
        task.awaited_sites().any(|site| self.is_silent(site))
    }

    /// The sites out of reach that have some of this site's tasks.
    pub fn silent_hosts(&self) -> impl Iterator<Item = SiteId> {
        self.job_table.tickets.sites().filter(|&site| self.is_silent(site))
    }

    /// The stage of each of a job's tasks that is out of reach.
    pub fn out_of_reach(&self, job: JobNo) -> impl Iterator<Item = TaskStage> {
        let tickets = self
            .silent_hosts()
            .flat_map(|site| self.job_table.tickets.at(site).into_iter().map(move |ticket| (site, ticket)));
        let mut seen = BTreeSet::new();
        tickets.filter_map(move |(site, ticket)| {
            let (number, index, task) = self.job_table.holder(site, ticket)?;
            (number == job && self.is_out_of_reach(&task) && seen.insert(index)).then(|| task.stage())
        })
    }

    /// How many of a job's tasks are suspended, or whether `only` that one is.
    pub fn suspended(&self, job: JobNo, only: Option<u32>) -> u64 {
        self.suspensions(job, only).count() as u64
    }

    /// What each suspended task of a job was suspended for, if that is known.
    pub fn suspensions(
        &self,
        job: JobNo,
        only: Option<u32>,
    ) -> impl Iterator<Item = Option<&SuspensionCause>> {
        let tasks =
            self.job_table.suspended.range((job, only.unwrap_or(0))..=(job, only.unwrap_or(u32::MAX)));
        tasks.map(|(_, cause)| cause.as_ref())
    }

    /// Whether the machine's other work alone leaves no core for a guest.
    pub fn is_crowded_out(&self) -> bool {
        let capacity = u64::from(self.config.capacity.resources.cores) * Load::CORE;
        capacity > 0 && Load { capacity, demand: self.background.next, ..Load::default() }.free_cores() == 0
    }

    pub fn has_bids(&self) -> bool {
        self.accounts.has_bids()
    }

    pub fn mixes_classes(&self) -> bool {
        self.config.disk.is_some()
    }
}
