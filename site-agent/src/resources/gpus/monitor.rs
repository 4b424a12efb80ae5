//! Keeps tasks off the GPUs that other programs are using, and off those that have stopped working.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use api::{GpuProcess, UnavailableGpu};
use futures_util::future::join_all;
use runner::KeeperDirs;
use scheduler::{Event, Site};
use tokio::sync::oneshot;

use super::nvidia_smi::{self, Answer, Fault, GpuRow, ProcessRow};
use super::{Gpu, Gpus};
use crate::core::AgentCore;
use crate::lock;
use crate::users::AccountCache;

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// How long tasks that need no GPU wait for the first answer.
const FIRST_REPORT_WAIT: Duration = Duration::from_secs(2);
/// The most processes that are named for one GPU.
const MAX_NAMED_PROCESSES: usize = 8;
/// A desktop program that holds more than this is taken to be working.
const DESKTOP_MEMORY_BYTES: u64 = 512 << 20;
/// How the names begin of programs that keep a compute context only to draw or stream a desktop.
const DESKTOP_PROGRAMS: [&str; 25] = [
    "gnome-",
    "mutter",
    "nautilus",
    "ptyxis",
    "kwin",
    "plasmashell",
    "krdpserver",
    "cosmic-",
    "Xorg",
    "Xwayland",
    "xdg-desktop-por",
    "snapd-desktop-i",
    "snap-store",
    "nxnode",
    "dcvagent",
    "sunshine",
    "rustdesk",
    "anydesk",
    "TeamViewer",
    "chrome",
    "chromium",
    "firefox",
    "msedge",
    "brave",
    "steamwebhelper",
];

/// The processes on one GPU, or why they are unknown.
type Observation = Result<Vec<ProcessRow>, Fault>;

/// Tells the scheduler which GPUs cannot take a task, and records why for `status` and `explain`.
pub struct GpuMonitor {
    core: Arc<AgentCore>,
    keeper_dirs: KeeperDirs,
    accounts: Arc<AccountCache>,
    gpus: Gpus,
}

impl GpuMonitor {
    pub fn new(
        core: &Arc<AgentCore>,
        keeper_dirs: &KeeperDirs,
        accounts: &Arc<AccountCache>,
        gpus: Gpus,
    ) -> Arc<Self> {
        Arc::new(Self {
            core: core.clone(),
            keeper_dirs: keeper_dirs.clone(),
            accounts: accounts.clone(),
            gpus,
        })
    }

