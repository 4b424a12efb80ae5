//! Reads the data of runs from this site's disk, for the sites that may have it.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use bytes::Bytes;
use common::{RunId, SiteId, Ticket};
use files::BlobStore;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use runner::KeeperDirs;

use super::RunData;
use super::protocol::ChunkHeader;
use crate::core::AgentCore;
use crate::disk::chunks::{ChunkStream, file_length, from_writer, read_file};
use crate::net::{SendStream, write_frame};
use crate::stdin::StdinSpools;

/// Answers requests for [`RunData`], from other sites and from this one.
pub struct TransferServer {
    core: Arc<AgentCore>,
    keeper_dirs: KeeperDirs,
    stdin: Arc<StdinSpools>,
}

impl TransferServer {
    pub fn new(core: &Arc<AgentCore>, keeper_dirs: &KeeperDirs, stdin: &Arc<StdinSpools>) -> Arc<Self> {
        Arc::new(Self { core: core.clone(), keeper_dirs: keeper_dirs.clone(), stdin: stdin.clone() })
    }

    /// A peer gets the output of runs that it sent here, and the inputs of runs that it was sent.
    pub fn read(&self, peer: SiteId, ticket: Ticket, data: RunData, skip: u64) -> io::Result<ChunkStream> {
        let run = RunId { origin: peer, ticket };
        let core = self.core.clone();
        let hosted = move || core.view(|site| site.hosts(run));
        let inputs = || {
            let manifest = self.core.view(|site| site.inputs_of(peer, ticket));
            let gone = || io::Error::new(ErrorKind::NotFound, "its origin no longer wants it run here");
            manifest
                .map(|manifest| (BlobStore::new(&self.keeper_dirs, self.core.id), manifest))
                .ok_or_else(gone)
        };
        let is_result = matches!(data, RunData::Log { .. } | RunData::LogLength(_) | RunData::Files);
        let chunks = match data {
            RunData::Log { .. } | RunData::LogLength(_) | RunData::Files if !hosted() => {
                return Err(io::Error::new(ErrorKind::NotFound, "its site no longer has it"));
            }
            RunData::Log { channel, offset, follow } => {
                let path = self.keeper_dirs.output(run, channel);
                read_file(path, offset.saturating_add(skip), move || follow && hosted())
            }
            RunData::LogLength(channel) => {
                let length = stream::once(file_length(self.keeper_dirs.output(run, channel)));
                length.map_ok(|length| Bytes::copy_from_slice(&length.to_be_bytes())).boxed()
            }
            RunData::Files => {
                let dirs = self.keeper_dirs.clone();
                from_writer(move |out| runner::pack(&dirs, run, skip, out))
            }
            RunData::Stdin { offset, wait } => self.stdin.serve(peer, ticket, offset, wait)?,
            RunData::Manifest(offset) => {
                let (blobs, manifest) = inputs()?;
                from_writer(move |out| blobs.send_manifest(manifest, offset.saturating_add(skip), out))
            }
            RunData::Inputs(files) => {
                let (blobs, manifest) = inputs()?;
                from_writer(move |out| blobs.send(manifest, &files, skip, out))
            }
        };
        Ok(if is_result { self.unless_cleared(run, chunks) } else { chunks })
    }

    /// Breaks the stream off once the owner has cleared the run. Files that are being deleted would otherwise pass for
    /// a whole result with fewer files. The deletion follows the mark, so a look after each read is enough.
    fn unless_cleared(&self, run: RunId, chunks: ChunkStream) -> ChunkStream {
        let checked = stream::try_unfold((chunks, self.core.clone()), move |(mut chunks, core)| async move {
            let chunk = chunks.next().await;
            if core.view(|site| site.is_cleared(run)) {
                return Err(io::Error::new(ErrorKind::NotFound, "its site's owner has deleted it"));
            }
            Ok(chunk.transpose()?.map(|bytes| (bytes, (chunks, core))))
        });
        checked.boxed()
    }
}

/// Sends an answer to a peer. Returns how many bytes it had, once the peer has acknowledged all of them.
pub async fn send_chunks(chunks: io::Result<ChunkStream>, mut send: SendStream) -> Option<u64> {
    let mut chunks = stream::iter([chunks]).try_flatten();
    let mut sent = 0;
    let mut stopped = std::pin::pin!(send.stopped());
    loop {
        match tokio::select! { chunk = chunks.next() => chunk, _ = &mut stopped => return None } {
            Some(Ok(bytes)) => {
                sent += bytes.len() as u64;
                write_frame(&mut send, &ChunkHeader::Data(bytes.len())).await.ok()?;
                send.write_chunk(bytes).await.ok()?;
            }
            Some(Err(error)) => {
                let (gone, cause) = (error.kind() == ErrorKind::NotFound, error.to_string());
                let _ = write_frame(&mut send, &ChunkHeader::Failed { gone, cause }).await;
                return None;
            }
            None => break,
        }
    }
    write_frame(&mut send, &ChunkHeader::End).await.ok()?;
    send.finish().ok()?;
    matches!(stopped.await, Ok(None)).then_some(sent)
}

#[cfg(test)]
mod tests {
    use common::Channel;

    use super::*;
    use crate::core::testing::TestCore;

    #[tokio::test]
    async fn a_site_is_given_nothing_of_a_run_that_it_neither_sent_nor_was_sent() {
        let site = TestCore::new();
        let server =
            TransferServer::new(&site.core, &site.keeper_dirs, &StdinSpools::new(&site.core, &site.dir));
        for data in [
            RunData::Log { channel: Channel::Stdout, offset: 0, follow: false },
            RunData::LogLength(Channel::Stderr),
            RunData::Files,
            RunData::Manifest(0),
            RunData::Inputs(Arc::new([])),
            RunData::Stdin { offset: 0, wait: false },
        ] {
            let refusal = server.read(SiteId([7; 32]), Ticket(1), data, 0).err();
            assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::NotFound));
        }
    }
}
