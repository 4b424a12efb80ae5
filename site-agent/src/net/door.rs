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

use super::inquiry::Answer;
use super::{Application, Error, Host, Refusal, Rejection, Version, read_frame, transport, write_frame};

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
    /// The peer's.
    pub release: String,
}

#[derive(Serialize, Deserialize)]
struct Knock {
    grid: SiteId,
    purpose: Purpose,
}

#[derive(Serialize, Deserialize)]
enum Purpose {
    Enter {
        card: Card,
        number: u64,
    },
    Apply(Application),
    /// Open to anyone who knows the grid, so that a machine can test the way before it joins.
    Inquire,
}

#[derive(Serialize, Deserialize)]
struct Card {
    process: u64,
    credentials: Vec<RosterRecord>,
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
        let purpose = Purpose::Enter { card: self.card(), number };
        let Heard { mut send, recv, release, said } =
            patiently(PATIENCE, knock(&connection, self.grid, purpose)).await?;
        let Card { process, credentials } = match said {
            Ok(card) => card,
            Err(rejection) => {
                self.host.refused(peer, rejection);
                return Ok(None);
            }
        };
        if let Err(refusal) = self.host.admit(peer, credentials) {
            last_word::<()>(&connection, send, Err(refusal), PATIENCE).await?;
            return Ok(None);
        }
        patiently(PATIENCE, write_frame(&mut send, &Ok::<(), Refusal>(()))).await?;
        Ok(Some(Admitted { connection, send, recv, process, number, release }))
    }

    /// As the acceptor. `None` if either end refused the other, or the dialer came only to join or inquire.
    pub async fn answer(&self, connection: Connection, peer: SiteId) -> Result<Option<Admitted>, Error> {
        let Heard { mut send, mut recv, release, said } = patiently(PATIENCE, listen(&connection)).await?;
        let refusal = match said {
            Err(mismatch) => {
                self.host.refused(peer, mismatch);
                linger(&connection, PATIENCE).await;
                return Ok(None);
            }
            Ok(Knock { grid, .. }) if grid != self.grid => Refusal::OtherGrid,
            Ok(Knock { purpose: Purpose::Apply(application), .. }) => {
                let answer = self.host.redeem(peer, application).await;
                let patience = if answer.is_ok() { JOIN_PATIENCE } else { PATIENCE };
                last_word(&connection, send, answer, patience).await?;
                return Ok(None);
            }
            Ok(Knock { purpose: Purpose::Inquire, .. }) => {
                last_word(&connection, send, Ok(Answer::now()), PATIENCE).await?;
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
                            release,
                        }));
                    }
                }
            }
        };
        last_word::<()>(&connection, send, Err(refusal), PATIENCE).await?;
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
    connection: &Connection,
    grid: SiteId,
    application: Application,
) -> Result<Vec<RosterRecord>, Error> {
    Ok(patiently(JOIN_PATIENCE, knock(connection, grid, Purpose::Apply(application))).await?.said?)
}

/// Gives the other site's release with its answer.
pub async fn inquire(connection: &Connection, grid: SiteId) -> Result<(String, Answer), Error> {
    let Heard { release, said, .. } = knock(connection, grid, Purpose::Inquire).await?;
    Ok((release, said?))
}

pub async fn patiently<T>(
    patience: Duration,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    timeout(patience, step).await.map_err(|_| Error::TimedOut)?
}

/// The other end's first words.
struct Heard<T> {
    send: SendStream,
    recv: RecvStream,
    release: String,
    said: Result<T, Rejection>,
}

async fn knock<T: DeserializeOwned>(
    connection: &Connection,
    grid: SiteId,
    purpose: Purpose,
) -> Result<Heard<T>, Error> {
    transport::widen(connection);
    let (mut send, recv) = connection.open_bi().await?;
    Version::ours().write(&mut send).await?;
    write_frame(&mut send, &Knock { grid, purpose }).await?;
    let Heard::<Result<T, Refusal>> { send, recv, release, said } =
        hear(send, recv, limits::FRAME_BYTES).await?;
    Ok(Heard { send, recv, release, said: said.and_then(|answer| Ok(answer?)) })
}

async fn listen(connection: &Connection) -> Result<Heard<Knock>, Error> {
    let (mut send, recv) = connection.accept_bi().await?;
    Version::ours().write(&mut send).await?;
    hear(send, recv, KNOCK_BYTES).await
}

async fn hear<T: DeserializeOwned>(
    send: SendStream,
    mut recv: RecvStream,
    limit: usize,
) -> Result<Heard<T>, Error> {
    let theirs = Version::read(&mut recv).await?;
    let said = match theirs.protocol {
        wire::VERSION => Ok(read_frame(&mut recv, limit).await?),
        _ => Err(Rejection::Version(theirs.clone())),
    };
    Ok(Heard { send, recv, release: theirs.release, said })
}

async fn last_word<T: Serialize>(
    connection: &Connection,
    mut send: SendStream,
    word: Result<T, Refusal>,
    patience: Duration,
) -> Result<(), Error> {
    patiently(patience, write_frame(&mut send, &word)).await?;
    linger(connection, patience).await;
    Ok(())
}

/// Closing discards what is unsent, so the end that reads the last word is the one to close.
async fn linger(connection: &Connection, patience: Duration) {
    let _ = timeout(patience, connection.closed()).await;
}
