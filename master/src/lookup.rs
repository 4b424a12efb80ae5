//! The lightest-site lookup: matches open requests for room with the sites that report some.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use common::message::Need;
use common::{Kit, SiteId, Stamp, Table, Time};

/// Added to three round trips: time for a site to take work and for its report to come in.
const HOLD: Duration = Duration::from_millis(20);
/// Busy sites tried in each round for a task that cannot run at home.
const STRANDED_FAN: usize = 4;

/// Tell `site` to get in touch with `asker`. The two then deal directly while the asker has work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Introduction {
    pub site: SiteId,
    pub asker: SiteId,
}

#[derive(Debug, Default)]
pub(crate) struct Lookup {
    /// Oldest first.
    requests: Vec<Request>,
    stamps: BTreeMap<SiteId, Stamp>,
    /// Cores recommended lately, which reports do not show yet, and until when they count.
    recommended: BTreeMap<SiteId, (u64, Time)>,
    /// When another look could find something. `None` until the next report or request.
    next_look: Option<Time>,
}

#[derive(Debug)]
struct Request {
    asker: SiteId,
    need: Need,
    introduced: BTreeSet<SiteId>,
    /// The sites just introduced get until then to take the work.
    held_until: Time,
}

impl Lookup {
    pub fn ask(&mut self, asker: SiteId, stamp: Stamp, need: Option<Need>) {
        if self.stamps.get(&asker).is_some_and(|&last| last >= stamp) {
            return;
        }
        self.stamps.insert(asker, stamp);
        let Some(mut need) = need else { return self.requests.retain(|request| request.asker != asker) };
        need.kinds.truncate(common::limits::KINDS);
        match self.requests.iter_mut().find(|request| request.asker == asker) {
            Some(request) => {
                if request.need.episode != need.episode {
                    request.introduced.clear();
                }
                request.need = need;
            }
            None => {
                self.requests.push(Request { asker, need, introduced: BTreeSet::new(), held_until: Time(0) })
            }
        }
        self.stir();
    }

    pub fn reconnected(&mut self, site: SiteId) {
        self.stamps.remove(&site);
    }

    pub fn reintroduce(&mut self, site: SiteId) {
        for request in &mut self.requests {
            request.introduced.retain(|&introduced| introduced != site && request.asker != site);
        }
        self.stir();
    }

    pub fn stir(&mut self) {
        self.next_look = (!self.requests.is_empty()).then_some(Time(0));
    }

    pub fn deadline(&self) -> Option<Time> {
        self.next_look
    }

    pub fn introductions(
        &mut self,
        now: Time,
        table: &Table,
        suits: impl Fn(SiteId, SiteId, &Kit) -> bool,
        rtt: impl Fn(SiteId) -> Duration,
    ) -> Vec<Introduction> {
        let mut made = Vec::new();
        if self.next_look.is_none_or(|at| now < at) {
            return made;
        }
        self.recommended.retain(|_, (_, until)| now < *until);
        let mut sites: Vec<_> = table.iter().filter(|(_, entry)| entry.up).collect();
        sites.sort_by(|(_, a), (_, b)| a.load.utilisation().total_cmp(&b.load.utilisation()));

        for request in &mut self.requests {
            let Request { asker, ref need, .. } = *request;
            if now < request.held_until || !table.get(asker).is_some_and(|entry| entry.up) {
                continue;
            }
            let (mut uncovered, mut fan) = (need.cores, STRANDED_FAN);
            for &(site, entry) in &sites {
                let counted = self.recommended.get(&site).map_or(0, |&(cores, _)| cores);
                let free = entry.load.free_cores().saturating_sub(counted);
                let light = |kit: &Kit| uncovered > 0 && u64::from(kit.resources.cores) <= free;
                // A freed core or GPU causes no report, so a stranded task must queue at busy sites too.
                let mut kinds =
                    need.kinds.iter().filter(|(kit, stranded)| light(kit) || *stranded && fan > 0);
                let useful = site != asker
                    && !request.introduced.contains(&site)
                    && (kinds.any(|(kit, _)| suits(asker, site, kit))
                        || need.pinned.contains(&site) && suits(asker, site, &Kit::cores(1)));
                if !useful {
                    continue;
                }
                request.introduced.insert(site);
                let until = now + HOLD + rtt(asker).max(rtt(site)) * 3;
                let covered = free.min(uncovered);
                (uncovered, fan) = (uncovered - covered, fan.saturating_sub(1));
                self.recommended.insert(site, (counted + covered, until));
                request.held_until = request.held_until.max(until);
                made.push(Introduction { site, asker });
            }
        }
        let holds = self.requests.iter().map(|request| request.held_until);
        self.next_look =
            holds.chain(self.recommended.values().map(|&(_, until)| until)).filter(|&at| now < at).min();
        made
    }
}

