//! How a run's standard input passes from the agent to the keeper: as a queue of files, so that either can be away.
//!
//! Each file holds one [`StdinChunk`], is named by its offset in the input, and never changes. So a cluster's node can
//! read it over NFS, where a file that another machine is appending to can show holes. The keeper deletes a file
//! once it has the next, which leaves the agent a record of where it was.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::Duration;

use common::RunId;

use crate::KeeperDirs;

/// What comes at some offset of a job's standard input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StdinChunk {
    Data(Vec<u8>),
    End,
    /// The rest of the input cannot be had, for this reason.
    Cut(String),
}

impl StdinChunk {
    /// The kind comes last, so that the data need not be moved.
    pub fn encode(self) -> Vec<u8> {
        let (mut bytes, kind) = match self {
            Self::Data(bytes) => (bytes, b'd'),
            Self::End => (Vec::new(), b'e'),
            Self::Cut(cause) => (cause.into_bytes(), b'c'),
        };
        bytes.push(kind);
        bytes
    }

    pub fn decode(mut bytes: Vec<u8>) -> io::Result<Self> {
        match bytes.pop() {
            Some(b'd') => Ok(Self::Data(bytes)),
            Some(b'e') => Ok(Self::End),
            Some(b'c') => Ok(Self::Cut(String::from_utf8_lossy(&bytes).into_owned())),
            _ => Err(io::Error::new(ErrorKind::InvalidData, "a part of the input is damaged")),
        }
    }
}

/// One run's queue. Its methods block.
#[derive(Clone)]
pub struct StdinQueue(PathBuf);

impl StdinQueue {
    pub fn new(dirs: &KeeperDirs, run: RunId) -> Self {
        Self(all_queues(dirs).join(run.to_string()))
    }

    /// How long either side pauses before it looks at the queue again, when it has waited for `idle` so far.
    pub fn pause(idle: Duration) -> Duration {
        (idle / 8).clamp(Duration::from_millis(1), Duration::from_millis(100))
    }

    /// How many chunks the queue holds.
    pub fn count(&self) -> io::Result<usize> {
        Ok(self.offsets()?.len())
    }

    /// The offset of the chunk to push next. It is `None` once the last has been pushed.
    pub fn next_offset(&self) -> io::Result<Option<u64>> {
        let Some(last) = self.offsets()?.into_iter().max() else { return Ok(Some(0)) };
        match StdinChunk::decode(fs::read(self.path(last))?)? {
            StdinChunk::Data(bytes) => Ok(Some(last + bytes.len() as u64)),
            StdinChunk::End | StdinChunk::Cut(_) => Ok(None),
        }
    }

    /// Adds an encoded chunk. It is not synced, since no run outlives its machine.
    pub fn push(&self, offset: u64, chunk: &[u8]) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let draft = self.0.join("new");
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(chunk)?;
        // NFS reports a full disk only when the file is flushed.
        drop(file);
        if fs::metadata(&draft)?.len() != chunk.len() as u64 {
            return Err(ErrorKind::StorageFull.into());
        }
        fs::rename(draft, self.path(offset))
    }

    pub fn remove(&self) {
        let _ = fs::remove_dir_all(&self.0);
    }

    /// Removes the queues of all other runs.
    pub fn retain(dirs: &KeeperDirs, runs: &[RunId]) {
        let kept: Vec<_> = runs.iter().map(|&run| Self::new(dirs, run).0).collect();
        for entry in fs::read_dir(all_queues(dirs)).into_iter().flatten().flatten() {
            if !kept.contains(&entry.path()) {
                Self(entry.path()).remove();
            }
        }
    }

    /// The chunk at this offset, or `None` if it has yet to come.
    pub(crate) fn get(&self, offset: u64) -> io::Result<Option<StdinChunk>> {
        match fs::read(self.path(offset)) {
            Ok(bytes) => StdinChunk::decode(bytes).map(Some),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                // An NFS client remembers that a name was absent until its directory is opened again.
                let _ = self.0.ancestors().find_map(|dir| File::open(dir).ok());
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    pub(crate) fn release(&self, offset: u64) {
        let _ = fs::remove_file(self.path(offset));
    }

    fn offsets(&self) -> io::Result<Vec<u64>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.collect::<io::Result<Vec<_>>>()?,
        };
        Ok(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }

    fn path(&self, offset: u64) -> PathBuf {
        self.0.join(offset.to_string())
    }
}

fn all_queues(dirs: &KeeperDirs) -> PathBuf {
    dirs.state().join("keeper/stdin")
}
