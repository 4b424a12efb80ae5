//! Takes sites down and up again, with heartbeats on around each change and off in between.

use std::time::Duration;

use common::Time;
use scheduler::{Event, Site};

use super::engine::{FORMATION_TIME, ReplayEngine, ReplayEvent, SiteEvent};
use super::node::{id, index};
use crate::secs;

/// Heartbeats resume this long before a site goes down or comes back.
const HEARTBEAT_LEAD: Duration = secs(3);
/// Heartbeats go on for at least this long afterwards.
pub(super) const HEARTBEAT_TAIL: Duration = secs(12);
/// If the grid has not agreed on its roles after this much longer, heartbeats are paused anyway.
const AGREEMENT_TIMEOUT: Duration = secs(300);

impl ReplayEngine<'_> {
    pub(super) fn plan_failures(&mut self) {
        for failure in &self.grid.failures {
            let down = Time(0) + FORMATION_TIME + failure.at;
            let (up, lost_after) = (down + failure.lasts, self.nodes[failure.site].config.lost_after);
            // The other sites give up on the tasks that they sent there `lost_after` after it fails. It gives up on
            // the tasks that it sent out as long after its return.
            for change in [down, down + lost_after, up, up + lost_after] {
                self.events.push(
                    Time(0) + (change - (Time(0) + HEARTBEAT_LEAD)),
                    ReplayEvent::ResumeHeartbeats(change + HEARTBEAT_TAIL),
                );
            }
            self.events.push(down, ReplayEvent::Down(failure.site));
            self.events.push(up, ReplayEvent::Up(failure.site));
        }
    }

    pub(super) fn fail(&mut self, at: usize) {
        let node = &mut self.nodes[at];
        node.site = None;
        node.alarm = None;
        node.queue.clear();
        node.used = Default::default();
        let started = std::mem::take(&mut node.runs).into_values().filter(|run| run.start.is_some());
        self.schedule.reruns += started.count() as u64;
        for peer in 0..self.nodes.len() {
            self.nodes[at].peer_boot_counts[peer] = 0;
            if self.nodes[peer].peer_boot_counts[at] > 0 {
                self.later(Duration::ZERO, peer, SiteEvent::Tell(Event::Disconnected(id(at))));
            }
        }
    }

    pub(super) fn recover(&mut self, at: usize) {
        self.boot(at);
        self.flush(at);
        for job in std::mem::take(&mut self.nodes[at].backlog) {
            self.submit(at, job);
        }
    }

    pub(super) fn resume_heartbeats(&mut self, until: Time) {
        self.events.push(until, ReplayEvent::PauseHeartbeats);
        self.agreement_deadline = self.agreement_deadline.max(until + AGREEMENT_TIMEOUT);
        if self.heartbeats_until.replace(until.max(self.heartbeats_until.unwrap_or(until))).is_none() {
            self.pause_heartbeats(false);
        }
    }

    pub(super) fn pause_heartbeats_if_agreed(&mut self) {
        if self.heartbeats_until.is_none_or(|until| self.now < until) {
            return;
        }
        if self.now >= self.agreement_deadline || self.roles_are_agreed() {
            self.heartbeats_until = None;
            self.pause_heartbeats(true);
        } else {
            self.events.push(self.now + HEARTBEAT_LEAD, ReplayEvent::PauseHeartbeats);
        }
    }

    fn pause_heartbeats(&mut self, dozing: bool) {
        for at in 0..self.nodes.len() {
            self.call(at, |site, now| site.pause_heartbeats(now, dozing));
        }
    }

    /// Whether all sites that are up follow one master, and that master knows exactly which are up.
    fn roles_are_agreed(&self) -> bool {
        let mut sites = self.nodes.iter().filter_map(|node| node.site.as_deref());
        let Some(roles) = sites.clone().next().map(Site::roles) else { return true };
        let master = roles.master.and_then(|master| self.nodes[index(master)].site.as_deref());
        let knows =
            |master: &Site| master.members().all(|it| it.up == self.nodes[index(it.site)].site.is_some());
        master.is_some_and(knows) && sites.all(|site| site.roles() == roles)
    }
}
