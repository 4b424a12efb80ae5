//! Stores a run's long stdout and stderr in its origin's state directory. Everything here blocks.

use std::fs::{self, File};
use std::io::{self, BufRead, ErrorKind, Write};
use std::path::Path;

use runner::KeeperDirs;

use crate::disk::{private_file, sync_parent};

/// Gives a log a second name. Returns `false` if the file system will not link them. A missing file counts as
/// empty.
pub fn link_log(from: &Path, to: &Path) -> io::Result<bool> {
    remove_old(to)?;
    if !from.try_exists()? {
        return Ok(true);
    }
    if fs::hard_link(from, to).is_err() {
        return Ok(false);
    }
    File::open(to)?.sync_all()?;
    sync_parent(to).map(|()| true)
}

/// Removes what an earlier try left. That may be a link to the original, which must not be written through.
fn remove_old(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Returns whether the log was within `limit`. A failure leaves nothing behind.
pub fn save_log(mut input: impl BufRead, path: &Path, limit: u64, dirs: &KeeperDirs) -> io::Result<bool> {
    remove_old(path)?;
    let mut file = private_file().truncate(true).open(path)?;
    let mut left = usize::try_from(limit).unwrap_or(usize::MAX);
    let mut copy = || loop {
        let chunk = input.fill_buf()?;
        if chunk.is_empty() || left == 0 {
            file.sync_all()?;
            return sync_parent(path).map(|()| chunk.is_empty());
        }
        // The store needs the last of the disk, or not even a cancel could be recorded.
        if dirs.is_short_of_room() {
            return Err(io::Error::new(
                ErrorKind::StorageFull,
                "this site's state disk has no room for its output",
            ));
        }
        let count = chunk.len().min(left);
        file.write_all(&chunk[..count])?;
        input.consume(count);
        left -= count;
    };
    let copied = copy();
    if copied.is_err() {
        let _ = fs::remove_file(path);
    }
    copied
}
