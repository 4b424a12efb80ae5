//! The lightest-site lookup: matches open requests for room with the sites that report some.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use common::message::RoomRequest;
use common::{LoadEntry, LoadTable, Requirements, SequenceNumber, SiteId, Time};

/// How long a site gets to take the work that it was introduced to, beyond three round trips.
const INTRODUCTION_TIMEOUT: Duration = Duration::from_millis(20);
/// How much longer its load report may take, since that can be held back to the end of a burst.
const REPORT_DELAY: Duration = Duration::from_millis(100);
/// How many busy sites are tried in each round for a task that cannot run at home.
const BUSY_SITES_PER_ROUND: usize = 4;

/// Tell `site` to get in touch with `asker`. The two then deal directly while the asker has work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Introduction {
    pub site: SiteId,
    pub asker: SiteId,
}

/// The open requests for room, and the sites that have been recommended for them.
#[derive(Debug, Default)]
pub(crate) struct LightestSiteLookup {
    /// The oldest is first.
    requests: Vec<OpenRoomRequest>,
    stamps: BTreeMap<SiteId, SequenceNumber>,
    /// Cores recommended lately, which reports do not show yet.
    recommended: BTreeMap<SiteId, Vec<RecommendedCores>>,
    ranking: SiteRanking,
    /// Sites that may have more to give than at the last look.
    fresh: BTreeSet<SiteId>,
    /// When another look could find something. `None` until the next report or request.
    next_look: Option<Time>,
}

/// Cores of one site that count as taken, until its report could show that.
#[derive(Debug)]
struct RecommendedCores {
    asker: SiteId,
    cores: u64,
    until: Time,
}

/// The sites that are up: those with free cores first, the fastest of them first, and then the lightest.
#[derive(Debug, Default)]
struct SiteRanking {
    /// Each site's rank, with its free cores.
    order: BTreeMap<SiteRank, u64>,
    ranks: BTreeMap<SiteId, SiteRank>,
    /// The version of the load table that the ranking reflects.
    version: u64,
}

type SiteRank = (bool, Reverse<i32>, u64, SiteId);

impl SiteRanking {
    fn follow(&mut self, table: &LoadTable, changed: &mut BTreeSet<SiteId>) {
        for (site, LoadEntry { load, up }) in table.since(self.version).entries {
            // Speeds a few percent apart are the same, and load must decide between those.
            let speed = (load.speed.factor().ln() * 5.0).round() as i32;
            let rank = (load.open_cores() == 0, Reverse(speed), (load.utilisation() * 1e6) as u64, site);
            if let Some(old) = self.ranks.insert(site, rank) {
                self.order.remove(&old);
            }
            changed.insert(site);
            if up {
                self.order.insert(rank, load.open_cores());
            }
        }
        self.version = table.version();
    }
}

#[derive(Debug)]
struct OpenRoomRequest {
    asker: SiteId,
    need: RoomRequest,
    introduced: BTreeSet<SiteId>,
    /// The sites just introduced get until then to take the work.
    held_until: Time,
    /// No site would do at the last look, so only fresh ones need trying.
    is_exhausted: bool,
}

impl OpenRoomRequest {
    /// Whether to introduce `site`, which has `free` cores, while `uncovered` cores are wanted and so many more busy
    /// sites may be tried.
    fn could_use(
        &self,
        site: SiteId,
        free: u64,
        uncovered: u64,
        busy_sites: usize,
        suits: impl Fn(SiteId, SiteId, &Requirements) -> bool,
    ) -> bool {
        let Self { asker, ref need, .. } = *self;
        let has_room =
            |requirements: &Requirements| uncovered > 0 && u64::from(requirements.resources.cores) <= free;
        let mut kinds = need
            .kinds
            .iter()
            .filter(|(requirements, stranded)| has_room(requirements) || *stranded && busy_sites > 0);
        site != asker
            && (free > 0 || busy_sites > 0 || !need.pinned.is_empty())
            && !self.introduced.contains(&site)
            && (kinds.any(|(requirements, _)| suits(asker, site, requirements))
                || need.pinned.contains(&site) && suits(asker, site, &Requirements::cores(1)))
    }
}

