//! Finding and ending a job's processes, without cgroups.
//!
//! A job's main process adopts the job's orphans, so while it lives its descendants are the whole job.
//! When it ends they fall to the keeper's first thread, which starts no process itself: so each child of
//! that thread is a leftover, and usually one read shows that there is none.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};
use std::{process, thread};

use common::RunId;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::{Deserialize, Serialize};

use super::lock;
use crate::Dirs;
use crate::sys::{self, Child, Docks, Failure, Plan, Spawner};

/// A variable that marks a run's processes, for when its keeper and its main process have both died.
pub(super) const TAG: &str = "GRIDLB_RUN_TAG";
/// How long to wait for killed processes. One that is stuck in the kernel may never go.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(1);

/// Within one boot, an id and a start time name one process for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Process {
    pid: i32,
    start: u64,
}

impl Process {
    fn find(pid: Pid) -> Option<Self> {
        Stat::read(pid.as_raw_pid()).map(|stat| stat.process)
    }

    /// A process that was born between two readings of the clock. If they agree, `/proc` is seldom needed.
    fn born(pid: Pid, [before, after]: [u64; 2]) -> Option<Self> {
        // Emulators of Linux may count otherwise.
        static SAME_CLOCK: OnceLock<bool> = OnceLock::new();
        let guess = Some(Self { pid: pid.as_raw_pid(), start: before });
        let sure = before == after && *SAME_CLOCK.get_or_init(|| Self::find(pid) == guess);
        if sure { guess } else { Self::find(pid) }
    }

    pub fn is_running(&self) -> bool {
        Stat::read(self.pid).is_some_and(|stat| stat.process == *self && !stat.dead)
    }

    pub fn signal(&self, signal: Signal) {
        if self.is_running() {
            let _ = Pid::from_raw(self.pid).map(|pid| kill_process(pid, signal));
        }
    }
}

/// The value of [`TAG`]. A copy of a state directory has the same runs, but not the same processes.
pub(super) fn tag(dirs: &Dirs, run: RunId) -> String {
    format!("{run}-{}", dirs.fingerprint())
}

/// A process and then all of its descendants. A shell that saw its children die first would skip its trap.
pub(super) fn tree(root: Pid) -> Vec<Process> {
    let mut tree = Vec::from_iter(descendants(&Stat::all(), |stat| stat.process.pid == root.as_raw_pid()));
    tree.sort_by_key(|process| process.pid != root.as_raw_pid());
    tree
}

/// Stops a process and all of its descendants, those born meanwhile too.
pub(super) fn freeze(root: Pid) {
    let (mut stopped, deadline) = (BTreeSet::new(), Instant::now() + PATIENCE);
    loop {
        let fresh: Vec<_> = tree(root).into_iter().filter(|&process| stopped.insert(process)).collect();
        fresh.iter().for_each(|process| process.signal(Signal::STOP));
        if fresh.is_empty() || Instant::now() > deadline {
            return;
        }
    }
}

/// The ids in [`tree`], without reading about every process on the machine where the kernel lists children.
pub(super) fn family(root: Pid) -> Vec<i32> {
    if fs::metadata(own_children()).is_err() {
        return tree(root).iter().map(|process| process.pid).collect();
    }
    let (mut found, mut pending) = (BTreeSet::new(), vec![root.as_raw_pid()]);
    while let Some(pid) = pending.pop() {
        if found.insert(pid) {
            let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            let lists = threads.filter_map(|thread| fs::read(thread.path().join("children")).ok());
            pending.extend(lists.flat_map(|list| ids(&list)));
        }
    }
    found.into_iter().collect()
}

/// Whether a process descends from this site's keeper. `None` if it cannot be seen from here.
pub fn is_job(dirs: &Dirs, pid: i32) -> Option<bool> {
    let arguments = [b"\0keeper\0", dirs.state().as_os_str().as_encoded_bytes(), b"\0"].concat();
    let mut ancestors = std::iter::successors(Some(Stat::read(pid)?), |stat| Stat::read(stat.parent));
    let command = |stat: Stat| fs::read(format!("/proc/{}/cmdline", stat.process.pid)).unwrap_or_default();
    Some(ancestors.any(|stat| command(stat).ends_with(&arguments)))
}

/// Kills what is left of a dead keeper's runs, each given by its tag and its main process.
pub(super) fn kill_survivors(runs: impl Iterator<Item = (String, Option<Process>)>) {
    let (tags, mains): (BTreeSet<_>, Vec<_>) =
        runs.map(|(tag, main)| (format!("{TAG}={tag}").into_bytes(), main)).unzip();
    if tags.is_empty() {
        return;
    }
    let tagged = |pid: i32| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|variable| tags.contains(variable))
    };
    // All are stopped first: a parent that died would take with it the way to a child born meanwhile.
    let mut found: BTreeSet<_> = mains.into_iter().flatten().collect();
    let mut stopped = BTreeSet::new();
    let deadline = Instant::now() + PATIENCE;
    loop {
        found = descendants(&Stat::all(), |stat| found.contains(&stat.process) || tagged(stat.process.pid));
        found.retain(|process| process.pid.cast_unsigned() != process::id());
        if found.is_subset(&stopped) || Instant::now() > deadline {
            break;
        }
        found
            .iter()
            .filter(|&&process| stopped.insert(process))
            .for_each(|process| process.signal(Signal::STOP));
    }
    found.append(&mut stopped);
    found.iter().for_each(|process| process.signal(Signal::KILL));
    let deadline = Instant::now() + PATIENCE;
    while found.iter().any(Process::is_running) && Instant::now() < deadline {
        thread::sleep(PAUSE);
    }
}

