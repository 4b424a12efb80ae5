//! The directories that jobs run in, and the results that they leave there.
//!
//! Making and removing a job's slot costs about as much as starting a process, so one that its job has left
//! untouched goes to the next. One with untouched inputs waits a little for the same job's next task.

mod claim;
mod files;
mod gather;
mod root;
mod shortcut;
mod slot;
mod strays;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

pub(super) use self::claim::salvage;
pub(super) use self::files::Kept;
use self::files::StockId;
pub use self::root::jobs_dir;
use self::root::{create_root, existing_root, is_ours};
pub(crate) use self::root::{discard, tidy};
use self::shortcut::{Shortcut, TMPDIR_BYTES};
pub(super) use self::slot::Slot;
use self::slot::Tenant;
use super::lock;
use crate::{Account, KeeperDirs, Launch};

const SPARE_SLOTS: usize = 256;
/// Inputs can be large, and a cell holds on to mounts: a spare slot has them for no more than twice this.
const SPARE_LIFE: Duration = Duration::from_secs(3);
/// A spare slot's shortcut is checked only if it has been free for this long, which spares busy sites the cost.
const SHORTCUT_TRUST: Duration = Duration::from_secs(1);

pub(super) struct Scratch {
    dirs: KeeperDirs,
    /// Made for the first job. The lock on the open directory keeps `systemd-tmpfiles` away.
    root: Mutex<Option<(PathBuf, File)>>,
    /// Made for the first job whose `TMPDIR` would be too long without it.
    shortcut: Mutex<Option<Arc<Shortcut>>>,
    spare: Arc<Spare>,
    expiry: Once,
}

/// Each slot, and since when it has been free.
type Spare = Mutex<Vec<(Slot, Instant)>>;

impl Scratch {
    pub fn new(dirs: KeeperDirs) -> Self {
        Self {
            dirs,
            root: Mutex::default(),
            shortcut: Mutex::default(),
            spare: Arc::default(),
            expiry: Once::new(),
        }
    }

    pub fn take(&self, account: Option<&Account>, launch: &Launch) -> io::Result<Slot> {
        let (owner, confined) =
            (account.map(|account| (account.uid, account.gid)), launch.confinement.is_some());
        let mut spare = lock(&self.spare);
        let holding = |stock| {
            spare.iter().rposition(|(slot, _)| {
                (slot.owner, slot.confined, slot.stock.as_ref().map(|&(id, _)| id))
                    == (owner, confined, stock)
            })
        };
        let found = holding(StockId::of(launch)).or_else(|| holding(None));
        let reused = found.map(|position| spare.swap_remove(position));
        drop(spare);
        let is_sound = |slot: &Slot, since: Instant| {
            slot.alias.exists()
                && (since.elapsed() < SHORTCUT_TRUST
                    || slot.shortcut.as_ref().is_none_or(|it| it.is_intact()))
        };
        let mut slot = match reused {
            Some((slot, since)) if is_sound(&slot, since) => slot,
            unsound => {
                if let Some((slot, _)) = unsound {
                    slot.remove();
                }
                let root = self.root()?;
                Slot::create(&root, self.shortcut(&root), owner, confined)?
            }
        };
        slot.tenant = Tenant::of(&launch.spec);
        slot.claim.take_if(|claim| !claim.suits(&launch.spec, &slot.tenant));
        Ok(slot)
    }

    /// Returns a slot that cannot be used again.
    pub fn give_back(&self, mut slot: Slot) -> Option<Slot> {
        if slot.reusable && slot.is_as_new() {
            slot.cell.take_if(|cell| !cell.is_as_new());
            let mut spare = lock(&self.spare);
            if spare.len() < SPARE_SLOTS {
                self.expiry.call_once(|| {
                    let spare = Arc::downgrade(&self.spare);
                    let _ = std::thread::Builder::new().spawn(move || expire(&spare));
                });
                spare.push((slot, Instant::now()));
                return None;
            }
        }
        Some(slot)
    }

    pub fn remove_spares(&self) {
        std::mem::take(&mut *lock(&self.spare)).into_iter().for_each(|(slot, _)| slot.remove());
    }

    fn shortcut(&self, root: &Path) -> Option<Arc<Shortcut>> {
        if root.join("0".repeat(slot::NAME_BYTES)).join(slot::TMP).as_os_str().len() <= TMPDIR_BYTES {
            return None;
        }
        let mut shortcut = lock(&self.shortcut);
        if !shortcut.as_ref().is_some_and(|shortcut| shortcut.is_intact()) {
            *shortcut = Shortcut::create(root).map(Arc::new);
        }
        shortcut.clone()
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

/// Removes the spare slots whose inputs no task has come for, and strips the other idle ones.
fn expire(spare: &Weak<Spare>) {
    loop {
        std::thread::sleep(SPARE_LIFE);
        let Some(spare) = spare.upgrade() else { return };
        let old: Vec<_> = lock(&spare)
            .extract_if(.., |(slot, since)| slot.is_laden() && since.elapsed() >= SPARE_LIFE)
            .collect();
        for (mut slot, since) in old {
            (slot.claim, slot.cell) = (None, None);
            if slot.stock.is_some() { slot.remove() } else { lock(&spare).push((slot, since)) }
        }
    }
}