impl LightestSiteLookup {
    pub fn ask(&mut self, asker: SiteId, stamp: SequenceNumber, need: Option<RoomRequest>) {
        if self.stamps.get(&asker).is_some_and(|&last| last >= stamp) {
            return;
        }
        self.stamps.insert(asker, stamp);
        let Some(mut need) = need else {
            self.release(|counted| counted.asker == asker);
            self.requests.retain(|request| request.asker != asker);
            return self.invalidate();
        };
        need.kinds.truncate(common::limits::KINDS);
        match self.requests.iter_mut().find(|request| request.asker == asker) {
            Some(request) => {
                if request.need.episode != need.episode {
                    request.introduced.clear();
                }
                request.need = need;
                request.is_exhausted = false;
            }
            None => {
                let introduced = BTreeSet::new();
                self.requests.push(OpenRoomRequest {
                    asker,
                    need,
                    introduced,
                    held_until: Time(0),
                    is_exhausted: false,
                });
            }
        }
        self.invalidate();
    }

    pub fn forget_requests(&mut self) {
        self.requests.clear();
        self.invalidate();
    }

    pub fn reconnected(&mut self, site: SiteId) {
        self.stamps.remove(&site);
    }

    pub fn reintroduce(&mut self, site: SiteId) {
        for request in &mut self.requests {
            request.introduced.retain(|&introduced| introduced != site && request.asker != site);
        }
        self.start_over();
    }

    /// Something that the table does not show has changed which sites suit which requests.
    pub fn start_over(&mut self) {
        for request in &mut self.requests {
            request.is_exhausted = false;
        }
        self.invalidate();
    }

    /// Has the next call of [`Self::introductions`] search again.
    pub fn invalidate(&mut self) {
        self.next_look = (!self.requests.is_empty()).then_some(Time(0));
    }

    pub fn deadline(&self) -> Option<Time> {
        self.next_look
    }

    pub fn introductions(
        &mut self,
        now: Time,
        table: &LoadTable,
        suits: impl Fn(SiteId, SiteId, &Requirements) -> bool,
        rtt: impl Fn(SiteId) -> Duration,
    ) -> Vec<Introduction> {
        let mut made = Vec::new();
        if self.next_look.is_none_or(|at| now < at) {
            return made;
        }
        self.release(|counted| now >= counted.until);
        self.ranking.follow(table, &mut self.fresh);
        let SiteRanking { order, ranks, .. } = &self.ranking;
        let fresh = std::mem::take(&mut self.fresh).into_iter();
        let mut fresh: Vec<_> = fresh.filter_map(|site| order.get_key_value(ranks.get(&site)?)).collect();
        fresh.sort_unstable();

        for request in self.requests.iter_mut().filter(|request| now >= request.held_until) {
            let OpenRoomRequest { asker, ref need, is_exhausted, .. } = *request;
            // A freed core or GPU causes no report, so a stranded task must queue at busy sites too.
            let is_stranded = need.kinds.iter().any(|&(_, stranded)| stranded);
            let (mut uncovered, mut busy_sites) =
                (need.cores, if is_stranded { BUSY_SITES_PER_ROUND } else { 0 });
            // Among equally good sites each asker starts at its own id, so it meets those that it has a link to.
            let near = order.keys().next().into_iter().flat_map(|&(is_full, speed, load, _)| {
                order.range((is_full, speed, load, asker)..=(is_full, speed, load, SiteId([u8::MAX; 32])))
            });
            let sites: &mut dyn Iterator<Item = _> =
                if is_exhausted { &mut fresh.iter().copied() } else { &mut near.chain(order) };
            request.is_exhausted = true;
            for (&(is_full, .., site), free) in sites {
                if (uncovered == 0 || is_full) && busy_sites == 0 && need.pinned.is_empty() {
                    break;
                }
                let counted = self.recommended.get(&site).into_iter().flatten();
                let free = counted.fold(*free, |free, counted| free.saturating_sub(counted.cores));
                let useful = request.could_use(site, free, uncovered, busy_sites, &suits);
                if !useful {
                    continue;
                }
                request.is_exhausted = false;
                if !table.get(asker).is_some_and(|entry| entry.up) {
                    break;
                }
                request.introduced.insert(site);
                let until = now + INTRODUCTION_TIMEOUT + rtt(asker).max(rtt(site)) * 3;
                let cores = free.min(uncovered);
                uncovered -= cores;
                busy_sites = busy_sites.saturating_sub(1);
                self.recommended.entry(site).or_default().push(RecommendedCores {
                    asker,
                    cores,
                    until: until + REPORT_DELAY,
                });
                request.held_until = request.held_until.max(until);
                made.push(Introduction { site, asker });
            }
        }
        self.schedule_next_look(now);
        made
    }

