//! Where the keeper's files are.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use common::{Channel, RunId};

use crate::{LayoutError, disk, layout};

/// No job is taken or started while less than this is free, which leaves room to record those that end.
pub const RESERVE_BYTES: u64 = 4 << 20;

/// The `keeper` directory inside a site's state directory, which only the agent's account may enter.
#[derive(Clone, Debug)]
pub struct Dirs {
    state: Arc<Path>,
    keeper: Arc<Path>,
    handle: Arc<File>,
}

impl Dirs {
    /// Refuses a directory that a newer release has used, and leaves it untouched.
    pub fn new(state_dir: &Path) -> Result<Self, LayoutError> {
        let is_marked = layout::check(state_dir)?;
        let dirs = Self::of_any_version(state_dir)?;
        if !is_marked {
            layout::mark(state_dir)?;
        }
        Ok(dirs)
    }

    /// For a batch job, which may have waited in Slurm's queue while its agent was upgraded.
    pub(crate) fn of_any_version(state_dir: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(state_dir.join("keeper/spool"))?;
        let state = state_dir.canonicalize()?;
        let keeper = state.join("keeper");
        fs::set_permissions(&keeper, Permissions::from_mode(0o700))?;
        Ok(Self { handle: Arc::new(File::open(&keeper)?), state: state.into(), keeper: keeper.into() })
    }

    /// Grows while the run prints, and is absent if it has printed nothing.
    pub fn output(&self, run: RunId, channel: Channel) -> PathBuf {
        self.spool().join(format!("{run}.{channel}"))
    }

    pub fn is_short_of_room(&self) -> bool {
        matches!(disk::free_bytes(&self.handle), Ok(Some(..RESERVE_BYTES)))
    }

    pub(crate) fn state(&self) -> &Path {
        &self.state
    }

    /// Tells this state directory from a copy. The standard hasher would not do: it may change with an upgrade.
    pub(crate) fn fingerprint(&self) -> String {
        let path = self.state.as_os_str().as_encoded_bytes();
        format!(
            "{:08x}",
            path.iter().fold(0u32, |hash, &byte| hash.wrapping_mul(131).wrapping_add(byte.into()))
        )
    }

    /// Goes through a descriptor, because a socket's address holds only 108 bytes.
    pub(crate) fn socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/socket", self.handle.as_raw_fd()).into()
    }

    /// Exists only at a site that submits to Slurm.
    pub(crate) fn slurm(&self) -> PathBuf {
        self.state.join("slurm")
    }

    pub(crate) fn lock(&self) -> PathBuf {
        self.keeper.join("lock")
    }

    pub(crate) fn journal(&self) -> PathBuf {
        self.keeper.join("journal")
    }

    pub(crate) fn spool(&self) -> PathBuf {
        self.keeper.join("spool")
    }

    /// Says which slot a live run works in.
    pub(crate) fn claim(&self, run: RunId) -> PathBuf {
        self.spool().join(format!("{run}.claim"))
    }

    /// A directory, or under a root agent a link to one that other accounts can reach.
    pub(crate) fn scratch(&self) -> PathBuf {
        Self::scratch_in(&self.state)
    }

    pub(crate) fn scratch_in(state_dir: &Path) -> PathBuf {
        state_dir.join("keeper/scratch")
    }

    /// Where results wait that are on another file system than the spool.
    pub(crate) fn kept(&self) -> PathBuf {
        self.scratch().join("kept")
    }

    /// The places where an ended run's files may be, the better one first.
    pub(crate) fn results(&self, run: RunId) -> [PathBuf; 2] {
        [self.spool(), self.kept()].map(|dir| dir.join(format!("{run}.files")))
    }
}
