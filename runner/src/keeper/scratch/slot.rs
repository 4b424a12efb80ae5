//! One job's `work`, `home`, `tmp` and `script` directories, and whether it has left them as new.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use uuid::Uuid;

use super::claim::Claim;
use super::files::StockId;
use super::root::make_dir;
use crate::files::{Stock, tree};
use crate::sandbox::Cell;

/// Group ids that systemd and the container tools leave unused.
const KEYS: std::ops::Range<u32> = 0x7000_0000..0x7ffe_0000;

pub struct Slot {
    pub(super) path: PathBuf,
    pub(super) owner: Option<(u32, u32)>,
    pub(super) confined: bool,
    /// Guests of a root agent share an account. Only the one with this extra group can enter the slot.
    pub key: Option<u32>,
    pub reusable: bool,
    /// The inputs in `work`.
    pub(super) stock: Option<(StockId, Stock)>,
    pub(super) claim: Option<Claim>,
    /// The sandbox of its last guest.
    pub cell: Option<Cell>,
}

impl Slot {
    pub(super) fn at(path: PathBuf, owner: Option<(u32, u32)>) -> Self {
        Self { path, owner, confined: false, key: None, reusable: true, stock: None, claim: None, cell: None }
    }

    pub(super) fn create(root: &Path, owner: Option<(u32, u32)>, confined: bool) -> io::Result<Self> {
        // Short, because programs put sockets in TMPDIR.
        let random = Uuid::new_v4().as_u128() as u64;
        let path = root.join(format!("{:010x}", random >> 24));
        make_dir(&path, if owner.is_some() { 0o711 } else { 0o700 })?;
        let key = KEYS.start + random as u32 % KEYS.len() as u32;
        // A user namespace may lack such an id.
        let walled = confined && owner.is_some() && chown(&path, None, Some(key)).is_ok();
        if walled {
            fs::set_permissions(&path, Permissions::from_mode(0o710))?;
        }
        let slot = Self { confined, key: walled.then_some(key), ..Self::at(path, owner) };
        match [slot.work(), slot.home(), slot.tmp(), slot.scripts()].iter().try_for_each(|dir| slot.make(dir))
        {
            Ok(()) => Ok(slot),
            Err(error) => {
                slot.remove();
                Err(error)
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn work(&self) -> PathBuf {
        self.path.join("work")
    }

    pub fn home(&self) -> PathBuf {
        self.path.join("home")
    }

    pub fn tmp(&self) -> PathBuf {
        self.path.join("tmp")
    }

    fn scripts(&self) -> PathBuf {
        self.path.join("script")
    }

    pub fn write_script(&self, name: &str, text: &str) -> io::Result<PathBuf> {
        let path = self.scripts().join(name);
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

    /// Removes the script, and says whether the slot is then as new. `keep_files` has seen to `work`.
    pub(super) fn reset(&self) -> io::Result<bool> {
        let slot = open_plain(&self.path)?;
        // Under the keeper's own account, the job can write to the slot itself.
        if self.owner.is_none()
            && (slot.metadata()?.mode() & 0o7777 != 0o700 || tree::names(&slot)?.len() != 4)
        {
            return Ok(false);
        }
        let scripts = open_plain(&self.scripts())?;
        for name in tree::names(&scripts)? {
            rustix::fs::unlinkat(&scripts, name, rustix::fs::AtFlags::empty())?;
        }
        Ok(scripts.metadata()?.mode() & 0o7777 == 0o700
            && self.inspect(&self.home())? == Found::Untouched
            && self.inspect(&self.tmp())? == Found::Untouched)
    }

    pub(super) fn inspect(&self, path: &Path) -> io::Result<Found> {
        let (dir, intact) = match open_plain(path) {
            Ok(dir) => {
                let intact = dir.metadata()?.mode() & 0o7777 == 0o700;
                (dir, intact)
            }
            Err(_) => (tree::open_dir(CWD, path)?, false),
        };
        Ok(match (tree::names(&dir)?.is_empty(), intact) {
            (false, _) => Found::Files,
            (true, true) => Found::Untouched,
            (true, false) => Found::Changed,
        })
    }

    pub(super) fn make(&self, dir: &Path) -> io::Result<()> {
        make_dir(dir, 0o700)?;
        self.owner.map_or(Ok(()), |(uid, gid)| chown(dir, Some(uid), Some(gid)))
    }
}

#[derive(PartialEq)]
pub(super) enum Found {
    Untouched,
    Changed,
    Files,
}

fn open_plain(dir: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(dir)
}
