//! Sees whether a task has left anything in its sandbox that the next one would find.

use std::ffi::OsString;
use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::{FileExt, MetadataExt};

use files::tree;

/// The directories outside the run directory in which a guest can make something.
const WRITABLE_DIRS: [&str; 3] = ["/tmp", "/dev/shm", "/dev/mqueue"];
const SYSTEM_V_TABLES: [&str; 3] = ["/proc/sysvipc/shm", "/proc/sysvipc/sem", "/proc/sysvipc/msg"];

/// The places where something can outlast a task. A task cannot change the mounts.
pub(super) struct ResidueCheck {
    /// Each directory, and its state when the sandbox was new.
    dirs: Vec<(File, Option<DirState>)>,
    tables: Vec<File>,
}

#[derive(PartialEq)]
struct DirState {
    mode: u32,
    /// This falls to zero if the directory is removed by another of its names.
    links: u64,
    names: Vec<OsString>,
}

impl ResidueCheck {
    /// A place that this kernel lacks can hold nothing.
    pub fn new() -> Self {
        let with_state = |dir| {
            let state = DirState::of(&dir);
            (dir, state)
        };
        Self {
            dirs: WRITABLE_DIRS.iter().flat_map(File::open).map(with_state).collect(),
            tables: SYSTEM_V_TABLES.iter().flat_map(File::open).collect(),
        }
    }

    pub fn is_as_new(&self) -> bool {
        self.dirs.iter().all(|(dir, new)| new.is_some() && DirState::of(dir) == *new)
            && self.tables.iter().all(has_only_a_heading)
    }
}

impl DirState {
    fn of(mut dir: &File) -> Option<Self> {
        let found = dir.metadata().ok()?;
        dir.rewind().ok()?;
        Some(Self { mode: found.mode(), links: found.nlink(), names: tree::names(dir).ok()? })
    }
}

fn has_only_a_heading(table: &File) -> bool {
    let mut text = [0; 512];
    table.read_at(&mut text, 0).is_ok_and(|count| {
        text[..count].iter().position(|&byte| byte == b'\n').is_some_and(|end| end + 1 == count)
    })
}
