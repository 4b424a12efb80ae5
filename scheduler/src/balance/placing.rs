//! Chooses which waiting tasks to offer to which lenders. A task is given to a site only once that has said that it
//! has room.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use common::{LoadEntry, RoomReport, SiteId};
use policy::planner::Matrix;
use policy::{AllowedSites, MoveEstimate, QueueEntry, planner};

use crate::Site;
use crate::handoff::OfferGrounds;
use crate::prediction::Scales;

/// The most tasks, and places for them, that the planner is given at once.
const PLANNED: usize = 64;
/// The most steps that the planner may take.
const EFFORT: u64 = 20_000;
/// How many jobs after the first are searched for a longer one.
const NEXT: usize = 8;
/// Sites are compared on this length for a task whose own is unknown.
const NOMINAL: Duration = Duration::from_secs(10);
/// A task waits for a better site's answer for at most what it stands to gain, divided by this.
const STAKE: u32 = 20;
/// How long such a site gets to answer, beyond a few round trips, if it was last reported to have room.
const LIGHT: Duration = Duration::from_millis(250);
/// How long it gets if it was not.
const FULL: Duration = Duration::from_millis(10);

type Rooms = Vec<(SiteId, RoomReport)>;

impl Site {
    pub(super) fn on_room(&mut self, from: SiteId, room: RoomReport) {
        self.peers.get(from).route.site_forecast = Some(room.site_forecast);
        self.asking.rooms.insert(from, room);
    }

    /// Offers tasks to the sites that have answered, unless a better one may be about to.
    pub(crate) fn use_rooms(&mut self) {
        if self.asking.rooms.is_empty() {
            return;
        }
        let until = self.asking.asked + self.config.rule.strategy().wait_for_better_lender(self);
        self.asking.gathering = (self.now.time < until).then_some(until);
        if self.asking.gathering.is_some() {
            return;
        }
        let mut rooms = Rooms::from_iter(std::mem::take(&mut self.asking.rooms));
        rooms.sort_by_key(|(_, room)| {
            (room.site_forecast.wait, Reverse(room.site_forecast.speed), room.site_forecast.next)
        });
        if self.may_place() && rooms.len() > 1 {
            self.map_batch(&mut rooms);
        }
        for (site, mut room) in rooms {
            let is_used = self.may_place() && !room.free_capacity.is_shut() && self.fill(site, &mut room);
            self.asking.answer(site, room.free_capacity, is_used);
        }
    }

    /// Offers a lender the waiting tasks that fit its room. Returns whether there were any.
    fn fill(&mut self, site: SiteId, room: &mut RoomReport) -> bool {
        let (mut scales, mut weighed) = (Scales::new(self), BTreeMap::new());
        let chosen = policy::fill(&mut room.free_capacity, self.movable_to(site), |entry| {
            let (entry, figures) = scales.terms(entry, site)?;
            weighed.insert((entry.job, entry.allowed_sites), figures);
            Some(entry)
        });
        self.act_on(scales.notes());
        for &entry in &chosen {
            let figures = weighed[&(entry.job, entry.allowed_sites)];
            match entry.allowed_sites {
                AllowedSites::Away => self.recall_for(site, room.generation, entry, figures),
                _ => self.offer(site, room.generation, entry, OfferGrounds::Estimate(figures)),
            }
        }
        !chosen.is_empty()
    }

    /// The planner maps the first waiting tasks of one size to the places that the rooms have for them.
    /// Only the first task of each place is offered: any other would be bound before it could start.
    fn map_batch(&mut self, rooms: &mut Rooms) {
        let mut walk = self.ledger.queue().in_order(self.movable()).take(policy::DEPTH).peekable();
        let Some(size) = walk.peek().map(|first| first.task_size.size) else { return };
        let mut places = Vec::new();
        for (at, &(_, RoomReport { mut free_capacity, .. })) in rooms.iter().enumerate() {
            let task_size = common::TaskSize { size, ..Default::default() };
            let count = free_capacity.take_up_to(PLANNED.div_ceil(rooms.len()) as u64, task_size) as usize;
            places.extend(std::iter::repeat_n(at, count));
        }
        let (mut scales, mut batch, mut times) = (Scales::new(self), Vec::new(), Vec::new());
        for entry in
            walk.filter(|entry| entry.task_size.size == size && entry.allowed_sites != AllowedSites::Away)
        {
            if batch.len() == places.len() {
                break;
            }
            let suits = |site| {
                self.ledger
                    .get(entry.job)
                    .is_some_and(|live| live.class().suits(site, self.open_capacity_at(site)))
            };
            let terms: Vec<_> =
                rooms.iter().map(|&(site, _)| scales.terms(entry, site).filter(|_| suits(site))).collect();
            let tasks = places.iter().filter_map(|&at| Some(terms[at]?.0.tasks)).max().unwrap_or(0);
            for _ in 0..tasks.min((places.len() - batch.len()) as u64) {
                let time = |&at: &usize| terms[at].map(|_| self.time_at(rooms[at].0, entry).as_secs_f64());
                times.extend(places.iter().map(|at| time(at).unwrap_or(f64::INFINITY)));
                batch.push(terms.clone());
            }
        }
        self.act_on(scales.notes());
        if batch.is_empty() {
            return;
        }
        let Ok(matrix) = Matrix::new(places.len(), times) else { return };
        let mapping = planner::map(&matrix, self.config.planner, EFFORT);

        self.offer_as_mapped(rooms, &places, batch, mapping.assignment);
    }

