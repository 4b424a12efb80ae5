//! Disk space that a site sets aside, so that it can free itself when jobs fill the disk.
//!
//! A job's files are deleted only once its end is on record, and that record needs room. The reserve is a
//! folder of files, so it holds inodes and quota as well as blocks. They are released a few at a time, because a
//! job that is still writing takes whatever is left over.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use files::{RESERVE_BYTES, disk};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

const PIECES: u64 = 16;
/// On a small disk the whole reserve is a sixteenth of the disk instead.
const PIECE_BYTES: u64 = 1 << 20;
/// How many are freed at once for work that makes several files.
const ROOM_PIECES: u64 = 4;
/// How long the result of a check is trusted. Checking each time would add a system call to every task.
const RECHECK_INTERVAL: Duration = Duration::from_millis(250);

/// A site's reserve of disk space, whose files the agent and its keepers share. Piece 0 is the first to go and the last
/// to come back.
#[derive(Debug)]
pub struct DiskReserve {
    state: PathBuf,
    /// When it was last looked at, and whether it was whole.
    found: Mutex<Option<(Instant, bool)>>,
}

impl DiskReserve {
    pub fn new(state_dir: &Path) -> Self {
        Self { state: state_dir.into(), found: Mutex::default() }
    }

    /// Frees one piece. Returns whether there was one left.
    pub fn release(&self) -> bool {
        (0..PIECES).any(|number| self.free(number))
    }

    /// Frees a few pieces, unless the disk has that much room already.
    pub fn make_room(&self) {
        if self.try_to_take(ROOM_PIECES, self.piece_bytes()).is_err_and(|error| disk::is_full(&error)) {
            for _ in 0..ROOM_PIECES {
                self.release();
            }
        }
    }

    /// Frees a few pieces, but leaves half of the reserve to the store.
    pub fn release_spare(&self) {
        let mut released = 0;
        for number in 0..PIECES / 2 {
            if released < ROOM_PIECES && self.free(number) {
                released += 1;
            }
        }
    }

    /// Takes back what was released, if there is room. Returns whether the reserve is whole.
    pub fn replenish(&self) -> bool {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((at, is_whole)) = *found
            && at.elapsed() < RECHECK_INTERVAL
        {
            return is_whole;
        }
        // Any other fault will show where it matters, and must not pass for a full disk.
        let is_whole = self.piece(0).exists() || !self.fill().is_err_and(|error| disk::is_full(&error));
        *found = Some((Instant::now(), is_whole));
        is_whole
    }

    /// Also forgets that the reserve was whole, or the next job could start at once and take the freed room.
    fn free(&self, number: u64) -> bool {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        *found = None;
        fs::remove_file(self.piece(number)).is_ok()
    }

    fn fill(&self) -> io::Result<()> {
        let bytes = self.piece_bytes();
        let missing: Vec<_> = (0..PIECES).filter(|&number| !self.piece(number).exists()).collect();
        let needed = missing.len() as u64 * bytes + RESERVE_BYTES;
        if disk::free_bytes(&File::open(&self.state)?)?.is_some_and(|free| free < needed) {
            return Err(ErrorKind::StorageFull.into());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(self.state.join("reserve"))?;
        for number in missing.into_iter().rev() {
            if number == 0 {
                // A quota shows only in an attempt. The last piece waits until there is room beyond it.
                self.try_to_take(1, bytes + RESERVE_BYTES)?;
            }
            let path = self.piece(number);
            allocate(&File::create(&path)?, bytes).inspect_err(|_| drop(fs::remove_file(&path)))?;
        }
        Ok(())
    }

    /// Tests whether so many files of this size can be written. They have no names, so no crash leaves them behind.
    fn try_to_take(&self, files: u64, bytes: u64) -> io::Result<()> {
        let (path, mut taken) = (self.state.join("reserve/trial"), Vec::new());
        for _ in 0..files {
            let file = File::create(&path)?;
            let _ = fs::remove_file(&path);
            allocate(&file, bytes)?;
            taken.push(file);
        }
        Ok(())
    }

    fn piece(&self, number: u64) -> PathBuf {
        self.state.join(format!("reserve/{number}"))
    }

    fn piece_bytes(&self) -> u64 {
        disk::size(&self.state).map_or(PIECE_BYTES, |size| (size / 16 / PIECES).clamp(1, PIECE_BYTES))
    }
}

fn allocate(mut file: &File, bytes: u64) -> io::Result<()> {
    match rustix::io::retry_on_intr(|| fallocate(file, FallocateFlags::empty(), 0, bytes)) {
        Err(Errno::OPNOTSUPP | Errno::NOSYS) => {
            // Zeros would take no room on a file system that compresses.
            io::copy(&mut blake3::Hasher::new().finalize_xof().take(bytes), &mut file)?;
            file.sync_all()
        }
        other => Ok(other?),
    }
}
