//! Connections over TCP: whose each is, and which strangers give way when there are too many.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

use super::seats::{Peer, Seats};
use super::tokens::Grant;
use crate::lock;

/// How long a new connection has to show a token before it counts against its address.
const GRACE: Duration = Duration::from_secs(1);

/// One connection. It is a stranger's until it has a seat.
pub struct Visitor {
    since: Instant,
    seats: Arc<Mutex<Seats>>,
    seat: OnceLock<Peer>,
    /// The last that it showed. A proxy sends many over one connection.
    grant: watch::Sender<Option<Arc<Grant>>>,
    /// Held while a request is acted on.
    pub acting: tokio::sync::Mutex<()>,
    pub evicted: Notify,
}

/// Lets connections in. It closes old strangers rather than refuse new ones, or idle ones could shut every token out.
pub struct Lobby {
    seats: Arc<Mutex<Seats>>,
    /// Oldest first.
    strangers: Vec<(IpAddr, Weak<Visitor>)>,
    most: usize,
}

impl Visitor {
    /// Counts it among the connections of a token's user. Gives their share, if it would be past that.
    pub fn seat(&self, grant: &Arc<Grant>) -> Option<usize> {
        self.grant.send_replace(Some(grant.clone()));
        if self.seat.get().is_some() {
            return None;
        }
        let mut seats = lock(&self.seats);
        match seats.take(grant.uid).filter(|peer| peer.past.is_none()) {
            Some(peer) => self.seat.set(peer).ok().and(None),
            None => Some(seats.share),
        }
    }

    /// Returns once the last token that it showed has ended.
    pub async fn dismissed(&self) {
        let mut shown = self.grant.subscribe();
        loop {
            let grant = shown.borrow_and_update().clone();
            tokio::select! {
                biased;
                _ = shown.changed() => {}
                Some(()) = futures_util::future::OptionFuture::from(grant.map(Grant::ended)) => return,
            }
        }
    }
}

impl Lobby {
    pub fn new(seats: Seats, most_strangers: usize) -> Self {
        Self { seats: Arc::new(seats.into()), strangers: Vec::new(), most: most_strangers }
    }

    pub fn admit(&mut self, from: IpAddr, now: Instant) -> Arc<Visitor> {
        let from = source(from);
        if self.strangers.len() >= self.share() {
            self.make_room(from, now);
        }
        let visitor = Arc::new(Visitor {
            since: now,
            seats: self.seats.clone(),
            seat: OnceLock::new(),
            grant: watch::Sender::default(),
            acting: Default::default(),
            evicted: Notify::new(),
        });
        self.strangers.push((from, Arc::downgrade(&visitor)));
        visitor
    }

    fn share(&self) -> usize {
        self.most.div_ceil(4)
    }

    fn make_room(&mut self, from: IpAddr, now: Instant) {
        self.strangers.retain(|(_, visitor)| visitor.upgrade().is_some_and(|it| it.seat.get().is_none()));
        let mut counts = HashMap::<IpAddr, usize>::new();
        self.strangers.iter().for_each(|(address, _)| *counts.entry(*address).or_default() += 1);
        // All clients on loopback or behind a proxy have one address, so a burst may pass its share for a moment.
        for _ in self.share()..=counts.get(&from).copied().unwrap_or(0) {
            self.evict_oldest(from, |visitor| now.duration_since(visitor.since) >= GRACE);
        }
        if self.strangers.len() >= self.most
            && let Some((crowded, _)) = counts.into_iter().max_by_key(|&(_, count)| count)
        {
            self.evict_oldest(crowded, |_| true);
        }
    }

    fn evict_oldest(&mut self, from: IpAddr, is_due: impl Fn(&Visitor) -> bool) {
        if let Some(at) = self.strangers.iter().position(|(address, _)| *address == from)
            && let Some(oldest) = self.strangers[at].1.upgrade().filter(|oldest| is_due(oldest))
        {
            oldest.evicted.notify_one();
            self.strangers.remove(at);
        }
    }
}

/// One IPv6 machine can have a whole /64.
fn source(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn evicted(visitors: &[Arc<Visitor>]) -> Vec<usize> {
        (0..visitors.len()).filter(|&at| visitors[at].evicted.notified().now_or_never().is_some()).collect()
    }

    #[test]
    fn a_flood_of_strangers_displaces_only_its_own() {
        let (mut lobby, start) = (Lobby::new(Seats::new(1), 8), Instant::now());
        let (quiet, loud) = (IpAddr::from([127, 0, 0, 1]), IpAddr::from([127, 0, 0, 2]));
        let mut all = vec![lobby.admit(quiet, start)];
        all.extend((1..8).map(|_| lobby.admit(loud, start)));
        assert!(evicted(&all).is_empty());
        all.push(lobby.admit(loud, start));
        assert_eq!(evicted(&all), [1]);
        all.push(lobby.admit(loud, start + GRACE));
        assert_eq!(evicted(&all), [2, 3, 4, 5, 6, 7]);
    }
}
