//! Names the files and directories that keepers have in a site's state directory.
//!
//! Keeper 0 has the `keeper` directory itself. An upgrade that finds it busy starts keeper 1 in `keeper/1`, and so
//! on. Each deletes whatever it does not know in its own spool and scratch directory, so they share neither.

mod disk_reserve;

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use common::{Channel, RunId};

use self::disk_reserve::DiskReserve;
use crate::keeper::lock;
use crate::{LayoutError, layout_version};
use files::disk;

/// One keeper's directory inside a site's state directory, which only the agent's account may enter.
#[derive(Clone, Debug)]
pub struct KeeperDirs {
    state: Arc<Path>,
    keeper: Arc<Path>,
    handle: Arc<File>,
    number: u32,
    /// This is `None` in an agent that has yet to meet its keepers.
    locations: Arc<Mutex<Option<RunLocations>>>,
    reserve: Arc<DiskReserve>,
}

/// Which keeper has the files of each run.
#[derive(Debug)]
struct RunLocations {
    current: u32,
    older: HashMap<RunId, u32>,
}

impl KeeperDirs {
    /// Refuses a directory that a newer release has used, and leaves it untouched.
    pub fn new(state_dir: &Path) -> Result<Self, LayoutError> {
        let is_marked = layout_version::check(state_dir)?;
        let dirs = Self::of_any_version(state_dir)?;
        if !is_marked {
            layout_version::mark(state_dir)?;
        }
        Ok(Self { locations: Arc::default(), ..dirs })
    }

    /// Skips the check of the version, for a batch job that may have waited in Slurm's queue while its agent was
    /// upgraded.
    pub(crate) fn of_any_version(state_dir: &Path) -> io::Result<Self> {
        Self::open(state_dir, 0)
    }

    /// The directories of the keeper with this number, which are made if need be.
    pub(crate) fn of_keeper(&self, number: u32) -> io::Result<Self> {
        Self::open(&self.state, number)
    }

    fn open(state_dir: &Path, number: u32) -> io::Result<Self> {
        let spool = keeper_dir(state_dir, number).join("spool");
        let is_new = number > 0 && !spool.exists();
        DirBuilder::new().recursive(true).mode(0o700).create(spool)?;
        if is_new {
            // A power cut must not take away a journal that has been synced.
            File::open(keeper_dir(state_dir, 0))?.sync_all()?;
        }
        let state = state_dir.canonicalize()?;
        let keeper = keeper_dir(&state, number);
        fs::set_permissions(&keeper, Permissions::from_mode(0o700))?;
        Ok(Self {
            handle: Arc::new(File::open(&keeper)?),
            keeper: keeper.into(),
            number,
            locations: Arc::new(Mutex::new(Some(RunLocations { current: number, older: HashMap::new() }))),
            reserve: Arc::new(DiskReserve::new(&state)),
            state: state.into(),
        })
    }

