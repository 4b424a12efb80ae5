//! The sandbox of one slot. Building it costs a third as much as a small task, so one that its guest has
//! left as new goes to the slot's next. Each guest still makes a Landlock domain of its own from the rules.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Rlimit;
use uuid::Uuid;

use super::{Guest, check, namespace_failed, namespaces_allowed};
use crate::files::tree;
use crate::sys::{Fence, Namespaces, Stack, Windows};
use crate::{Confinement, Launch};

/// Rules and mounts hold on to what a path led to when they were made.
const LIFE: Duration = Duration::from_secs(1);

/// What a cell depends on, besides its slot.
#[derive(Clone, PartialEq)]
pub(crate) struct Terms {
    shared: Vec<PathBuf>,
    gpus: Vec<u32>,
    /// A new job must find the shared paths as its submitter has just left them.
    job: Option<Uuid>,
}

impl Terms {
    pub fn new(launch: &Launch, Confinement { shared }: &Confinement) -> Self {
        let job = (!shared.is_empty()).then_some(launch.spec.uuid);
        Self { shared: shared.clone(), gpus: launch.gpus.clone(), job }
    }
}

pub(crate) struct Cell {
    pub fence: Fence,
    terms: Terms,
    built: Instant,
    /// Signals a change in the keeper's mounts. A new one would be missing in the cell, or writable.
    mount_table: File,
    traces: Option<Traces>,
}

impl Cell {
    /// Does without namespaces if they are not wanted, or cannot be had.
    pub fn new(guest: &Guest, terms: Terms, namespace: bool, stack: &mut Stack) -> io::Result<Self> {
        check(guest.separate_account).map_err(io::Error::other)?;
        let (built, mount_table) = (Instant::now(), File::open("/proc/self/mounts")?);
        let mounts = (namespace && namespaces_allowed()).then(|| guest.mounts()).transpose()?;
        let private_shm = mounts.as_ref().is_some_and(|mounts| mounts.shm_rights.is_some());
        let ruleset = guest.ruleset(private_shm).map_err(io::Error::other)?;
        let ruleset = ruleset.ok_or_else(|| io::Error::other("Landlock is not enforced"))?;
        let made = mounts.map(|mounts| Namespaces::create(&mounts, ruleset.as_fd(), stack));
        let (namespaces, windows) = match made.transpose() {
            Ok(made) => made.unzip(),
            Err(errno) => {
                namespace_failed(errno);
                return Self::new(guest, terms, false, stack);
            }
        };
        let fence = Fence { ruleset, filter: guest.filter(namespaces.is_some()), namespaces };
        Ok(Self { fence, terms, built, mount_table, traces: windows.flatten().and_then(Traces::new) })
    }

    /// Keeping it takes a dozen descriptors, which must not cost a later run its start.
    pub fn is_affordable(&self, open_files: Rlimit) -> bool {
        open_files.maximum.is_none_or(|limit| (self.mount_table.as_raw_fd() as u64) < limit / 4)
    }

    /// Once it has said no, it must be dropped.
    pub fn suits(&self, terms: &Terms) -> bool {
        let mut remounted = [PollFd::new(&self.mount_table, PollFlags::PRI)];
        self.terms == *terms
            && self.built.elapsed() < LIFE
            && poll(&mut remounted, Some(&Timespec::default())) == Ok(0)
    }

    /// Ask once all of its guest's processes are gone.
    pub fn is_as_new(&self) -> bool {
        match self.fence.namespaces {
            Some(_) => self.traces.as_ref().is_some_and(Traces::are_absent),
            None => !namespaces_allowed(),
        }
    }
}

/// The places in the namespaces where something can outlast a guest. It cannot change the mounts.
struct Traces {
    shm: Option<(File, Attributes)>,
    queues: File,
    tables: [OwnedFd; 3],
}

impl Traces {
    fn new(Windows { shm, queues, tables }: Windows) -> Option<Self> {
        let shm = match shm.map(File::from) {
            Some(dir) => Some(Attributes::of(&dir).map(|attributes| (dir, attributes))?),
            None => None,
        };
        Some(Self { shm, queues: queues.into(), tables })
    }

    fn are_absent(&self) -> bool {
        self.shm.iter().all(|(dir, new)| is_empty(dir) && Attributes::of(dir).as_ref() == Some(new))
            && is_empty(&self.queues)
            && self.tables.iter().all(has_only_a_heading)
    }
}

/// The time of change alone would miss what happens within one tick of the clock.
#[derive(PartialEq)]
struct Attributes {
    mode: u32,
    times: [(i64, i64); 3],
    extended_bytes: usize,
}

impl Attributes {
    fn of(dir: &File) -> Option<Self> {
        let found = dir.metadata().ok()?;
        Some(Self {
            mode: found.mode(),
            times: [
                (found.atime(), found.atime_nsec()),
                (found.mtime(), found.mtime_nsec()),
                (found.ctime(), found.ctime_nsec()),
            ],
            extended_bytes: rustix::fs::flistxattr(dir, &mut [0u8; 0]).ok()?,
        })
    }
}

fn is_empty(mut dir: &File) -> bool {
    dir.rewind().is_ok() && tree::names(dir).is_ok_and(|names| names.is_empty())
}

fn has_only_a_heading(table: &OwnedFd) -> bool {
    let mut text = [0; 512];
    rustix::io::pread(table, &mut text, 0).is_ok_and(|count| {
        text[..count].iter().position(|&byte| byte == b'\n').is_some_and(|end| end + 1 == count)
    })
}
