//! A handle on the network for the parts that must be built before it runs, because it calls them.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use super::Network;

/// A [`Network`] that is supplied later. Any use of it waits until then, which is only for a moment at the start.
#[derive(Clone, Default)]
pub struct LateBoundNetwork(Arc<OnceLock<Network>>);

impl LateBoundNetwork {
    /// Supplies the network. Only the first call counts.
    pub fn set(&self, net: Network) {
        let _ = self.0.set(net);
    }
}

impl Deref for LateBoundNetwork {
    type Target = Network;

    fn deref(&self) -> &Network {
        self.0.wait()
    }
}
