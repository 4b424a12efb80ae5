//! What the network asks of the agent, and the check that other sites can dial this one.

use std::sync::Arc;
use std::time::Duration;

use common::message::Message;
use common::{RosterRecord, SiteId};
use scheduler::{Event, JoinDenial};
use tokio::sync::watch;

use crate::agent::Agent;
use crate::net::{Application, Host, RecvStream, Refusal, Rejection, SendStream};

const RECHECK: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(200);

pub struct Links {
    agent: Arc<Agent>,
    latest: watch::Sender<Option<SiteId>>,
}

impl Links {
    pub fn new(agent: Arc<Agent>) -> Arc<Self> {
        Arc::new(Self { agent, latest: watch::Sender::new(None) })
    }

    /// Has a peer dial this site, until one gets through.
    pub async fn prove_dialable(self: Arc<Self>, addresses: Vec<String>) {
        let mut latest = self.latest.subscribe();
        let mut failures = 0;
        while let Ok(Some(peer)) = latest.wait_for(Option::is_some).await.map(|peer| *peer) {
            let master =
                self.agent.view(|site| site.roles().master).filter(|&master| master != self.agent.id);
            let report = self.agent.net().dial_back(master.unwrap_or(peer), addresses.clone()).await;
            match report.map(|report| report.outcome) {
                Some(Ok(())) => return self.agent.set_dialable(),
                Some(Err(_)) => failures += 1,
                None => {}
            }
            // One failure may be bad luck, and would cost the site its role.
            if failures >= 2 {
                self.agent.handle(Event::Reachability(common::Reachability::OutboundOnly));
                let notice = format!(
                    "other sites cannot dial this one at {}, so it sends and takes jobs but holds no role: \
                     `gridlb doctor` says why, and what to do",
                    addresses.join(", ")
                );
                self.agent.notice("dialable", Some(notice));
            }
            tokio::time::sleep(if failures >= 2 { RECHECK } else { RETRY }).await;
        }
    }
}

impl Agent {
    /// A peer has got through.
    pub fn set_dialable(self: &Arc<Self>) {
        self.notice("dialable", None);
        self.handle(Event::Reachability(common::Reachability::Dialable));
    }
}

/// Only the hash of an invitation's secret is stored.
pub fn secret_hash(secret: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, secret).as_ref());
    hash
}

impl Host for Links {
    fn addresses(&self, peer: SiteId) -> Vec<String> {
        self.agent.view(|site| {
            let profile = site.roster().get(peer).map(|member| &member.profile);
            profile
                .filter(|profile| profile.reachability.is_dialable())
                .map(|profile| profile.addresses.clone())
                .unwrap_or_default()
        })
    }

    fn credentials(&self) -> Vec<RosterRecord> {
        self.agent.view(|site| site.roster().credentials(site.id()))
    }

    fn admit(&self, peer: SiteId, credentials: Vec<RosterRecord>) -> Result<(), Refusal> {
        self.agent.change(|site, now| site.admit(now, peer, credentials)).map_err(refusal)
    }

    async fn redeem(
        &self,
        peer: SiteId,
        Application { secret, name }: Application,
    ) -> Result<Vec<RosterRecord>, Refusal> {
        let enrol = self.agent.change(|site, now| site.enrol(now, peer, name.clone(), secret_hash(&secret)));
        let records = enrol.map_err(refusal)?;
        self.agent.durable().await.map_err(|_| Refusal::Busy)?;
        tracing::info!("{name} has joined");
        Ok(records)
    }

    fn connected(&self, peer: SiteId) {
        self.agent.handle(Event::Connected(peer));
        // A removal can come between the door and here.
        if self.agent.view(|site| site.roster().get(peer).is_none()) {
            return self.agent.net().disconnect(peer);
        }
        self.agent.notice(&peer.to_string(), None);
        self.latest.send_replace(Some(peer));
    }

    fn disconnected(&self, peer: SiteId) {
        self.agent.handle(Event::Disconnected(peer));
    }

    fn refused(&self, peer: SiteId, why: Rejection) {
        // Only members get a notice, so that strangers cannot pile them up.
        let Some(name) = self.agent.name_of(peer) else {
            return tracing::debug!(%peer, "turned a stranger away: {why}");
        };
        match why {
            Rejection::Refused(Refusal::Removed(proof)) => self.agent.handle(Event::Records(proof)),
            Rejection::Refused(Refusal::Busy) => {}
            why => self.agent.notice(&peer.to_string(), Some(format!("cannot connect with {name}: {why}"))),
        }
    }

    fn messages(&self, peer: SiteId, messages: Vec<Message>) {
        self.agent.handle_all(messages.into_iter().map(|message| Event::Message(peer, message)));
    }

    fn stream(&self, peer: SiteId, send: SendStream, recv: RecvStream) {
        tokio::spawn(self.agent.clone().serve_stream(peer, send, recv));
    }
}

fn refusal(denial: JoinDenial) -> Refusal {
    match denial {
        JoinDenial::NotInvited => Refusal::NotInvited,
        JoinDenial::Removed(proof) => Refusal::Removed(proof),
        JoinDenial::UnknownInvitation => Refusal::UnknownInvitation,
        JoinDenial::Expired => Refusal::Expired,
        JoinDenial::Spent => Refusal::Spent,
        JoinDenial::NameTaken(name) => Refusal::NameTaken(name),
        JoinDenial::IssuerNotAdmin => Refusal::IssuerNotAdmin,
        JoinDenial::GridFull => Refusal::GridFull,
    }
}
