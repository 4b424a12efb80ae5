//! Reading what a run has printed or created, in the same way whether it is here or at another site.

use std::io::{self, BufWriter, ErrorKind, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use common::{Channel, RunId, SiteId, Ticket};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncSeekExt};
use tokio::sync::mpsc;

use crate::agent::Agent;
use crate::net::{self, RecvStream, SendStream, read_frame, write_frame};

const PIECE_BYTES: usize = 256 << 10;
/// How often a log that is being followed is looked at. Its end is announced, and does not wait for this.
const TAIL: Duration = Duration::from_millis(25);
const REQUEST_BYTES: usize = 64;
const REQUEST_PATIENCE: Duration = Duration::from_secs(30);

pub type Pieces = BoxStream<'static, io::Result<Bytes>>;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Part {
    /// With `follow`, it has no end while the run is there.
    Log { channel: Channel, offset: u64, follow: bool },
    /// A tar of the files that it created.
    Files,
}

/// A stream that is dropped looks finished, so the true end is spelled out.
#[derive(Serialize, Deserialize)]
enum Piece {
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    End,
    Failed { gone: bool, cause: String },
}

impl Agent {
    /// A part of one of this site's tasks. An error of the kind `NotFound` means that it is gone for good.
    pub async fn fetch(self: &Arc<Self>, site: SiteId, ticket: Ticket, part: Part) -> io::Result<Pieces> {
        if site == self.id {
            return self.read_part(RunId { origin: site, ticket }, part);
        }
        let broken = |error: net::Error| io::Error::new(ErrorKind::ConnectionAborted, error);
        let (mut send, recv) = self.net().open(site).await.map_err(broken)?;
        write_frame(&mut send, &(ticket, part)).await.map_err(broken)?;
        let pieces = stream::try_unfold(recv, move |mut recv| async move {
            match read_frame(&mut recv, 2 * PIECE_BYTES).await.map_err(broken)? {
                Piece::Data(bytes) => Ok(Some((bytes.into(), recv))),
                Piece::End => Ok(None),
                Piece::Failed { gone: true, cause } => Err(io::Error::new(ErrorKind::NotFound, cause)),
                Piece::Failed { gone: false, cause } => Err(io::Error::other(cause)),
            }
        });
        Ok(pieces.boxed())
    }

    /// Answers a peer's `fetch`. The peer's key is half of the run's id, so it can name only its own.
    pub async fn serve_transfer(self: Arc<Self>, peer: SiteId, mut send: SendStream, mut recv: RecvStream) {
        let request = tokio::time::timeout(REQUEST_PATIENCE, read_frame(&mut recv, REQUEST_BYTES)).await;
        let Ok(Ok((ticket, part))) = request else { return };
        let mut pieces = stream::iter([self.read_part(RunId { origin: peer, ticket }, part)]).try_flatten();
        let mut stopped = std::pin::pin!(send.stopped());
        loop {
            let piece = match tokio::select! { piece = pieces.next() => piece, _ = &mut stopped => return } {
                Some(Ok(bytes)) => Piece::Data(bytes.into()),
                Some(Err(error)) => {
                    Piece::Failed { gone: error.kind() == ErrorKind::NotFound, cause: error.to_string() }
                }
                None => Piece::End,
            };
            if write_frame(&mut send, &piece).await.is_err() || !matches!(piece, Piece::Data(_)) {
                return;
            }
        }
    }

    fn read_part(self: &Arc<Self>, run: RunId, part: Part) -> io::Result<Pieces> {
        let agent = self.clone();
        let hosted = move || agent.view(|site| site.hosts(run));
        if !hosted() {
            return Err(io::Error::new(ErrorKind::NotFound, "its site no longer has it"));
        }
        Ok(match part {
            Part::Log { channel, offset, follow } => {
                read_file(self.runner.output(run, channel), offset, move || follow && hosted())
            }
            Part::Files => pack(self.runner.clone(), run),
        })
    }
}

/// A file from `offset`, and then what is added to it while `may_grow`. A missing file is an empty one.
pub fn read_file(path: PathBuf, offset: u64, may_grow: impl Fn() -> bool + Send + 'static) -> Pieces {
    let start = (None::<tokio::fs::File>, path, may_grow);
    let pieces = stream::try_unfold(start, move |(mut file, path, may_grow)| async move {
        loop {
            let growing = may_grow();
            if file.is_none() {
                match tokio::fs::File::open(&path).await {
                    Ok(opened) => _ = file.insert(opened).seek(SeekFrom::Start(offset.min(1 << 40))).await?,
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    Err(error) => return Err(error),
                }
            }
            let mut piece = Vec::with_capacity(PIECE_BYTES);
            if let Some(open) = &mut file
                && open.read_buf(&mut piece).await? > 0
            {
                return Ok(Some((piece.into(), (file, path, may_grow))));
            }
            if !growing {
                return Ok(None);
            }
            tokio::time::sleep(TAIL).await;
        }
    });
    pieces.boxed()
}

fn pack(dirs: runner::Dirs, run: RunId) -> Pieces {
    let (sender, mut receiver) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(PIECE_BYTES, PieceWriter(&sender));
        if let Err(error) = runner::pack(&dirs, run, &mut out).and_then(|()| out.flush()) {
            let _ = sender.blocking_send(Err(error));
        }
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
}

struct PieceWriter<'a>(&'a mpsc::Sender<io::Result<Bytes>>);

impl Write for PieceWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        self.0.blocking_send(Ok(Bytes::copy_from_slice(piece))).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
