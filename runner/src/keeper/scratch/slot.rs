//! One job's directories, and whether it has left them as new.
//!
//! ```text
//! SLOT/
//!     parent/             the job's `..`, where its script lies
//!         gridlb-work/    where it starts
//!     home/
//!     tmp/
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

use super::claim::Claim;
use super::files::StockId;
use super::root::make_dir;
use super::shortcut::Shortcut;
use crate::files::{Stock, tree};
use crate::sandbox::Cell;

pub(super) const PARENT: &str = "parent";
/// Not a name that a script has, or that a job would write in its `..`.
pub(super) const WORK: &str = "gridlb-work";
pub(super) const HOME: &str = "home";
pub(super) const TMP: &str = "tmp";
/// A slot's name is this many hexadecimal digits.
pub(super) const NAME_BYTES: usize = 10;
const USUAL_UMASK: u16 = 0o022;

/// Group ids that systemd and the container tools leave unused.
const KEYS: std::ops::Range<u32> = 0x7000_0000..0x7ffe_0000;

pub struct Slot {
    pub(super) path: PathBuf,
    /// The same directory, by the path that `TMPDIR` begins with.
    pub(super) alias: PathBuf,
    pub(super) shortcut: Option<Arc<Shortcut>>,
    pub(super) owner: Option<(u32, u32)>,
    pub(super) confined: bool,
    /// Guests of a root agent share an account. Only the one with this extra group can enter the slot.
    pub key: Option<u32>,
    pub reusable: bool,
    /// Whether it has been seen to hold nothing but its inputs since its last run.
    pub(super) is_clean: bool,
    pub(super) tenant: Tenant,
    /// The files that take a Slurm script's output, which come home whatever its patterns.
    pub(super) logs: Vec<PathBuf>,
    /// The inputs in its working directory.
    pub(super) stock: Option<(StockId, Stock)>,
    pub(super) claim: Option<Claim>,
    /// The sandbox of its last guest.
    pub cell: Option<Cell>,
}

/// What must be known of a slot's job in order to gather its files.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Tenant {
    script: Option<String>,
    umask: Option<u16>,
}

impl Tenant {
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
pub(super) enum Found {
    Untouched,
    /// It holds nothing of the job's, but is gone or has another mode.
    Changed,
    Files,
}

pub(super) struct Survey {
    /// For the working directory itself, whatever it holds.
    pub work: Found,
    /// One with inputs is taken not to be.
    pub is_work_empty: bool,
    /// In its `HOME`, and in the folders above its working directory.
    pub elsewhere: Found,
}

impl Survey {
    fn without_work(elsewhere: Found) -> Self {
        Self { work: Found::Changed, is_work_empty: true, elsewhere }
    }
}

impl Slot {
    pub(super) fn at(path: PathBuf, owner: Option<(u32, u32)>) -> Self {
        Self {
            alias: path.clone(),
            path,
            shortcut: None,
            owner,
            confined: false,
            key: None,
            reusable: true,
            is_clean: true,
            tenant: Tenant::default(),
            logs: Vec::new(),
            stock: None,
            claim: None,
            cell: None,
        }
    }

    pub(super) fn create(
        root: &Path,
        shortcut: Option<Arc<Shortcut>>,
        owner: Option<(u32, u32)>,
        confined: bool,
    ) -> io::Result<Self> {
        let random = Uuid::new_v4().as_u128() as u64;
        let name = format!("{:0NAME_BYTES$x}", random >> 24);
        let path = root.join(&name);
        make_dir(&path, if owner.is_some() { 0o711 } else { 0o700 })?;
        let key = KEYS.start + random as u32 % KEYS.len() as u32;
        // A user namespace may lack such an id.
        let walled = confined && owner.is_some() && chown(&path, None, Some(key)).is_ok();
        if walled {
            fs::set_permissions(&path, Permissions::from_mode(0o710))?;
        }
        let alias = shortcut.as_ref().map_or_else(|| path.clone(), |shortcut| shortcut.path().join(name));
        let slot = Self { alias, shortcut, confined, key: walled.then_some(key), ..Self::at(path, owner) };
        match slot.furnish() {
            Ok(()) => Ok(slot),
            Err(error) => {
                slot.remove();
                Err(error)
            }
        }
    }

