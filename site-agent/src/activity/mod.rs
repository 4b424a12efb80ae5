//! Remembers the grid's recent past, for the dashboard. It has no timer, and records when the agent is awake anyway.

mod time_series;

use std::collections::VecDeque;
use std::time::Duration;

use api::{GridEventKind as Kind, LookbackPeriod, SLOTS, TIMELINE_LIMIT};
use common::{Now, SiteId, SiteMap, Time, WallTime};
use scheduler::{GridRevision, MemberView, RoleView, Site, TaskTraffic};

use time_series::TimeSeries;
pub use time_series::covered_time;

/// The least time between two records, unless roles change. Heartbeats wake the agent about twice as often.
const RECORD_INTERVAL: Duration = Duration::from_millis(250);

/// Each site's load and traffic over time, and a timeline of the changes to the grid.
#[derive(Default)]
pub struct ActivityRecorder {
    next_record: Time,
    seen: Option<GridRevision>,
    roles: Option<RoleView>,
    sites: SiteMap<SiteHistory>,
    /// The changes to the grid, oldest first.
    timeline: VecDeque<TimelineEntry>,
}

/// One change to the grid, such as a site that joined or a new master.
#[derive(Clone, Copy, Debug)]
pub struct TimelineEntry {
    pub at: WallTime,
    pub kind: Kind,
    pub site: SiteId,
    pub epoch: u64,
}

/// What is known of one site.
#[derive(Default)]
struct SiteHistory {
    /// This is `None` until the site is first seen up, since an agent that has only just started knows of
    /// nobody.
    up: Option<bool>,
    draining: bool,
    /// The site's load and the time since which it has had it, while it is up. The series lacks this last
    /// stretch.
    current: Option<(f64, Time)>,
    load: TimeSeries,
    counted: TaskTraffic,
    sent: TimeSeries,
    received: TimeSeries,
}

impl ActivityRecorder {
    /// This is called after every step of the scheduler, so it nearly always returns at once.
    pub fn record_if_due(&mut self, site: &Site, now: Now) {
        if now.time >= self.next_record || self.roles != Some(site.roles()) {
            self.record(site, now);
        }
    }

    /// Records whatever has changed since the last call.
    pub fn record(&mut self, site: &Site, now: Now) {
        self.next_record = now.time + RECORD_INTERVAL;
        let revision = Some(site.revision());
        if std::mem::replace(&mut self.seen, revision) == revision {
            return;
        }
        let roles = site.roles();
        let is_first = self.roles.is_none();
        let mut news = Vec::new();
        if is_first {
            news.push((Kind::Started, site.id()));
        }
        self.sites.retain(|&id, _| {
            let is_member = site.roster().get(id).is_some();
            if !is_member {
                news.push((Kind::Removed, id));
            }
            is_member
        });
        for view in site.members() {
            let history = self.sites.entry(view.site).or_insert_with(|| {
                if !is_first {
                    news.push((Kind::Joined, view.site));
                }
                SiteHistory { draining: view.member.draining, ..SiteHistory::default() }
            });
            // With no master, a site knows only of those that it happens to have a link with.
            let is_known = roles.master.is_some() || view.site == site.id();
            news.extend(history.update(view, is_known, now.time).map(|kind| (kind, view.site)));
        }
        news.extend(role_changes(self.roles.replace(roles), roles));
        for (kind, site) in news {
            if self.timeline.len() == TIMELINE_LIMIT {
                self.timeline.pop_front();
            }
            self.timeline.push_back(TimelineEntry { at: now.wall, kind, site, epoch: roles.epoch });
        }
    }

    /// Returns the changes to the grid, newest first.
    pub fn timeline(&self) -> impl Iterator<Item = TimelineEntry> {
        self.timeline.iter().rev().copied()
    }

    /// A site's mean load in each slot, oldest first.
    pub fn load(&mut self, site: SiteId, span: LookbackPeriod, now: Time) -> [Option<f64>; SLOTS] {
        self.sites.get_mut(&site).map_or([None; SLOTS], |history| {
            history.set_load(history.current.map(|(load, _)| load), now);
            history.load.means(span, now)
        })
    }

    /// Returns the tasks that were sent to each site, and received from it, within the span.
    pub fn traffic(&self, span: LookbackPeriod, now: Time) -> impl Iterator<Item = (SiteId, TaskTraffic)> {
        self.sites.iter().map(move |(&site, SiteHistory { sent, received, .. })| {
            (site, TaskTraffic { sent: sent.total(span, now), received: received.total(span, now) })
        })
    }
}

impl SiteHistory {
    fn update(&mut self, view: MemberView<'_>, is_known: bool, now: Time) -> impl Iterator<Item = Kind> {
        let load = (is_known && view.up).then(|| view.load.utilisation());
        if load != self.current.map(|(load, _)| load) {
            self.set_load(load, now);
        }
        let before = std::mem::replace(&mut self.counted, view.traffic);
        for (series, more) in [
            (&mut self.sent, view.traffic.sent.saturating_sub(before.sent)),
            (&mut self.received, view.traffic.received.saturating_sub(before.received)),
        ] {
            if more > 0 {
                series.add(now, more);
            }
        }
        let mut up_change = None;
        if is_known && (view.up || self.up.is_some()) && self.up.replace(view.up) == Some(!view.up) {
            up_change = Some(if view.up { Kind::Returned } else { Kind::Unreachable });
        }
        let mut drain_change = None;
        if self.draining != view.member.draining {
            self.draining = view.member.draining;
            drain_change = Some(if self.draining { Kind::Draining } else { Kind::Resumed });
        }
        up_change.into_iter().chain(drain_change)
    }

    fn set_load(&mut self, load: Option<f64>, now: Time) {
        if let Some((old, since)) = std::mem::replace(&mut self.current, load.map(|load| (load, now))) {
            self.load.hold(since, now, old);
        }
    }
}

fn role_changes(old: Option<RoleView>, new: RoleView) -> impl Iterator<Item = (Kind, SiteId)> {
    let old = old.unwrap_or(RoleView { epoch: 0, master: None, backup: None });
    let master = match new.master {
        Some(master) => {
            ((old.master, old.epoch) != (new.master, new.epoch)).then_some((Kind::Master, master))
        }
        None => old.master.map(|master| (Kind::MasterLost, master)),
    };
    let backup = match new.backup {
        Some(backup) if old.backup != new.backup => Some((Kind::Backup, backup)),
        _ => None,
    };
    master.into_iter().chain(backup)
}
