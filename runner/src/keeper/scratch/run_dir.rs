//! The directory that one run has to itself, and whether the run has left it as new.
//!
//! ```text
//! RUN_DIR/
//!     parent/             the job's `..`, where its script lies
//!         gridlb-work/    where it starts
//!     home/
//!     tmp/
//!     gridlb-sandbox/     the private files of a guest's sandbox, such as its `/tmp`
//! ```

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use common::{JobSpec, Program};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, openat, unlinkat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::inputs_and_results::InputsKey;
use super::recovery_file::RecoveryFile;
use super::root_dir::make_dir;
use super::short_tmp_path::ShortTmpPath;
use crate::sandbox::ReusableSandbox;
use files::{StagedInputs, tree};

pub(super) const PARENT: &str = "parent";
/// The working directory's name is not one that a script has, or that a job would write in its `..`.
pub(super) const WORK: &str = "gridlb-work";
pub(super) const HOME: &str = "home";
pub(super) const TMP: &str = "tmp";
pub(super) const SANDBOX: &str = "gridlb-sandbox";
/// All that a run directory holds at its top, unless its job has written there.
pub(super) const TOP_NAMES: [&str; 4] = [PARENT, HOME, TMP, SANDBOX];
/// A run directory's name is this many hexadecimal digits.
pub(super) const NAME_BYTES: usize = 10;
const USUAL_UMASK: u16 = 0o022;

/// Group ids that systemd and the container tools leave unused.
const PRIVATE_GIDS: std::ops::Range<u32> = 0x7000_0000..0x7ffe_0000;

/// The directory that holds one run's working directory, `HOME` and `TMPDIR`. A later run may reuse it.
pub struct RunDir {
    pub(super) path: PathBuf,
    /// The same directory, by the path that `TMPDIR` begins with.
    pub(super) alias: PathBuf,
    pub(super) short_tmp_path: Option<Arc<ShortTmpPath>>,
    pub(super) owner: Option<(u32, u32)>,
    pub(super) confined: bool,
    /// Guests of a root agent share an account. Only the one with this extra group can enter the run directory.
    pub private_gid: Option<u32>,
    pub reusable: bool,
    /// Whether it has been seen to hold nothing but its inputs since its last run.
    pub(super) is_clean: bool,
    pub(super) file_settings: JobFileSettings,
    /// The files that take a Slurm script's output, which come home whatever its patterns.
    pub(super) logs: Vec<PathBuf>,
    /// The inputs in its working directory.
    pub(super) staged: Option<(InputsKey, StagedInputs)>,
    pub(super) recovery_file: Option<RecoveryFile>,
    /// The sandbox of its last guest.
    pub sandbox: Option<ReusableSandbox>,
}

/// What must be known of a run directory's job in order to gather its files.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct JobFileSettings {
    script: Option<String>,
    umask: Option<u16>,
}

impl JobFileSettings {
    pub fn of(spec: &JobSpec) -> Self {
        let script = match &spec.program {
            Program::Script { name, .. } => Some(name.clone()),
            Program::Path(_) => None,
        };
        Self { script, umask: spec.process.umask }
    }

    /// For the folders that are made on the job's behalf.
    pub fn folder_mode(&self) -> u32 {
        0o777 & !u32::from(self.umask.unwrap_or(USUAL_UMASK)) | 0o700
    }
}

/// What a job has left in a directory, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum DirContents {
    Untouched,
    /// It holds nothing of the job's, but is gone or has another mode.
    Changed,
    Files,
}

/// Where in its run directory a job has left anything.
pub(super) struct RunDirSurvey {
    /// The state of the working directory itself, whatever it holds.
    pub work: DirContents,
    /// A working directory with inputs never counts as empty.
    pub is_work_empty: bool,
    /// What the job has left in its `HOME`, and in the folders above its working directory.
    pub elsewhere: DirContents,
}

impl RunDirSurvey {
    fn without_work(elsewhere: DirContents) -> Self {
        Self { work: DirContents::Changed, is_work_empty: true, elsewhere }
    }
}

impl RunDir {
    pub(super) fn at(path: PathBuf, owner: Option<(u32, u32)>) -> Self {
        Self {
            alias: path.clone(),
            path,
            short_tmp_path: None,
            owner,
            confined: false,
            private_gid: None,
            reusable: true,
            is_clean: true,
            file_settings: JobFileSettings::default(),
            logs: Vec::new(),
            staged: None,
            recovery_file: None,
            sandbox: None,
        }
    }

    pub(super) fn create(
        root: &Path,
        short_tmp_path: Option<Arc<ShortTmpPath>>,
        owner: Option<(u32, u32)>,
        confined: bool,
    ) -> io::Result<Self> {
        let random = Uuid::new_v4().as_u128() as u64;
        let name = format!("{:0NAME_BYTES$x}", random >> 24);
        let path = root.join(&name);
        make_dir(&path, if owner.is_some() { 0o711 } else { 0o700 })?;
        let private_gid = PRIVATE_GIDS.start + random as u32 % PRIVATE_GIDS.len() as u32;
        // A user namespace may lack such an id.
        let has_private_gid = confined && owner.is_some() && chown(&path, None, Some(private_gid)).is_ok();
        if has_private_gid {
            fs::set_permissions(&path, Permissions::from_mode(0o710))?;
        }
        let alias = short_tmp_path
            .as_ref()
            .map_or_else(|| path.clone(), |short_tmp_path| short_tmp_path.path().join(name));
        let run_dir = Self {
            alias,
            short_tmp_path,
            confined,
            private_gid: has_private_gid.then_some(private_gid),
            ..Self::at(path, owner)
        };
        match run_dir.make_subdirs() {
            Ok(()) => Ok(run_dir),
            Err(error) => {
                run_dir.remove();
                Err(error)
            }
        }
    }

