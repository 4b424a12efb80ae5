//! Feeds a part of a run to file work that blocks, and carries on after a broken link from where it was.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use common::{SiteId, Ticket};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::agent::Agent;
use crate::blocking;
use crate::pieces::Pieces;
use crate::transfer::Part;

pub const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// Pieces that have come, and wait for the disk.
const AHEAD: usize = 16;

pub struct Download<'a> {
    pub site: SiteId,
    pub ticket: Ticket,
    pub part: Part,
    /// It fails as `TimedOut` once nothing has come for this long.
    pub patience: Duration,
    /// Whether to try again, given how the link broke and how many bytes have come.
    pub resume: &'a (dyn Fn(&io::Error, u64) -> bool + Sync),
}

/// `None` is the end. A channel that closes without it has been abandoned.
type Delivery = io::Result<Option<Bytes>>;

/// A reader that blocks.
pub type Incoming = SyncIoBridge<StreamReader<Pieces, Bytes>>;

impl Download<'_> {
    /// If this is dropped, `consume` runs on until its next read, which fails.
    pub async fn run<T: Send + 'static>(
        self,
        agent: &Arc<Agent>,
        consume: impl FnOnce(Incoming) -> T + Send + 'static,
    ) -> T {
        let (sender, receiver) = mpsc::channel::<Delivery>(AHEAD);
        let pieces = stream::try_unfold(receiver, async |mut receiver| {
            let piece = receiver.recv().await.ok_or(ErrorKind::ConnectionAborted)??;
            Ok(piece.map(|piece| (piece, receiver)))
        });
        let input = SyncIoBridge::new(StreamReader::new(pieces.fuse().boxed()));
        let feed = async {
            let _ = sender.send(self.feed(agent, &sender).await.map(|()| None)).await;
            std::future::pending().await
        };
        tokio::select! {
            result = blocking(move || consume(input)) => result,
            never = feed => never,
        }
    }

    async fn feed(&self, agent: &Arc<Agent>, sender: &mpsc::Sender<Delivery>) -> io::Result<()> {
        let (mut received, mut heard, mut pause) = (0, Instant::now(), FIRST_RETRY);
        let left = |heard: Instant| self.patience.saturating_sub(heard.elapsed());
        let silent = || io::Error::new(ErrorKind::TimedOut, format!("nothing came for {:?}", self.patience));
        loop {
            let attempt = async {
                let opening = agent.fetch_after(self.site, self.ticket, self.part.clone(), received);
                let mut pieces = timeout(left(heard), opening).await.map_err(|_| silent())??;
                while let Some(piece) =
                    timeout(left(heard), pieces.try_next()).await.map_err(|_| silent())??
                {
                    received += piece.len() as u64;
                    sender.send(Ok(Some(piece))).await.map_err(|_| ErrorKind::BrokenPipe)?;
                    (heard, pause) = (Instant::now(), FIRST_RETRY);
                }
                io::Result::Ok(())
            };
            match attempt.await {
                Err(error)
                    if error.kind() == ErrorKind::ConnectionAborted && (self.resume)(&error, received) => {}
                ended => return ended,
            }
            if left(heard) <= pause {
                return Err(silent());
            }
            sleep(pause).await;
            pause = LAST_RETRY.min(pause * 2);
        }
    }
}