/// Starts main processes, and kills what they leave behind.
pub(super) struct Reaper {
    /// See [`own_children`].
    children: Option<File>,
    /// Without that list, leftovers are told from main processes by `mains`, while no spawn is under way.
    spawning: RwLock<()>,
    mains: Mutex<BTreeSet<i32>>,
    /// Processes in their grace. Holding this lock is also the right to reap a leftover.
    spared: Mutex<BTreeSet<i32>>,
    docks: Docks,
}

pub(super) struct Spared<'a>(&'a Reaper, Vec<i32>);

impl Reaper {
    pub fn new() -> Self {
        Self {
            children: File::open(own_children()).ok(),
            spawning: RwLock::default(),
            mains: Mutex::default(),
            spared: Mutex::default(),
            docks: Docks::new(),
        }
    }

    pub fn spawn(&self, plan: &Plan, spawner: &mut Spawner) -> Result<(Child, Option<Process>), Failure> {
        let _spawning = self.hold_sweeps();
        let before = sys::ticks();
        let pipes = [plan.stdout, plan.stderr];
        let child =
            self.docks.with(pipes, |[stdout, stderr]| spawner.spawn(&Plan { stdout, stderr, ..*plan }))?;
        let process = Process::born(child.pid, [before, sys::ticks()]);
        lock(&self.mains).insert(child.pid.as_raw_pid());
        Ok((child, process))
    }

    /// Until the result is dropped, no child of this thread is taken for a leftover.
    pub fn hold_sweeps(&self) -> RwLockReadGuard<'_, ()> {
        self.spawning.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// No sweep kills these until the result is dropped.
    pub fn spare(&self, processes: &[Process]) -> Spared<'_> {
        let pids: Vec<_> = processes.iter().map(|process| process.pid).collect();
        lock(&self.spared).extend(&pids);
        Spared(self, pids)
    }

    /// Call it after reaping a main process. Returns whether all leftovers are gone.
    pub fn sweep(&self, main: Pid) -> bool {
        lock(&self.mains).remove(&main.as_raw_pid());
        let deadline = Instant::now() + PATIENCE;
        // Each generation that dies hands its children up to us.
        while self.kill_leftovers() {
            if Instant::now() > deadline {
                return false;
            }
            thread::sleep(PAUSE);
        }
        true
    }

    fn kill_leftovers(&self) -> bool {
        let spared = lock(&self.spared);
        let mut any = false;
        for pid in self.leftovers().into_iter().filter(|pid| !spared.contains(pid)).filter_map(Pid::from_raw)
        {
            // One that has become root through `sudo` is beyond us, and not worth waiting for.
            any |= kill_process(pid, Signal::KILL).is_ok();
            let _ = waitpid(Some(pid), WaitOptions::NOHANG);
        }
        any
    }

    fn leftovers(&self) -> Vec<i32> {
        let Some(children) = &self.children else {
            let _quiet = self.spawning.write().unwrap_or_else(PoisonError::into_inner);
            let mains = lock(&self.mains);
            let ours = Stat::all().into_iter().filter(|stat| stat.parent.cast_unsigned() == process::id());
            return ours.map(|stat| stat.process.pid).filter(|pid| !mains.contains(pid)).collect();
        };
        let (mut list, mut chunk) = (Vec::new(), [0; 1024]);
        while let Ok(count @ 1..) = children.read_at(&mut chunk, list.len() as u64) {
            list.extend_from_slice(&chunk[..count]);
        }
        ids(&list)
    }
}

impl Drop for Spared<'_> {
    fn drop(&mut self) {
        let mut spared = lock(&self.0.spared);
        self.1.iter().for_each(|pid| _ = spared.remove(pid));
    }
}

struct Stat {
    process: Process,
    parent: i32,
    dead: bool,
}

impl Stat {
    fn all() -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(entry.file_name().to_str()?.parse().ok()?)).collect()
    }

    fn read(pid: i32) -> Option<Self> {
        let mut line = [0; 1024];
        let count = File::open(format!("/proc/{pid}/stat")).ok()?.read(&mut line).ok()?;
        // The name before it may hold anything.
        let rest = line[..count].rsplit(|&byte| byte == b')').next()?;
        let fields: Vec<_> = str::from_utf8(rest).ok()?.split_ascii_whitespace().collect();
        // As proc(5) numbers them.
        let field = |number: usize| fields.get(number - 3).copied();
        Some(Self {
            process: Process { pid, start: field(22)?.parse().ok()? },
            parent: field(4)?.parse().ok()?,
            // A process whose first thread has ended shows as a zombie while its others run.
            dead: matches!(field(3)?, "Z" | "X") && matches!(field(20)?, "0" | "1"),
        })
    }
}

/// The first thread's list of children. A few kernels are built without it.
fn own_children() -> String {
    format!("/proc/self/task/{}/children", process::id())
}

fn ids(list: &[u8]) -> Vec<i32> {
    String::from_utf8_lossy(list).split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

fn descendants(all: &[Stat], is_root: impl Fn(&Stat) -> bool) -> BTreeSet<Process> {
    let mut pending: Vec<_> = all.iter().filter(|stat| is_root(stat)).map(|stat| stat.process).collect();
    let mut found = BTreeSet::new();
    while let Some(process) = pending.pop() {
        if found.insert(process) {
            pending.extend(all.iter().filter(|stat| stat.parent == process.pid).map(|stat| stat.process));
        }
    }
    found
}
