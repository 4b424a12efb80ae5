//! Chooses which waiting tasks to offer to which lenders. A task is given to a site only once that has said that it
//! has room.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use common::{LoadEntry, RoomReport, SiteId};
use policy::planner::RunTimeMatrix;
use policy::{AllowedSites, MoveEstimate, QueueEntry, planner};

use crate::Site;
use crate::handoff::OfferGrounds;
use crate::prediction::MoveEstimator;

/// The most tasks, and places for them, that the planner is given at once.
const MAX_PLANNED_TASKS: usize = 64;
/// The most steps that the planner may take.
const MAX_PLANNER_STEPS: u64 = 20_000;
/// How many jobs after the first are searched for a longer one.
const LOOKAHEAD_JOBS: usize = 8;
/// Sites are compared on this length for a task whose own is unknown.
const NOMINAL_RUN_TIME: Duration = Duration::from_secs(10);
/// A task waits for a better site's answer for at most what it stands to gain, divided by this.
const GAIN_PER_WAIT: u32 = 20;
/// How long such a site gets to answer, beyond a few round trips, if it was last reported to have room.
const LIGHT_SITE_TIMEOUT: Duration = Duration::from_millis(250);
/// How long it gets if it was not.
const FULL_SITE_TIMEOUT: Duration = Duration::from_millis(10);

type RoomReports = Vec<(SiteId, RoomReport)>;

impl Site {
    pub(super) fn on_room(&mut self, from: SiteId, room: RoomReport) {
        self.peers.get(from).route.site_forecast = Some(room.site_forecast);
        self.room_requests.rooms.insert(from, room);
    }

    /// Offers tasks to the sites that have answered, unless a better one may be about to.
    pub(crate) fn offer_to_lenders(&mut self) {
        if self.room_requests.rooms.is_empty() {
            return;
        }
        let until = self.room_requests.asked + self.config.rule.strategy().wait_for_better_lender(self);
        self.room_requests.gathering = (self.now.time < until).then_some(until);
        if self.room_requests.gathering.is_some() {
            return;
        }
        let mut rooms = RoomReports::from_iter(std::mem::take(&mut self.room_requests.rooms));
        rooms.sort_by_key(|(_, room)| {
            (room.site_forecast.wait, Reverse(room.site_forecast.speed), room.site_forecast.next)
        });
        if self.may_place() && rooms.len() > 1 {
            self.map_batch(&mut rooms);
        }
        for (site, mut room) in rooms {
            let is_used = self.may_place() && !room.free_capacity.is_full() && self.fill(site, &mut room);
            self.room_requests.answer(site, room.free_capacity, is_used);
        }
    }

    /// Offers a lender the waiting tasks that fit its room. Returns whether there were any.
    fn fill(&mut self, site: SiteId, room: &mut RoomReport) -> bool {
        let (mut estimator, mut weighed) = (MoveEstimator::new(self), BTreeMap::new());
        let chosen = policy::fill(&mut room.free_capacity, self.movable_to(site), |entry| {
            let (entry, estimate) = estimator.offer_for(entry, site)?;
            weighed.insert((entry.job, entry.allowed_sites), estimate);
            Some(entry)
        });
        self.follow_up_on(estimator.follow_up());
        for &entry in &chosen {
            let estimate = weighed[&(entry.job, entry.allowed_sites)];
            match entry.allowed_sites {
                AllowedSites::OutsideCluster => self.recall_for(site, room.generation, entry, estimate),
                _ => self.offer(site, room.generation, entry, OfferGrounds::Estimate(estimate)),
            }
        }
        !chosen.is_empty()
    }

    /// The planner maps the first waiting tasks of one size to the places that the rooms have for them.
    /// Only the first task of each place is offered: any other would be bound before it could start.
    fn map_batch(&mut self, rooms: &mut RoomReports) {
        let mut walk = self.job_table.queue().in_order(self.movable()).take(policy::DEPTH).peekable();
        let Some(size) = walk.peek().map(|first| first.task_size.size) else { return };
        let mut places = Vec::new();
        for (at, &(_, RoomReport { mut free_capacity, .. })) in rooms.iter().enumerate() {
            let task_size = common::TaskSize { size, ..Default::default() };
            let count =
                free_capacity.take_up_to(MAX_PLANNED_TASKS.div_ceil(rooms.len()) as u64, task_size) as usize;
            places.extend(std::iter::repeat_n(at, count));
        }
        let (mut estimator, mut batch, mut times) = (MoveEstimator::new(self), Vec::new(), Vec::new());
        for entry in walk.filter(|entry| {
            entry.task_size.size == size && entry.allowed_sites != AllowedSites::OutsideCluster
        }) {
            if batch.len() == places.len() {
                break;
            }
            let suits = |site| {
                self.job_table
                    .get(entry.job)
                    .is_some_and(|live| live.class().suits(site, self.open_capacity_at(site)))
            };
            let terms: Vec<_> = rooms
                .iter()
                .map(|&(site, _)| match estimator.offer_for(entry, site) {
                    Some(offer) if suits(site) => Some(offer),
                    _ => None,
                })
                .collect();
            let tasks = places.iter().filter_map(|&at| Some(terms[at]?.0.tasks)).max().unwrap_or(0);
            for _ in 0..tasks.min((places.len() - batch.len()) as u64) {
                let time = |&at: &usize| terms[at].map(|_| self.time_at(rooms[at].0, entry).as_secs_f64());
                times.extend(places.iter().map(|at| time(at).unwrap_or(f64::INFINITY)));
                batch.push(terms.clone());
            }
        }
        self.follow_up_on(estimator.follow_up());
        if batch.is_empty() {
            return;
        }
        let Ok(matrix) = RunTimeMatrix::new(places.len(), times) else { return };
        let mapping = planner::map(&matrix, self.config.planner, MAX_PLANNER_STEPS);

        self.offer_as_mapped(rooms, &places, batch, mapping.assignment);
    }

