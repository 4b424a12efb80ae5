//! Tells a start that failed because the site was short of something, which may pass, from one that is the job's fault.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::WorkingDirectory;
use common::cause::{CauseText, StartDelay, StartFailure, StartStep};
use files::RESERVE_BYTES;
use rustix::fs::statvfs;

use super::disk_share::DiskWatch;
use super::waiting_launch::WaitingLaunch;
use crate::{KeeperDirs, Launch};
use files::disk;
use files::{BlobStore, is_shortage};

/// How long a disk for jobs' directories that had room is taken to have it still.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Why a command never began.
pub(super) enum StartError {
    Failed(StartFailure),
    Short(StartShortage),
}

/// What the site lacked when it tried to start a run.
pub(super) struct StartShortage {
    pub cause: StartDelay,
    /// The start is not tried again until the disk for jobs' directories has this much room.
    pub needed_bytes: u64,
}

impl StartShortage {
    pub fn new(step: StartStep, error: &io::Error) -> Self {
        Self { cause: StartDelay::Shortage { step, error: CauseText::of(error) }, needed_bytes: 0 }
    }
}

impl StartError {
    /// Classifies the error with which a step has failed.
    pub fn new(step: StartStep, error: &io::Error) -> Self {
        if is_shortage(error) {
            Self::Short(StartShortage::new(step, error))
        } else {
            Self::Failed(StartFailure::StepFailed { step, error: error.to_string() })
        }
    }

    /// Returns [`Self::new`] as a function for `map_err`.
    pub fn of(step: StartStep) -> impl Fn(io::Error) -> Self {
        move |error| Self::new(step.clone(), &error)
    }

    /// Classifies a failure to copy the inputs into the job's directory.
    pub fn of_inputs(dirs: &KeeperDirs, launch: &Launch, error: io::Error) -> Self {
        let needed_bytes = match launch.spec.inputs {
            Some(inputs) if error.kind() == ErrorKind::StorageFull => {
                BlobStore::new(dirs, launch.run.origin).copy_size(inputs).ok().map(|size| size.bytes)
            }
            _ => None,
        };
        let Some(needed_bytes) = needed_bytes else { return Self::new(StartStep::CopyInputs, &error) };
        // The stored inputs stay for as long as the job waits, and may be on the same disk as their copy.
        let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
        let copies = if device(&dirs.scratch()) == device(dirs.state()) { 2 } else { 1 };
        let in_all = needed_bytes.saturating_mul(copies).saturating_add(RESERVE_BYTES);
        match disk::size(&dirs.scratch()) {
            Some(whole) if in_all > whole => {
                Self::Failed(StartFailure::InputsTooLarge { needed: in_all, disk: whole })
            }
            _ => Self::Short(StartShortage {
                cause: StartDelay::NoRoomForInputs { bytes: needed_bytes },
                needed_bytes,
            }),
        }
    }
}

/// Looks at the disks before a start. A job that began on a full one would only fail.
pub(super) struct DiskCheck {
    dirs: KeeperDirs,
    guests: Arc<DiskWatch>,
    had_room_at: Option<Instant>,
}

impl DiskCheck {
    pub fn new(dirs: KeeperDirs, guests: Arc<DiskWatch>) -> Self {
        Self { dirs, guests, had_room_at: None }
    }

    /// Checks that the disks have room for a launch. The error tells the agent why it must wait.
    pub fn admits(&mut self, waiting: &WaitingLaunch) -> Result<(), StartDelay> {
        if self.dirs.is_short_of_room() {
            return Err(StartDelay::StateDiskFull);
        }
        if waiting
            .launch
            .confinement
            .as_ref()
            .is_some_and(|confinement| self.guests.is_over(confinement.disk))
        {
            return Err(StartDelay::GuestsOverShare);
        }
        let needed_bytes = waiting.retry.needed_bytes;
        if needed_bytes > 0 && lacks(&self.dirs.scratch(), needed_bytes) {
            return Err(StartDelay::NoRoomForInputs { bytes: needed_bytes });
        }
        // Under a root agent, jobs' directories may be on another disk.
        if waiting.launch.spec.place == WorkingDirectory::Fresh
            && self.had_room_at.is_none_or(|at| at.elapsed() > RECHECK_INTERVAL)
        {
            let scratch = self.dirs.scratch();
            let dir = if scratch.exists() { scratch } else { super::jobs_dir(self.dirs.state()) };
            if lacks(&dir, 0) {
                return Err(StartDelay::JobDiskFull { dir: dir.as_path().into() });
            }
            self.had_room_at = Some(Instant::now());
        }
        Ok(())
    }
}

fn lacks(dir: &Path, bytes: u64) -> bool {
    statvfs(dir).is_ok_and(|found| disk::lacks_room(&found, bytes))
}
