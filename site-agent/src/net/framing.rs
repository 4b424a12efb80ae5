//! Frames values on a stream: four bytes of length, high byte first, and then the wire encoding.
//!
//! tokio-util's `LengthDelimitedCodec` has the same format, but does not fit. Its reader reads past the end of a
//! frame, whereas a bulk stream's data follows its frame and must be left in the stream, uncopied. It also
//! allocates the whole length that a sender announces, before any of it arrives.

use common::{limits, wire};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::NetworkError;

/// The most memory that is allocated because of an announced length. Beyond this, the buffer grows as the bytes
/// arrive.
const MAX_PREALLOCATED_BYTES: usize = 64 << 10;

/// Writes one value.
pub async fn write_frame<T: Serialize>(
    stream: &mut (impl AsyncWrite + Unpin),
    value: &T,
) -> Result<(), NetworkError> {
    Ok(stream.write_all(&encode(value)?).await?)
}

/// Reads one value of at most `limit` bytes, and nothing beyond it. If this is cancelled, the stream cannot be read
/// further.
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