    /// Offers each task of `batch` to the place that the planner has assigned it, if no earlier task has that place.
    /// A task is given as the terms on which it could go to each of `rooms`, and a place as a position in `rooms`.
    fn offer_as_mapped(
        &mut self,
        rooms: &mut RoomReports,
        places: &[usize],
        batch: Vec<Vec<Option<(QueueEntry, MoveEstimate)>>>,
        assignment: Vec<usize>,
    ) {
        let mut taken = vec![false; places.len()];
        let mut offers: BTreeMap<_, (QueueEntry, MoveEstimate)> = BTreeMap::new();
        for (terms, place) in batch.into_iter().zip(assignment) {
            let at = places[place];
            let Some((entry, estimate)) = terms[at] else { continue };
            let offered = offers.get(&(at, entry.job)).map_or(0, |(offer, _)| offer.tasks);
            if !taken[place] && offered < entry.tasks && rooms[at].1.free_capacity.take(entry.task_size) {
                taken[place] = true;
                offers.insert((at, entry.job), (QueueEntry { tasks: offered + 1, ..entry }, estimate));
            }
        }
        for ((at, _), (entry, estimate)) in offers {
            self.offer(rooms[at].0, rooms[at].1.generation, entry, OfferGrounds::Estimate(estimate));
        }
    }

    /// How long after asking it is worth waiting for a site that would suit the first task better: it
    /// would end it sooner, or it would leave the best site free for a longer task that comes next.
    pub(super) fn wait_for_better_lender(&self) -> Duration {
        let open = || self.room_requests.rooms.iter().filter(|(_, room)| !room.free_capacity.is_full());
        let waited = self.now.time - self.room_requests.asked;
        let fastest = open().map(|(_, room)| room.site_forecast.speed).max();
        let Some(fastest) = fastest else {
            return Duration::ZERO;
        };
        let trips = open().map(|(&site, _)| site).chain(self.role.leader());
        let trip = trips.map(|site| self.peers.rtt(site).bound()).max().unwrap_or_default();
        let (light, full) = (LIGHT_SITE_TIMEOUT + trip * 6, FULL_SITE_TIMEOUT + trip * 3);
        let mut walk = self.job_table.queue().in_order(self.movable());
        if waited >= light {
            return Duration::ZERO;
        }
        let Some((first, live)) = walk.next().and_then(|first| Some((first, self.job_table.get(first.job)?)))
        else {
            return Duration::ZERO;
        };
        let length = first.task_size.expected.unwrap_or(NOMINAL_RUN_TIME);
        let longer =
            walk.take(LOOKAHEAD_JOBS).filter_map(|entry| entry.task_size.expected?.checked_sub(length)).max();
        let best = open().map(|(&site, _)| self.time_at(site, first)).min().unwrap_or_default();
        let at = |length, speed| self.config.speed.convert(length, speed);
        let wait = |(site, LoadEntry { load, up }): (SiteId, LoadEntry)| {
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
            let wait = answer.min(gain / GAIN_PER_WAIT);
            let may_answer = || {
                site != self.me
                    && !self.room_requests.rooms.contains_key(&site)
                    && live.class().suits(site, self.open_capacity_at(site))
            };
            (wait > waited && may_answer()).then_some(wait)
        };
        // The first will do, since the question is put again when its time is up.
        self.role.table().iter().find_map(wait).unwrap_or_default()
    }

    fn time_at(&self, site: SiteId, entry: QueueEntry) -> Duration {
        let length = entry.task_size.expected.or(Some(NOMINAL_RUN_TIME));
        self.job_table
            .get(entry.job)
            .map_or(Duration::MAX, |live| self.estimate_move(site, &live.job, length).abroad())
    }
}