#[cfg(test)]
mod tests {
    use common::{Entry, Load};

    use super::*;

    /// Four-core sites, numbered from 0, with these cores in use.
    fn table(used: &[u64]) -> Table {
        let mut table = Table::default();
        for (site, used) in (0..).zip(used) {
            let load = Load { capacity: 4 * Load::CORE, demand: used * Load::CORE };
            table.update(SiteId([site; 32]), |entry| *entry = Entry { load, up: true });
        }
        table
    }

    fn ask(lookup: &mut Lookup, site: u8, cores: u64) {
        ask_in(Stamp::default(), lookup, site, cores);
    }

    fn ask_in(episode: Stamp, lookup: &mut Lookup, site: u8, cores: u64) {
        let need = Need { episode, cores, kinds: vec![(Kit::cores(1).into(), false)], pinned: vec![] };
        lookup.ask(SiteId([site; 32]), episode, Some(need));
    }

    fn look(lookup: &mut Lookup, table: &Table) -> Vec<(u8, u8)> {
        let made = lookup.introductions(Time(1), table, |_, _, _| true, |_| Duration::ZERO);
        made.iter().map(|made| (made.asker.0[0], made.site.0[0])).collect()
    }

    #[test]
    fn the_lightest_sites_that_cover_the_request_are_chosen() {
        let mut lookup = Lookup::default();
        ask(&mut lookup, 0, 6);
        assert_eq!(look(&mut lookup, &table(&[9, 3, 0, 1])), [(0, 2), (0, 3)]);
    }

    #[test]
    fn two_askers_are_not_sent_to_the_same_cores() {
        let mut lookup = Lookup::default();
        ask(&mut lookup, 0, 4);
        ask(&mut lookup, 1, 4);
        assert_eq!(look(&mut lookup, &table(&[9, 9, 0, 1])), [(0, 2), (1, 3)]);
    }

    #[test]
    fn a_request_is_kept_until_a_report_shows_room_and_the_oldest_goes_first() {
        let mut lookup = Lookup::default();
        ask(&mut lookup, 1, 4);
        ask(&mut lookup, 0, 4);
        assert_eq!(look(&mut lookup, &table(&[9, 9, 4])), []);
        assert_eq!(lookup.deadline(), None);
        lookup.stir();
        assert_eq!(look(&mut lookup, &table(&[9, 9, 2])), [(1, 2)]);
    }

    #[test]
    fn a_renewed_request_keeps_its_place_and_is_introduced_again() {
        let (mut lookup, table) = (Lookup::default(), table(&[9, 9, 0]));
        ask(&mut lookup, 1, 4);
        ask(&mut lookup, 0, 4);
        assert_eq!(look(&mut lookup, &table), [(1, 2)]);
        ask_in(Stamp { session: 0, count: 1 }, &mut lookup, 1, 4);
        let made = lookup.introductions(Time(1) + HOLD, &table, |_, _, _| true, |_| Duration::ZERO);
        assert_eq!(made, [Introduction { site: SiteId([2; 32]), asker: SiteId([1; 32]) }]);
    }
}
