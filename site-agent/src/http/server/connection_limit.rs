//! Counts what each user has open, so that none takes more than a share.

use std::collections::HashMap;
use std::sync::Arc;

/// How many connections past a user's share stay open long enough to be told so. Further ones are just closed.
const REFUSED_CONNECTIONS: usize = 16;

/// Counts each user's open connections against a share that is the same for all.
pub struct ConnectionLimit {
    pub share: usize,
    /// Each of a user's connections holds a clone.
    taken: HashMap<u32, Arc<()>>,
}

/// Counts as one of a user's connections for as long as it, or a clone of it, lives.
#[derive(Clone, Debug)]
pub struct ConnectionPermit {
    pub uid: u32,
    /// The user's share, if this connection is past it.
    pub exceeded_share: Option<usize>,
    _count: Arc<()>,
}

impl ConnectionLimit {
    pub fn new(share: usize) -> Self {
        Self { share, taken: HashMap::new() }
    }

    /// Counts one more connection of `uid`. It gives `None` if the connection is to be closed without an answer.
    pub fn take(&mut self, uid: u32) -> Option<ConnectionPermit> {
        self.taken.retain(|_, permit| Arc::strong_count(permit) > 1);
        let permit = self.taken.entry(uid).or_default();
        let held = Arc::strong_count(permit) - 1;
        let exceeded_share = (held >= self.share).then_some(self.share);
        (held < self.share + REFUSED_CONNECTIONS).then(|| ConnectionPermit {
            uid,
            exceeded_share,
            _count: permit.clone(),
        })
    }

    /// How many all users hold together.
    pub fn total(&self) -> usize {
        self.taken.values().map(|permit| Arc::strong_count(permit) - 1).sum()
    }
}
