//! The admission handshake, which follows TLS and decides whether a connection is used.
//!
//! Each end first writes its version (`version`). The dialer then sends a request, and the acceptor replies.
//! Between members the dialer confirms last, so each end has admitted the other before either uses the connection.
//! The same stream then carries the sites' messages.

use std::time::Duration;

use common::{RosterRecord, SiteId, limits, wire};
use quinn::{Connection, RecvStream, SendStream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::remote_info::ClockReading;
use super::{
    AgentVersion, HandshakeRejection, JoinRequest, NetworkError, NetworkHandler, PeerRefusal, quic_config,
    read_frame, write_frame,
};

/// The limit for each step that waits on the other end.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// Joining takes longer: the new site waits for a write to disk, and then for the whole roster.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);
/// The most that is read from a site before it is admitted.
const MAX_REQUEST_BYTES: usize = 64 << 10;

/// A connection on which each end has admitted the other.
pub struct AdmittedConnection {
    pub connection: Connection,
    pub send: SendStream,
    pub recv: RecvStream,
    /// A random number that the peer's agent picks each time that it starts.
    pub process_id: u64,
    /// The dialer chooses this to be higher than the number of any connection to this peer that it has known.
    pub number: u64,
    /// The release of gridlb that the peer runs.
    pub release: String,
}

/// What the dialer sends after its version.
#[derive(Serialize, Deserialize)]
struct HandshakeRequest {
    grid: SiteId,
    purpose: ConnectionPurpose,
}

#[derive(Serialize, Deserialize)]
enum ConnectionPurpose {
    /// A member wants to exchange messages.
    Connect { proof: MemberProof, number: u64 },
    /// A new site redeems an invitation.
    Join(JoinRequest),
    /// The dialer only asks for the release and the clock. Anyone who knows the grid's id may, so that a machine
    /// can test the network path before it joins.
    Inquire,
}

/// What a member presents in order to be admitted.
#[derive(Serialize, Deserialize)]
struct MemberProof {
    process_id: u64,
    credentials: Vec<RosterRecord>,
}

/// This site's side of the handshake.
pub struct Handshake<'a, H> {
    pub handler: &'a H,
    pub grid: SiteId,
    pub process_id: u64,
}

impl<H: NetworkHandler> Handshake<'_, H> {
    /// Runs the handshake as the dialer. Returns `None` if either end refused the other.
    pub async fn initiate(
        &self,
        connection: Connection,
        peer: SiteId,
        number: u64,
    ) -> Result<Option<AdmittedConnection>, NetworkError> {
        let purpose = ConnectionPurpose::Connect { proof: self.proof(), number };
        let FirstMessage { mut send, recv, release, content } =
            with_timeout(STEP_TIMEOUT, send_request(&connection, self.grid, purpose)).await?;
        let MemberProof { process_id, credentials } = match content {
            Ok(proof) => proof,
            Err(rejection) => {
                self.handler.refused(peer, rejection);
                return Ok(None);
            }
        };
        if let Err(refusal) = self.handler.admit(peer, credentials) {
            send_final_reply::<()>(&connection, send, Err(refusal), STEP_TIMEOUT).await?;
            return Ok(None);
        }
        with_timeout(STEP_TIMEOUT, write_frame(&mut send, &Ok::<(), PeerRefusal>(()))).await?;
        Ok(Some(AdmittedConnection { connection, send, recv, process_id, number, release }))
    }

    /// Runs the handshake as the acceptor. Returns `None` if either end refused the other, or if the dialer came
    /// only to join or to inquire.
    pub async fn accept(
        &self,
        connection: Connection,
        peer: SiteId,
    ) -> Result<Option<AdmittedConnection>, NetworkError> {
        let FirstMessage { send, recv, release, content } =
            with_timeout(STEP_TIMEOUT, receive_request(&connection)).await?;
        let refusal = match content {
            Err(mismatch) => {
                self.handler.refused(peer, mismatch);
                wait_for_close(&connection, STEP_TIMEOUT).await;
                return Ok(None);
            }
            Ok(HandshakeRequest { grid, .. }) if grid != self.grid => PeerRefusal::OtherGrid,
            Ok(HandshakeRequest { purpose: ConnectionPurpose::Join(request), .. }) => {
                let answer = self.handler.redeem(peer, request).await;
                let time_limit = if answer.is_ok() { JOIN_TIMEOUT } else { STEP_TIMEOUT };
                send_final_reply(&connection, send, answer, time_limit).await?;
                return Ok(None);
            }
            Ok(HandshakeRequest { purpose: ConnectionPurpose::Inquire, .. }) => {
                send_final_reply(&connection, send, Ok(ClockReading::now()), STEP_TIMEOUT).await?;
                return Ok(None);
            }
            Ok(HandshakeRequest { purpose: ConnectionPurpose::Connect { proof, number }, .. }) => {
                let MemberProof { process_id, credentials } = proof;
                match self.handler.admit(peer, credentials) {
                    Ok(()) => {
                        let admitted =
                            AdmittedConnection { connection, send, recv, process_id, number, release };
                        return with_timeout(STEP_TIMEOUT, self.await_confirmation(peer, admitted)).await;
                    }
                    Err(refusal) => refusal,
                }
            }
        };
        send_final_reply::<()>(&connection, send, Err(refusal), STEP_TIMEOUT).await?;
        Ok(None)
    }

    /// Sends this site's proof to a dialer that it has admitted. Returns `None` if the dialer refuses it.
    async fn await_confirmation(
        &self,
        peer: SiteId,
        mut admitted: AdmittedConnection,
    ) -> Result<Option<AdmittedConnection>, NetworkError> {
        quic_config::raise_limits(&admitted.connection);
        write_frame(&mut admitted.send, &Ok::<_, PeerRefusal>(self.proof())).await?;
        let verdict: Result<(), PeerRefusal> = read_frame(&mut admitted.recv, limits::FRAME_BYTES).await?;
        if let Err(refusal) = verdict {
            self.handler.refused(peer, refusal.into());
            return Ok(None);
        }
        Ok(Some(admitted))
    }

    fn proof(&self) -> MemberProof {
        MemberProof { process_id: self.process_id, credentials: self.handler.credentials() }
    }
}

