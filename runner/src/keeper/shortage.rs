//! Tells a start that failed for a want of the site's, which may pass, from one that the job is to blame for.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use common::Place;
use rustix::fs::statvfs;
use rustix::io::Errno;

use super::held::Held;
use crate::{Dirs, disk};

/// How long a disk for jobs' directories that had room is taken to have it still.
const RECHECK: Duration = Duration::from_millis(100);

pub(super) struct Shortage {
    pub cause: String,
    /// The start is not tried again until the disk for jobs' directories has this much room.
    pub needed_bytes: u64,
}

impl Shortage {
    pub fn new(cause: String) -> Self {
        Self { cause, needed_bytes: 0 }
    }
}

/// Whether the machine lacked disk space, inodes, quota, descriptors, processes or memory.
pub fn is_shortage(error: &io::Error) -> bool {
    let first: &(dyn Error + 'static) = error;
    let chain = std::iter::successors(Some(first), |&error| match error.downcast_ref::<io::Error>() {
        // The source of an `io::Error` is not the error that it wraps, but that one's source.
        Some(error) => error.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    });
    chain.filter_map(|error| error.downcast_ref::<io::Error>()).any(|error| {
        matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::OutOfMemory)
            || matches!(
                Errno::from_io_error(error),
                Some(Errno::MFILE | Errno::NFILE | Errno::AGAIN | Errno::NOBUFS)
            )
    })
}

/// Looks at the disks before a start. A job that began on a full one would only fail.
pub(super) struct DiskCheck {
    dirs: Dirs,
    had_room_at: Option<Instant>,
}

impl DiskCheck {
    pub fn new(dirs: Dirs) -> Self {
        Self { dirs, had_room_at: None }
    }

    /// The error says why the launch must wait.
    pub fn admits(&mut self, held: &Held) -> Result<(), String> {
        if self.dirs.is_short_of_room() {
            return Err("the disk that holds the site's state is full: free some space there".into());
        }
        let needed_bytes = held.needed_bytes();
        if needed_bytes > 0 && lacks(&self.dirs.scratch(), needed_bytes) {
            return Err(no_room_for_inputs(needed_bytes));
        }
        // Under a root agent, jobs' directories may be on another disk.
        if held.launch.spec.place == Place::Fresh && self.had_room_at.is_none_or(|at| at.elapsed() > RECHECK)
        {
            let scratch = self.dirs.scratch();
            let dir = if scratch.exists() { scratch } else { super::jobs_dir(self.dirs.state()) };
            if lacks(&dir, 0) {
                return Err(format!("the disk for jobs' directories ({}) is full", dir.display()));
            }
            self.had_room_at = Some(Instant::now());
        }
        Ok(())
    }
}

fn lacks(dir: &Path, bytes: u64) -> bool {
    statvfs(dir).is_ok_and(|found| disk::lacks_room(&found, bytes))
}

fn no_room_for_inputs(bytes: u64) -> String {
    let size = bytes.div_ceil(1 << 20);
    format!("the disk for jobs' directories has no room for its {size} MiB of inputs: free some space there")
}
