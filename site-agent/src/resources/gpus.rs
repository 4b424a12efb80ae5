//! The site's GPUs: which there are, what a job calls them, and which the machine's owner is using.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use common::limits;
use scheduler::{Event, Site};

use crate::agent::Agent;

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
/// `nvidia-smi` takes seconds to wake idle GPUs, and hangs on a broken one.
const PATIENCE: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(5);

/// In the order of the scheduler's positions.
#[derive(Debug, Default)]
pub struct Gpus(Vec<Gpu>);

#[derive(Clone, Debug, PartialEq)]
struct Gpu {
    /// Its number in `nvidia-smi`, or else what the agent's own `CUDA_VISIBLE_DEVICES` calls it.
    name: String,
    /// Unknown for one that was declared and not detected.
    uuid: Option<String>,
    /// The N of its `/dev/nvidiaN`.
    device: Option<u32>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot offer {0} GPUs, as {VISIBLE} leaves the agent {1}: lower `gpus`, or unset the variable")]
pub struct TooFew(u32, usize);

impl Gpus {
    pub async fn find(declared: Option<u32>) -> Result<Self, TooFew> {
        if declared == Some(0) {
            return Ok(Self::default());
        }
        let detected = detect().await;
        let mut gpus = match env::var(VISIBLE) {
            Ok(list) => visible(&list, &detected),
            Err(_) => {
                let unseen = (0..declared.unwrap_or(0)).map(|number| Gpu::undetected(&number.to_string()));
                let unseen = unseen.filter(|gpu| detected.iter().all(|seen| seen.name != gpu.name));
                detected.iter().cloned().chain(unseen).collect()
            }
        };
        if let Some(count) = declared.filter(|&count| count as usize > gpus.len()) {
            return Err(TooFew(count, gpus.len()));
        }
        gpus.truncate(declared.unwrap_or(limits::GPUS) as usize);
        Ok(Self(gpus))
    }

    pub fn count(&self) -> u32 {
        self.0.len() as u32
    }

    pub fn variables(&self, positions: &[u32], confined: bool) -> Vec<(&'static str, String)> {
        // CUDA numbers only the devices that it can open, so in a sandbox the machine's numbers are wrong.
        let name = |gpu: &Gpu| gpu.uuid.as_ref().filter(|_| confined).unwrap_or(&gpu.name).clone();
        let mut all = vec![(VISIBLE, self.at(positions).map(name).collect::<Vec<_>>().join(","))];
        if !positions.is_empty() {
            // The order of `nvidia-smi`. CUDA's own is fastest first.
            all.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()));
        }
        all
    }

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

impl Agent {
    /// Returns once the scheduler knows which GPUs are in use, and keeps it informed from then on.
    pub async fn watch_gpus(self: Arc<Self>) {
        if self.gpus.0.iter().all(|gpu| gpu.uuid.is_none()) {
            return;
        }
        self.report_gpus().await;
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(PERIOD).await;
                self.report_gpus().await;
            }
        });
    }

    async fn report_gpus(self: &Arc<Self>) {
        let in_use = self.owners_gpus().await;
        let trouble = |error| format!("no GPU counts as free until nvidia-smi works again: {error}");
        self.notice("gpus", in_use.as_ref().err().map(trouble));
        self.handle(Event::GpusInUse(in_use.unwrap_or_else(|_| (0..self.gpus.count()).collect())));
    }

    async fn owners_gpus(self: &Arc<Self>) -> io::Result<BTreeSet<u32>> {
        let mut held = self.view(Site::held_gpus);
        let processes = query("--query-compute-apps=gpu_uuid,pid").await?;
        held.extend(self.view(Site::held_gpus));
        let agent = self.clone();
        let owners = move |(uuid, pid): (String, String)| {
            let position = agent.gpus.position(&uuid)?;
            let ours = pid.parse().ok().and_then(|pid| runner::is_job(&agent.runner, pid));
            // A process that has ended, or is seen from a container, is most likely the GPU's holder.
            (!ours.unwrap_or(held.contains(&position))).then_some(position)
        };
        Ok(crate::blocking(move || processes.into_iter().filter_map(owners).collect()).await)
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

/// The rows of a query for two fields.
async fn query(fields: &str) -> io::Result<Vec<(String, String)>> {
    let mut command = tokio::process::Command::new("nvidia-smi");
    command.args([fields, "--format=csv,noheader"]).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(PATIENCE, command.output()).await;
    let output = output.map_err(|_| io::Error::other("it does not answer"))??;
    // Its complaints go to stdout too.
    let text = String::from_utf8_lossy(&output.stdout);
    if !output.status.success() {
        return Err(io::Error::other(text.lines().next().map_or(output.status.to_string(), Into::into)));
    }
    let rows = text.lines().filter_map(|line| line.split_once(','));
    Ok(rows.map(|(first, second)| (first.trim().into(), second.trim().into())).collect())
}
