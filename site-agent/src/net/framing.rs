//! Values on a stream: four bytes of length, high byte first, then the wire encoding.

use common::{limits, wire};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::NetworkError;

/// Memory set aside on the sender's word alone. Beyond this it grows as the bytes arrive.
const MAX_PREALLOCATED_BYTES: usize = 64 << 10;

pub async fn write_frame<T: Serialize>(
    stream: &mut (impl AsyncWrite + Unpin),
    value: &T,
) -> Result<(), NetworkError> {
    Ok(stream.write_all(&encode(value)?).await?)
}

/// Refuses a value of more than `limit` bytes. If this is cancelled, the stream is of no further use.
pub async fn read_frame<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> Result<T, NetworkError> {
    let bytes = stream.read_u32().await? as usize;
    check_length(bytes, limit)?;
    let mut body = Vec::with_capacity(bytes.min(MAX_PREALLOCATED_BYTES));
    if stream.take(bytes as u64).read_to_end(&mut body).await? < bytes {
        return Err(NetworkError::Stream(std::io::ErrorKind::UnexpectedEof.into()));
    }
    Ok(wire::decode(&body)?)
}

/// Whether these bytes start with a whole frame.
pub(super) fn starts_with_whole_frame(bytes: &[u8]) -> bool {
    bytes.split_first_chunk().is_some_and(|(length, rest)| u32::from_be_bytes(*length) as usize <= rest.len())
}

pub(super) fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>, NetworkError> {
    let body = wire::encode(value);
    check_length(body.len(), limits::FRAME_BYTES)?;
    Ok([&(body.len() as u32).to_be_bytes()[..], &body].concat())
}

fn check_length(bytes: usize, limit: usize) -> Result<(), NetworkError> {
    let limit = limit.min(limits::FRAME_BYTES);
    if bytes > limit { Err(NetworkError::TooLong { bytes, limit }) } else { Ok(()) }
}
