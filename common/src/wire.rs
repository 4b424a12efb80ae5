//! Encodes and decodes what sites send each other. No other module knows the encoding.

use bincode::config::{self, Config};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits;

/// The protocol version. The encoding has no tags, so any change to a message needs a new version.
pub const VERSION: u32 = 2;

/// Why some bytes are not a message.
#[derive(Debug, thiserror::Error)]
pub enum BadFrame {
    #[error("the message is over {} MiB", limits::FRAME_BYTES >> 20)]
    TooLong,
    #[error("the message is malformed: {0}")]
    Malformed(#[from] bincode::error::DecodeError),
    #[error("the message has {0} bytes left over")]
    Trailing(usize),
}

pub fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, settings()).expect("messages hold only what bincode can encode")
}

/// The length that [`encode`] would give.
pub fn size<T: Serialize>(value: &T) -> usize {
    let mut counter = bincode::enc::write::SizeWriter::default();
    bincode::serde::encode_into_writer(value, &mut counter, settings()).map_or(0, |()| counter.bytes_written)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, BadFrame> {
    if bytes.len() > limits::FRAME_BYTES {
        return Err(BadFrame::TooLong);
    }
    match bincode::serde::decode_from_slice(bytes, settings())? {
        (value, used) if used == bytes.len() => Ok(value),
        (_, used) => Err(BadFrame::Trailing(bytes.len() - used)),
    }
}

fn settings() -> impl Config {
    // bincode counts each integer at its full width, however short its encoding.
    config::standard().with_limit::<{ 2 * limits::FRAME_BYTES }>()
}