/// Asks to join the grid, and returns its roster.
pub async fn request_join(
    connection: &Connection,
    grid: SiteId,
    request: JoinRequest,
) -> Result<Vec<RosterRecord>, NetworkError> {
    Ok(with_timeout(JOIN_TIMEOUT, send_request(connection, grid, ConnectionPurpose::Join(request)))
        .await?
        .content?)
}

/// Returns the other site's release and the time on its clock.
pub async fn inquire(connection: &Connection, grid: SiteId) -> Result<(String, ClockReading), NetworkError> {
    let FirstMessage { release, content, .. } =
        send_request(connection, grid, ConnectionPurpose::Inquire).await?;
    Ok((release, content?))
}

pub async fn with_timeout<T>(
    time_limit: Duration,
    step: impl Future<Output = Result<T, NetworkError>>,
) -> Result<T, NetworkError> {
    timeout(time_limit, step).await.map_err(|_| NetworkError::TimedOut)?
}

/// The first thing that the other end sent, with the stream that it came on.
struct FirstMessage<T> {
    send: SendStream,
    recv: RecvStream,
    release: String,
    content: Result<T, HandshakeRejection>,
}

async fn send_request<T: DeserializeOwned>(
    connection: &Connection,
    grid: SiteId,
    purpose: ConnectionPurpose,
) -> Result<FirstMessage<T>, NetworkError> {
    quic_config::raise_limits(connection);
    let (mut send, recv) = connection.open_bi().await?;
    AgentVersion::ours().write(&mut send).await?;
    write_frame(&mut send, &HandshakeRequest { grid, purpose }).await?;
    let FirstMessage::<Result<T, PeerRefusal>> { send, recv, release, content } =
        read_first_message(send, recv, limits::FRAME_BYTES).await?;
    Ok(FirstMessage { send, recv, release, content: content.and_then(|answer| Ok(answer?)) })
}

async fn receive_request(connection: &Connection) -> Result<FirstMessage<HandshakeRequest>, NetworkError> {
    let (mut send, recv) = connection.accept_bi().await?;
    AgentVersion::ours().write(&mut send).await?;
    read_first_message(send, recv, MAX_REQUEST_BYTES).await
}

async fn read_first_message<T: DeserializeOwned>(
    send: SendStream,
    mut recv: RecvStream,
    limit: usize,
) -> Result<FirstMessage<T>, NetworkError> {
    let theirs = AgentVersion::read(&mut recv).await?;
    let content = match theirs.protocol {
        wire::VERSION => Ok(read_frame(&mut recv, limit).await?),
        _ => Err(HandshakeRejection::Version(theirs.clone())),
    };
    Ok(FirstMessage { send, recv, release: theirs.release, content })
}

async fn send_final_reply<T: Serialize>(
    connection: &Connection,
    mut send: SendStream,
    reply: Result<T, PeerRefusal>,
    time_limit: Duration,
) -> Result<(), NetworkError> {
    with_timeout(time_limit, write_frame(&mut send, &reply)).await?;
    wait_for_close(connection, time_limit).await;
    Ok(())
}

/// Waits for the other end to close, after it has read the final reply. Closing here would discard what is unsent.
async fn wait_for_close(connection: &Connection, time_limit: Duration) {
    let _ = timeout(time_limit, connection.closed()).await;
}
