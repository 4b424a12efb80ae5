//! Finds out whether other sites can dial this one, which it needs in order to be master or backup.

use std::time::Duration;

use common::{Reachability, SiteId};
use scheduler::Event;
use tokio::sync::watch;

use crate::core::AgentCore;
use crate::net::LateBoundNetwork;

/// One failure may be bad luck, and would cost the site its role, so it takes this many.
const FAILURES_TO_DECIDE: u32 = 2;
/// The pause between tries until then.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// The pause between tries for a site that could not be dialled.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);

/// Has the master, or else the latest peer, dial this site, until that gets through.
pub(super) async fn check(
    core: &AgentCore,
    net: &LateBoundNetwork,
    mut latest_peer: watch::Receiver<Option<SiteId>>,
    addresses: Vec<String>,
) {
    let mut failures = 0;
    while let Ok(Some(peer)) = latest_peer.wait_for(Option::is_some).await.map(|peer| *peer) {
        let master = core.view(|site| site.roles().master).filter(|&master| master != core.id);
        let report = net.dial_back(master.unwrap_or(peer), addresses.clone()).await;
        match report.map(|report| report.outcome) {
            Some(Ok(())) => return set_dialable(core),
            Some(Err(_)) => failures += 1,
            None => {}
        }
        if failures < FAILURES_TO_DECIDE {
            tokio::time::sleep(RETRY_INTERVAL).await;
            continue;
        }
        core.handle(Event::Reachability(Reachability::OutboundOnly));
        let notice = format!(
            "other sites cannot dial this one at {}, so it sends and takes jobs but holds no role: \
             `gridlb doctor` says why, and what to do",
            addresses.join(", ")
        );
        core.notices.set("dialable", notice);
        tokio::time::sleep(RECHECK_INTERVAL).await;
    }
}

/// Records that a peer has dialled this site.
pub fn set_dialable(core: &AgentCore) {
    core.notices.clear("dialable");
    core.handle(Event::Reachability(Reachability::Dialable));
}
