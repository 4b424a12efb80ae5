//! The master watches its followers, names the backup, and keeps the load table and its copies up to date.

use std::collections::BTreeMap;
use std::time::Duration;

use common::message::RoomRequest;
use common::{
    FailureDetector, HeartbeatRate, Load, LoadTable, LoadTableDelta, MasterClaim, Requirements, Rtt,
    SequenceNumber, SiteId, Term, Time,
};

use crate::lightest_site::{Introduction, LightestSiteLookup};

/// A follower's copy of the table is refreshed less often in a larger grid, which keeps the bytes sent linear in
/// the number of sites.
const COPY_PERIOD_PER_SITE: Duration = Duration::from_millis(20);

/// The state of the site that is master, for one term.
#[derive(Debug)]
pub struct Master {
    term: Term,
    table: LoadTable,
    followers: BTreeMap<SiteId, Follower>,
    backup: Option<AppointedBackup>,
    appointment: u64,
    /// Whether the followers have yet to hear of the latest appointment.
    unannounced: bool,
    /// The backup that failed last. Any other site is preferred to it.
    failed: Option<SiteId>,
    /// Until this expires, the sites that the last master heard from count as up.
    grace: FailureDetector,
    reports: BTreeMap<SiteId, SequenceNumber>,
    lookup: LightestSiteLookup,
    next_sweep: Time,
}

/// What a follower's heartbeat shows.
#[derive(Clone, Copy, Debug)]
pub struct FollowerStatus {
    pub rtt: Rtt,
    /// Others can dial it, and it is not about to stop.
    pub can_serve: bool,
    /// The version of its copy of the table.
    pub table: u64,
}

/// Something that the master asks its site to send.
#[derive(Debug, PartialEq, Eq)]
pub enum MasterAction {
    /// Ping every site that does not follow, so that rivals and strays find this master.
    Announce,
    /// Ping every follower: the backup has changed.
    Appointed,
    /// Send the backup these changes to the load table.
    Copy(SiteId, LoadTableDelta),
}

#[derive(Debug)]
struct Follower {
    last: FollowerStatus,
    silence: FailureDetector,
    next_copy: Time,
}

#[derive(Debug)]
struct AppointedBackup {
    site: SiteId,
    silence: FailureDetector,
    copied: u64,
}

impl Master {
    /// Begins a term. `table` is this site's copy from the last term, whose master was `predecessor`.
    pub fn new(now: Time, term: Term, mut table: LoadTable, predecessor: SiteId) -> Self {
        table.renumber(1);
        table.update(predecessor, |entry| entry.up = false);
        table.update(term.master, |entry| entry.up = true);
        Self {
            term,
            table,
            followers: BTreeMap::new(),
            backup: None,
            appointment: 0,
            unannounced: false,
            failed: None,
            grace: FailureDetector::new(now, HeartbeatRate::Slow.timeout(Rtt::default())),
            reports: BTreeMap::new(),
            lookup: LightestSiteLookup::default(),
            next_sweep: now,
        }
    }

    pub fn term(&self) -> Term {
        self.term
    }

    pub fn table(&self) -> &LoadTable {
        &self.table
    }

    pub fn backup(&self) -> Option<SiteId> {
        self.backup.as_ref().map(|backup| backup.site)
    }

    pub fn is_followed_by(&self, site: SiteId) -> bool {
        self.followers.contains_key(&site)
    }

    /// What this master tells `to` of itself. That site does not count as a follower, since it knows best whom it
    /// follows.
    pub fn claim(&self, to: SiteId) -> MasterClaim {
        let followed = self.followers.keys().any(|&site| site != to);
        MasterClaim { term: self.term, followed, backup: self.backup(), appointment: self.appointment }
    }

    /// Takes in a follower's heartbeat. Returns what its copy of the table lacks, if that is due a refresh.
    pub fn heard(&mut self, now: Time, site: SiteId, beat: FollowerStatus) -> Option<LoadTableDelta> {
        let silence = FailureDetector::new(now, HeartbeatRate::Slow.timeout(beat.rtt));
        let copy_period = COPY_PERIOD_PER_SITE * self.followers.len() as u32;
        let next_copy = self.followers.get(&site).map_or(now, |follower| follower.next_copy);
        if self.table.update(site, |entry| entry.up = true) {
            self.lookup.invalidate();
        }
        let due = beat.table < self.table.version() && now >= next_copy;
        let next_copy = if due { now + copy_period } else { next_copy };
        self.followers.insert(site, Follower { last: beat, silence, next_copy });
        match &mut self.backup {
            Some(backup) if backup.site == site && beat.can_serve => {
                backup.silence = backup_detector(now, beat.rtt)
            }
            Some(backup) if backup.site == site => self.appoint(now),
            None if beat.can_serve => self.appoint(now),
            _ => {}
        }
        due.then(|| self.table.since(beat.table))
    }

    /// The site follows someone else, has fallen silent or has been removed.
    pub fn lose(&mut self, now: Time, site: SiteId) {
        if self.followers.remove(&site).is_some() {
            self.table.update(site, |entry| entry.up = false);
        }
        if self.backup() == Some(site) {
            self.failed = Some(site);
            self.appoint(now);
        }
    }

