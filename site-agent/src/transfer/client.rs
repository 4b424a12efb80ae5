//! Asks the site that has a run's data for it. That may be this site.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use common::{Channel, SiteId, Ticket};
use futures_util::stream::{self, StreamExt, TryStreamExt};

use super::protocol::{ChunkHeader, HEADER_BYTES};
use super::{RunData, StreamRequest, TransferServer};
use crate::disk::chunks::{CHUNK_BYTES, ChunkStream};
use crate::net::{self, LateBoundNetwork, read_frame, write_frame};

/// Opens streams of [`RunData`].
pub struct TransferClient {
    own_id: SiteId,
    net: LateBoundNetwork,
    local: Arc<TransferServer>,
}

impl TransferClient {
    pub fn new(own_id: SiteId, net: &LateBoundNetwork, local: &Arc<TransferServer>) -> Arc<Self> {
        Arc::new(Self { own_id, net: net.clone(), local: local.clone() })
    }

    /// An error of the kind `NotFound` means that the data is gone for good, and `ConnectionAborted` that
    /// the link broke.
    pub async fn fetch(&self, site: SiteId, ticket: Ticket, data: RunData) -> io::Result<ChunkStream> {
        self.fetch_after(site, ticket, data, 0).await
    }

    /// Returns how many bytes a run has so far written to its stdout or stderr.
    pub async fn log_length(&self, site: SiteId, ticket: Ticket, channel: Channel) -> io::Result<u64> {
        let chunk = self.fetch(site, ticket, RunData::LogLength(channel)).await?.try_next().await?;
        let length = chunk.and_then(|chunk| chunk.first_chunk().copied());
        length.map(u64::from_be_bytes).ok_or_else(|| ErrorKind::UnexpectedEof.into())
    }

    /// Like [`Self::fetch`], but leaves out the first `skip` bytes.
    pub async fn fetch_after(
        &self,
        site: SiteId,
        ticket: Ticket,
        data: RunData,
        skip: u64,
    ) -> io::Result<ChunkStream> {
        if site == self.own_id {
            return self.local.read(site, ticket, data, skip);
        }
        let (mut send, recv) = self.net.open(site).await.map_err(broken)?;
        write_frame(&mut send, &StreamRequest::RunData { ticket, data, skip }).await.map_err(broken)?;
        let chunks = stream::try_unfold(recv, move |mut recv| async move {
            match read_frame(&mut recv, HEADER_BYTES).await.map_err(broken)? {
                ChunkHeader::Data(length @ 1..=CHUNK_BYTES) => {
                    let mut bytes = vec![0; length];
                    recv.read_exact(&mut bytes).await.map_err(broken)?;
                    Ok(Some((bytes.into(), recv)))
                }
                ChunkHeader::Data(bytes) => {
                    Err(broken(net::NetworkError::TooLong { bytes, limit: CHUNK_BYTES }))
                }
                ChunkHeader::End => Ok(None),
                ChunkHeader::Failed { gone: true, cause } => Err(io::Error::new(ErrorKind::NotFound, cause)),
                ChunkHeader::Failed { gone: false, cause } => Err(io::Error::other(cause)),
            }
        });
        Ok(chunks.boxed())
    }
}

fn broken(error: impl std::error::Error + Send + Sync + 'static) -> io::Error {
    io::Error::new(ErrorKind::ConnectionAborted, error)
}
