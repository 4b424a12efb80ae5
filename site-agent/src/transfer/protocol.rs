//! What sites say to each other on a bulk stream.

use std::sync::Arc;

use api::LookbackPeriod;
use common::{Channel, Ticket};
use files::FileRequest;
use serde::{Deserialize, Serialize};

/// The most input files that one request may ask for.
pub const MAX_FILES_PER_REQUEST: usize = 1 << 16;
/// The size of the largest [`StreamRequest`].
pub const REQUEST_BYTES: usize = 64 + 16 * MAX_FILES_PER_REQUEST;
/// The size of the largest [`ChunkHeader`], which may hold the cause of a failure.
pub const HEADER_BYTES: usize = 64 << 10;

/// Some of the bytes that belong to a run. They can be read from any offset, so that a broken transfer
/// resumes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RunData {
    /// The run's stdout or stderr. With `follow`, it has no end while the run is at its site.
    Log { channel: Channel, offset: u64, follow: bool },
    /// The present length of the run's stdout or stderr, in eight bytes, high byte first.
    LogLength(Channel),
    /// A tar of the files that the run created.
    Files,
    /// The list of the run's inputs, from this offset. It is asked of the run's origin.
    Manifest(u64),
    /// The contents of some of the run's inputs. They are asked of its origin.
    Inputs(Arc<[FileRequest]>),
    /// One [`runner::StdinChunk`] of the run's standard input, asked of its origin. With `wait`, the origin
    /// waits a while for data before it answers with none.
    Stdin { offset: u64, wait: bool },
}

/// The first frame of each bulk stream, which says what the stream is for.
#[derive(Serialize, Deserialize)]
pub enum StreamRequest {
    RunData {
        ticket: Ticket,
        data: RunData,
        skip: u64,
    },
    /// Starts a bandwidth probe, in which the asker would send at most this many bytes.
    Probe(u64),
    Flows(FlowQuery),
}

/// Precedes each chunk of an answer. A stream that is dropped looks finished, so the true end is spelled out.
#[derive(Serialize, Deserialize)]
pub enum ChunkHeader {
    /// This many bytes follow, outside the frame so that they are not copied.
    Data(usize),
    End,
    Failed {
        gone: bool,
        cause: String,
    },
}

/// Asks how many tasks have moved between sites within a span of time.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum FlowQuery {
    /// Asks for the flows that the answering site is party to.
    OwnFlows(LookbackPeriod),
    /// Asks the master for the flows of the whole grid.
    GridFlows(LookbackPeriod),
}
