//! Weighted fair sharing: decides whose turn it is among queues, users or bidders that all want more cores.
//!
//! Whole cores are divided by weight. A core that must be shared, as when two cores are split 70/30, goes to
//! whoever has had least for their weight while they contended. Time in which an owner wanted nothing earns it no
//! credit.

use std::collections::BTreeMap;

use common::Time;

use super::QueueId;

/// A queue, or the part of it that is one user's or one bidder's.
pub(super) type ShareOwner = (QueueId, Option<(u32, u64)>);

/// An owner that wants more cores, with its weight and the cores that it holds.
#[derive(Clone, Copy)]
pub(super) struct Contender {
    pub owner: ShareOwner,
    pub weight: f64,
    pub held: u32,
}

/// How much each contender has had so far.
#[derive(Default)]
pub(super) struct FairShare {
    /// Each contender's core-seconds divided by its weight, and the rate at which that grows.
    usage: BTreeMap<ShareOwner, (f64, f64)>,
    since: Time,
}

impl FairShare {
    /// Chooses whose turn it is among `rivals`, which will share the cores that they hold and `free` more.
    pub fn next(&self, now: Time, rivals: &[Contender], free: u32) -> Option<ShareOwner> {
        let pool = rivals.iter().fold(f64::from(free), |pool, rival| pool + f64::from(rival.held));
        let weights: f64 = rivals.iter().map(|rival| rival.weight).sum();
        let rank = |&Contender { owner, weight, held }: &Contender| {
            // The margin keeps 70% of 10 from being 6.999.
            let (due, held) = (pool * weight / weights, f64::from(held));
            match due - held {
                0.999_999.. => (0, held / weight),
                0.000_001.. => (1, self.usage(now, owner)),
                _ => (2, held / weight),
            }
        };
        let ranked = rivals.iter().map(|rival| (rank(rival), rival.owner));
        ranked.min_by(|((a, x), _), ((b, y), _)| a.cmp(b).then(x.total_cmp(y))).map(|(_, owner)| owner)
    }

    /// Records who contends from now on.
    pub fn set_contenders(&mut self, now: Time, contenders: impl Iterator<Item = Contender>) {
        let entry = |it: Contender| (it.owner, (self.usage(now, it.owner), f64::from(it.held) / it.weight));
        self.usage = contenders.map(entry).collect();
        self.since = now;
    }

    /// Returns the owner's weighted usage. A newcomer starts level with the rival that has had least.
    fn usage(&self, now: Time, owner: ShareOwner) -> f64 {
        let total = |&(usage, rate): &(f64, f64)| usage + rate * (now - self.since).as_secs_f64();
        let is_rival = |other: &ShareOwner| {
            other.1.is_some() == owner.1.is_some() && (owner.1.is_none() || other.0 == owner.0)
        };
        let rivals = || self.usage.iter().filter(|(other, _)| is_rival(other)).map(|(_, usage)| total(usage));
        self.usage.get(&owner).map(total).or_else(|| rivals().reduce(f64::min)).unwrap_or(0.0)
    }
}
