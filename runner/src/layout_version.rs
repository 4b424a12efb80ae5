//! The version of all that this crate keeps in a state directory: `keeper`, `slurm` and `inputs`.
//!
//! A release that changes any of it raises the number before it writes anything, so that earlier ones keep out.
//! Keepers and batch jobs outlive an upgrade and go on writing as they did. So a changed record must also say
//! its own version, and one that says none is of version 1.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use files::write_atomically;

const VERSION: u32 = 2;
const FILE: &str = "keeper/version";

/// Why a state directory's layout cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum LayoutError {
    #[error("a newer gridlb has kept the jobs in {0} (layout {1}, and this one knows {VERSION})")]
    Newer(PathBuf, u32),
    #[error("{0} does not hold a version number: delete it, unless a newer gridlb has used this directory")]
    Garbled(PathBuf),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Writes nothing. Returns whether the directory is marked with this version already.
pub fn check(state_dir: &Path) -> Result<bool, LayoutError> {
    let path = state_dir.join(FILE);
    let bytes = match std::fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        other => other?,
    };
    match String::from_utf8_lossy(&bytes).trim().parse() {
        Ok(version) if version > VERSION => Err(LayoutError::Newer(state_dir.into(), version)),
        Ok(version) => Ok(version == VERSION),
        Err(_) => Err(LayoutError::Garbled(path)),
    }
}

pub(crate) fn mark(state_dir: &Path) -> io::Result<()> {
    write_atomically(&state_dir.join(FILE), format!("{VERSION}\n").as_bytes())
}
