//! The site's GPUs: which there are, what a job calls them, and which the machine's owner is using.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use common::limits;
use runner::KeeperDirs;
use scheduler::{Event, Site};

use crate::core::AgentCore;

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
/// `nvidia-smi` takes seconds to wake idle GPUs, and hangs on a broken one.
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// The GPUs that the site offers. The scheduler knows each by its position in this list.
#[derive(Clone, Debug, Default)]
pub struct Gpus(Vec<Gpu>);

#[derive(Clone, Debug, PartialEq)]
struct Gpu {
    /// Its number in `nvidia-smi`, or else what the agent's own `CUDA_VISIBLE_DEVICES` calls it.
    name: String,
    /// This is unknown for a GPU that was declared and not detected.
    uuid: Option<String>,
    /// The N of its `/dev/nvidiaN`.
    device: Option<u32>,
}

/// The settings declare more GPUs than the agent may use.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot offer {0} GPUs, as {VISIBLE_DEVICES} leaves the agent {1}: lower `gpus`, or unset the variable"
)]
pub struct TooFewGpus(u32, usize);

impl Gpus {
    pub async fn find(declared: Option<u32>) -> Result<Self, TooFewGpus> {
        if declared == Some(0) {
            return Ok(Self::default());
        }
        let detected = detect().await;
        let mut gpus = match env::var(VISIBLE_DEVICES) {
            Ok(list) => visible(&list, &detected),
            Err(_) => {
                let unseen = (0..declared.unwrap_or(0)).map(|number| Gpu::undetected(&number.to_string()));
                let unseen = unseen.filter(|gpu| detected.iter().all(|seen| seen.name != gpu.name));
                detected.iter().cloned().chain(unseen).collect()
            }
        };
        if let Some(count) = declared.filter(|&count| count as usize > gpus.len()) {
            return Err(TooFewGpus(count, gpus.len()));
        }
        gpus.truncate(declared.unwrap_or(limits::GPUS) as usize);
        Ok(Self(gpus))
    }

    pub fn count(&self) -> u32 {
        self.0.len() as u32
    }

    /// Returns the environment variables that give a run the GPUs at these positions.
    pub fn variables(&self, positions: &[u32], confined: bool) -> Vec<(&'static str, String)> {
        // CUDA numbers only the devices that it can open, so in a sandbox the machine's numbers are wrong.
        let name = |gpu: &Gpu| match &gpu.uuid {
            Some(uuid) if confined => uuid.clone(),
            _ => gpu.name.clone(),
        };
        let mut all = vec![(VISIBLE_DEVICES, self.at(positions).map(name).collect::<Vec<_>>().join(","))];
        if !positions.is_empty() {
            // This is the order of `nvidia-smi`. CUDA's own order puts the fastest first.
            all.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()));
        }
        all
    }

    /// Returns the N of `/dev/nvidiaN` for the GPUs at these positions.
    pub fn devices(&self, positions: &[u32]) -> Vec<u32> {
        self.at(positions).filter_map(|gpu| gpu.device).collect()
    }

    fn at(&self, positions: &[u32]) -> impl Iterator<Item = &Gpu> {
        positions.iter().filter_map(|&position| self.0.get(position as usize))
    }

    fn position(&self, uuid: &str) -> Option<u32> {
        self.0.iter().position(|gpu| gpu.uuid.as_deref() == Some(uuid)).map(|position| position as u32)
    }
}

impl Gpu {
    fn undetected(name: &str) -> Self {
        Self { name: name.into(), uuid: None, device: name.parse().ok() }
    }
}

/// Tells the scheduler which GPUs are in use by programs that are not the site's jobs.
pub struct GpuMonitor {
    core: Arc<AgentCore>,
    keeper_dirs: KeeperDirs,
    gpus: Gpus,
}

impl GpuMonitor {
    pub fn new(core: &Arc<AgentCore>, keeper_dirs: &KeeperDirs, gpus: Gpus) -> Arc<Self> {
        Arc::new(Self { core: core.clone(), keeper_dirs: keeper_dirs.clone(), gpus })
    }

