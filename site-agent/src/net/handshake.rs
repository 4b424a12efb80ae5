//! The exchange after TLS that decides whether a connection is used.
//!
//! Each end first writes its version (`hello`). Then the dialer knocks and the acceptor answers. Between
//! members the dialer has the last word, so each end has admitted the other before either uses the
//! connection. The stream then carries messages.

use std::time::Duration;

use common::{RosterRecord, SiteId, limits, wire};
use quinn::{Connection, RecvStream, SendStream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::remote_info::ClockReading;
use super::{
    AdmissionRefusal, AgentVersion, HandshakeRejection, JoinRequest, NetworkError, NetworkHandler,
    quic_config, read_frame, write_frame,
};

/// For each step that waits on the other end.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// An applicant waits for a write to disk and then for the whole roster.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);
/// All that is read from a stranger.
const MAX_REQUEST_BYTES: usize = 64 << 10;

/// A connection on which each end has admitted the other.
pub struct AdmittedConnection {
    pub connection: Connection,
    pub send: SendStream,
    pub recv: RecvStream,
    /// Differs each time that the peer's agent starts.
    pub process_id: u64,
    /// Chosen by the dialer, above that of any connection to this peer that it has known.
    pub number: u64,
    /// The peer's.
    pub release: String,
}

#[derive(Serialize, Deserialize)]
struct HandshakeRequest {
    grid: SiteId,
    purpose: ConnectionPurpose,
}

#[derive(Serialize, Deserialize)]
enum ConnectionPurpose {
    Connect {
        proof: MemberProof,
        number: u64,
    },
    Join(JoinRequest),
    /// Open to anyone who knows the grid, so that a machine can test the way before it joins.
    Inquire,
}

#[derive(Serialize, Deserialize)]
struct MemberProof {
    process_id: u64,
    credentials: Vec<RosterRecord>,
}

/// This site's side of the door.
pub struct Handshake<'a, H> {
    pub handler: &'a H,
    pub grid: SiteId,
    pub process_id: u64,
}

impl<H: NetworkHandler> Handshake<'_, H> {
    /// As the dialer. `None` if either end refused the other.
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
        with_timeout(STEP_TIMEOUT, write_frame(&mut send, &Ok::<(), AdmissionRefusal>(()))).await?;
        Ok(Some(AdmittedConnection { connection, send, recv, process_id, number, release }))
    }

    /// As the acceptor. `None` if either end refused the other, or the dialer came only to join or inquire.
    pub async fn accept(
        &self,
        connection: Connection,
        peer: SiteId,
    ) -> Result<Option<AdmittedConnection>, NetworkError> {
        let FirstMessage { mut send, mut recv, release, content } =
            with_timeout(STEP_TIMEOUT, receive_request(&connection)).await?;
        let refusal = match content {
            Err(mismatch) => {
                self.handler.refused(peer, mismatch);
                wait_for_close(&connection, STEP_TIMEOUT).await;
                return Ok(None);
            }
            Ok(HandshakeRequest { grid, .. }) if grid != self.grid => AdmissionRefusal::OtherGrid,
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
                match self.handler.admit(peer, proof.credentials) {
                    Err(refusal) => refusal,
                    Ok(()) => {
                        quic_config::raise_limits(&connection);
                        let agreed =
                            with_timeout(STEP_TIMEOUT, self.await_confirmation(peer, &mut send, &mut recv))
                                .await?;
                        return Ok(agreed.then_some(AdmittedConnection {
                            connection,
                            send,
                            recv,
                            process_id: proof.process_id,
                            number,
                            release,
                        }));
                    }
                }
            }
        };
        send_final_reply::<()>(&connection, send, Err(refusal), STEP_TIMEOUT).await?;
        Ok(None)
    }

    /// Whether the dialer admits us in turn.
    async fn await_confirmation(
        &self,
        peer: SiteId,
        send: &mut SendStream,
        recv: &mut RecvStream,
    ) -> Result<bool, NetworkError> {
        write_frame(send, &Ok::<_, AdmissionRefusal>(self.proof())).await?;
        let verdict: Result<(), AdmissionRefusal> = read_frame(recv, limits::FRAME_BYTES).await?;
        Ok(verdict.map_err(|refusal| self.handler.refused(peer, refusal.into())).is_ok())
    }

    fn proof(&self) -> MemberProof {
        MemberProof { process_id: self.process_id, credentials: self.handler.credentials() }
    }
}

pub async fn request_join(
    connection: &Connection,
    grid: SiteId,
    request: JoinRequest,
) -> Result<Vec<RosterRecord>, NetworkError> {
    Ok(with_timeout(JOIN_TIMEOUT, send_request(connection, grid, ConnectionPurpose::Join(request)))
        .await?
        .content?)
}

/// Gives the other site's release with its answer.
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

/// The other end's first words.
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
    let FirstMessage::<Result<T, AdmissionRefusal>> { send, recv, release, content } =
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
    reply: Result<T, AdmissionRefusal>,
    time_limit: Duration,
) -> Result<(), NetworkError> {
    with_timeout(time_limit, write_frame(&mut send, &reply)).await?;
    wait_for_close(connection, time_limit).await;
    Ok(())
}

/// Closing discards what is unsent, so the end that reads the last word is the one to close.
async fn wait_for_close(connection: &Connection, time_limit: Duration) {
    let _ = timeout(time_limit, connection.closed()).await;
}