    /// The numbers of the keepers that have a directory, in order.
    pub(crate) fn keepers(&self) -> io::Result<Vec<u32>> {
        let mut numbers = vec![0];
        for entry in keeper_dir(&self.state, 0).read_dir()? {
            numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u32>().ok()));
        }
        numbers.sort_unstable();
        numbers.dedup();
        Ok(numbers)
    }

    /// From now on, the files of all runs but the `older` ones are with the `current` keeper.
    pub(crate) fn locate_runs(&self, current: u32, older: HashMap<RunId, u32>) {
        *lock(&self.locations) = Some(RunLocations { current, older });
    }

    /// The directory of the keeper that has this run.
    fn keeper_of(&self, run: RunId) -> PathBuf {
        if let Some(RunLocations { current, older }) = &*lock(&self.locations) {
            return keeper_dir(&self.state, *older.get(&run).unwrap_or(current));
        }
        // An origin may ask for an ended run's files before any keeper has answered.
        let has_files = |keeper: &PathBuf| {
            let output = [Channel::Stdout, Channel::Stderr].map(|channel| output_in(keeper, run, channel));
            output.iter().chain(&results_in(keeper, run)).any(|path| path.exists())
        };
        let others = self.keepers().unwrap_or_default().into_iter().skip(1);
        let found = others.map(|number| keeper_dir(&self.state, number)).find(has_files);
        found.unwrap_or_else(|| self.keeper.to_path_buf())
    }

    /// The file that takes a run's output. It grows while the run prints, and is absent if it has printed nothing.
    pub fn output(&self, run: RunId, channel: Channel) -> PathBuf {
        output_in(&self.keeper_of(run), run, channel)
    }

    /// Whether no job may be taken or started. Under a quota, that shows only once the reserve has been drawn on.
    pub fn is_short_of_room(&self) -> bool {
        rustix::fs::fstatvfs(&self.handle).is_ok_and(|found| disk::lacks_room(&found, 0))
            || !self.reserve.replenish()
    }

    /// Frees a piece of the site's reserve, for a write that has failed. Returns whether there was one left.
    pub fn draw_on_reserve(&self) -> bool {
        self.reserve.release()
    }

    /// If the disk is full, frees some of the site's reserve, so that what an ended run has left can be kept.
    pub(crate) fn make_room_for_results(&self) {
        if self.is_short_of_room() {
            self.reserve.release_spare();
        }
    }

    /// If the disk is full, frees enough of the site's reserve for a start or a prune.
    pub fn make_room(state_dir: &Path) {
        DiskReserve::new(state_dir).make_room();
    }

    pub(crate) fn state(&self) -> &Path {
        &self.state
    }

    /// Tells this keeper from the site's others, and from its twin in a copy of the state directory. The standard
    /// hasher would not do: it may change with an upgrade.
    pub(crate) fn fingerprint(&self) -> String {
        let path = if self.number == 0 { &self.state } else { &self.keeper };
        let path = path.as_os_str().as_encoded_bytes();
        format!(
            "{:08x}",
            path.iter().fold(0u32, |hash, &byte| hash.wrapping_mul(131).wrapping_add(byte.into()))
        )
    }

    /// The path of the keeper's socket. It goes through a descriptor, because a socket's address holds only 108 bytes.
    pub(crate) fn socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/socket", self.handle.as_raw_fd()).into()
    }

    /// The directory of the Slurm backend, which exists only at a site that submits to Slurm.
    pub(crate) fn slurm(&self) -> PathBuf {
        self.state.join("slurm")
    }

    pub(crate) fn lock(&self) -> PathBuf {
        self.keeper.join("lock")
    }

    pub(crate) fn journal(&self) -> PathBuf {
        self.keeper.join("journal")
    }

    /// The journals of all the site's keepers.
    pub(crate) fn journals(&self) -> Vec<PathBuf> {
        self.in_each_keeper("journal")
    }

    pub(crate) fn spool(&self) -> PathBuf {
        self.keeper.join("spool")
    }

    /// The file that says which run directory a live run works in.
    pub(crate) fn recovery_file(&self, run: RunId) -> PathBuf {
        self.spool().join(format!("{run}.claim"))
    }

    /// The directory that holds the run directories. Under a root agent it is a link to one that other accounts can
    /// reach.
    pub(crate) fn scratch(&self) -> PathBuf {
        self.keeper.join("scratch")
    }

    /// The scratch directories of all the site's keepers.
    pub(crate) fn scratches(&self) -> Vec<PathBuf> {
        self.in_each_keeper("scratch")
    }

    fn in_each_keeper(&self, name: &str) -> Vec<PathBuf> {
        let numbers = self.keepers().unwrap_or_else(|_| vec![self.number]);
        numbers.into_iter().map(|number| keeper_dir(&self.state, number).join(name)).collect()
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
        results_in(&self.keeper_of(run), run)
    }
}

/// The path is the site's state directory, which is what the `files` crate asks for.
impl AsRef<Path> for KeeperDirs {
    fn as_ref(&self) -> &Path {
        &self.state
    }
}

fn keeper_dir(state_dir: &Path, number: u32) -> PathBuf {
    if number == 0 { state_dir.join("keeper") } else { state_dir.join(format!("keeper/{number}")) }
}

fn output_in(keeper: &Path, run: RunId, channel: Channel) -> PathBuf {
    keeper.join(format!("spool/{run}.{channel}"))
}

fn results_in(keeper: &Path, run: RunId) -> [PathBuf; 2] {
    ["spool", "scratch/kept"].map(|dir| keeper.join(format!("{dir}/{run}.files")))
}
