//! The directories that jobs run in, and the results that they leave there.
//!
//! Making and removing a job's run directory costs about as much as starting a process, so one that its job has left
//! untouched goes to the next. One with untouched inputs waits a little for the same job's next task.

mod gather_results;
mod inputs_and_results;
mod outside_files;
mod recovery_file;
mod root_dir;
mod run_dir;
mod short_tmp_path;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use self::inputs_and_results::InputsKey;
pub(super) use self::inputs_and_results::KeptResults;
pub(super) use self::recovery_file::{recorded_run_dir, salvage};
pub use self::root_dir::jobs_dir;
use self::root_dir::{create_root, existing_root, is_ours};
pub(crate) use self::root_dir::{discard, tidy};
use self::run_dir::JobFileSettings;
pub(super) use self::run_dir::RunDir;
use self::short_tmp_path::{ShortTmpPath, TMPDIR_BYTES};
use super::lock;
use crate::{Account, KeeperDirs, Launch};

const MAX_SPARE_DIRS: usize = 256;
/// Inputs can be large, and a sandbox holds on to mounts, so a spare directory keeps them for at most twice this.
const SPARE_EXPIRY: Duration = Duration::from_secs(3);
/// A spare directory's short path is checked only if it has been free for this long, which saves busy sites the cost.
const SHORT_PATH_RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Makes run directories, and keeps the unchanged ones for later runs.
pub(super) struct RunDirPool {
    dirs: KeeperDirs,
    /// The root is made for the first job. The lock on the open directory keeps `systemd-tmpfiles` away.
    root: Mutex<Option<(PathBuf, File)>>,
    /// This is made for the first job whose `TMPDIR` would be too long without it.
    short_tmp_path: Mutex<Option<Arc<ShortTmpPath>>>,
    spare: Arc<SpareRunDirs>,
    expiry: Once,
}

/// Each run directory, and since when it has been free.
type SpareRunDirs = Mutex<Vec<(RunDir, Instant)>>;

impl RunDirPool {
    pub fn new(dirs: KeeperDirs) -> Self {
        Self {
            dirs,
            root: Mutex::default(),
            short_tmp_path: Mutex::default(),
            spare: Arc::default(),
            expiry: Once::new(),
        }
    }

    pub fn take(&self, account: Option<&Account>, launch: &Launch) -> io::Result<RunDir> {
        let owner = account.map(|account| (account.uid, account.gid));
        let confined = launch.confinement.is_some();
        let mut spare = lock(&self.spare);
        let holding = |staged| {
            spare.iter().rposition(|(run_dir, _)| {
                (run_dir.owner, run_dir.confined, run_dir.staged.as_ref().map(|&(id, _)| id))
                    == (owner, confined, staged)
                    && run_dir.sandbox.as_ref().is_none_or(|sandbox| sandbox.has_submitter_of(launch))
            })
        };
        let found = holding(InputsKey::of(launch)).or_else(|| holding(None));
        let reused = found.map(|position| spare.swap_remove(position));
        drop(spare);
        let is_sound = |run_dir: &RunDir, since: Instant| {
            run_dir.alias.exists()
                && (since.elapsed() < SHORT_PATH_RECHECK_INTERVAL
                    || run_dir.short_tmp_path.as_ref().is_none_or(|it| it.is_intact()))
        };
        let mut run_dir = match reused {
            Some((run_dir, since)) if is_sound(&run_dir, since) => run_dir,
            unsound => {
                if let Some((run_dir, _)) = unsound {
                    run_dir.remove();
                }
                let root = self.root()?;
                RunDir::create(&root, self.short_tmp_path(&root), owner, confined)?
            }
        };
        run_dir.file_settings = JobFileSettings::of(&launch.spec);
        run_dir
            .recovery_file
            .take_if(|recovery_file| !recovery_file.suits(&launch.spec, &run_dir.file_settings));
        Ok(run_dir)
    }

    /// Keeps a directory for a later run. If it cannot be used again, it is returned for the caller to remove.
    pub fn give_back(&self, run_dir: RunDir) -> Option<RunDir> {
        if run_dir.reusable && run_dir.is_as_new() {
            let mut spare = lock(&self.spare);
            if spare.len() < MAX_SPARE_DIRS {
                self.expiry.call_once(|| {
                    let spare = Arc::downgrade(&self.spare);
                    let _ = std::thread::Builder::new().spawn(move || expire(&spare));
                });
                spare.push((run_dir, Instant::now()));
                return None;
            }
        }
        Some(run_dir)
    }

    pub fn remove_spares(&self) {
        for (run_dir, _) in std::mem::take(&mut *lock(&self.spare)) {
            run_dir.remove();
        }
    }

    fn short_tmp_path(&self, root: &Path) -> Option<Arc<ShortTmpPath>> {
        if root.join("0".repeat(run_dir::NAME_BYTES)).join(run_dir::TMP).as_os_str().len() <= TMPDIR_BYTES {
            return None;
        }
        let mut short_tmp_path = lock(&self.short_tmp_path);
        if !short_tmp_path.as_ref().is_some_and(|short_tmp_path| short_tmp_path.is_intact()) {
            *short_tmp_path = ShortTmpPath::create(root).map(Arc::new);
        }
        short_tmp_path.clone()
    }

    fn root(&self) -> io::Result<PathBuf> {
        let mut root = lock(&self.root);
        if let Some((path, _)) = root.as_ref().filter(|(path, _)| is_ours(path)) {
            return Ok(path.clone());
        }
        let path = existing_root(&self.dirs).map_or_else(|| create_root(&self.dirs), Ok)?;
        let dir = File::open(&path)?;
        let _ = dir.try_lock_shared();
        Ok(root.insert((path, dir)).0.clone())
    }
}

/// Removes the spare directories whose inputs no task has come for. Other idle ones lose their sandbox and recovery
/// file.
fn expire(spare: &Weak<SpareRunDirs>) {
    loop {
        std::thread::sleep(SPARE_EXPIRY);
        let Some(spare) = spare.upgrade() else { return };
        let old: Vec<_> = lock(&spare)
            .extract_if(.., |(run_dir, since)| run_dir.holds_resources() && since.elapsed() >= SPARE_EXPIRY)
            .collect();
        for (mut run_dir, since) in old {
            run_dir.recovery_file = None;
            run_dir.sandbox = None;
            if run_dir.staged.is_some() { run_dir.remove() } else { lock(&spare).push((run_dir, since)) }
        }
    }
}
