//! The directories that jobs run in, and the results that they leave there.
//!
//! Making and removing a job's slot costs about as much as starting a process, so one that its job has left
//! untouched goes to the next. One with untouched inputs waits a little for the same job's next task.

mod claim;
mod files;
mod root;
mod slot;

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

pub(super) use self::claim::salvage;
pub(super) use self::files::Kept;
use self::files::StockId;
pub use self::root::jobs_dir;
use self::root::{create_root, existing_root, is_ours};
pub(crate) use self::root::{discard, tidy};
pub(super) use self::slot::Slot;
use super::lock;
use crate::{Account, Dirs, Launch};

const SPARE_SLOTS: usize = 256;
/// Inputs can be large, and a cell holds on to mounts: a spare slot has them for no more than twice this.
const SPARE_LIFE: Duration = Duration::from_secs(3);

pub(super) struct Scratch {
    dirs: Dirs,
    /// Made for the first job. The lock on the open directory keeps `systemd-tmpfiles` away.
    root: Mutex<Option<(PathBuf, File)>>,
    spare: Arc<Spare>,
    expiry: Once,
}

/// Each slot, and since when it has been free.
type Spare = Mutex<Vec<(Slot, Instant)>>;

impl Scratch {
    pub fn new(dirs: Dirs) -> Self {
        Self { dirs, root: Mutex::default(), spare: Arc::default(), expiry: Once::new() }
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
        let reused = found.map(|position| spare.swap_remove(position).0);
        drop(spare);
        match reused.filter(|slot| slot.path.exists()) {
            Some(mut slot) => {
                slot.claim.take_if(|claim| !claim.suits(&launch.spec));
                Ok(slot)
            }
            None => Slot::create(&self.root()?, owner, confined),
        }
    }

    /// Returns a slot that cannot be used again.
    pub fn give_back(&self, mut slot: Slot) -> Option<Slot> {
        if slot.reusable && slot.reset().unwrap_or(false) {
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