    /// The parent is handed over last, since its owner could then swap what it holds for a link.
    fn furnish(&self) -> io::Result<()> {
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

    pub fn write_script(&self, name: &str, text: &str) -> io::Result<PathBuf> {
        let path = self.path.join(PARENT).join(name);
        let mut file = File::options().write(true).create_new(true).mode(0o700).open(&path)?;
        file.write_all(text.as_bytes())?;
        self.owner.map_or(Ok(()), |(uid, gid)| std::os::unix::fs::fchown(&file, Some(uid), Some(gid)))?;
        Ok(path)
    }

    pub fn remove(self) {
        drop((self.claim, self.cell));
        // What resists is tried again when the keeper ends.
        let _ = tree::remove(&self.path);
    }

    pub(super) fn is_laden(&self) -> bool {
        self.stock.is_some() || self.claim.is_some() || self.cell.is_some()
    }

    /// Whether the next run would find nothing of the last.
    pub(super) fn is_as_new(&self) -> bool {
        self.is_clean && matches!(inspect(CWD, &self.path.join(TMP), Some(&[])), Ok((_, Found::Untouched)))
    }

    /// Removes the script, and sees where the job has left anything.
    pub(super) fn survey(&self) -> io::Result<Survey> {
        let mut elsewhere = Found::Untouched;
        // Under the keeper's own account, the job can write to the slot itself.
        if self.owner.is_none() {
            elsewhere = inspect(CWD, &self.path, Some(&[PARENT, HOME, TMP]))?.1;
        }
        elsewhere = elsewhere.max(inspect(CWD, &self.home(), Some(&[]))?.1);
        let (parent, found) = inspect(CWD, &self.path.join(PARENT), None)?;
        let Some(parent) = parent else {
            return Ok(Survey::without_work(elsewhere.max(found)));
        };
        if let Some(script) = &self.tenant.script {
            // Whatever resists is among the files that the job has left.
            let _ = unlinkat(&parent, script.as_str(), AtFlags::empty());
        }
        elsewhere = elsewhere.max(found).max(contents(&parent, &[WORK])?);
        let (dir, work) = inspect(&parent, WORK.as_ref(), None)?;
        let Some(dir) = dir else { return Ok(Survey::without_work(elsewhere.max(work))) };
        let is_work_empty = self.stock.is_none() && tree::names(&dir)?.is_empty();
        Ok(Survey { work, is_work_empty, elsewhere })
    }

    pub(super) fn make(&self, dir: &Path) -> io::Result<()> {
        make_dir(dir, 0o700)?;
        self.give(dir)
    }

    fn give(&self, dir: &Path) -> io::Result<()> {
        self.owner.map_or(Ok(()), |(uid, gid)| chown(dir, Some(uid), Some(gid)))
    }
}

/// Opens one of a slot's directories, if it is still there. Given the names that it `should_hold`, also lists it.
fn inspect(at: impl AsFd, path: &Path, should_hold: Option<&[&str]>) -> io::Result<(Option<File>, Found)> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let plain = match openat(&at, path, flags, Mode::empty()) {
        Ok(dir) => Some(File::from(dir)),
        Err(Errno::NOENT) => return Ok((None, Found::Changed)),
        // The job has put a file or a link in its place.
        Err(Errno::NOTDIR | Errno::LOOP) => return Ok((None, Found::Files)),
        Err(Errno::ACCESS) => None,
        Err(error) => return Err(error.into()),
    };
    let (dir, mut found) = match plain {
        Some(dir) if dir.metadata()?.mode() & 0o7777 == 0o700 => (dir, Found::Untouched),
        _ => (tree::open_dir(at, path)?, Found::Changed),
    };
    if let Some(own) = should_hold {
        found = found.max(contents(&dir, own)?);
    }
    Ok((Some(dir), found))
}

fn contents(dir: &File, own: &[&str]) -> io::Result<Found> {
    let is_own = |name: &OsStr| own.iter().any(|own| name == *own);
    Ok(if tree::names(dir)?.iter().all(|name| is_own(name)) { Found::Untouched } else { Found::Files })
}
