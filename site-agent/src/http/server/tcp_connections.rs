//! Connections over TCP: whose each is, and which anonymous ones are closed when there are too many.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

use crate::http::auth::token_store::TokenGrant;
use crate::http::server::connection_limit::{ConnectionLimit, ConnectionPermit};
use crate::lock;

/// How long a new connection has to show a token before it counts against its address.
const TOKEN_GRACE: Duration = Duration::from_secs(1);

/// One connection over TCP. It is anonymous until it has shown a valid token and got a permit.
pub struct TcpConnection {
    since: Instant,
    limit: Arc<Mutex<ConnectionLimit>>,
    permit: OnceLock<ConnectionPermit>,
    /// The last token that it showed. A proxy sends many over one connection.
    grant: watch::Sender<Option<Arc<TokenGrant>>>,
    /// Held while a request is acted on.
    pub handling: tokio::sync::Mutex<()>,
    pub evicted: Notify,
}

/// Admits connections. It closes old anonymous ones rather than refuse new ones, or idle ones could shut every
/// token out.
pub struct TcpConnections {
    limit: Arc<Mutex<ConnectionLimit>>,
    /// The connections that have shown no token, oldest first.
    anonymous: Vec<(IpAddr, Weak<TcpConnection>)>,
    most: usize,
}

impl TcpConnection {
    /// Counts the connection among those of the token's user. It returns their share, if it would be past that.
    pub fn authenticate(&self, grant: &Arc<TokenGrant>) -> Option<usize> {
        self.grant.send_replace(Some(grant.clone()));
        if self.permit.get().is_some() {
            return None;
        }
        let mut limit = lock(&self.limit);
        match limit.take(grant.uid).filter(|peer| peer.exceeded_share.is_none()) {
            Some(permit) => {
                let _ = self.permit.set(permit);
                None
            }
            None => Some(limit.share),
        }
    }

    /// Returns once the last token that it showed has ended.
    pub async fn token_ended(&self) {
        let mut shown = self.grant.subscribe();
        loop {
            let grant = shown.borrow_and_update().clone();
            tokio::select! {
                biased;
                _ = shown.changed() => {}
                Some(()) = futures_util::future::OptionFuture::from(grant.map(TokenGrant::ended)) => return,
            }
        }
    }
}

impl TcpConnections {
    pub fn new(limit: ConnectionLimit, max_anonymous: usize) -> Self {
        Self { limit: Arc::new(limit.into()), anonymous: Vec::new(), most: max_anonymous }
    }

    pub fn admit(&mut self, from: IpAddr, now: Instant) -> Arc<TcpConnection> {
        let from = source(from);
        if self.anonymous.len() >= self.share() {
            self.make_room(from, now);
        }
        let connection = Arc::new(TcpConnection {
            since: now,
            limit: self.limit.clone(),
            permit: OnceLock::new(),
            grant: watch::Sender::default(),
            handling: Default::default(),
            evicted: Notify::new(),
        });
        self.anonymous.push((from, Arc::downgrade(&connection)));
        connection
    }

    fn share(&self) -> usize {
        self.most.div_ceil(4)
    }

    fn make_room(&mut self, from: IpAddr, now: Instant) {
        self.anonymous
            .retain(|(_, connection)| connection.upgrade().is_some_and(|it| it.permit.get().is_none()));
        let mut counts = HashMap::<IpAddr, usize>::new();
        for (address, _) in &self.anonymous {
            *counts.entry(*address).or_default() += 1;
        }
        // All clients on loopback or behind a proxy have one address, so a burst may pass its share for a moment.
        for _ in self.share()..=counts.get(&from).copied().unwrap_or(0) {
            self.evict_oldest(from, |connection| now.duration_since(connection.since) >= TOKEN_GRACE);
        }
        if self.anonymous.len() >= self.most
            && let Some((crowded, _)) = counts.into_iter().max_by_key(|&(_, count)| count)
        {
            self.evict_oldest(crowded, |_| true);
        }
    }

    fn evict_oldest(&mut self, from: IpAddr, is_due: impl Fn(&TcpConnection) -> bool) {
        if let Some(at) = self.anonymous.iter().position(|(address, _)| *address == from)
            && let Some(oldest) = self.anonymous[at].1.upgrade().filter(|oldest| is_due(oldest))
        {
            oldest.evicted.notify_one();
            self.anonymous.remove(at);
        }
    }
}

/// The address that a connection counts against. One IPv6 machine can have a whole /64.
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

    fn evicted(connections: &[Arc<TcpConnection>]) -> Vec<usize> {
        (0..connections.len())
            .filter(|&at| connections[at].evicted.notified().now_or_never().is_some())
            .collect()
    }

    #[test]
    fn a_flood_of_strangers_displaces_only_its_own() {
        let (mut connections, start) = (TcpConnections::new(ConnectionLimit::new(1), 8), Instant::now());
        let (quiet, loud) = (IpAddr::from([127, 0, 0, 1]), IpAddr::from([127, 0, 0, 2]));
        let mut all = vec![connections.admit(quiet, start)];
        all.extend((1..8).map(|_| connections.admit(loud, start)));
        assert!(evicted(&all).is_empty());
        all.push(connections.admit(loud, start));
        assert_eq!(evicted(&all), [1]);
        all.push(connections.admit(loud, start + TOKEN_GRACE));
        assert_eq!(evicted(&all), [2, 3, 4, 5, 6, 7]);
    }
}
