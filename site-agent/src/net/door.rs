//! The exchange after TLS that decides whether a connection is used.
//!
//! Each end first writes its protocol version as four bytes, high byte first. That much never changes.
//! Then the dialer knocks and the acceptor answers. Between members the dialer has the last word, so
//! each end has admitted the other before either uses the connection. The stream then carries messages.

use std::time::Duration;

use common::{Record, SiteId, limits, wire};
use quinn::{Connection, RecvStream, SendStream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::{Application, Error, Host, JoinError, Refusal, Rejection, read_frame, transport, write_frame};

/// For each step that waits on the other end.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// An applicant waits for a write to disk and then for the whole roster.
const JOIN_PATIENCE: Duration = Duration::from_secs(30);
/// All that is read from a stranger.
const KNOCK_BYTES: usize = 64 << 10;

/// A connection on which each end has admitted the other.
pub struct Admitted {
    pub connection: Connection,
    pub send: SendStream,
    pub recv: RecvStream,
    /// Differs each time that the peer's agent starts.
    pub process: u64,
    /// Chosen by the dialer, above that of any connection to this peer that it has known.
    pub number: u64,
}

#[derive(Serialize, Deserialize)]
struct Knock {
    grid: SiteId,
    purpose: Purpose,
}

#[derive(Serialize, Deserialize)]
enum Purpose {
    Enter { card: Card, number: u64 },
    Apply(Application),
}

#[derive(Serialize, Deserialize)]
struct Card {
    process: u64,
    credentials: Vec<Record>,
}

/// This site's side of the door.
pub struct Door<'a, H> {
    pub host: &'a H,
    pub grid: SiteId,
    pub process: u64,
}

impl<H: Host> Door<'_, H> {
    /// As the dialer. `None` if either end refused the other.
    pub async fn enter(
        &self,
        connection: Connection,
        peer: SiteId,
        number: u64,
    ) -> Result<Option<Admitted>, Error> {
        let hello = Knock { grid: self.grid, purpose: Purpose::Enter { card: self.card(), number } };
        let (mut send, recv, answer) = patiently(PATIENCE, knock::<Card>(&connection, &hello)).await?;
        let Card { process, credentials } = match answer {
            Ok(card) => card,
            Err(rejection) => {
                self.host.refused(peer, rejection);
                return Ok(None);
            }
        };
        let verdict = self.host.admit(peer, credentials);
        patiently(PATIENCE, write_frame(&mut send, &verdict)).await?;
        if verdict.is_err() {
            linger(&connection, PATIENCE).await;
            return Ok(None);
        }
        Ok(Some(Admitted { connection, send, recv, process, number }))
    }

    /// As the acceptor. `None` if either end refused the other, or the dialer came only to join.
    pub async fn answer(&self, connection: Connection, peer: SiteId) -> Result<Option<Admitted>, Error> {
        let (mut send, mut recv, knock) = patiently(PATIENCE, listen(&connection)).await?;
        let refusal = match knock {
            Err(mismatch) => {
                self.host.refused(peer, mismatch);
                linger(&connection, PATIENCE).await;
                return Ok(None);
            }
            Ok(Knock { grid, .. }) if grid != self.grid => Refusal::OtherGrid,
            Ok(Knock { purpose: Purpose::Apply(application), .. }) => {
                let answer = self.host.redeem(peer, application).await;
                let patience = if answer.is_ok() { JOIN_PATIENCE } else { PATIENCE };
                patiently(patience, write_frame(&mut send, &answer)).await?;
                linger(&connection, patience).await;
                return Ok(None);
            }
            Ok(Knock { purpose: Purpose::Enter { card, number }, .. }) => {
                match self.host.admit(peer, card.credentials) {
                    Err(refusal) => refusal,
                    Ok(()) => {
                        transport::widen(&connection);
                        let agreed = patiently(PATIENCE, self.welcome(peer, &mut send, &mut recv)).await?;
                        return Ok(agreed.then_some(Admitted {
                            connection,
                            send,
                            recv,
                            process: card.process,
                            number,
                        }));
                    }
                }
            }
        };
        patiently(PATIENCE, write_frame(&mut send, &Err::<(), _>(refusal))).await?;
        linger(&connection, PATIENCE).await;
        Ok(None)
    }

    /// Whether the dialer admits us in turn.
    async fn welcome(
        &self,
        peer: SiteId,
        send: &mut SendStream,
        recv: &mut RecvStream,
    ) -> Result<bool, Error> {
        write_frame(send, &Ok::<_, Refusal>(self.card())).await?;
        let verdict: Result<(), Refusal> = read_frame(recv, limits::FRAME_BYTES).await?;
        Ok(verdict.map_err(|refusal| self.host.refused(peer, refusal.into())).is_ok())
    }

    fn card(&self) -> Card {
        Card { process: self.process, credentials: self.host.credentials() }
    }
}

pub async fn apply(
    connection: Connection,
    grid: SiteId,
    application: Application,
) -> Result<Vec<Record>, JoinError> {
    let hello = Knock { grid, purpose: Purpose::Apply(application) };
    let (_, _, answer) = patiently(JOIN_PATIENCE, knock(&connection, &hello)).await?;
    Ok(answer?)
}

pub async fn patiently<T>(
    patience: Duration,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    timeout(patience, step).await.map_err(|_| Error::TimedOut)?
}

type Heard<T> = (SendStream, RecvStream, Result<T, Rejection>);

async fn knock<T: DeserializeOwned>(connection: &Connection, knock: &Knock) -> Result<Heard<T>, Error> {
    transport::widen(connection);
    let (mut send, mut recv) = connection.open_bi().await?;
    send.write_u32(wire::VERSION).await?;
    write_frame(&mut send, knock).await?;
    let answer = match recv.read_u32().await? {
        wire::VERSION => {
            read_frame::<Result<T, Refusal>>(&mut recv, limits::FRAME_BYTES).await?.map_err(Rejection::from)
        }
        theirs => Err(Rejection::Version { ours: wire::VERSION, theirs }),
    };
    Ok((send, recv, answer))
}

async fn listen(connection: &Connection) -> Result<Heard<Knock>, Error> {
    let (mut send, mut recv) = connection.accept_bi().await?;
    send.write_u32(wire::VERSION).await?;
    let knock = match recv.read_u32().await? {
        wire::VERSION => Ok(read_frame(&mut recv, KNOCK_BYTES).await?),
        theirs => Err(Rejection::Version { ours: wire::VERSION, theirs }),
    };
    Ok((send, recv, knock))
}

/// Closing discards what is unsent, so the end that reads the last word is the one to close.
async fn linger(connection: &Connection, patience: Duration) {
    let _ = timeout(patience, connection.closed()).await;
}
