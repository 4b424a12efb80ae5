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

use super::mirror;
use crate::state_dir::private_file;

/// Every write is padded to this, so that one in place needs no room and leaves no tail.
pub(super) const BYTES: usize = 256;

pub struct Counter {
    file: File,
    mirror: Option<File>,
    birth: u64,
    boot: Option<Uuid>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    #[serde(rename = "mark")]
    position: StorePosition,
    birth: u64,
    #[serde(default)]
    boot: Option<Uuid>,
}

impl Counter {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = private_file().open(path)?;
        let meta = file.metadata()?;
        let created = meta.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let birth = created.map_or(meta.ino(), |since| since.as_nanos() as u64);
        Ok(Self { file, mirror: None, birth, boot: runner::boot_id() })
    }

    /// From now on the counter has a copy outside the state directory `dir`.
    pub fn open_mirror(&mut self, dir: &Path) {
        match mirror::open(dir) {
            Ok(file) => self.mirror = Some(file),
            Err(error) => tracing::info!(%error, "the commit counter has no copy in /var/tmp"),
        }
    }

    /// If a store with this mark may have gone back in time, the furthest that it is known to have been.
    pub fn suspicion(&self, stored: StorePosition) -> io::Result<Option<StorePosition>> {
        let counted = read(&self.file)?;
        let is_original = counted.as_ref().is_some_and(|counted| counted.birth == self.birth);
        let mut furthest = counted.map_or(stored, |counted| counted.position.max(stored));
        // A mirror of another file is of no use against the original: it is left from an earlier site in this place.
        if let Some(Ok(Some(mirrored))) = self.mirror.as_ref().map(read)
            && (mirrored.birth == self.birth || !is_original)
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
        let mut text = serde_json::to_vec(&Contents { position, birth: self.birth, boot: self.boot })?;
        text.resize(BYTES, b' ');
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
fn read(file: &File) -> io::Result<Option<Contents>> {
    let mut text = [0; BYTES];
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
        let text = serde_json::to_vec(&Contents { position, birth: most, boot: Some(Uuid::nil()) }).unwrap();
        assert!(text.len() <= BYTES, "{}", text.len());
    }
}
