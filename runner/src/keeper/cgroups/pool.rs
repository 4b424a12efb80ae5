//! Makes the tasks' cgroups in one scope. One that its task has left as new goes to the next task with the same limits,
//! since making and removing a cgroup costs a good part of what a tiny task does.

use std::cell::Cell;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::cgroup_dir::CgroupDir;
use super::limits::CgroupLimits;
use super::scope::Scope;
use crate::Launch;
use crate::keeper::lock;
use crate::keeper::processes::field;

const MAX_SPARE_CGROUPS: usize = 64;
/// A cgroup stays charged for the files that its task has cached or left on a tmpfs. It is used again only if that
/// is well within the headroom of its limit.
const MAX_LEFTOVER_BYTES: u64 = 16 << 20;

/// The cgroups of one scope that no task is using.
pub(super) struct CgroupPool {
    scope: Scope,
    next_number: AtomicU64,
    /// The one that has been free for longest comes first.
    spare: Mutex<Vec<(CgroupLimits, CgroupDir)>>,
    /// Those that could not be removed yet, because a process had outlived its task.
    occupied: Mutex<Vec<CgroupDir>>,
}

/// The cgroup that one run has to itself. It goes back to its pool when this is dropped.
pub(in crate::keeper) struct TaskCgroup<'a> {
    pool: &'a CgroupPool,
    limits: CgroupLimits,
    /// This is `None` only during the drop.
    dir: Option<CgroupDir>,
    /// By how much the limit on memory has been raised for the task's cached files.
    cache_room: Cell<u64>,
}

impl CgroupPool {
    pub fn new(scope: Scope) -> Self {
        Self { scope, next_number: 1.into(), spare: Mutex::default(), occupied: Mutex::default() }
    }

    pub fn take(&self, launch: &Launch) -> io::Result<TaskCgroup<'_>> {
        if !self.scope.is_alive() {
            return Err(io::ErrorKind::NotFound.into());
        }
        let (limits, mut spare) = (CgroupLimits::of(launch), lock(&self.spare));
        let reused = spare.iter().rposition(|(found, _)| *found == limits).map(|at| spare.remove(at).1);
        drop(spare);
        let dir = reused.map_or_else(|| self.create(limits), Ok)?;
        Ok(TaskCgroup { pool: self, limits, dir: Some(dir), cache_room: Cell::new(0) })
    }

    fn create(&self, limits: CgroupLimits) -> io::Result<CgroupDir> {
        let name = format!("task-{}", self.next_number.fetch_add(1, Ordering::Relaxed));
        let dir = self.scope.dir.create_child(&name)?;
        if let Err(error) = limits.apply(&dir) {
            dir.remove();
            return Err(error);
        }
        Ok(dir)
    }

    /// `limits` is `None` if they have been changed.
    fn give_back(&self, limits: Option<CgroupLimits>, dir: CgroupDir) {
        let surplus = if let Some(limits) = limits
            && is_as_new(&dir)
        {
            let mut spare = lock(&self.spare);
            spare.push((limits, dir));
            (spare.len() > MAX_SPARE_CGROUPS).then(|| spare.remove(0).1)
        } else {
            Some(dir)
        };
        let mut occupied = lock(&self.occupied);
        occupied.extend(surplus);
        occupied.retain(|dir| !dir.remove());
    }
}

/// Whether the next task would find nothing of the last.
fn is_as_new(dir: &CgroupDir) -> bool {
    dir.number("cgroup.events", "populated ") == Some(0)
        && dir.read("memory.events").is_ok_and(|events| has_no_oom(&events))
        && dir.number("memory.current", "").is_some_and(|bytes| bytes <= MAX_LEFTOVER_BYTES)
        && !dir.has_children()
}

/// The counts never go back to zero. A kill for the whole machine's lack of memory raises only the second.
fn has_no_oom(events: &str) -> bool {
    ["oom ", "oom_kill "].iter().all(|key| field(events, key) == Some("0"))
}

impl TaskCgroup<'_> {
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.dir.as_ref().map(CgroupDir::fd)
    }

    /// Keeps the limit on memory ahead of the task's cached files, which `--memory` does not count. Under a fixed limit, a
    /// large mapped file would be read from the disk again and again, and unwritten pages for NFS would kill the task.
    pub fn leave_room_for_cache(&self) {
        let Some((limit, dir)) = self.limits.memory.zip(self.dir.as_ref()) else { return };
        let counts = dir.read("memory.stat").unwrap_or_default();
        let [files, shared] = ["file ", "shmem "].map(|key| field(&counts, key)?.parse::<u64>().ok());
        let cached = files.unwrap_or(0).saturating_sub(shared.unwrap_or(0));
        let room = cached.saturating_mul(2);
        if cached > MAX_LEFTOVER_BYTES && room > self.cache_room.get() {
            self.cache_room.set(room);
            let _ = dir.write("memory.max", limit.saturating_add(room));
        }
    }

    /// The hard limit on memory, if the kernel has killed the task for passing it. A kill for the whole machine's lack
    /// of memory does not count.
    pub fn exceeded_memory(&self) -> Option<u64> {
        let (limit, dir) = self.limits.memory.zip(self.dir.as_ref())?;
        (dir.number("memory.events", "oom ")? > 0 && dir.number("memory.events", "oom_kill ")? > 0)
            .then_some(limit)
    }
}

impl Drop for TaskCgroup<'_> {
    fn drop(&mut self) {
        if let Some(dir) = self.dir.take() {
            let is_unchanged = self.cache_room.get() == 0;
            self.pool.give_back(is_unchanged.then_some(self.limits), dir);
        }
    }
}
