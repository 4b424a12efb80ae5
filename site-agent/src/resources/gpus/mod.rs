//! The GPUs that the site offers, and what a task calls them.

mod detect;
mod monitor;
mod nvidia_smi;

use std::collections::BTreeSet;
use std::env;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use api::UnavailableGpu;
use common::limits;
use runner::GpuDriver;

use self::detect::{Detection, detect};
pub use self::monitor::GpuMonitor;
use self::nvidia_smi::Fault;
use crate::lock;

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// The site's GPUs. Clones share what the monitor finds.
#[derive(Clone, Debug, Default)]
pub struct Gpus {
    /// The scheduler knows each GPU by its position in this list.
    offered: Vec<Gpu>,
    driver: Option<GpuDriver>,
    /// What the owner is told if some GPU did not work when the agent started.
    start_notice: Option<String>,
    shared: Arc<MonitorFindings>,
}

#[derive(Debug, Default)]
struct MonitorFindings {
    unavailable: Mutex<Vec<UnavailableGpu>>,
    /// CUDA may skip a broken GPU when it numbers them, so while there is one, only UUIDs name the right ones.
    numbers_unreliable: AtomicBool,
}

#[derive(Clone, Debug, PartialEq)]
struct Gpu {
    /// Its number in `nvidia-smi`, or else what the agent's own `CUDA_VISIBLE_DEVICES` calls it.
    name: String,
    /// This is unknown for a GPU that was declared and not detected.
    uuid: Option<String>,
    /// The N of its `/dev/nvidiaN`, or for AMD its position in ROCm's order.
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
        let detection = detect().await;
        let offered = choose(&detection, env::var(VISIBLE_DEVICES).ok().as_deref(), declared)?;
        let start_notice = match detection.fault {
            None | Some(Fault::NotInstalled) => None,
            // A machine without a GPU often has the program all the same, so this is no standing notice.
            Some(fault) if detection.gpus.is_empty() => {
                tracing::warn!(
                    "nvidia-smi found no GPUs ({fault}): mend it and restart, or declare them with --gpus"
                );
                None
            }
            Some(fault) => Some(format!(
                "nvidia-smi failed for some GPU when the agent started ({fault}), so only the others are offered: \
                 mend it, and restart the agent"
            )),
        };
        Ok(Self { offered, driver: runner::gpu_driver(), start_notice, shared: Arc::default() })
    }

    pub fn count(&self) -> u32 {
        self.offered.len() as u32
    }

    /// The GPUs that other programs are using, or that have stopped working.
    pub fn unavailable(&self) -> Vec<UnavailableGpu> {
        lock(&self.shared.unavailable).clone()
    }

    /// Returns the environment variables that give a run the GPUs at these positions.
    pub fn variables(&self, positions: &[u32], confined: bool) -> Vec<(&'static str, String)> {
        let by_uuid = confined || self.shared.numbers_unreliable.load(Ordering::Relaxed);
        // CUDA and ROCm number only the devices that they can open, and a guest can open only its own.
        let renumbered = confined && matches!(self.driver, Some(GpuDriver::Nvidia | GpuDriver::Amd));
        let name = |(number, gpu): (usize, &Gpu)| match &gpu.uuid {
            Some(uuid) if by_uuid => uuid.clone(),
            _ if renumbered && gpu.device.is_some() => number.to_string(),
            _ => gpu.name.clone(),
        };
        let list = self.at(positions).enumerate().map(name).collect::<Vec<_>>().join(",");
        let mut all = vec![(VISIBLE_DEVICES, list.clone())];
        if self.driver == Some(GpuDriver::Amd) && !self.offered.is_empty() {
            // HIP prefers this variable, which the job may have brought along. An index that no GPU has hides them all.
            all.push(("HIP_VISIBLE_DEVICES", if list.is_empty() { "-1".into() } else { list }));
        }
        if !positions.is_empty() {
            // This is the order of `nvidia-smi`. CUDA's own order puts the fastest first.
            all.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()));
        }
        all
    }

    /// Returns the device numbers of the GPUs at these positions.
    pub fn devices(&self, positions: &[u32]) -> Vec<u32> {
        self.at(positions).filter_map(|gpu| gpu.device).collect()
    }

    fn at(&self, positions: &[u32]) -> impl Iterator<Item = &Gpu> {
        positions.iter().filter_map(|&position| self.offered.get(position as usize))
    }
}

