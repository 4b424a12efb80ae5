//! A busy site asks its neighbours and the master for room at once, and keeps them told of what it needs.
//!
//! A lender is a site that may have room. It is first told only the least that any task needs, which seldom
//! changes. Only one whose room turns out to be of no use is told exactly what would be, and kept up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use common::message::{BalanceMessage, Message, RoomRequest};
use common::{FreeCapacity, Load, Resources, RoomReport, SequenceNumber, SiteId, TaskSize, Time, limits};
use policy::{AllowedSites, PlacementClass, QueueEntry, QueueIter, QueueVersions};

use crate::outbox::When;
use crate::prediction::MoveEstimator;
use crate::{Effect, Site};

/// An open request is renewed after this long, then after twice as long, and so on up to a limit.
const FIRST_RENEWAL: Duration = Duration::from_secs(2);
const MAX_RENEWAL_DOUBLINGS: u32 = 5;
/// A renewal may cost an introduction to each lender. Waiting this long for each keeps traffic linear.
const RENEWAL_PER_LENDER: Duration = Duration::from_millis(500);

/// How soon to look again after a lender's room went unused, though a task seemed to fit.
const UNUSED_ROOM_RETRY: Duration = Duration::from_secs(1);

/// What this site has asked lenders and the master for, and the answers that it has yet to use.
#[derive(Default)]
pub(crate) struct RoomRequests {
    /// Sites that know, or are about to, that this one has work, and what each is looking out for.
    lenders: BTreeMap<SiteId, Vec<TaskSize>>,
    /// The lenders that are told exact task sizes.
    told_exact_sizes: BTreeSet<SiteId>,
    /// The lenders that must be told again even if nothing has changed, with any room of theirs that went unused.
    owed: BTreeMap<SiteId, Option<FreeCapacity>>,
    /// The reports of room that have yet to be used or answered.
    pub(super) rooms: BTreeMap<SiteId, RoomReport>,
    /// Those reports wait until this time, in case a better lender answers.
    pub(super) gathering: Option<Time>,
    /// When sites were last asked for something new.
    pub(super) asked: Time,
    /// When to weigh again a move that was not worth making.
    reconsider: Option<Time>,
    /// The request that is open at the master.
    need: Option<RoomRequest>,
    /// The open request's episode, and when that began.
    episode: Option<(SequenceNumber, Time)>,
    renewals: u32,
    master_is_owed: bool,
    /// What the requests were last worked out from.
    basis: Option<(QueueVersions, RequestConditions)>,
}

/// Everything besides the queue that decides which tasks could go where. The requests are worked out afresh when any
/// of it differs, so the code that changes it need not say so.
#[derive(Clone, Copy, PartialEq, Eq)]
struct RequestConditions {
    is_heavy: bool,
    roster_digest: u64,
    neighbours_version: u64,
    site_records_version: u64,
    store_generation: u64,
}

/// How the waiting work has changed since the requests were last worked out.
#[derive(Clone, Copy)]
pub(crate) struct QueueChange {
    /// The kinds of task that wait have changed, so every lender may need telling.
    pub classes: bool,
    /// Jobs have joined the queue.
    pub arrivals: bool,
    /// Anything at all has changed.
    pub any: bool,
}

/// Who must hear of a change to the waiting work.
pub(crate) struct RequestAudience {
    pub all_lenders: bool,
    pub master: bool,
}

impl RoomRequests {
    pub fn lenders(&self) -> impl Iterator<Item = SiteId> + '_ {
        self.lenders.iter().filter(|(_, wanted)| !wanted.is_empty()).map(|(&site, _)| site)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.gathering.into_iter().chain(self.reconsider).min()
    }

    /// Has the requests worked out afresh at the next chance.
    pub(super) fn invalidate(&mut self) {
        self.basis = None;
    }

    /// Forgets every request, but not the lenders that are owed an answer. Returns whether there are any of those.
    pub(super) fn forget_requests(&mut self) -> bool {
        self.lenders.retain(|site, _| self.owed.contains_key(site));
        self.need = None;
        self.master_is_owed = false;
        !self.owed.is_empty()
    }

    /// No task wants to move any more.
    fn close(&mut self) {
        self.lenders.clear();
        self.told_exact_sizes.clear();
        self.episode = None;
        self.renewals = 0;
        self.reconsider = None;
    }

    pub fn reconsider_at(&mut self, time: Time) {
        self.reconsider = Some(self.reconsider.map_or(time, |sooner| sooner.min(time)));
    }

    pub fn forget(&mut self, site: SiteId) {
        self.lenders.remove(&site);
        self.told_exact_sizes.remove(&site);
        self.owed.remove(&site);
        self.rooms.remove(&site);
        if self.rooms.is_empty() {
            self.gathering = None;
        }
    }

    pub fn repeat_to(&mut self, site: SiteId) {
        if self.lenders.contains_key(&site) {
            self.owed.entry(site).or_default();
        }
    }

    /// Notes that a lender's report has been dealt with, and needs an answer. `left` is what remains of its room.
    pub(super) fn answer(&mut self, site: SiteId, left: FreeCapacity, is_used: bool) {
        self.lenders.entry(site).or_default();
        self.owed.insert(site, (!is_used).then_some(left));
        if left.is_full() {
            self.told_exact_sizes.remove(&site)
        } else {
            self.told_exact_sizes.insert(site)
        };
    }

    pub fn repeat_to_master(&mut self) {
        self.master_is_owed = true;
        self.renewals = 0;
    }

    /// Renews a request that has been open for long, so that the master makes its introductions afresh. An
    /// introduction can come to nothing in many ways, and neither the master nor this site would know.
    pub fn renew_if_due(&mut self, now: Time) {
        let backoff = FIRST_RENEWAL * (1 << self.renewals);
        let lifetime = backoff.max(RENEWAL_PER_LENDER * self.lenders.len() as u32);
        if self.episode.take_if(|(_, began)| now - *began >= lifetime).is_some() {
            self.renewals = MAX_RENEWAL_DOUBLINGS.min(self.renewals + 1);
            self.master_is_owed = true;
        }
    }
}

