//! A busy site asks its neighbours and the master at once, and keeps them told of what it needs.
//!
//! A partner is first told only the least that any task needs, which seldom changes. Only one whose
//! room turns out to be of no use is told exactly what would be, and kept up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use common::message::{BalanceMessage, Message, RoomRequest};
use common::{FreeCapacity, Load, Resources, RoomReport, SequenceNumber, SiteId, TaskSize, Time, limits};
use policy::{AllowedSites, PlacementClass, QueueEntry, QueueIter, QueueVersions};

use super::Scales;
use super::shortages::Shortages;
use crate::{Effect, Site};

/// An open request is renewed after this long, then after twice as long, and so on up to a limit.
const FIRST_RENEWAL: Duration = Duration::from_secs(2);
const DOUBLINGS: u32 = 5;
/// A renewal may cost an introduction to each partner. Waiting this long for each keeps traffic linear.
const RENEWAL_PER_PARTNER: Duration = Duration::from_millis(500);

/// After a room that no task took, though one seemed to fit.
const PUZZLED: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Asking {
    /// Sites that know, or are about to, that this one has work, and what each is looking out for.
    partners: BTreeMap<SiteId, Vec<TaskSize>>,
    /// Those of them that are told exact shapes.
    picky: BTreeSet<SiteId>,
    /// Those that must be told again even if nothing has changed, with any room of theirs that went unused.
    owed: BTreeMap<SiteId, Option<FreeCapacity>>,
    /// Word of room that has yet to be used or answered.
    pub(super) rooms: BTreeMap<SiteId, RoomReport>,
    /// Until then, that waits for the word of better sites.
    pub(super) gathering: Option<Time>,
    /// When sites were last asked for something new.
    pub(super) asked: Time,
    /// When a move that did not pay may have come to.
    reconsider: Option<Time>,
    /// The request that is open at the master.
    need: Option<RoomRequest>,
    /// The open request's episode, and when that began.
    episode: Option<(SequenceNumber, Time)>,
    renewals: u32,
    master_is_owed: bool,
    /// The queue's versions, and whether the site was heavy, when the requests were last worked out.
    basis: Option<(QueueVersions, bool)>,
    pub shortages: Shortages,
}

impl Asking {
    pub fn partners(&self) -> impl Iterator<Item = SiteId> + '_ {
        self.partners.iter().filter(|(_, wanted)| !wanted.is_empty()).map(|(&site, _)| site)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.gathering.into_iter().chain(self.reconsider).min()
    }

    /// Something besides the queue has changed which tasks could go where.
    pub fn stir(&mut self) {
        self.basis = None;
    }

    pub fn reconsider_at(&mut self, time: Time) {
        self.reconsider = Some(self.reconsider.map_or(time, |sooner| sooner.min(time)));
    }

    pub fn forget(&mut self, site: SiteId) {
        self.partners.remove(&site);
        self.picky.remove(&site);
        self.owed.remove(&site);
        self.rooms.remove(&site);
        self.gathering.take_if(|_| self.rooms.is_empty());
    }

    pub fn repeat_to(&mut self, site: SiteId) {
        if self.partners.contains_key(&site) {
            self.owed.entry(site).or_default();
        }
    }

    /// `left` is what remains of the site's room.
    pub(super) fn answer(&mut self, site: SiteId, left: FreeCapacity, is_used: bool) {
        self.partners.entry(site).or_default();
        self.owed.insert(site, (!is_used).then_some(left));
        if left.is_shut() {
            self.picky.remove(&site)
        } else {
            self.picky.insert(site)
        };
    }

    pub fn repeat_to_master(&mut self) {
        (self.master_is_owed, self.renewals) = (true, 0);
    }

    /// An introduction can come to nothing in many ways, and neither the master nor this site would
    /// know. Ending an episode that has lasted heals them all.
    pub fn renew_if_due(&mut self, now: Time) {
        let backoff = FIRST_RENEWAL * (1 << self.renewals);
        let life = backoff.max(RENEWAL_PER_PARTNER * self.partners.len() as u32);
        if self.episode.take_if(|(_, began)| now - *began >= life).is_some() {
            (self.renewals, self.master_is_owed) = (DOUBLINGS.min(self.renewals + 1), true);
        }
    }
}

