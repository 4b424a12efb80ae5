//! Detects a store that has gone back in time, by counting commits in a file outside SQLite.
//!
//! SQLite silently drops a damaged log, and with it the latest commits. The counter is written after each commit
//! and never synced, so it can lag the store but never lead it. It also records which file it was written to, so
//! that a copy of the whole state directory is recognised as a copy.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use common::message::StorePosition;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::counter_mirror;
use crate::disk::private_file;

/// Every write is padded to this length, so that overwriting needs no new disk space and leaves no old bytes
/// behind.
pub(super) const COUNTER_BYTES: usize = 256;

/// The open counter file, and its mirror if there is one.
pub struct CommitCounter {
    file: File,
    mirror: Option<File>,
    /// The file's creation time, or its inode number where that is not known. A copy of the file has a different
    /// one.
    file_id: u64,
    boot: Option<Uuid>,
}

#[derive(Serialize, Deserialize)]
struct CounterContents {
    #[serde(rename = "mark")]
    position: StorePosition,
    #[serde(rename = "birth")]
    file_id: u64,
    #[serde(default)]
    boot: Option<Uuid>,
}

impl CommitCounter {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = private_file().open(path)?;
        let meta = file.metadata()?;
        let created = meta.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let file_id = created.map_or(meta.ino(), |since| since.as_nanos() as u64);
        Ok(Self { file, mirror: None, file_id, boot: runner::boot_id() })
    }

    /// Starts keeping a copy of the counter outside the state directory `dir`.
    pub fn open_mirror(&mut self, dir: &Path) {
        match counter_mirror::open(dir) {
            Ok(file) => self.mirror = Some(file),
            Err(error) => tracing::info!(%error, "the commit counter has no copy in /var/tmp"),
        }
    }

    /// If a store at this position may have gone back in time, returns the furthest position that it is known to
    /// have reached.
    pub fn detect_rollback(&self, stored: StorePosition) -> io::Result<Option<StorePosition>> {
        let counted = read(&self.file)?;
        let is_original = counted.as_ref().is_some_and(|counted| counted.file_id == self.file_id);
        let mut furthest = counted.map_or(stored, |counted| counted.position.max(stored));
        // If the counter is the original, a mirror of some other file is left from an earlier site in this
        // directory, and is ignored.
        if let Some(Ok(Some(mirrored))) = self.mirror.as_ref().map(read)
            && (mirrored.file_id == self.file_id || !is_original)
        {
            furthest = furthest.max(mirrored.position);
        }
        Ok((furthest > stored || !is_original).then_some(furthest))
    }

    /// Whether the last commit was made before the machine last booted.
    pub fn is_from_earlier_boot(&self) -> io::Result<bool> {
        Ok(read(&self.file)?.is_some_and(|counted| counted.boot.is_some() && counted.boot != self.boot))
    }

    pub fn write(&self, position: StorePosition) -> io::Result<()> {
        let mut text =
            serde_json::to_vec(&CounterContents { position, file_id: self.file_id, boot: self.boot })?;
        text.resize(COUNTER_BYTES, b' ');
        if let Some(mirror) = &self.mirror {
            let _ = mirror.write_all_at(&text, 0);
        }
        self.file.write_all_at(&text, 0)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }
}

/// Returns `None` if the file is empty or damaged.
fn read(file: &File) -> io::Result<Option<CounterContents>> {
    let mut text = [0; COUNTER_BYTES];
    let length = file.read_at(&mut text, 0)?;
    Ok(serde_json::from_slice(&text[..length]).ok())
}

#[cfg(test)]
mod tests {
    use common::JobNo;

    use super::*;

    #[test]
    fn the_longest_counter_fits_its_padding() {
        let most = u64::MAX;
        let position =
            StorePosition { generation: most, commits: most, session: most, next_job: JobNo(most), seal: 0 };
        let text = serde_json::to_vec(&CounterContents { position, file_id: most, boot: Some(Uuid::nil()) })
            .unwrap();
        assert!(text.len() <= COUNTER_BYTES, "{}", text.len());
    }
}
