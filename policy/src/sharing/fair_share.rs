//! Whose turn it is, among parties that all want more.
//!
//! Whole cores go by weight. A core that must be shared, as when 70/30 is asked of two, goes to the party that has had
//! least for its weight while they contended. Time in which a party wanted nothing earns it no credit.

use std::collections::BTreeMap;

use common::Time;

use super::QueueId;

/// A queue, or the part of it that is one user's or one bidder's.
pub(super) type ShareOwner = (QueueId, Option<(u32, u64)>);

#[derive(Clone, Copy)]
pub(super) struct Contender {
    pub owner: ShareOwner,
    pub weight: f64,
    pub held: u32,
}

#[derive(Default)]
pub(super) struct FairShare {
    /// Core-seconds over weight, and the rate at which that grows.
    usage: BTreeMap<ShareOwner, (f64, f64)>,
    since: Time,
}

impl FairShare {
    /// Of rivals that will share what they hold and `free` more cores.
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

    /// From now on, these contend.
    pub fn set_contenders(&mut self, now: Time, contenders: impl Iterator<Item = Contender>) {
        let entry = |it: Contender| (it.owner, (self.usage(now, it.owner), f64::from(it.held) / it.weight));
        (self.usage, self.since) = (contenders.map(entry).collect(), now);
    }

    /// A newcomer starts level with the rival that has had least.
    fn usage(&self, now: Time, owner: ShareOwner) -> f64 {
        let total = |&(usage, rate): &(f64, f64)| usage + rate * (now - self.since).as_secs_f64();
        let is_rival = |other: &ShareOwner| {
            other.1.is_some() == owner.1.is_some() && (owner.1.is_none() || other.0 == owner.0)
        };
        let rivals = || self.usage.iter().filter(|(other, _)| is_rival(other)).map(|(_, usage)| total(usage));
        self.usage.get(&owner).map(total).or_else(|| rivals().reduce(f64::min)).unwrap_or(0.0)
    }
}