    /// Returns once the scheduler knows which GPUs are in use, and keeps it informed from then on.
    pub async fn start(self: Arc<Self>) {
        if self.gpus.0.iter().all(|gpu| gpu.uuid.is_none()) {
            return;
        }
        self.report().await;
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                self.report().await;
            }
        });
    }

    async fn report(self: &Arc<Self>) {
        let in_use = match self.used_by_others().await {
            Ok(in_use) => {
                self.core.notices.clear("gpus");
                in_use
            }
            Err(error) => {
                self.core
                    .notices
                    .set("gpus", format!("no GPU counts as free until nvidia-smi works again: {error}"));
                (0..self.gpus.count()).collect()
            }
        };
        self.core.handle(Event::GpusInUse(in_use));
    }

    async fn used_by_others(self: &Arc<Self>) -> io::Result<BTreeSet<u32>> {
        let mut held = self.core.view(Site::held_gpus);
        let processes = query("--query-compute-apps=gpu_uuid,pid").await?;
        held.extend(self.core.view(Site::held_gpus));
        let this = self.clone();
        let foreign_use = move |(uuid, pid): (String, String)| {
            let position = this.gpus.position(&uuid)?;
            let is_job = pid.parse().ok().and_then(|pid| runner::is_job(&this.keeper_dirs, pid));
            // A process that has ended, or is seen from a container, is most likely the GPU's holder.
            if is_job.unwrap_or(held.contains(&position)) { None } else { Some(position) }
        };
        Ok(crate::blocking(move || processes.into_iter().filter_map(foreign_use).collect()).await)
    }
}

async fn detect() -> Vec<Gpu> {
    let rows = query("--query-gpu=index,uuid").await.unwrap_or_else(|error| {
        if error.kind() != io::ErrorKind::NotFound {
            tracing::warn!(
                "nvidia-smi found no GPUs ({error}): mend it and restart, or declare them with --gpus"
            );
        }
        Vec::new()
    });
    let devices = runner::gpu_devices();
    let gpu = |(name, uuid): (String, String)| {
        let index = name.parse().ok()?;
        let device = devices.iter().find(|device| device.uuid == uuid).map_or(index, |device| device.number);
        Some(Gpu { name, device: Some(device), uuid: Some(uuid) })
    };
    rows.into_iter().filter_map(gpu).collect()
}

/// Reads the list as CUDA does: numbers or beginnings of UUIDs, up to the first that names nothing.
fn visible(list: &str, detected: &[Gpu]) -> Vec<Gpu> {
    let named = |entry: &str| {
        let by_uuid = entry.starts_with("GPU-");
        let is_it = |gpu: &&Gpu| {
            gpu.name == entry || by_uuid && gpu.uuid.as_ref().is_some_and(|id| id.starts_with(entry))
        };
        let plausible =
            entry.starts_with("MIG-") || detected.is_empty() && (by_uuid || entry.parse::<u32>().is_ok());
        detected.iter().find(is_it).cloned().or_else(|| plausible.then(|| Gpu::undetected(entry)))
    };
    let mut seen = BTreeSet::new();
    list.split(',').map(str::trim).map_while(named).filter(|gpu| seen.insert(gpu.name.clone())).collect()
}

/// Asks `nvidia-smi` for two fields, and returns its rows.
async fn query(fields: &str) -> io::Result<Vec<(String, String)>> {
    let mut command = tokio::process::Command::new("nvidia-smi");
    command.args([fields, "--format=csv,noheader"]).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(QUERY_TIMEOUT, command.output()).await;
    let output = output.map_err(|_| io::Error::other("it does not answer"))??;
    // `nvidia-smi` writes its errors to stdout too.
    let text = String::from_utf8_lossy(&output.stdout);
    if !output.status.success() {
        return Err(io::Error::other(text.lines().next().map_or(output.status.to_string(), Into::into)));
    }
    let rows = text.lines().filter_map(|line| line.split_once(','));
    Ok(rows.map(|(first, second)| (first.trim().into(), second.trim().into())).collect())
}
