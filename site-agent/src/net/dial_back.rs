//! Finding out whether a site can be dialled, by asking a peer to try.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use common::{SiteId, limits};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::link::{Link, Opening};
use super::{Identity, Scout, Unreached, door, read_frame};

/// A whole dial, and the way there and back.
const PATIENCE: Duration = Duration::from_secs(8);
const AT_ONCE: usize = 16;
/// For one peer: room for its owner's checkup beside its own regular try, and the rest after that.
pub const AT_ONCE_EACH: usize = 3;
/// A slot rests this long after use, which bounds how fast we can be made to send.
const REST: Duration = Duration::from_secs(1);
const ANSWER_BYTES: usize = 8 << 10;

/// What a peer found when it tried.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DialBack {
    /// Where our connection to it comes from, as it sees that.
    pub seen: IpAddr,
    pub outcome: Result<(), Unreached>,
}

pub async fn ask(link: &Link, addresses: Vec<String>) -> Option<DialBack> {
    let exchange = async {
        let (_send, mut recv) = link.open(&Opening::DialBack(addresses)).await?;
        read_frame(&mut recv, ANSWER_BYTES).await
    };
    door::patiently(PATIENCE, exchange).await.ok()?
}

pub struct Prober {
    ip: IpAddr,
    identity: Arc<Identity>,
    slots: Arc<Semaphore>,
}

impl Prober {
    pub fn new(ip: IpAddr, identity: Arc<Identity>) -> Self {
        Self { ip, identity, slots: Semaphore::new(AT_ONCE).into() }
    }

    pub fn scout(&self) -> std::io::Result<Scout> {
        Scout::new(self.ip, self.identity.clone())
    }

    /// `None` if we cannot try now. `share` is the asker's own allowance.
    pub async fn probe(
        &self,
        asker: SiteId,
        seen: IpAddr,
        share: Arc<Semaphore>,
        mut addresses: Vec<String>,
    ) -> Option<DialBack> {
        let permits = (share.try_acquire_owned().ok()?, self.slots.clone().try_acquire_owned().ok()?);
        addresses.retain(|address| address.len() <= limits::ADDRESS_BYTES);
        let outcome = self.scout().ok()?.reach(asker, &addresses).await.map(drop);
        tokio::spawn(async move {
            tokio::time::sleep(REST).await;
            drop(permits);
        });
        Some(DialBack { seen, outcome })
    }
}
