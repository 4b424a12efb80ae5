//! The directories that jobs run in, and the results that they leave there.
//!
//! A slot holds one job's `work`, `home`, `tmp` and `script` directories. Making and removing them costs
//! about as much as starting a process, so a slot that its job has left untouched goes to the next.
//! One with untouched inputs waits a little for the same job's next task.

mod claim;
mod files;

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use common::{Channel, RunId};
use rustix::fs::CWD;
use rustix::process::geteuid;
use uuid::Uuid;

use self::claim::Claim;
pub(super) use self::claim::salvage;
pub(super) use self::files::Kept;
use self::files::StockId;
use super::lock;
use crate::files::{Stock, tree};
use crate::sandbox::Cell;
use crate::{Account, Dirs, Launch};

/// Where a root keeper puts its scratch directory, since other accounts cannot enter the state directory.
/// The first outlives a reboot, and the last exists even in an empty container.
const PUBLIC: [&str; 4] = ["/var/tmp", "/tmp", "/dev/shm", "/"];
const PREFIX: &str = "gridlb-jobs-";
const SPARE_SLOTS: usize = 256;
/// Inputs can be large, and a cell holds on to mounts: a spare slot has them for no more than twice this.
const SPARE_LIFE: Duration = Duration::from_secs(3);
/// Group ids that systemd and the container tools leave unused.
const KEYS: std::ops::Range<u32> = 0x7000_0000..0x7ffe_0000;

pub(super) struct Scratch {
    dirs: Dirs,
    /// Made for the first job. The lock on the open directory keeps `systemd-tmpfiles` away.
    root: Mutex<Option<(PathBuf, File)>>,
    spare: Arc<Spare>,
    expiry: Once,
}

/// Each slot, and since when it has been free.
type Spare = Mutex<Vec<(Slot, Instant)>>;

pub(super) struct Slot {
    path: PathBuf,
    owner: Option<(u32, u32)>,
    confined: bool,
    /// Guests of a root agent share an account. Only the one with this extra group can enter the slot.
    pub key: Option<u32>,
    pub reusable: bool,
    /// The inputs in `work`.
    stock: Option<(StockId, Stock)>,
    claim: Option<Claim>,
    /// The sandbox of its last guest.
    pub cell: Option<Cell>,
}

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

impl Slot {
    fn at(path: PathBuf, owner: Option<(u32, u32)>) -> Self {
        Self { path, owner, confined: false, key: None, reusable: true, stock: None, claim: None, cell: None }
    }

    fn create(root: &Path, owner: Option<(u32, u32)>, confined: bool) -> io::Result<Self> {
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

    fn is_laden(&self) -> bool {
        self.stock.is_some() || self.claim.is_some() || self.cell.is_some()
    }

    /// Removes the script, and says whether the slot is then as new. `keep_files` has seen to `work`.
    fn reset(&self) -> io::Result<bool> {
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

    fn inspect(&self, path: &Path) -> io::Result<Found> {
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

    fn make(&self, dir: &Path) -> io::Result<()> {
        make_dir(dir, 0o700)?;
        self.owner.map_or(Ok(()), |(uid, gid)| chown(dir, Some(uid), Some(gid)))
    }
}

#[derive(PartialEq)]
enum Found {
    Untouched,
    Changed,
    Files,
}

/// Removes a run's output and files.
pub(crate) fn discard(dirs: &Dirs, run: RunId) {
    let output = [Channel::Stdout, Channel::Stderr].map(|channel| dirs.output(run, channel));
    let [spooled, kept] = dirs.results(run);
    let kept = existing_root(dirs).map(|_| kept);
    output.iter().chain([&spooled]).chain(&kept).for_each(|path| _ = tree::remove(path));
}

/// Removes all but the results of these runs. No job may be running.
pub(crate) fn tidy<'a>(dirs: &Dirs, runs: impl Iterator<Item = &'a RunId>) {
    let wanted: BTreeSet<_> = runs.map(RunId::to_string).chain(["kept".into()]).collect();
    let prune = |dir: &Path| {
        for path in fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let stem = path.file_stem().and_then(|stem| stem.to_str());
            if !stem.is_some_and(|stem| wanted.contains(stem)) || path.extension() == Some("claim".as_ref()) {
                let _ = tree::remove(&path);
            }
        }
    };
    prune(&dirs.spool());
    if let Some(root) = existing_root(dirs) {
        for dir in [dirs.kept(), root] {
            prune(&dir);
            let _ = fs::remove_dir(dir);
        }
    }
    if existing_root(dirs).is_none() {
        let _ = fs::remove_file(dirs.scratch());
    }
}

/// The directory under which a site's jobs have their own, or would get them. Nothing is made.
pub fn jobs_dir(state_dir: &Path) -> PathBuf {
    let scratch = Dirs::scratch_in(state_dir);
    public_bases().next().filter(|_| geteuid().is_root() && !scratch.exists()).unwrap_or(scratch)
}

fn public_bases() -> impl Iterator<Item = PathBuf> {
    PUBLIC.iter().flat_map(fs::canonicalize).filter(|base| is_public(base))
}

fn existing_root(dirs: &Dirs) -> Option<PathBuf> {
    let Ok(target) = fs::read_link(dirs.scratch()) else {
        return Some(dirs.scratch()).filter(|path| is_ours(path));
    };
    // A copy of a state directory must not take the original's jobs for its own litter.
    let claimed = target.file_name()?.to_str()?.starts_with(&format!("{PREFIX}{}-", dirs.fingerprint()));
    (claimed && is_ours(&target)).then_some(target)
}

/// After a reboot has cleared `/tmp`, anyone could have planted something under the old name.
fn is_ours(path: &Path) -> bool {
    let private = |found: fs::Metadata| {
        found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o066 == 0
    };
    path.symlink_metadata().is_ok_and(private)
}

fn create_root(dirs: &Dirs) -> io::Result<PathBuf> {
    let link = dirs.scratch();
    if !geteuid().is_root() {
        // A cluster's nodes race for it.
        return make_dir(&link, 0o700).map(|()| link).or_else(|error| existing_root(dirs).ok_or(error));
    }
    let name = format!("{PREFIX}{}-{:012x}", dirs.fingerprint(), Uuid::new_v4().as_u128() as u64 >> 16);
    let mut failure = io::Error::from(ErrorKind::NotFound);
    for base in public_bases() {
        let path = base.join(&name);
        // The link comes first, so that a crash leaves nothing that the next keeper cannot find.
        let _ = fs::remove_file(&link);
        match symlink(&path, &link).and_then(|()| make_dir(&path, 0o711)) {
            Ok(()) => return Ok(path),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Whether everyone can pass through `base`, and nobody but root can replace what root makes there.
fn is_public(base: &Path) -> bool {
    base.ancestors().all(|dir| {
        dir.metadata().is_ok_and(|found| {
            found.uid() == 0
                && found.mode() & 0o001 != 0
                && (found.mode() & 0o022 == 0 || found.mode() & 0o1000 != 0)
        })
    })
}

/// With just this mode, whatever the umask and the parent's setgid bit.
fn make_dir(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn open_plain(dir: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(dir)
}
