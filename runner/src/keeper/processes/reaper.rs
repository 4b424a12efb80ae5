//! Starts main processes, and knows to which run each process that outlives one belongs.
//!
//! A job's main process adopts the job's orphans, so while it lives its descendants are the whole job.
//! When it ends they fall to the keeper's first thread, which starts no process itself: so each child of
//! that thread is a leftover, and usually one read shows that there is none.
//!
//! A leftover's session names its run, or else its environment or its output does. One that has shed all three
//! is shared by the runs that could have left it. Each waits for it, and only the last may stop it.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard};
use std::time::Instant;
use std::{process, thread};

use rustix::process::{Pid, Signal, WaitOptions, waitpid};

use crate::keeper::lock;
use crate::keeper::processes::{
    self, EXIT_POLL_INTERVAL, EXIT_WAIT_TIMEOUT, ProcStat, ProcessIdentity, TAG_VARIABLE,
};
use crate::sandbox::full::is_init;
use crate::sys::{self, ChildFds, ChildProcess, LowFds, SpawnError, SpawnPlan, Spawner};

/// The keeper's record of main processes, and of the orphans that it has adopted from them.
pub(in crate::keeper) struct Reaper {
    /// The first thread's list of children.
    children: Option<File>,
    /// Without that list, leftovers are told from main processes by `mains`, while no spawn is under way.
    spawning: RwLock<()>,
    /// The main processes by id, each from its spawn until [`Reaper::release`].
    mains: Mutex<BTreeMap<i32, MainProcess>>,
    /// The adopted orphans by id. Only the holder of this lock may reap one.
    orphans: Mutex<BTreeMap<i32, AdoptedOrphan>>,
    low_fds: LowFds,
}

/// The process that the keeper started for a run.
struct MainProcess {
    process: Option<ProcessIdentity>,
    /// Its [`TAG_VARIABLE`], as an entry of an environment.
    tag: Option<CString>,
    /// The keeper's copies of the pipes that take its output.
    pipes: [RawFd; 2],
}

/// A leftover that is the keeper's own child.
#[derive(Clone)]
struct AdoptedOrphan {
    process: ProcessIdentity,
    /// The main processes that may have left it.
    owners: Vec<i32>,
}

/// A process that has outlived its run's main process.
#[derive(Clone, Copy)]
pub(in crate::keeper) struct LeftoverProcess {
    pub process: ProcessIdentity,
    /// Whether it may be another run's instead.
    pub is_shared: bool,
}

impl Reaper {
    pub fn new() -> Self {
        // Before Linux 3.19, orphans fall to the thread that started their ancestor.
        let is_old = rustix::system::uname().release().to_bytes().starts_with(b"3.");
        Self {
            children: if is_old { None } else { File::open(processes::own_children_path()).ok() },
            spawning: RwLock::default(),
            mains: Mutex::default(),
            orphans: Mutex::default(),
            low_fds: LowFds::new(),
        }
    }

    pub fn spawn(
        &self,
        plan: &SpawnPlan,
        spawner: &mut Spawner,
    ) -> Result<(ChildProcess, Option<ProcessIdentity>), SpawnError> {
        let _spawning = self.block_leftover_scans();
        let before = sys::ticks();
        let pipes = [plan.child_fds.stdout, plan.child_fds.stderr];
        let child = self.low_fds.with(pipes, |[stdout, stderr]| {
            spawner.spawn(&SpawnPlan { child_fds: ChildFds { stdout, stderr, ..plan.child_fds }, ..*plan })
        })?;
        let process = ProcessIdentity::spawned_between(child.pid, [before, sys::ticks()]);
        let is_tag = |entry: &&CString| {
            entry.to_bytes().strip_prefix(TAG_VARIABLE.as_bytes()).is_some_and(|rest| rest.starts_with(b"="))
        };
        let tag = plan.command.env.iter().find(is_tag).cloned();
        let main = MainProcess { process, tag, pipes: pipes.map(|pipe| pipe.as_raw_fd()) };
        lock(&self.mains).insert(child.pid.as_raw_pid(), main);
        if self.children.is_some() {
            // The job may have ended already, and its orphans been assigned to another run. They are assigned again.
            lock(&self.orphans).retain(|_, orphan| !could_descend(orphan.process, process));
        }
        Ok((child, process))
    }

    /// Until the result is dropped, no child of this thread is taken for a leftover.
    pub fn block_leftover_scans(&self) -> RwLockReadGuard<'_, ()> {
        self.spawning.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// What a main process that has exited has left, the oldest first. Once this is empty, it stays so.
    pub fn leftovers(&self, main: Pid) -> Vec<LeftoverProcess> {
        let mut leftovers = Vec::new();
        for AdoptedOrphan { process, owners } in self.orphans_of(main.as_raw_pid()) {
            let is_shared = owners.len() > 1;
            leftovers.push(LeftoverProcess { process, is_shared });
            let below = process.descendants().into_iter();
            leftovers.extend(below.map(|process| LeftoverProcess { process, is_shared }));
        }
        leftovers.sort_by_key(|leftover| leftover.process.start_order());
        leftovers
    }

    /// Kills what a main process that has exited has left. Returns whether all of it is gone.
    pub fn kill_leftovers(&self, main: Pid) -> bool {
        let deadline = Instant::now() + EXIT_WAIT_TIMEOUT;
        loop {
            let leftovers = self.leftovers(main);
            let mut any = false;
            for leftover in leftovers.iter().filter(|leftover| !leftover.is_shared) {
                // One that has become root through `sudo` is beyond us, and not worth waiting for.
                any |= leftover.process.kill();
            }
            if !any || Instant::now() > deadline {
                return leftovers.is_empty();
            }
            thread::sleep(EXIT_POLL_INTERVAL);
        }
    }