    /// Returns once no task can get a GPU that is in use, and keeps the scheduler informed from then on.
    pub async fn start(self: Arc<Self>) {
        if let Some(notice) = &self.gpus.start_notice {
            self.core.notices.set("gpus-missing", notice.clone());
        }
        let watched: BTreeSet<_> = self.watched().map(|(position, _)| position).collect();
        if watched.is_empty() {
            return;
        }
        self.core.handle(Event::GpusInUse(watched));
        let (reported, first_report) = oneshot::channel();
        tokio::spawn(async move {
            self.report().await;
            let _ = reported.send(());
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                self.report().await;
            }
        });
        let _ = tokio::time::timeout(FIRST_REPORT_WAIT, first_report).await;
    }

    /// The GPUs that `nvidia-smi` knows, with their positions.
    fn watched(&self) -> impl Iterator<Item = (u32, &Gpu)> {
        (0..).zip(&self.gpus.offered).filter(|(_, gpu)| gpu.uuid.is_some())
    }

    async fn report(&self) {
        let mut held = self.core.view(Site::held_gpus);
        let (listing, processes) = tokio::join!(nvidia_smi::gpus(None), nvidia_smi::processes(None));
        let observing = self.watched().map(|(position, gpu)| {
            let (listing, processes) = (&listing, &processes);
            async move { (position, observe(gpu, listing, processes).await) }
        });
        let mut observed: BTreeMap<_, _> = join_all(observing).await.into_iter().collect();
        held.extend(self.core.view(Site::held_gpus));

        let has_fault = listing.fault.is_some() || observed.values().any(Result::is_err);
        self.gpus.shared.numbers_unreliable.store(has_fault, Ordering::Relaxed);
        let dirs = self.keeper_dirs.clone();
        let observed = crate::blocking(move || {
            for (position, processes) in &mut observed {
                if let Ok(processes) = processes {
                    processes.retain_mut(|process| is_other_work(&dirs, process, held.contains(position)));
                }
            }
            observed.retain(|_, processes| !processes.as_ref().is_ok_and(Vec::is_empty));
            observed
        })
        .await;
        self.core.handle(Event::GpusInUse(observed.keys().copied().collect()));
        self.record(observed).await;
    }

    async fn record(&self, observed: BTreeMap<u32, Observation>) {
        let mut unavailable = Vec::new();
        for (position, observation) in observed {
            let gpu = self.gpus.offered[position as usize].name.clone();
            let fault = observation.as_ref().err().map(ToString::to_string);
            let mut rows = observation.unwrap_or_default();
            rows.sort_by_key(|row| std::cmp::Reverse(row.memory_bytes));
            let named = rows.into_iter().take(MAX_NAMED_PROCESSES).map(|row| self.name_user(row));
            unavailable.push(UnavailableGpu { gpu, processes: join_all(named).await, fault });
        }
        let broken: Vec<_> = unavailable.iter().filter(|gpu| gpu.fault.is_some()).collect();
        if let Some(fault) = broken.first().and_then(|gpu| gpu.fault.as_ref()) {
            let names = broken.iter().map(|gpu| gpu.gpu.as_str()).collect::<Vec<_>>().join(", ");
            let notice = format!(
                "no task gets GPU {names} until nvidia-smi works for it again ({fault}): see the kernel's log, or reboot"
            );
            self.core.notices.set("gpus", notice);
        } else {
            self.core.notices.clear("gpus");
        }
        *lock(&self.gpus.shared.unavailable) = unavailable;
    }

    async fn name_user(&self, ProcessRow { pid, memory_bytes, program, .. }: ProcessRow) -> GpuProcess {
        let user = match pid.and_then(|pid| std::fs::metadata(format!("/proc/{pid}")).ok()) {
            Some(process) => Some(self.accounts.user(process.uid()).await.name),
            None => None,
        };
        GpuProcess { program, pid, user, memory_bytes }
    }
}

/// Finds a GPU in the answers about all of them, or else asks about it alone.
async fn observe(gpu: &Gpu, listing: &Answer<GpuRow>, processes: &Answer<ProcessRow>) -> Observation {
    if let Ok(found) = find_in(gpu, listing, processes) {
        return Ok(found);
    }
    let index = gpu.name.parse().ok();
    let (listing, processes) = tokio::join!(nvidia_smi::gpus(index), nvidia_smi::processes(index));
    find_in(gpu, &listing, &processes)
}

fn find_in(gpu: &Gpu, listing: &Answer<GpuRow>, processes: &Answer<ProcessRow>) -> Observation {
    let is_it = |uuid: &String| gpu.uuid.as_ref() == Some(uuid);
    if !listing.rows.iter().any(|row| is_it(&row.uuid)) {
        return Err(listing.fault.clone().unwrap_or_else(|| Fault::Error("it is no longer listed".into())));
    }
    match &processes.fault {
        // A fault that did not keep this GPU out of the listing is about another one.
        Some(fault) if processes.fault != listing.fault => Err(fault.clone()),
        _ => Ok(processes.rows.iter().filter(|row| is_it(&row.gpu_uuid)).cloned().collect()),
    }
}

/// Whether a process is neither one of the site's tasks nor an idle part of a desktop. It also fills in a missing name.
fn is_other_work(dirs: &KeeperDirs, process: &mut ProcessRow, is_gpu_held: bool) -> bool {
    // A process that has ended, or is seen from a container, is most likely the GPU's holder.
    if process.pid.and_then(|pid| runner::is_job(dirs, pid)).unwrap_or(is_gpu_held) {
        return false;
    }
    if let (None, Some(pid)) = (&process.program, process.pid) {
        let name = std::fs::read_to_string(format!("/proc/{pid}/comm"));
        process.program = name.ok().as_deref().map(nvidia_smi::printable);
    }
    let program = process.program.as_deref().unwrap_or_default();
    let is_desktop = DESKTOP_PROGRAMS.iter().any(|name| program.starts_with(name));
    !is_desktop || process.memory_bytes > Some(DESKTOP_MEMORY_BYTES)
}
