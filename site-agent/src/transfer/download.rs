//! Passes a run's data to file work that blocks, and carries on from where it was after a broken link.

use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::Bytes;
use common::{SiteId, Ticket};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{RunData, TransferClient};
use crate::blocking;
use crate::disk::chunks::ChunkStream;

/// The pause before the first retry of a transfer. Each later pause is twice as long.
pub const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);
/// The most chunks that have come and wait for the disk.
const MAX_BUFFERED_CHUNKS: usize = 16;

/// A download that its reader sees as one stream, however often the link breaks.
pub struct ResumableDownload<'a> {
    pub site: SiteId,
    pub ticket: Ticket,
    pub data: RunData,
    /// The download fails as `TimedOut` once nothing has come for this long.
    pub idle_timeout: Duration,
    /// Whether to try again, given how the link broke and how many bytes have come.
    pub resume: &'a (dyn Fn(&io::Error, u64) -> bool + Sync),
}

/// `None` is the end. A channel that closes without it has been abandoned.
type ChunkOrEnd = io::Result<Option<Bytes>>;

/// The bytes of a download, as a reader that blocks.
pub type DownloadReader = SyncIoBridge<StreamReader<ChunkStream, Bytes>>;

impl ResumableDownload<'_> {
    /// If this is dropped, `consume` runs on until its next read, which fails.
    pub async fn run<T: Send + 'static>(
        self,
        client: &TransferClient,
        consume: impl FnOnce(DownloadReader) -> T + Send + 'static,
    ) -> T {
        let (sender, receiver) = mpsc::channel::<ChunkOrEnd>(MAX_BUFFERED_CHUNKS);
        let chunks = stream::try_unfold(receiver, async |mut receiver| {
            let chunk = receiver.recv().await.ok_or(ErrorKind::ConnectionAborted)??;
            Ok(chunk.map(|chunk| (chunk, receiver)))
        });
        let input = SyncIoBridge::new(StreamReader::new(chunks.fuse().boxed()));
        let receive = async {
            let _ = sender.send(self.receive(client, &sender).await.map(|()| None)).await;
            std::future::pending().await
        };
        tokio::select! {
            result = blocking(move || consume(input)) => result,
            never = receive => never,
        }
    }

    async fn receive(&self, client: &TransferClient, sender: &mpsc::Sender<ChunkOrEnd>) -> io::Result<()> {
        let mut received = 0;
        let mut last_data = Instant::now();
        let mut pause = FIRST_RETRY_DELAY;
        let left = |last_data: Instant| self.idle_timeout.saturating_sub(last_data.elapsed());
        let silent =
            || io::Error::new(ErrorKind::TimedOut, format!("nothing came for {:?}", self.idle_timeout));
        loop {
            let attempt = async {
                let opening = client.fetch_after(self.site, self.ticket, self.data.clone(), received);
                let mut chunks = timeout(left(last_data), opening).await.map_err(|_| silent())??;
                while let Some(chunk) =
                    timeout(left(last_data), chunks.try_next()).await.map_err(|_| silent())??
                {
                    received += chunk.len() as u64;
                    sender.send(Ok(Some(chunk))).await.map_err(|_| ErrorKind::BrokenPipe)?;
                    last_data = Instant::now();
                    pause = FIRST_RETRY_DELAY;
                }
                io::Result::Ok(())
            };
            match attempt.await {
                Err(error)
                    if error.kind() == ErrorKind::ConnectionAborted && (self.resume)(&error, received) => {}
                ended => return ended,
            }
            if left(last_data) <= pause {
                return Err(silent());
            }
            sleep(pause).await;
            pause = MAX_RETRY_DELAY.min(pause * 2);
        }
    }
}