    /// Call it after reaping a main process.
    pub fn release(&self, main: Pid) {
        let (main, mut orphans) = (main.as_raw_pid(), lock(&self.orphans));
        lock(&self.mains).remove(&main);
        for orphan in orphans.values_mut() {
            orphan.owners.retain(|&owner| owner != main);
            // While a spawn is under way, its owner may be yet to come.
            if orphan.owners.is_empty() && self.spawning.try_write().is_ok() {
                orphan.process.signal(Signal::KILL);
            }
        }
    }

    fn orphans_of(&self, main: i32) -> Vec<AdoptedOrphan> {
        let mut orphans = lock(&self.orphans);
        let unassigned = self.survey(&mut orphans);
        if !unassigned.is_empty() {
            // Reading an environment can block for as long as its process does, so the lock is let go.
            drop(orphans);
            let traced: Vec<_> =
                unassigned.iter().filter_map(|&pid| Some((pid, self.find_owner(pid)?))).collect();
            orphans = lock(&self.orphans);
            for (pid, owner) in traced {
                orphans.entry(pid).and_modify(|orphan| orphan.owners = vec![owner]);
            }
        }
        orphans.values().filter(|orphan| orphan.owners.contains(&main)).cloned().collect()
    }

    /// Reaps the orphans that have ended, and lists the new ones. Returns those whose session does not name their run.
    fn survey(&self, orphans: &mut BTreeMap<i32, AdoptedOrphan>) -> Vec<i32> {
        let (mut unassigned, deadline) = (Vec::new(), Instant::now() + EXIT_WAIT_TIMEOUT);
        loop {
            let mut has_reaped = false;
            for pid in self.adopted() {
                let child = Pid::from_raw(pid);
                if child.is_some() && matches!(waitpid(child, WaitOptions::NOHANG), Ok(Some(_))) {
                    orphans.remove(&pid);
                    has_reaped = true;
                } else if !orphans.contains_key(&pid)
                    && let Some(stat) = ProcStat::read(pid)
                {
                    let mains = lock(&self.mains);
                    let owners = if mains.contains_key(&stat.session) {
                        vec![stat.session]
                    } else {
                        unassigned.push(pid);
                        could_have_left(&mains, stat.process)
                    };
                    orphans.insert(pid, AdoptedOrphan { process: stat.process, owners });
                }
            }
            // One that has just ended may have handed its children up to us since the list was read.
            if !has_reaped || Instant::now() > deadline {
                return unassigned;
            }
        }
    }

    /// The main process whose tag a process carries, or to whose output it prints.
    fn find_owner(&self, pid: i32) -> Option<i32> {
        let environment = processes::environment(pid);
        let outputs: Vec<_> =
            [1, 2].iter().flat_map(|fd| fs::read_link(format!("/proc/{pid}/fd/{fd}"))).collect();
        let is_carried = |tag: &CString| environment.iter().any(|entry| entry == tag.as_bytes());
        let is_output = |fd: &RawFd| {
            fs::read_link(format!("/proc/self/fd/{fd}")).is_ok_and(|pipe| outputs.contains(&pipe))
        };
        let mains = lock(&self.mains);
        let tagged = mains.iter().find(|(_, main)| main.tag.as_ref().is_some_and(is_carried));
        let owner = tagged.or_else(|| mains.iter().find(|(_, main)| main.pipes.iter().any(is_output)));
        owner.map(|(&pid, _)| pid)
    }

    fn adopted(&self) -> Vec<i32> {
        let mut adopted = self.other_children();
        adopted.retain(|&pid| !is_init(pid));
        adopted
    }

    /// The keeper's children, apart from the main processes.
    fn other_children(&self) -> Vec<i32> {
        let Some(children) = &self.children else {
            let _quiet = self.spawning.write().unwrap_or_else(PoisonError::into_inner);
            let mains = lock(&self.mains);
            let ours =
                ProcStat::all().into_iter().filter(|stat| stat.parent.cast_unsigned() == process::id());
            return ours.map(|stat| stat.process.id()).filter(|pid| !mains.contains_key(pid)).collect();
        };
        let (mut list, mut chunk) = (Vec::new(), [0; 1024]);
        while let Ok(count @ 1..) = children.read_at(&mut chunk, list.len() as u64) {
            list.extend_from_slice(&chunk[..count]);
        }
        processes::parse_pids(&list)
    }
}

/// Within one tick of the clock the ids give the order, unless they have wrapped round.
fn could_descend(orphan: ProcessIdentity, main: Option<ProcessIdentity>) -> bool {
    const IDS_IN_A_TICK: i32 = 4096;
    let Some(main) = main else { return true };
    if main.start == orphan.start {
        return !(1..IDS_IN_A_TICK).contains(&(main.pid - orphan.pid));
    }
    main.start < orphan.start
}

/// The main processes that are ending, and are not younger than the orphan.
fn could_have_left(mains: &BTreeMap<i32, MainProcess>, orphan: ProcessIdentity) -> Vec<i32> {
    let mut owners = Vec::new();
    for (&pid, main) in mains {
        if could_descend(orphan, main.process) && ProcStat::read(pid).is_some_and(|stat| stat.is_exiting) {
            owners.push(pid);
        }
    }
    owners
}
