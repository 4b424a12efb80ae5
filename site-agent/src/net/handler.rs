//! The callbacks through which the network reaches the daemon, and the reasons for which a site is refused.

use common::message::Message;
use common::{RosterRecord, SiteId, SiteName};
use quinn::{RecvStream, SendStream};
use serde::{Deserialize, Serialize};

use super::AgentVersion;

/// The daemon's callbacks. The synchronous ones must be quick, and may call [`Network`](super::Network).
///
/// For one peer, calls of `connected`, `messages`, `stream` and `disconnected` never overlap, and all concern the
/// connection that the latest `connected` announced.
pub trait NetworkHandler: Send + Sync + 'static {
    /// Returns the site's addresses as `HOST:PORT`, or none if it cannot be dialled.
    fn addresses(&self, site: SiteId) -> Vec<String>;
    /// Returns the records that prove this site's membership.
    fn credentials(&self) -> Vec<RosterRecord>;
    /// Decides whether the peer may connect. Both ends of every connection call this. The credentials have not been
    /// verified.
    fn admit(&self, peer: SiteId, credentials: Vec<RosterRecord>) -> Result<(), PeerRefusal>;
    /// Redeems an invitation, and returns the roster. The reply can be lost, so the same peer may come again with
    /// the same secret.
    fn redeem(
        &self,
        peer: SiteId,
        request: JoinRequest,
    ) -> impl Future<Output = Result<Vec<RosterRecord>, PeerRefusal>> + Send;
    /// A new connection is now the one to this peer. Messages on earlier ones may have been lost.
    fn connected(&self, peer: SiteId);
    /// The connection ended, and none took its place.
    fn disconnected(&self, peer: SiteId);
    /// The peer refused this site, or speaks another protocol version. This repeats at each dial, and any stranger
    /// can cause a [`HandshakeRejection::Version`].
    fn refused(&self, peer: SiteId, why: HandshakeRejection);
    /// Delivers the messages that arrived together, in order.
    fn messages(&self, peer: SiteId, messages: Vec<Message>);
    /// Delivers a bulk stream that the peer opened.
    fn stream(&self, peer: SiteId, send: SendStream, recv: RecvStream);
}

/// A request to join the grid.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinRequest {
    pub secret: [u8; 16],
    pub name: SiteName,
}

/// Why a site will not admit another. The messages are worded for the site that is refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum PeerRefusal {
    #[error("the other site does not know this one as a member: ask an admin for an invitation")]
    NotInvited,
    /// This carries the records that prove the removal.
    #[error("this site was removed from the grid: to return, set it up afresh with a new invitation")]
    Removed(Vec<RosterRecord>),
    #[error("the other site belongs to a different grid: check its address, or ask for a new invitation")]
    OtherGrid,
    #[error("the inviting site does not know this invitation: ask for a new one")]
    UnknownInvitation,
    #[error("the invitation has expired: ask for a new one")]
    Expired,
    #[error("the invitation has been used already: ask for a new one, which `gridlb invite` makes")]
    Spent,
    #[error("the grid already has a site named {0}: choose another name")]
    NameTaken(SiteName),
    #[error("the inviting site is no longer an admin: ask an admin for a new invitation")]
    IssuerNotAdmin,
    #[error("the grid has as many sites as it can hold: ask an admin to remove one")]
    GridFull,
    #[error("the other site is too busy to answer: try again in a moment")]
    Busy,
}

/// Why a handshake ended without admitting this site.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeRejection {
    #[error(transparent)]
    Refused(#[from] PeerRefusal),
    /// The other site speaks a different protocol. This carries its version.
    #[error("this site runs {ours} and the other runs {0}: upgrade the older one", ours = AgentVersion::ours())]
    Version(AgentVersion),
}
