//! A site remembers who asked it for room, and tells them when it has some.

use std::collections::VecDeque;
use std::time::Duration;

use common::message::BalanceMessage;
use common::{
    ClusterLoad, FreeCapacity, RoomReport, SequenceNumber, SiteId, SiteMap, TaskSize, Time, limits,
};

use crate::Site;

/// How long, beyond two round trips, room is kept for the asker that was told of it.
const ROOM_HOLD_TIME: Duration = Duration::from_millis(50);
/// How long room is kept once the asker has said that it is recalling a task from a cluster for it.
const RECALL_HOLD_TIME: Duration = Duration::from_secs(2);
/// An asker that neither this site nor the master has heard for so long is forgotten.
const ASKER_TIMEOUT: Duration = Duration::from_secs(60);

/// The sites that have asked this one for room, and the one that room is being kept for.
#[derive(Default)]
pub(crate) struct RoomLender {
    /// The one that has waited longest is first.
    askers: VecDeque<(SiteId, AskerInterest)>,
    stamps: SiteMap<SequenceNumber>,
    /// The asker that was last told of room, until it answers or its time is up.
    promised: Option<(SiteId, Time)>,
}

/// What an asker is waiting to hear.
enum AskerInterest {
    /// It has work, but has not said what kind. It is told of the room here even if there is none.
    Unknown,
    Wants(Vec<TaskSize>),
    /// It has been told of the room here, and owes an answer.
    Told,
}

impl RoomLender {
    pub fn askers(&self) -> impl Iterator<Item = SiteId> + '_ {
        self.askers.iter().map(|&(site, _)| site)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.promised.map(|(_, until)| until)
    }

    pub fn forget(&mut self, site: SiteId) {
        self.askers.retain(|&(asker, _)| asker != site);
        self.promised.take_if(|(asker, _)| *asker == site);
    }

    /// Keeps the room here for `site`, unless it is being kept for another. Returns whether it did.
    pub fn keep_room_for(&mut self, site: SiteId, now: Time) -> bool {
        let is_free = self.promised.is_none_or(|(asker, _)| asker == site);
        if is_free {
            self.promised = Some((site, now + RECALL_HOLD_TIME));
        }
        is_free
    }

    /// Forgets the `chosen` askers, unless room is being kept for someone.
    pub(super) fn forget_when_idle(&mut self, chosen: impl Fn(SiteId) -> bool) {
        if self.promised.is_none() {
            self.askers.retain(|&(site, _)| !chosen(site));
        }
    }

    pub fn reconnected(&mut self, site: SiteId) {
        self.stamps.swap_remove(&site);
    }

    pub fn repeat_to(&mut self, site: SiteId) {
        if let Some(interest @ AskerInterest::Told) = self.interest(site) {
            *interest = AskerInterest::Unknown;
        }
    }

    pub(super) fn on_want(&mut self, from: SiteId, stamp: SequenceNumber, mut task_sizes: Vec<TaskSize>) {
        if self.stamps.get(&from).is_some_and(|&last| last >= stamp) {
            return;
        }
        self.stamps.insert(from, stamp);
        self.promised.take_if(|(asker, _)| *asker == from);
        task_sizes.truncate(limits::TASK_SIZES);
        match self.interest(from) {
            _ if task_sizes.is_empty() => self.forget(from),
            Some(interest) => *interest = AskerInterest::Wants(task_sizes),
            None => self.askers.push_back((from, AskerInterest::Wants(task_sizes))),
        }
    }

    fn interest(&mut self, site: SiteId) -> Option<&mut AskerInterest> {
        self.askers.iter_mut().find(|(asker, _)| *asker == site).map(|(_, interest)| interest)
    }
}

impl Site {
    pub(super) fn on_introduction(&mut self, asker: SiteId) {
        // One that has just been told of room would now hear that there is none, since that is kept for it.
        if !self.is_peer(asker) || self.room_lender.promised.is_some_and(|(site, _)| site == asker) {
            return;
        }
        match self.room_lender.interest(asker) {
            Some(interest) => *interest = AskerInterest::Unknown,
            None => self.room_lender.askers.push_back((asker, AskerInterest::Unknown)),
        }
        if !self.out.is_greeted(asker) {
            self.ping_if_due(asker);
        }
    }

    /// Takes in a cluster's load. Sites that found its wait too long ask for nothing, so they are told when that
    /// has halved.
    pub(crate) fn on_cluster_load(&mut self, cluster: ClusterLoad) {
        let [before, wait] = [std::mem::replace(&mut self.cluster, cluster), cluster]
            .map(|it| it.wait.unwrap_or(Duration::MAX));
        if wait < before / 2 {
            let askers: Vec<_> =
                self.room_lender.stamps.keys().copied().filter(|&site| self.is_up(site)).collect();
            for asker in askers {
                self.on_introduction(asker);
            }
        }
    }

    pub(crate) fn lend_room(&mut self) {
        self.announce_room();
        self.config.rule.strategy().after_lending(&mut self.room_lender, &self.out);
    }

    fn announce_room(&mut self) {
        let now = self.now.time;
        self.room_lender.promised.take_if(|(_, until)| now >= *until);
        if self.room_lender.askers.is_empty() {
            return;
        }
        let room = if self.room_lender.promised.is_none() { self.room() } else { FreeCapacity::default() };
        let has_room = self.room_lender.promised.is_none() && (!room.is_full() || self.has_quick_runs());
        if !has_room
            && !self.room_lender.askers.iter().any(|(_, interest)| matches!(interest, AskerInterest::Unknown))
        {
            return;
        }
        let mut at = 0;
        while let Some((site, interest)) = self.room_lender.askers.get(at) {
            let site = *site;
            let open = || {
                self.room_lender.promised.is_none()
                    && self.out.is_greeted(site)
                    && !self.preflights.has_waiting_offers(site)
            };
            let free_capacity = || if open() { self.room_for(room, site) } else { FreeCapacity::default() };
            let free_capacity = match interest {
                AskerInterest::Unknown if self.out.is_greeted(site) => Some(free_capacity()),
                AskerInterest::Wants(task_sizes) => Some(free_capacity())
                    .filter(|free_capacity| task_sizes.iter().any(|&s| free_capacity.fits(s))),
                AskerInterest::Unknown | AskerInterest::Told => None,
            };
            let Some(free_capacity) = free_capacity else {
                at += 1;
                continue;
            };
            self.room_lender.askers.remove(at);
            self.room_lender.askers.push_back((site, AskerInterest::Told));
            if !free_capacity.is_full() {
                self.room_lender.promised =
                    Some((site, now + ROOM_HOLD_TIME + self.peers.rtt(site).bound() * 2));
            }
            let (site_forecast, generation) =
                (self.site_forecast(free_capacity.free.cores), self.own.position.generation);
            self.send_advice(
                site,
                BalanceMessage::Room(RoomReport { free_capacity, site_forecast, generation }),
            );
        }
    }

    pub(crate) fn forget_departed_askers(&mut self) {
        let departed =
            |&site: &SiteId| self.peers.silence(self.now.time, site) > ASKER_TIMEOUT && !self.is_up(site);
        for site in self.room_lender.askers().filter(departed).collect::<Vec<_>>() {
            self.room_lender.forget(site);
        }
    }
}
