//! Answers the network's questions from the scheduler's roster, and passes on what the network receives.

use std::sync::Arc;

use common::message::Message;
use common::{RosterRecord, SiteId};
use scheduler::{Event, JoinDenial};
use tokio::sync::watch;

use super::{StreamServer, reachability};
use crate::core::AgentCore;
use crate::net::{
    HandshakeRejection, JoinRequest, LateBoundNetwork, NetworkHandler, PeerRefusal, RecvStream, SendStream,
};

/// The agent as the network sees it.
pub struct AgentNetworkHandler {
    core: Arc<AgentCore>,
    net: LateBoundNetwork,
    streams: Arc<StreamServer>,
    /// The peer that connected last.
    latest_peer: watch::Sender<Option<SiteId>>,
}

impl AgentNetworkHandler {
    pub fn new(core: &Arc<AgentCore>, net: &LateBoundNetwork, streams: Arc<StreamServer>) -> Arc<Self> {
        Arc::new(Self {
            core: core.clone(),
            net: net.clone(),
            streams,
            latest_peer: watch::Sender::new(None),
        })
    }

    /// Has a peer dial this site at its addresses, until one gets through.
    pub async fn check_reachability(self: Arc<Self>, addresses: Vec<String>) {
        reachability::check(&self.core, &self.net, self.latest_peer.subscribe(), addresses).await;
    }
}

/// Hashes an invitation's secret, of which only the hash is stored.
pub fn secret_hash(secret: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, secret).as_ref());
    hash
}

impl NetworkHandler for AgentNetworkHandler {
    fn addresses(&self, peer: SiteId) -> Vec<String> {
        self.core.view(|site| {
            let profile = site.roster().get(peer).map(|member| &member.profile);
            profile
                .filter(|profile| profile.reachability.is_dialable())
                .map(|profile| profile.addresses.clone())
                .unwrap_or_default()
        })
    }

    fn credentials(&self) -> Vec<RosterRecord> {
        self.core.view(|site| site.roster().credentials(site.id()))
    }

    fn admit(&self, peer: SiteId, credentials: Vec<RosterRecord>) -> Result<(), PeerRefusal> {
        self.core.change(|site, now| site.admit(now, peer, credentials)).map_err(refusal)
    }

    async fn redeem(
        &self,
        peer: SiteId,
        JoinRequest { secret, name }: JoinRequest,
    ) -> Result<Vec<RosterRecord>, PeerRefusal> {
        let enrol = self.core.change(|site, now| site.enrol(now, peer, name.clone(), secret_hash(&secret)));
        let records = enrol.map_err(refusal)?;
        self.core.durable().await.map_err(|_| PeerRefusal::Busy)?;
        tracing::info!("{name} has joined");
        Ok(records)
    }

    fn connected(&self, peer: SiteId) {
        self.core.handle(Event::Connected(peer));
        // A removal can come between the handshake and this call.
        if self.core.view(|site| site.roster().get(peer).is_none()) {
            return self.net.disconnect(peer);
        }
        self.core.notices.clear(&peer.to_string());
        self.latest_peer.send_replace(Some(peer));
    }

    fn disconnected(&self, peer: SiteId) {
        self.core.handle(Event::Disconnected(peer));
    }

    fn refused(&self, peer: SiteId, why: HandshakeRejection) {
        // Only members get a notice, so that strangers cannot pile them up.
        let Some(name) = self.core.name_of(peer) else {
            return tracing::debug!(%peer, "turned a stranger away: {why}");
        };
        match why {
            HandshakeRejection::Refused(PeerRefusal::Removed(proof)) => {
                self.core.handle(Event::Records(proof))
            }
            HandshakeRejection::Refused(PeerRefusal::Busy) => {}
            why => self.core.notices.set(&peer.to_string(), format!("cannot connect with {name}: {why}")),
        }
    }

    fn messages(&self, peer: SiteId, messages: Vec<Message>) {
        self.core.handle_all(messages.into_iter().map(|message| Event::Message(peer, message)));
    }

    fn stream(&self, peer: SiteId, send: SendStream, recv: RecvStream) {
        tokio::spawn(self.streams.clone().serve(peer, send, recv));
    }
}

fn refusal(denial: JoinDenial) -> PeerRefusal {
    match denial {
        JoinDenial::NotInvited => PeerRefusal::NotInvited,
        JoinDenial::Removed(proof) => PeerRefusal::Removed(proof),
        JoinDenial::UnknownInvitation => PeerRefusal::UnknownInvitation,
        JoinDenial::Expired => PeerRefusal::Expired,
        JoinDenial::Spent => PeerRefusal::Spent,
        JoinDenial::NameTaken(name) => PeerRefusal::NameTaken(name),
        JoinDenial::IssuerNotAdmin => PeerRefusal::IssuerNotAdmin,
        JoinDenial::GridFull => PeerRefusal::GridFull,
    }
}
