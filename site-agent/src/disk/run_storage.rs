//! Measures the output and the results that a keeper holds for one run. Every function blocks.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use common::{Channel, RunId};
use runner::KeeperDirs;

/// The most files of one run that are counted, so that no guest can make a listing take long.
const MAX_FILES_COUNTED: usize = 100_000;

/// Whether anything of the run is on the disk.
pub fn exists(dirs: &KeeperDirs, run: RunId) -> bool {
    places(dirs, run).iter().any(|path| path.symlink_metadata().is_ok())
}

/// The disk space that the run takes. No link is followed, and what cannot be read is left out.
pub fn stored_bytes(dirs: &KeeperDirs, run: RunId) -> u64 {
    let (mut unseen, mut bytes) = (places(dirs, run), 0);
    let mut files_left = MAX_FILES_COUNTED;
    while let Some(path) = unseen.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        bytes += found.blocks() * 512;
        if found.is_dir()
            && let Ok(entries) = path.read_dir()
        {
            for entry in entries.flatten().take(files_left) {
                files_left -= 1;
                unseen.push(entry.path());
            }
        }
    }
    bytes
}

fn places(dirs: &KeeperDirs, run: RunId) -> Vec<PathBuf> {
    let output = [Channel::Stdout, Channel::Stderr].map(|channel| dirs.output(run, channel));
    [output, dirs.results(run)].concat()
}