impl Site {
    pub(crate) fn ask_for_room(&mut self, load: Load) {
        let (versions, heavy) = (self.ledger.queue().versions(), self.is_heavy(load));
        let is_time = self.asking.reconsider.take_if(|time| *time <= self.now.time).is_some();
        let is_owing = self.asking.master_is_owed || !self.asking.owed.is_empty();
        if !self.may_place() {
            return self.asking.stir();
        } else if !is_time && !is_owing && self.asking.basis == Some((versions, heavy)) {
            return;
        }
        let old = self.asking.basis.replace((versions, heavy)).filter(|&(_, was_heavy)| was_heavy == heavy);
        let mut new_classes = old.is_none_or(|(old, _)| old.classes != versions.classes);
        let new_entries = old.is_none_or(|(old, _)| old.arrivals != versions.arrivals);

        if !self.config.rule.remembers_requests() {
            let is_new = old.is_none_or(|(old, _)| old != versions) && self.asking.owed.is_empty();
            self.asking.partners.retain(|site, _| self.asking.owed.contains_key(site));
            (self.asking.need, self.asking.master_is_owed, new_classes) = (None, false, is_new);
        }
        let need = self.need();
        // A site keeps its room until it is answered, and a task that is being withdrawn from a cluster needs that.
        let is_free = |site: &SiteId| !self.ledger.parking.is_bound_for(*site);
        let owed: BTreeMap<_, _> = self.asking.owed.extract_if(.., |site, _| is_free(site)).collect();
        let mut due: Vec<_> = owed.keys().copied().collect();
        if new_classes || need.is_none() {
            if let Some(need) = &need {
                let neighbours = self.peers.neighbours().iter().filter(|_| !need.kinds.is_empty());
                neighbours
                    .chain(&need.pinned)
                    .for_each(|&site| _ = self.asking.partners.entry(site).or_default());
            }
            due.extend(self.asking.partners.keys());
        } else if new_entries || is_time {
            due.extend(&self.asking.picky);
        }
        due.sort();
        due.dedup();
        // A site whose room is being held is told when that is answered.
        due.retain(|site| !self.asking.rooms.contains_key(site) && is_free(site));
        let mut scales = Scales::new(self);
        let describe = |&site| (site, self.describe(&mut scales, site, owed.get(&site).copied().flatten()));
        let wants: Vec<_> = due.iter().map(describe).collect();
        self.act_on(scales.notes());
        for (site, task_sizes) in wants {
            self.tell_partner(site, task_sizes, owed.contains_key(&site));
        }
        if need.is_none() {
            (self.asking.partners, self.asking.picky) = Default::default();
            (self.asking.episode, self.asking.renewals, self.asking.reconsider) = (None, 0, None);
        }
        if new_classes || self.config.rule.remembers_requests() {
            self.tell_master(need);
        }
    }

    /// Which waiting tasks should look elsewhere: the stranded, and the rest under heavy load.
    pub(super) fn movable(&self) -> impl Fn(&PlacementClass) -> bool {
        let heavy = self.is_heavy(self.load_now());
        move |class| class.allowed_sites != AllowedSites::Home && (heavy || self.is_stranded(class))
    }

