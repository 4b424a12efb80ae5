//! Finds and ends a job's processes, with or without cgroups.

mod activity;
mod helper_wait;
mod proc_files;
mod reaper;
mod task_processes;

use std::collections::BTreeSet;
use std::fs;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{process, thread};

use common::RunId;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

pub(super) use self::activity::{FileId, InputPipe};
pub(super) use self::helper_wait::wait_for_helpers;
use self::proc_files::{ProcStat, environment, own_children_path, parse_pids};
pub(super) use self::proc_files::{field, read};
pub(super) use self::reaper::{LeftoverProcess, Reaper};
pub(super) use self::task_processes::TaskProcesses;
use crate::KeeperDirs;

/// A variable that marks a run's processes, for when its main process has died.
pub(super) const TAG_VARIABLE: &str = "GRIDLB_RUN_TAG";
/// How long to wait for killed processes. One that is stuck in the kernel may never go.
const EXIT_WAIT_TIMEOUT: Duration = Duration::from_secs(2);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A process id and a start time. Within one boot, the two never name another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct ProcessIdentity {
    pid: i32,
    start: u64,
}

impl ProcessIdentity {
    fn find(pid: Pid) -> Option<Self> {
        ProcStat::read(pid.as_raw_pid()).map(|stat| stat.process)
    }

    /// Identifies a process that began between two readings of the clock. If they agree, `/proc` is seldom needed.
    fn spawned_between(pid: Pid, [before, after]: [u64; 2]) -> Option<Self> {
        // Emulators of Linux may count otherwise.
        static SAME_CLOCK: OnceLock<bool> = OnceLock::new();
        let guess = Some(Self { pid: pid.as_raw_pid(), start: before });
        let sure = before == after && *SAME_CLOCK.get_or_init(|| Self::find(pid) == guess);
        if sure { guess } else { Self::find(pid) }
    }

    pub fn id(&self) -> i32 {
        self.pid
    }

    /// When it started, and then its id. A parent sorts before its children by this.
    fn start_order(&self) -> (u64, i32) {
        (self.start, self.pid)
    }

    /// The name of its program, as `ps` shows it.
    fn name(&self) -> Option<String> {
        read(self.pid, "comm").map(|name| name.trim_end().into())
    }

    fn stat(&self) -> Option<ProcStat> {
        ProcStat::read(self.pid).filter(|stat| stat.process == *self)
    }

    fn descendants(&self) -> Vec<Self> {
        let below = Pid::from_raw(self.pid).map(tree_pids).unwrap_or_default();
        below
            .into_iter()
            .filter(|&pid| pid != self.pid)
            .filter_map(ProcStat::read)
            .map(|stat| stat.process)
            .collect()
    }

    /// Sends KILL. Returns `false` if the keeper has no right to.
    fn kill(&self) -> bool {
        !self.is_running()
            || Pid::from_raw(self.pid).is_some_and(|pid| kill_process(pid, Signal::KILL) != Err(Errno::PERM))
    }

    pub fn is_running(&self) -> bool {
        self.stat().is_some_and(|stat| !stat.dead)
    }

    pub fn signal(&self, signal: Signal) {
        if self.is_running()
            && let Some(pid) = Pid::from_raw(self.pid)
        {
            let _ = kill_process(pid, signal);
        }
    }
}

/// The value of [`TAG_VARIABLE`] for a run. It names the keeper too, since a copy of a state directory has the same
/// runs.
pub(super) fn tag(dirs: &KeeperDirs, run: RunId) -> String {
    format!("{run}-{}", dirs.fingerprint())
}

/// A process and then all of its descendants. A shell that saw its children die first would skip its trap.
fn tree(root: Pid) -> Vec<ProcessIdentity> {
    let mut tree =
        Vec::from_iter(descendants(&ProcStat::all(), |stat| stat.process.pid == root.as_raw_pid()));
    tree.sort_by_key(|process| process.pid != root.as_raw_pid());
    tree
}

