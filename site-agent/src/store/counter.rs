//! The commit counter kept outside SQLite, which drops a damaged log without a word.
//!
//! It is written after each commit and never synced, so it can lag the store but not lead it. It also
//! names the file that it is in, so that a copy of the whole directory is known for one.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use common::message::Mark;
use serde::{Deserialize, Serialize};

use crate::state_dir::private_file;

/// Every write is padded to this, so that one in place needs no room and leaves no tail.
const BYTES: usize = 256;

pub struct Counter {
    file: File,
    birth: u64,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    mark: Mark,
    birth: u64,
}

impl Counter {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = private_file().open(path)?;
        let meta = file.metadata()?;
        let created = meta.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Ok(Self { birth: created.map_or(meta.ino(), |since| since.as_nanos() as u64), file })
    }

    /// If a store with this mark may have gone back in time, the furthest that it is known to have been.
    pub fn suspicion(&mut self, stored: Mark) -> io::Result<Option<Mark>> {
        let mut text = Vec::new();
        self.file.read_to_end(&mut text)?;
        Ok(match serde_json::from_slice(&text) {
            Ok(Contents { mark, birth }) => {
                (mark > stored || birth != self.birth).then_some(mark.max(stored))
            }
            Err(_) => Some(stored),
        })
    }

    pub fn write(&self, mark: Mark) -> io::Result<()> {
        let mut text = serde_json::to_vec(&Contents { mark, birth: self.birth })?;
        text.resize(BYTES, b' ');
        self.file.write_all_at(&text, 0)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }
}
