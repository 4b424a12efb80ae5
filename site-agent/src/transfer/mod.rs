//! Reading what belongs to a run, in the same way whether it is here or at another site.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use common::{Channel, RunId, SiteId, Ticket};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use runner::{BlobStore, FileRequest};
use scheduler::Event;
use serde::{Deserialize, Serialize};

use crate::activity::Question;
use crate::agent::Agent;
use crate::net::{self, RecvStream, SendStream, read_frame, write_frame};
use crate::pieces::{PIECE_BYTES, Pieces, file_length, read_file, written};

/// Files in one request.
pub const WANTS: usize = 1 << 16;
const REQUEST_BYTES: usize = 64 + 16 * WANTS;
const REQUEST_PATIENCE: Duration = Duration::from_secs(30);
/// What precedes a piece, which may be the cause of a failure.
const HEAD_BYTES: usize = 64 << 10;

/// Bytes that can be read from any offset, so that a broken transfer resumes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Part {
    /// With `follow`, it has no end while the run is there.
    Log {
        channel: Channel,
        offset: u64,
        follow: bool,
    },
    /// How many bytes that has so far, in eight, high byte first.
    LogLength(Channel),
    /// A tar of the files that it created.
    Files,
    /// The list of its inputs, from this offset. This and `Inputs` are asked of its origin.
    Manifest(u64),
    Inputs(Arc<[FileRequest]>),
    /// One [`runner::Portion`] of its standard input, asked of its origin. With `wait`, an empty one takes a while.
    Stdin {
        offset: u64,
        wait: bool,
    },
}

/// Opens each bulk stream.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Part {
        ticket: Ticket,
        part: Part,
        skip: u64,
    },
    /// With the most bytes that the asker would send.
    Probe(u64),
    Flows(Question),
}

/// A stream that is dropped looks finished, so the true end is spelled out.
#[derive(Serialize, Deserialize)]
enum Head {
    /// This many bytes follow, outside the frame so that they are not copied.
    Data(usize),
    End,
    Failed {
        gone: bool,
        cause: String,
    },
}

impl Agent {
    /// An error of the kind `NotFound` means that the part is gone for good, and `ConnectionAborted` that
    /// the link broke.
    pub async fn fetch(self: &Arc<Self>, site: SiteId, ticket: Ticket, part: Part) -> io::Result<Pieces> {
        self.fetch_after(site, ticket, part, 0).await
    }

    pub async fn log_length(
        self: &Arc<Self>,
        site: SiteId,
        ticket: Ticket,
        channel: Channel,
    ) -> io::Result<u64> {
        let piece = self.fetch(site, ticket, Part::LogLength(channel)).await?.try_next().await?;
        let length = piece.and_then(|piece| piece.first_chunk().copied());
        length.map(u64::from_be_bytes).ok_or_else(|| ErrorKind::UnexpectedEof.into())
    }

    /// Leaves out the first `skip` bytes.
    pub async fn fetch_after(
        self: &Arc<Self>,
        site: SiteId,
        ticket: Ticket,
        part: Part,
        skip: u64,
    ) -> io::Result<Pieces> {
        if site == self.id {
            return self.read_part(site, ticket, part, skip);
        }
        let (mut send, recv) = self.net().open(site).await.map_err(broken)?;
        write_frame(&mut send, &Request::Part { ticket, part, skip }).await.map_err(broken)?;
        let pieces = stream::try_unfold(recv, move |mut recv| async move {
            match read_frame(&mut recv, HEAD_BYTES).await.map_err(broken)? {
                Head::Data(length @ 1..=PIECE_BYTES) => {
                    let mut bytes = vec![0; length];
                    recv.read_exact(&mut bytes).await.map_err(broken)?;
                    Ok(Some((bytes.into(), recv)))
                }
                Head::Data(bytes) => Err(broken(net::Error::TooLong { bytes, limit: PIECE_BYTES })),
                Head::End => Ok(None),
                Head::Failed { gone: true, cause } => Err(io::Error::new(ErrorKind::NotFound, cause)),
                Head::Failed { gone: false, cause } => Err(io::Error::other(cause)),
            }
        });
        Ok(pieces.boxed())
    }

