//! Counts what each user has open, so that none takes more than a share.

use std::collections::HashMap;
use std::sync::Arc;

/// Connections past a user's share that stay open long enough to be told so. Further ones are just closed.
const TOLD: usize = 16;

pub struct Seats {
    pub share: usize,
    /// Each of a user's connections holds a clone.
    taken: HashMap<u32, Arc<()>>,
}

/// The other end of a connection. It lives as long as that does.
#[derive(Clone, Debug)]
pub struct Peer {
    pub uid: u32,
    /// The user's share, if this connection is past it.
    pub past: Option<usize>,
    _seat: Arc<()>,
}

impl Seats {
    pub fn new(share: usize) -> Self {
        Self { share, taken: HashMap::new() }
    }

    pub fn take(&mut self, uid: u32) -> Option<Peer> {
        self.taken.retain(|_, seat| Arc::strong_count(seat) > 1);
        let seat = self.taken.entry(uid).or_default();
        let held = Arc::strong_count(seat) - 1;
        let past = (held >= self.share).then_some(self.share);
        (held < self.share + TOLD).then(|| Peer { uid, past, _seat: seat.clone() })
    }

    /// How many all users hold together.
    pub fn total(&self) -> usize {
        self.taken.values().map(|seat| Arc::strong_count(seat) - 1).sum()
    }
}