    /// Offers each task of `batch` to the place that the planner has assigned it, if no earlier task has that place.
    /// A task is given as the terms on which it could go to each of `rooms`, and a place as a position in `rooms`.
    fn offer_as_mapped(
        &mut self,
        rooms: &mut Rooms,
        places: &[usize],
        batch: Vec<Vec<Option<(QueueEntry, MoveEstimate)>>>,
        assignment: Vec<usize>,
    ) {
        let mut taken = vec![false; places.len()];
        let mut offers: BTreeMap<_, (QueueEntry, MoveEstimate)> = BTreeMap::new();
        for (terms, place) in batch.into_iter().zip(assignment) {
            let at = places[place];
            let Some((entry, figures)) = terms[at] else { continue };
            let offered = offers.get(&(at, entry.job)).map_or(0, |(offer, _)| offer.tasks);
            if !taken[place] && offered < entry.tasks && rooms[at].1.free_capacity.take(entry.task_size) {
                taken[place] = true;
                offers.insert((at, entry.job), (QueueEntry { tasks: offered + 1, ..entry }, figures));
            }
        }
        for ((at, _), (entry, figures)) in offers {
            self.offer(rooms[at].0, rooms[at].1.generation, entry, OfferGrounds::Estimate(figures));
        }
    }

    /// How long after asking it is worth waiting for a site that would suit the first task better: it
    /// would end it sooner, or it would leave the best site free for a longer task that comes next.
    pub(super) fn wait_for_better_lender(&self) -> Duration {
        let open = || self.asking.rooms.iter().filter(|(_, room)| !room.free_capacity.is_shut());
        let waited = self.now.time - self.asking.asked;
        let fastest = open().map(|(_, room)| room.site_forecast.speed).max();
        let Some(fastest) = fastest else {
            return Duration::ZERO;
        };
        let trips = open().map(|(&site, _)| site).chain(self.role.leader());
        let trip = trips.map(|site| self.peers.rtt(site).bound()).max().unwrap_or_default();
        let (light, full) = (LIGHT + trip * 6, FULL + trip * 3);
        let mut walk = self.ledger.queue().in_order(self.movable());
        if waited >= light {
            return Duration::ZERO;
        }
        let Some((first, live)) = walk.next().and_then(|first| Some((first, self.ledger.get(first.job)?)))
        else {
            return Duration::ZERO;
        };
        let length = first.task_size.expected.unwrap_or(NOMINAL);
        let longer = walk.take(NEXT).filter_map(|entry| entry.task_size.expected?.checked_sub(length)).max();
        let best = open().map(|(&site, _)| self.time_at(site, first)).min().unwrap_or_default();
        let at = |length, speed| self.config.speed.convert(length, speed);
        let patience = |(site, LoadEntry { load, up }): (SiteId, LoadEntry)| {
            let answer =
                if load.free_cores() >= u64::from(first.task_size.size.cores) { light } else { full };
            let gain = match longer {
                _ if !up || answer <= waited => return None,
                Some(more) if fastest.is_faster_than(load.speed) => {
                    at(more, load.speed).saturating_sub(at(more, fastest))
                }
                _ if live.job.input_bytes > 0 || load.speed.is_faster_than(fastest) => {
                    best.saturating_sub(self.time_at(site, first))
                }
                _ => return None,
            };
            let patience = answer.min(gain / STAKE);
            let may_answer = || {
                site != self.me
                    && !self.asking.rooms.contains_key(&site)
                    && live.class().suits(site, self.open_capacity_at(site))
            };
            (patience > waited && may_answer()).then_some(patience)
        };
        // The first will do, since the question is put again when its time is up.
        self.role.table().iter().find_map(patience).unwrap_or_default()
    }

    fn time_at(&self, site: SiteId, entry: QueueEntry) -> Duration {
        let length = entry.task_size.expected.or(Some(NOMINAL));
        self.ledger
            .get(entry.job)
            .map_or(Duration::MAX, |live| self.figures(site, &live.job, length).abroad())
    }
}
