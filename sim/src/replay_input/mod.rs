//! Reads what a replay is given: a grid's TOML file, and the traces and workloads that it names.

mod grid_file;
pub mod limits;
mod resolve;
mod swf;
mod synthetic_workload;
mod values;

use std::io;
use std::path::PathBuf;

pub use swf::MissingTraceFields;

use crate::replay::GridModel;

/// A grid that has been read and checked, and is ready to replay.
#[derive(Debug)]
pub struct ReplayInput {
    pub grid: GridModel,
    /// What each site's trace lacked.
    pub missing: Vec<MissingTraceFields>,
    /// Every file that was read.
    pub files: Vec<PathBuf>,
}

/// Why a grid's file or a trace cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ReplayInputError {
    #[error("cannot read {0}: {1}: give a grid's TOML file, in UTF-8")]
    Unreadable(PathBuf, io::Error),
    #[error("{0}: {1}")]
    File(PathBuf, String),
    #[error("{path}, line {line}: {problem}")]
    Line { path: PathBuf, line: u64, problem: String },
}