impl Site {
    /// Tells lenders and the master what this site's waiting tasks need, if that may have changed.
    pub(crate) fn ask_for_room(&mut self, load: Load) {
        let is_time = self.room_requests.reconsider.take_if(|time| *time <= self.now.time).is_some();
        if !self.may_place() {
            return self.room_requests.invalidate();
        }
        let versions = self.job_table.queue().versions();
        let conditions = RequestConditions {
            is_heavy: self.is_heavy(load),
            roster_digest: self.roster.digest(),
            neighbours_version: self.peers.neighbours_version(),
            site_records_version: self.job_table.site_records_version(),
            store_generation: self.own.position.generation,
        };
        let is_owing = self.room_requests.master_is_owed || !self.room_requests.owed.is_empty();
        if !is_time && !is_owing && self.room_requests.basis == Some((versions, conditions)) {
            return;
        }
        let change = match self.room_requests.basis.replace((versions, conditions)) {
            Some((old, old_conditions)) if old_conditions == conditions => QueueChange {
                classes: old.classes != versions.classes,
                arrivals: old.arrivals != versions.arrivals,
                any: old != versions,
            },
            _ => QueueChange { classes: true, arrivals: true, any: true },
        };
        let audience = self.config.rule.strategy().before_asking(&mut self.room_requests, change);
        let need = self.need();
        let mut due = Vec::new();
        if audience.all_lenders || need.is_none() {
            if let Some(need) = &need {
                self.add_lenders_for(need);
            }
            due.extend(self.room_requests.lenders.keys());
        } else if change.arrivals || is_time {
            due.extend(&self.room_requests.told_exact_sizes);
        }
        self.tell_lenders(due);
        if need.is_none() {
            self.room_requests.close();
        }
        if audience.master {
            self.tell_master(need);
        }
    }

    /// Adds the sites that are asked without an introduction: the neighbours, and those that tasks are pinned to.
    fn add_lenders_for(&mut self, need: &RoomRequest) {
        let neighbours = if need.kinds.is_empty() { &[] } else { self.peers.neighbours() };
        for &site in neighbours.iter().chain(&need.pinned) {
            self.room_requests.lenders.entry(site).or_default();
        }
    }

    /// Brings these lenders up to date, and those that are owed an answer.
    fn tell_lenders(&mut self, mut due: Vec<SiteId>) {
        // A site keeps its room until it is answered, and a task that is being recalled from a cluster needs that room.
        let is_free = |site: &SiteId| !self.job_table.parked_tasks.is_bound_for(*site);
        let owed: BTreeMap<_, _> = self.room_requests.owed.extract_if(.., |site, _| is_free(site)).collect();
        due.extend(owed.keys());
        due.sort();
        due.dedup();
        // A site whose room report has yet to be used is told when that is answered.
        due.retain(|site| !self.room_requests.rooms.contains_key(site) && is_free(site));
        let mut estimator = MoveEstimator::new(self);
        let wanted_sizes =
            |&site| (site, self.wanted_sizes(&mut estimator, site, owed.get(&site).copied().flatten()));
        let wants: Vec<_> = due.iter().map(wanted_sizes).collect();
        self.follow_up_on(estimator.follow_up());
        for (site, task_sizes) in wants {
            self.tell_lender(site, task_sizes, owed.contains_key(&site));
        }
    }

    /// Which waiting tasks should look elsewhere: the stranded, and the rest under heavy load.
    pub(super) fn movable(&self) -> impl Fn(&PlacementClass) -> bool {
        let heavy = self.is_heavy(self.load_now());
        move |class| class.allowed_sites != AllowedSites::Home && (heavy || self.is_stranded(class))
    }