    pub(super) fn movable_to(&self, site: SiteId) -> QueueIter<'_> {
        let (movable, capacity) = (self.movable(), self.open_capacity_at(site));
        self.ledger
            .queue()
            .in_order(|class| movable(class) && class.suits(site, capacity))
            .within(capacity.largest())
    }

    /// It cannot run here, or may wait for something that load does not measure.
    fn is_stranded(&self, class: &PlacementClass) -> bool {
        let size = class.requirements.resources;
        size != Resources::cores(size.cores) || !class.suits_home(self.open_capacity())
    }

    fn need(&mut self) -> Option<RoomRequest> {
        let mut need = RoomRequest {
            episode: SequenceNumber::default(),
            cores: 0,
            kinds: Vec::new(),
            pinned: Vec::new(),
        };
        let movable = self.movable();
        for (class, cores) in self.ledger.queue().demand().filter(move |(class, _)| movable(class)) {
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
        let told = self.asking.need.as_ref().map_or(0, |told| told.cores);
        need.cores =
            if (told / 4 + 1..=told).contains(&need.cores) { told } else { need.cores.next_power_of_two() };
        let episode = self.asking.episode.unwrap_or_else(|| (self.stamp(), self.now.time));
        (need.episode, self.asking.episode) = (episode.0, Some(episode));
        Some(need)
    }

    fn tell_master(&mut self, need: Option<RoomRequest>) {
        if need == self.asking.need && !self.asking.master_is_owed {
            return;
        }
        if self.asking.need.is_none() {
            self.asking.asked = self.now.time;
        }
        (self.asking.need, self.asking.master_is_owed) = (need.clone(), false);
        // Also to a master that has gone quiet: if it is alive after all, it will not be told again.
        let (term, stamp) = (self.role.term(), self.stamp());
        self.advise(term.master, BalanceMessage::Ask { term, stamp, need });
    }

    /// What `site` should look out for. Nothing may fit the room that has just gone `unused`, or it would be announced again.
    fn describe(&self, scales: &mut Scales<'_>, site: SiteId, unused: Option<FreeCapacity>) -> Vec<TaskSize> {
        let mut task_sizes: Vec<TaskSize> = Vec::new();
        let is_new = |task_sizes: &[TaskSize], task_size| {
            !task_sizes.iter().any(|known| known.is_as_easy_as(task_size))
        };
        let add = |task_sizes: &mut Vec<TaskSize>, task_size: TaskSize| {
            task_sizes.retain(|&known| !task_size.is_as_easy_as(known));
            task_sizes.push(task_size);
        };
        if self.asking.picky.contains(&site) {
            let mut walk = self.movable_to(site);
            for _ in 0..policy::DEPTH {
                let Some(entry) = walk.next() else { break };
                if !is_new(&task_sizes, entry.task_size) {
                    walk.skip_line();
                } else if let Some((QueueEntry { task_size, .. }, _)) = scales.terms(entry, site) {
                    walk.skip_line();
                    if unused.is_some_and(|free_capacity| free_capacity.fits(task_size)) {
                        scales.look_again(PUZZLED);
                    } else if is_new(&task_sizes, task_size) {
                        add(&mut task_sizes, task_size);
                    }
                }
            }
        } else {
            let (movable, capacity) = (self.movable(), self.open_capacity_at(site));
            for (class, _) in self
                .ledger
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
        task_sizes.truncate(limits::SHAPES);
        task_sizes
    }

    fn tell_partner(&mut self, site: SiteId, task_sizes: Vec<TaskSize>, is_owed: bool) {
        let Some(wanted) = self.asking.partners.get_mut(&site) else { return };
        let covered = task_sizes.is_empty() == wanted.is_empty()
            && task_sizes.iter().all(|&task_size| wanted.iter().any(|told| told.is_as_easy_as(task_size)));
        if covered && !is_owed {
            return;
        }
        if !is_owed && !task_sizes.is_empty() {
            self.asking.asked = self.now.time;
        }
        wanted.clone_from(&task_sizes);
        let want = BalanceMessage::Want { stamp: self.stamp(), task_sizes };
        if self.out.is_greeted(site) {
            // Behind any offer just made, or the partner would announce the same cores again.
            self.out.behind_held(Effect::Send(site, Message::Balance(want)));
        } else {
            self.nudge(site);
        }
    }
}