    /// The site has a new connection, so what passed on the old one may be lost.
    pub fn reconnected(&mut self, site: SiteId) {
        self.reports.remove(&site);
        self.lookup.reconnected(site);
    }

    /// The site's greeting is over, so introductions reach it again.
    pub fn greeted(&mut self, site: SiteId) {
        self.lookup.reintroduce(site);
    }

    /// Records a site's load, unless a later report has come already.
    pub fn report(&mut self, site: SiteId, stamp: SequenceNumber, load: Load) {
        if self.reports.get(&site).is_none_or(|&last| last < stamp) {
            self.reports.insert(site, stamp);
            self.table.update(site, |entry| entry.load = load);
            if load.open_cores() > 0 {
                self.lookup.invalidate();
            }
        }
    }

    /// Opens or replaces a site's request for room, or with `None` withdraws it.
    pub fn ask(&mut self, site: SiteId, stamp: SequenceNumber, need: Option<RoomRequest>) {
        self.lookup.ask(site, stamp, need);
    }

    /// Drops every open request, for a master that answers once and keeps nothing.
    pub fn forget_requests(&mut self) {
        self.lookup.forget_requests();
    }

    /// A site's cores or addresses have changed, which may satisfy an open request.
    pub fn roster_changed(&mut self) {
        self.lookup.start_over();
    }

    /// `suits(asker, site, requirements)` is whether the two can connect, and `site` could run a task that needs `requirements`.
    pub fn introductions(
        &mut self,
        now: Time,
        suits: impl Fn(SiteId, SiteId, &Requirements) -> bool,
    ) -> Vec<Introduction> {
        let rtt =
            |site| self.followers.get(&site).map_or(Duration::ZERO, |follower| follower.last.rtt.bound());
        self.lookup.introductions(now, &self.table, suits, rtt)
    }

    /// When another search for room could find something.
    pub fn next_look(&self) -> Option<Time> {
        self.lookup.deadline()
    }

    pub fn deadline(&self) -> Time {
        let backup = self.backup.as_ref().map(|backup| backup.silence.deadline());
        [backup, self.lookup.deadline()]
            .into_iter()
            .flatten()
            .fold(self.next_sweep + HeartbeatRate::SLACK, Time::min)
    }

    /// Discounts time in which this process did not run.
    pub fn excuse(&mut self, stall: Duration) {
        for follower in self.followers.values_mut() {
            follower.silence.extend(stall);
        }
        if let Some(backup) = &mut self.backup {
            backup.silence.extend(stall);
        }
    }

    /// Fires the timers, and returns the next action. Call it until it returns `None`.
    pub fn poll(&mut self, now: Time) -> Option<MasterAction> {
        if let Some(backup) = self.backup.as_ref().filter(|backup| backup.silence.expired(now)) {
            self.lose(now, backup.site);
        }
        if now >= self.next_sweep {
            self.sweep(now);
            return Some(MasterAction::Announce);
        }
        if std::mem::take(&mut self.unannounced) {
            return Some(MasterAction::Appointed);
        }
        let backup = self.backup.as_mut().filter(|backup| backup.copied < self.table.version())?;
        let copied = std::mem::replace(&mut backup.copied, self.table.version());
        Some(MasterAction::Copy(backup.site, self.table.since(copied)))
    }

    fn sweep(&mut self, now: Time) {
        self.next_sweep = now + HeartbeatRate::Slow.interval(Rtt::default());
        let others = self.table.iter().filter(|&(site, entry)| entry.up && site != self.term.master);
        let silence = |site| self.followers.get(&site).map_or(self.grace, |follower| follower.silence);
        let silent: Vec<_> =
            others.map(|(site, _)| site).filter(|&site| silence(site).expired(now)).collect();
        for site in silent {
            self.table.update(site, |entry| entry.up = false);
            self.lose(now, site);
        }
    }

    /// Names the nearest follower that can serve: the nearer it is, the sooner it notices a failure.
    fn appoint(&mut self, now: Time) {
        let able = self.followers.iter().filter(|(_, follower)| follower.last.can_serve);
        let best =
            able.min_by_key(|&(&site, follower)| (self.failed == Some(site), follower.last.rtt.mean()));
        self.backup = best.map(|(&site, follower)| {
            // It still beats slowly until it hears of its appointment.
            let delay = HeartbeatRate::Slow.interval(follower.last.rtt);
            AppointedBackup { site, silence: backup_detector(now + delay, follower.last.rtt), copied: 0 }
        });
        self.appointment += 1;
        self.unannounced = true;
    }
}

/// Watches the backup for twice its own timeout: replacing it is never urgent, and should rarely be for nothing.
fn backup_detector(now: Time, rtt: Rtt) -> FailureDetector {
    FailureDetector::new(now, HeartbeatRate::Fast.timeout(rtt) * 2 + HeartbeatRate::Fast.rest(rtt))
}
