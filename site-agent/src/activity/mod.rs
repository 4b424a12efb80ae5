//! The agent's memory of the grid's recent past. It has no timer: it looks when the agent is awake anyway.

mod flows;
mod series;

use std::collections::VecDeque;
use std::time::Duration;

use api::{HappeningKind as Kind, SLOTS, Span, TIMELINE_LIMIT};
use common::{Now, SiteId, SiteMap, Time, WallTime};
use scheduler::{GridRevision, MemberView, RoleView, Site, TaskTraffic};

pub use flows::{Census, Question};
use series::Series;
pub use series::reach;

/// The least time between two looks, unless roles change. Heartbeats wake the agent about twice as often.
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Recorder {
    next_look: Time,
    seen: Option<GridRevision>,
    roles: Option<RoleView>,
    sites: SiteMap<Track>,
    /// Oldest first.
    timeline: VecDeque<Entry>,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub at: WallTime,
    pub kind: Kind,
    pub site: SiteId,
    pub epoch: u64,
}

/// What is known of one site.
#[derive(Default)]
struct Track {
    /// `None` until it is first seen up, since a site that has only just started knows of nobody.
    up: Option<bool>,
    draining: bool,
    /// Its load and since when, while it is up. The series lacks this last stretch.
    current: Option<(f64, Time)>,
    load: Series,
    counted: TaskTraffic,
    sent: Series,
    received: Series,
}

impl Recorder {
    /// Called after every step of the agent, so it nearly always returns at once.
    pub fn observe(&mut self, site: &Site, now: Now) {
        if now.time >= self.next_look || self.roles != Some(site.roles()) {
            self.look(site, now);
        }
    }

    /// Records whatever has changed since the last look.
    pub fn look(&mut self, site: &Site, now: Now) {
        self.next_look = now.time + PAUSE;
        let revision = Some(site.revision());
        if std::mem::replace(&mut self.seen, revision) == revision {
            return;
        }
        let (roles, is_first) = (site.roles(), self.roles.is_none());
        let mut news = Vec::from_iter(is_first.then_some((Kind::Started, site.id())));
        self.sites.retain(|&id, _| {
            let stays = site.roster().get(id).is_some();
            news.extend((!stays).then_some((Kind::Removed, id)));
            stays
        });
        for view in site.members() {
            let track = self.sites.entry(view.site).or_insert_with(|| {
                news.extend((!is_first).then_some((Kind::Joined, view.site)));
                Track { draining: view.member.draining, ..Track::default() }
            });
            // With no master, a site knows only of those that it happens to have a link with.
            let is_known = roles.master.is_some() || view.site == site.id();
            news.extend(track.update(view, is_known, now.time).map(|kind| (kind, view.site)));
        }
        news.extend(role_changes(self.roles.replace(roles), roles));
        for (kind, site) in news {
            if self.timeline.len() == TIMELINE_LIMIT {
                self.timeline.pop_front();
            }
            self.timeline.push_back(Entry { at: now.wall, kind, site, epoch: roles.epoch });
        }
    }

    /// Newest first.
    pub fn timeline(&self) -> impl Iterator<Item = Entry> {
        self.timeline.iter().rev().copied()
    }

    /// A site's mean load in each slot, oldest first.
    pub fn load(&mut self, site: SiteId, span: Span, now: Time) -> [Option<f64>; SLOTS] {
        self.sites.get_mut(&site).map_or([None; SLOTS], |track| {
            track.set_load(track.current.map(|(load, _)| load), now);
            track.load.means(span, now)
        })
    }

    /// With each other site, within the span.
    fn traffic(&self, span: Span, now: Time) -> impl Iterator<Item = (SiteId, TaskTraffic)> {
        self.sites.iter().map(move |(&site, Track { sent, received, .. })| {
            (site, TaskTraffic { sent: sent.total(span, now), received: received.total(span, now) })
        })
    }
}

impl Track {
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
        let mut reach = None;
        if is_known && (view.up || self.up.is_some()) && self.up.replace(view.up) == Some(!view.up) {
            reach = Some(if view.up { Kind::Returned } else { Kind::Unreachable });
        }
        let draining = view.member.draining;
        let drain = (std::mem::replace(&mut self.draining, draining) != draining).then_some(if draining {
            Kind::Draining
        } else {
            Kind::Resumed
        });
        reach.into_iter().chain(drain)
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
    let backup = new.backup.filter(|_| new.backup != old.backup).map(|backup| (Kind::Backup, backup));
    master.into_iter().chain(backup)
}
