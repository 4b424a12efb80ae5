//! Sends the files that an ended run has left with its keeper.

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use common::RunId;
use files::{pack_folders, tree};
use rustix::fs::CWD;

use crate::KeeperDirs;

/// Blocks while it writes a run's files as a tar stream, without the first `skip` bytes. See [`pack_folders`].
/// It fails with [`ErrorKind::NotFound`] if the run has no files here.
pub fn pack(dirs: &KeeperDirs, run: RunId, skip: u64, out: impl Write) -> io::Result<()> {
    let [spooled, kept] = dirs.results(run);
    let root = match tree::open_dir(CWD, spooled) {
        Err(error) if error.kind() == ErrorKind::NotFound => tree::open_dir(CWD, kept)?,
        other => other?,
    };
    pack_folders([Ok((PathBuf::new(), root))], skip, out)
}