/// Stops the processes that `list` gives, those born meanwhile too.
pub(super) fn stop_all(mut list: impl FnMut() -> Vec<ProcessIdentity>) {
    let (mut stopped, deadline) = (BTreeSet::new(), Instant::now() + EXIT_WAIT_TIMEOUT);
    loop {
        let fresh: Vec<_> = list().into_iter().filter(|&process| stopped.insert(process)).collect();
        for process in &fresh {
            process.signal(Signal::STOP);
        }
        if fresh.is_empty() || Instant::now() > deadline {
            return;
        }
    }
}

/// The ids in [`tree`], without reading about every process on the machine where the kernel lists children.
pub(super) fn tree_pids(root: Pid) -> Vec<i32> {
    if fs::metadata(own_children_path()).is_err() {
        return tree(root).iter().map(|process| process.pid).collect();
    }
    let (mut found, mut pending) = (BTreeSet::new(), vec![root.as_raw_pid()]);
    while let Some(pid) = pending.pop() {
        if found.insert(pid) {
            let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            let lists = threads.filter_map(|thread| fs::read(thread.path().join("children")).ok());
            pending.extend(lists.flat_map(|list| parse_pids(&list)));
        }
    }
    found.into_iter().collect()
}

/// Whether a process descends from this site's keeper. `None` if it cannot be seen from here.
pub fn is_job(dirs: &KeeperDirs, pid: i32) -> Option<bool> {
    let arguments = [b"\0keeper\0", dirs.state().as_os_str().as_encoded_bytes(), b"\0"].concat();
    let mut ancestors = std::iter::successors(Some(ProcStat::read(pid)?), |stat| ProcStat::read(stat.parent));
    let command =
        |stat: ProcStat| fs::read(format!("/proc/{}/cmdline", stat.process.pid)).unwrap_or_default();
    Some(ancestors.any(|stat| command(stat).ends_with(&arguments)))
}

/// Kills what is left of a dead keeper's runs, each given by its tag and its main process.
pub(super) fn kill_survivors(runs: impl Iterator<Item = (String, Option<ProcessIdentity>)>) {
    let (tags, mains): (BTreeSet<_>, Vec<_>) =
        runs.map(|(tag, main)| (format!("{TAG_VARIABLE}={tag}").into_bytes(), main)).unzip();
    if tags.is_empty() {
        return;
    }
    let tagged = |pid: i32| environment(pid).iter().any(|variable| tags.contains(variable));
    // All are stopped first: a parent that died would take with it the way to a child born meanwhile.
    let mut found: BTreeSet<_> = mains.into_iter().flatten().collect();
    let mut stopped = BTreeSet::new();
    let deadline = Instant::now() + EXIT_WAIT_TIMEOUT;
    loop {
        found =
            descendants(&ProcStat::all(), |stat| found.contains(&stat.process) || tagged(stat.process.pid));
        found.retain(|process| process.pid.cast_unsigned() != process::id());
        if found.is_subset(&stopped) || Instant::now() > deadline {
            break;
        }
        for &process in &found {
            if stopped.insert(process) {
                process.signal(Signal::STOP);
            }
        }
    }
    found.append(&mut stopped);
    for process in &found {
        process.signal(Signal::KILL);
    }
    let deadline = Instant::now() + EXIT_WAIT_TIMEOUT;
    while found.iter().any(ProcessIdentity::is_running) && Instant::now() < deadline {
        thread::sleep(EXIT_POLL_INTERVAL);
    }
}

fn descendants(all: &[ProcStat], is_root: impl Fn(&ProcStat) -> bool) -> BTreeSet<ProcessIdentity> {
    let mut pending: Vec<_> = all.iter().filter(|stat| is_root(stat)).map(|stat| stat.process).collect();
    let mut found = BTreeSet::new();
    while let Some(process) = pending.pop() {
        if found.insert(process) {
            pending.extend(all.iter().filter(|stat| stat.parent == process.pid).map(|stat| stat.process));
        }
    }
    found
}