    pub(super) fn movable_to(&self, site: SiteId) -> QueueIter<'_> {
        let (movable, capacity) = (self.movable(), self.open_capacity_at(site));
        self.job_table
            .queue()
            .in_order(|class| movable(class) && class.suits(site, capacity))
            .within(capacity.largest())
    }

    /// Whether such a task cannot run here, or may wait for something that load does not measure.
    fn is_stranded(&self, class: &PlacementClass) -> bool {
        let size = class.requirements.resources;
        size != Resources::cores(size.cores) || !class.suits_home(self.open_capacity())
    }

    /// The request that the master should have now, if any task wants to move.
    fn need(&mut self) -> Option<RoomRequest> {
        let mut need = RoomRequest {
            episode: SequenceNumber::default(),
            cores: 0,
            kinds: Vec::new(),
            pinned: Vec::new(),
        };
        let movable = self.movable();
        for (class, cores) in self.job_table.queue().demand().filter(move |(class, _)| movable(class)) {
            if let AllowedSites::Only(site) = class.allowed_sites {
                need.pinned.push(site);
                continue;
            }
            need.cores += cores;
            need.kinds.push((class.requirements.clone(), self.is_stranded(class)));
        }
        need.kinds.truncate(limits::KINDS);
        if need.cores == 0 && need.pinned.is_empty() {
            return None;
        }

        need.pinned.sort();
        need.pinned.dedup();
        // Rounded, so that a queue which grows or shrinks is not announced task by task.
        let told = self.room_requests.need.as_ref().map_or(0, |told| told.cores);
        need.cores =
            if (told / 4 + 1..=told).contains(&need.cores) { told } else { need.cores.next_power_of_two() };
        let episode = self.room_requests.episode.unwrap_or_else(|| (self.stamp(), self.now.time));
        need.episode = episode.0;
        self.room_requests.episode = Some(episode);
        Some(need)
    }

    fn tell_master(&mut self, need: Option<RoomRequest>) {
        if need == self.room_requests.need && !self.room_requests.master_is_owed {
            return;
        }
        if self.room_requests.need.is_none() {
            self.room_requests.asked = self.now.time;
        }
        self.room_requests.need = need.clone();
        self.room_requests.master_is_owed = false;
        // This goes to a master that has gone quiet too, since it will not be told again if it is alive after all.
        let (term, stamp) = (self.role.term(), self.stamp());
        self.send_advice(term.master, BalanceMessage::Ask { term, stamp, need });
    }

    /// What `site` should look out for. Nothing may fit the room that has just gone `unused`, or it would be announced again.
    fn wanted_sizes(
        &self,
        estimator: &mut MoveEstimator<'_>,
        site: SiteId,
        unused: Option<FreeCapacity>,
    ) -> Vec<TaskSize> {
        let mut task_sizes: Vec<TaskSize> = Vec::new();
        let is_new = |task_sizes: &[TaskSize], task_size| {
            !task_sizes.iter().any(|known| known.is_as_easy_as(task_size))
        };
        let add = |task_sizes: &mut Vec<TaskSize>, task_size: TaskSize| {
            task_sizes.retain(|&known| !task_size.is_as_easy_as(known));
            task_sizes.push(task_size);
        };
        if self.room_requests.told_exact_sizes.contains(&site) {
            let mut walk = self.movable_to(site);
            for _ in 0..policy::DEPTH {
                let Some(entry) = walk.next() else { break };
                if !is_new(&task_sizes, entry.task_size) {
                    walk.skip_bucket();
                } else if let Some((QueueEntry { task_size, .. }, _)) = estimator.offer_for(entry, site) {
                    walk.skip_bucket();
                    if unused.is_some_and(|free_capacity| free_capacity.fits(task_size)) {
                        estimator.look_again(UNUSED_ROOM_RETRY);
                    } else if is_new(&task_sizes, task_size) {
                        add(&mut task_sizes, task_size);
                    }
                }
            }
        } else {
            let (movable, capacity) = (self.movable(), self.open_capacity_at(site));
            for (class, _) in self
                .job_table
                .queue()
                .demand()
                .filter(|(class, _)| movable(class) && class.suits(site, capacity))
            {
                let task_size = TaskSize::least(class.requirements.resources);
                if is_new(&task_sizes, task_size) {
                    add(&mut task_sizes, task_size);
                }
            }
        }
        task_sizes.sort();
        task_sizes.truncate(limits::TASK_SIZES);
        task_sizes
    }

    fn tell_lender(&mut self, site: SiteId, task_sizes: Vec<TaskSize>, is_owed: bool) {
        let Some(wanted) = self.room_requests.lenders.get_mut(&site) else { return };
        let covered = task_sizes.is_empty() == wanted.is_empty()
            && task_sizes.iter().all(|&task_size| wanted.iter().any(|told| told.is_as_easy_as(task_size)));
        if covered && !is_owed {
            return;
        }
        if !is_owed && !task_sizes.is_empty() {
            self.room_requests.asked = self.now.time;
        }
        wanted.clone_from(&task_sizes);
        let want = BalanceMessage::Want { stamp: self.stamp(), task_sizes };
        if self.out.is_greeted(site) {
            // This must follow any offer just made, or the lender would announce the same cores again.
            self.out.emit(Effect::Send(site, Message::Balance(want)), When::AfterHeld);
        } else {
            self.ping_if_due(site);
        }
    }
}