    fn schedule_next_look(&mut self, now: Time) {
        let holds = self.requests.iter().map(|request| request.held_until);
        let counts = self.recommended.values().flatten().map(|it| it.until);
        self.next_look = holds.chain(counts).filter(|&at| now < at && !self.requests.is_empty()).min();
    }

    fn release(&mut self, is_over: impl Fn(&RecommendedCores) -> bool) {
        self.recommended.retain(|&site, counted| {
            let before = counted.len();
            counted.retain(|counted| !is_over(counted));
            if counted.len() < before {
                self.fresh.insert(site);
            }
            !counted.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use common::{Load, Speed};

    use super::*;

    /// Four-core sites, numbered from 0, with these cores in use.
    fn table(used: &[u64]) -> LoadTable {
        let mut table = LoadTable::default();
        for (site, used) in (0..).zip(used) {
            let load = Load { capacity: 4 * Load::CORE, demand: used * Load::CORE, ..Load::default() };
            table.update(SiteId([site; 32]), |entry| *entry = LoadEntry { load, up: true });
        }
        table
    }

    fn ask(lookup: &mut LightestSiteLookup, site: u8, cores: u64) {
        ask_in(SequenceNumber::default(), lookup, site, cores);
    }

    fn ask_in(episode: SequenceNumber, lookup: &mut LightestSiteLookup, site: u8, cores: u64) {
        let need = RoomRequest {
            episode,
            cores,
            kinds: vec![(Requirements::cores(1).into(), false)],
            pinned: vec![],
        };
        lookup.ask(SiteId([site; 32]), episode, Some(need));
    }

    fn look(lookup: &mut LightestSiteLookup, table: &LoadTable) -> Vec<(u8, u8)> {
        let made = lookup.introductions(Time(1), table, |_, _, _| true, |_| Duration::ZERO);
        made.iter().map(|made| (made.asker.0[0], made.site.0[0])).collect()
    }

    #[test]
    fn the_lightest_sites_that_cover_the_request_are_chosen() {
        let mut lookup = LightestSiteLookup::default();
        ask(&mut lookup, 0, 6);
        assert_eq!(look(&mut lookup, &table(&[9, 3, 0, 1])), [(0, 2), (0, 3)]);
    }

    #[test]
    fn a_faster_site_with_room_comes_before_a_lighter_one() {
        let (mut lookup, mut table) = (LightestSiteLookup::default(), table(&[9, 0, 3]));
        table.update(SiteId([2; 32]), |entry| entry.load.speed = Speed::new(2.0));
        ask(&mut lookup, 0, 1);
        assert_eq!(look(&mut lookup, &table), [(0, 2)]);
    }

    #[test]
    fn two_askers_are_not_sent_to_the_same_cores() {
        let mut lookup = LightestSiteLookup::default();
        ask(&mut lookup, 0, 4);
        ask(&mut lookup, 1, 4);
        assert_eq!(look(&mut lookup, &table(&[9, 9, 0, 1])), [(0, 2), (1, 3)]);
    }

    #[test]
    fn a_request_is_kept_until_a_report_shows_room_and_the_oldest_goes_first() {
        let mut lookup = LightestSiteLookup::default();
        ask(&mut lookup, 1, 4);
        ask(&mut lookup, 0, 4);
        let mut table = table(&[9, 9, 4]);
        assert_eq!(look(&mut lookup, &table), []);
        assert_eq!(lookup.deadline(), None);
        lookup.invalidate();
        table.update(SiteId([2; 32]), |entry| entry.load.demand = 2 * Load::CORE);
        assert_eq!(look(&mut lookup, &table), [(1, 2)]);
    }

    #[test]
    fn a_renewed_request_keeps_its_place_and_is_introduced_again() {
        let (mut lookup, table) = (LightestSiteLookup::default(), table(&[9, 9, 0]));
        ask(&mut lookup, 1, 4);
        ask(&mut lookup, 0, 4);
        assert_eq!(look(&mut lookup, &table), [(1, 2)]);
        ask_in(SequenceNumber { session: 0, count: 1 }, &mut lookup, 1, 4);
        let made = lookup.introductions(
            Time(1) + INTRODUCTION_TIMEOUT + REPORT_DELAY,
            &table,
            |_, _, _| true,
            |_| Duration::ZERO,
        );
        assert_eq!(made, [Introduction { site: SiteId([2; 32]), asker: SiteId([1; 32]) }]);
    }
}