impl Gpu {
    fn undetected(name: &str) -> Self {
        Self { name: name.into(), uuid: None, device: name.parse().ok() }
    }

    /// Whether an entry of `CUDA_VISIBLE_DEVICES` is its number, or the beginning of its UUID.
    fn is_named(&self, entry: &str) -> bool {
        let by_uuid = entry.starts_with("GPU-") && self.uuid.as_ref().is_some_and(|id| id.starts_with(entry));
        by_uuid || self.name == entry
    }
}

/// Chooses the GPUs to offer, given the agent's own `CUDA_VISIBLE_DEVICES` and the number in its settings.
fn choose(detection: &Detection, list: Option<&str>, declared: Option<u32>) -> Result<Vec<Gpu>, TooFewGpus> {
    let detected = &detection.gpus;
    // The broken GPU must neither be offered to make up the declared number, nor keep the agent from starting.
    let some_are_broken = detection.fault.is_some() && !detected.is_empty();
    let mut gpus = match list {
        Some(list) => visible(list, detected, some_are_broken),
        None if some_are_broken => detected.clone(),
        None => {
            let unseen = (0..declared.unwrap_or(0)).map(|number| Gpu::undetected(&number.to_string()));
            let unseen = unseen.filter(|gpu| detected.iter().all(|seen| seen.name != gpu.name));
            detected.iter().cloned().chain(unseen).collect()
        }
    };
    if let Some(count) = declared
        && count as usize > gpus.len()
        && !some_are_broken
    {
        return Err(TooFewGpus(count, gpus.len()));
    }
    gpus.truncate(declared.unwrap_or(limits::GPUS) as usize);
    Ok(gpus)
}

/// Reads the list as CUDA does, up to the first entry that names nothing. An entry for a broken GPU is skipped.
fn visible(list: &str, detected: &[Gpu], some_are_broken: bool) -> Vec<Gpu> {
    let (mut gpus, mut seen) = (Vec::new(), BTreeSet::new());
    for entry in list.split(',').map(str::trim) {
        let is_well_formed = entry.starts_with("GPU-") || entry.parse::<u32>().is_ok();
        let gpu = match detected.iter().find(|gpu| gpu.is_named(entry)) {
            Some(gpu) => gpu.clone(),
            None if entry.starts_with("MIG-") || is_well_formed && detected.is_empty() => {
                Gpu::undetected(entry)
            }
            None if is_well_formed && some_are_broken => continue,
            None => break,
        };
        if seen.insert(gpu.name.clone()) {
            gpus.push(gpu);
        }
    }
    gpus
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detected(index: u32) -> Gpu {
        Gpu { name: index.to_string(), uuid: Some(format!("GPU-{index}")), device: Some(index) }
    }

    #[test]
    fn a_broken_gpu_is_left_out_however_the_gpus_are_declared() {
        let detection = Detection { gpus: vec![detected(0), detected(2)], fault: Some(Fault::Timeout) };
        for (list, declared) in
            [(None, None), (None, Some(3)), (Some("0,1,2"), None), (Some("0,GPU-1,2"), Some(3))]
        {
            assert_eq!(choose(&detection, list, declared).unwrap(), detection.gpus, "{list:?} {declared:?}");
        }
        let sound = Detection { fault: None, ..detection };
        assert_eq!(choose(&sound, Some("0,7,2"), None).unwrap(), [detected(0)]);
    }

    #[test]
    fn a_guest_numbers_its_gpus_from_0_only_where_it_gets_a_device_for_each() {
        let site = |driver| {
            let offered = ["0", "1", "2"].map(Gpu::undetected).into();
            Gpus { offered, driver: Some(driver), ..Gpus::default() }
        };
        let list = |driver, confined| site(driver).variables(&[1, 2], confined).remove(0).1;
        assert_eq!(list(GpuDriver::Nvidia, true), "0,1");
        assert_eq!(list(GpuDriver::Amd, true), "0,1");
        assert_eq!(list(GpuDriver::Amd, false), "1,2");
        assert_eq!(list(GpuDriver::Wsl, true), "1,2");
        for (positions, expected) in [(&[2][..], "0"), (&[], "-1")] {
            let variables = site(GpuDriver::Amd).variables(positions, true);
            assert!(variables.contains(&("HIP_VISIBLE_DEVICES", expected.into())), "{variables:?}");
        }
    }
}
