//! Reads a run's output, files and inputs, in the same way whether they are here or at another site.

mod client;
mod download;
mod protocol;
mod server;

pub use client::TransferClient;
pub use download::{DownloadReader, FIRST_RETRY_DELAY, ResumableDownload};
pub use protocol::{FlowQuery, MAX_FILES_PER_REQUEST, REQUEST_BYTES, RunData, StreamRequest};
pub use server::{TransferServer, send_chunks};