    /// The parent is handed over last, since its owner could then swap what it holds for a link.
    fn make_subdirs(&self) -> io::Result<()> {
        let parent = self.path.join(PARENT);
        make_dir(&parent, 0o700)?;
        for dir in [self.work(), self.home(), self.path.join(TMP)] {
            self.make(&dir)?;
        }
        self.give(&parent)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn work(&self) -> PathBuf {
        self.path.join(PARENT).join(WORK)
    }

    pub fn home(&self) -> PathBuf {
        self.path.join(HOME)
    }

    pub fn tmp(&self) -> PathBuf {
        self.alias.join(TMP)
    }

    pub fn sandbox_dir(&self) -> PathBuf {
        self.path.join(SANDBOX)
    }

    pub fn write_script(&self, name: &str, text: &str) -> io::Result<PathBuf> {
        let path = self.path.join(PARENT).join(name);
        let mut file = File::options().write(true).create_new(true).mode(0o700).open(&path)?;
        file.write_all(text.as_bytes())?;
        if let Some((uid, gid)) = self.owner {
            std::os::unix::fs::fchown(&file, Some(uid), Some(gid))?;
        }
        Ok(path)
    }

    pub fn remove(self) {
        drop((self.recovery_file, self.sandbox));
        // What resists is tried again when the keeper ends.
        let _ = tree::remove(&self.path);
    }

    pub(super) fn holds_resources(&self) -> bool {
        self.staged.is_some() || self.recovery_file.is_some() || self.sandbox.is_some()
    }

    /// Whether the next run would find nothing of the last.
    pub(super) fn is_as_new(&self) -> bool {
        self.is_clean
            && self.sandbox.as_ref().is_none_or(ReusableSandbox::is_as_new)
            && matches!(inspect(CWD, &self.path.join(TMP), Some(&[])), Ok((_, DirContents::Untouched)))
    }

    /// Removes the script, and sees where the job has left anything.
    pub(super) fn survey(&self) -> io::Result<RunDirSurvey> {
        let mut elsewhere = DirContents::Untouched;
        // Under the keeper's own account, the job can write to the run directory itself.
        if self.owner.is_none() {
            elsewhere = inspect(CWD, &self.path, Some(&TOP_NAMES))?.1;
        }
        elsewhere = elsewhere.max(inspect(CWD, &self.home(), Some(&[]))?.1);
        let (parent, found) = inspect(CWD, &self.path.join(PARENT), None)?;
        let Some(parent) = parent else {
            return Ok(RunDirSurvey::without_work(elsewhere.max(found)));
        };
        if let Some(script) = &self.file_settings.script {
            // Whatever resists is among the files that the job has left.
            let _ = unlinkat(&parent, script.as_str(), AtFlags::empty());
        }
        elsewhere = elsewhere.max(found).max(contents(&parent, &[WORK])?);
        let (dir, work) = inspect(&parent, WORK.as_ref(), None)?;
        let Some(dir) = dir else { return Ok(RunDirSurvey::without_work(elsewhere.max(work))) };
        let is_work_empty = self.staged.is_none() && tree::names(&dir)?.is_empty();
        Ok(RunDirSurvey { work, is_work_empty, elsewhere })
    }

    pub(super) fn make(&self, dir: &Path) -> io::Result<()> {
        make_dir(dir, 0o700)?;
        self.give(dir)
    }

    fn give(&self, dir: &Path) -> io::Result<()> {
        self.owner.map_or(Ok(()), |(uid, gid)| chown(dir, Some(uid), Some(gid)))
    }
}

/// Opens one of a run directory's directories, if it is still there. Given the names that it `should_hold`, also lists
/// it.
fn inspect(
    at: impl AsFd,
    path: &Path,
    should_hold: Option<&[&str]>,
) -> io::Result<(Option<File>, DirContents)> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let plain = match openat(&at, path, flags, Mode::empty()) {
        Ok(dir) => Some(File::from(dir)),
        Err(Errno::NOENT) => return Ok((None, DirContents::Changed)),
        // The job has put a file or a link in its place.
        Err(Errno::NOTDIR | Errno::LOOP) => return Ok((None, DirContents::Files)),
        Err(Errno::ACCESS) => None,
        Err(error) => return Err(error.into()),
    };
    let (dir, mut found) = match plain {
        Some(dir) if dir.metadata()?.mode() & 0o7777 == 0o700 => (dir, DirContents::Untouched),
        _ => (tree::open_dir(at, path)?, DirContents::Changed),
    };
    if let Some(own) = should_hold {
        found = found.max(contents(&dir, own)?);
    }
    Ok((Some(dir), found))
}

fn contents(dir: &File, own: &[&str]) -> io::Result<DirContents> {
    let is_own = |name: &OsStr| own.iter().any(|own| name == *own);
    Ok(if tree::names(dir)?.iter().all(|name| is_own(name)) {
        DirContents::Untouched
    } else {
        DirContents::Files
    })
}