    /// Answers a peer's `fetch`, probe or question.
    pub async fn serve_stream(self: Arc<Self>, peer: SiteId, send: SendStream, mut recv: RecvStream) {
        let request = tokio::time::timeout(REQUEST_PATIENCE, read_frame(&mut recv, REQUEST_BYTES)).await;
        match request {
            Ok(Ok(Request::Probe(most))) => self.serve_probe(peer, most, send, recv).await,
            Ok(Ok(Request::Flows(question))) => self.serve_flows(question, send).await,
            Ok(Ok(Request::Part { ticket, part: part @ Part::Inputs(_), skip })) => {
                self.meters.begin(peer, Instant::now());
                let delivered = deliver(self.read_part(peer, ticket, part, skip), send).await;
                if let Some(rate) = self.meters.end(peer, Instant::now(), delivered) {
                    self.handle(Event::Bandwidth(peer, rate));
                }
            }
            Ok(Ok(Request::Part { ticket, part, skip })) => {
                let pieces = self.read_part(peer, ticket, part, skip);
                // A refusal loses the task, so it waits until no crash could undo its cause.
                if pieces.is_ok() || self.durable().await.is_ok() {
                    deliver(pieces, send).await;
                }
            }
            _ => {}
        }
    }

    /// A peer gets the output of runs that it sent here, and the inputs of runs that it was sent.
    fn read_part(
        self: &Arc<Self>,
        peer: SiteId,
        ticket: Ticket,
        part: Part,
        skip: u64,
    ) -> io::Result<Pieces> {
        let (agent, run) = (self.clone(), RunId { origin: peer, ticket });
        let hosted = move || agent.view(|site| site.hosts(run));
        let inputs = || {
            let manifest = self.view(|site| site.inputs_of(peer, ticket));
            let gone = || io::Error::new(ErrorKind::NotFound, "its origin no longer wants it run here");
            manifest.map(|manifest| (BlobStore::new(&self.runner, self.id), manifest)).ok_or_else(gone)
        };
        Ok(match part {
            Part::Log { .. } | Part::LogLength(_) | Part::Files if !hosted() => {
                return Err(io::Error::new(ErrorKind::NotFound, "its site no longer has it"));
            }
            Part::Log { channel, offset, follow } => {
                let path = self.runner.output(run, channel);
                read_file(path, offset.saturating_add(skip), move || follow && hosted())
            }
            Part::LogLength(channel) => {
                let length = stream::once(file_length(self.runner.output(run, channel)));
                length.map_ok(|length| Bytes::copy_from_slice(&length.to_be_bytes())).boxed()
            }
            Part::Files => {
                let dirs = self.runner.clone();
                written(move |out| runner::pack(&dirs, run, skip, out))
            }
            Part::Stdin { offset, wait } => self.serve_stdin(peer, ticket, offset, wait)?,
            Part::Manifest(offset) => {
                let (blobs, manifest) = inputs()?;
                written(move |out| blobs.send_manifest(manifest, offset.saturating_add(skip), out))
            }
            Part::Inputs(wants) => {
                let (blobs, manifest) = inputs()?;
                written(move |out| blobs.send(manifest, &wants, skip, out))
            }
        })
    }
}

/// Returns how many bytes there were, once the peer has acknowledged all of them.
async fn deliver(pieces: io::Result<Pieces>, mut send: SendStream) -> Option<u64> {
    let (mut pieces, mut sent) = (stream::iter([pieces]).try_flatten(), 0);
    let mut stopped = std::pin::pin!(send.stopped());
    loop {
        match tokio::select! { piece = pieces.next() => piece, _ = &mut stopped => return None } {
            Some(Ok(bytes)) => {
                sent += bytes.len() as u64;
                write_frame(&mut send, &Head::Data(bytes.len())).await.ok()?;
                send.write_chunk(bytes).await.ok()?;
            }
            Some(Err(error)) => {
                let (gone, cause) = (error.kind() == ErrorKind::NotFound, error.to_string());
                let _ = write_frame(&mut send, &Head::Failed { gone, cause }).await;
                return None;
            }
            None => break,
        }
    }
    write_frame(&mut send, &Head::End).await.ok()?;
    send.finish().ok()?;
    matches!(stopped.await, Ok(None)).then_some(sent)
}

fn broken(error: impl std::error::Error + Send + Sync + 'static) -> io::Error {
    io::Error::new(ErrorKind::ConnectionAborted, error)
}
