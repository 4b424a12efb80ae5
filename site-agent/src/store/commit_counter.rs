//! The commit counter kept outside SQLite, which drops a damaged log without a word.
//!
//! It is written after each commit and never synced, so it can lag the store but not lead it. It also
//! names the file that it is in, so that a copy of the whole directory is known for one.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use common::message::StorePosition;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::counter_mirror;
use crate::state_dir::private_file;

/// Every write is padded to this, so that one in place needs no room and leaves no tail.
pub(super) const COUNTER_BYTES: usize = 256;

pub struct CommitCounter {
    file: File,
    mirror: Option<File>,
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

    /// From now on the counter has a copy outside the state directory `dir`.
    pub fn open_mirror(&mut self, dir: &Path) {
        match counter_mirror::open(dir) {
            Ok(file) => self.mirror = Some(file),
            Err(error) => tracing::info!(%error, "the commit counter has no copy in /var/tmp"),
        }
    }

    /// If a store with this mark may have gone back in time, the furthest that it is known to have been.
    pub fn detect_rollback(&self, stored: StorePosition) -> io::Result<Option<StorePosition>> {
        let counted = read(&self.file)?;
        let is_original = counted.as_ref().is_some_and(|counted| counted.file_id == self.file_id);
        let mut furthest = counted.map_or(stored, |counted| counted.position.max(stored));
        // A mirror of another file is of no use against the original: it is left from an earlier site in this place.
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

/// `None` if the file is empty or damaged.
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
