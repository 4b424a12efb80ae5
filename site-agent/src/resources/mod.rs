//! Finds what a site has to offer: this machine's resources, or a share of a Slurm cluster.

mod cluster;
mod gpus;

use std::fmt;
use std::sync::Arc;

use common::{Capacity, Resources, Sandbox, SandboxProfile, Speed};
use runner::slurm::SlurmCluster;
use scheduler::SiteConfig;

pub use self::cluster::{find_cluster, monitor_cluster};
pub use self::gpus::{GpuMonitor, Gpus};
use crate::machine;
use crate::settings::{BadSettings, Settings};

/// What this machine has, according to the settings or else to measurement.
pub struct Hardware {
    cores: u32,
    gpus: Gpus,
    speed: Speed,
    sandbox: Sandbox,
}

/// The resources on which the site runs jobs.
pub struct SiteResources {
    pub gpus: Gpus,
    /// The sandbox of the agent's own machine. A cluster's compute nodes may have another.
    pub sandbox: Sandbox,
    speed: Speed,
    /// The cluster to which tasks go, if they do not run on this machine.
    pub slurm: Option<Arc<SlurmCluster>>,
    capacity: Capacity,
}

impl Hardware {
    pub async fn find(settings: &Settings) -> Result<Self, BadSettings> {
        let cores = settings.cores.unwrap_or_else(machine::cores);
        let speed = settings.speed.unwrap_or_else(machine::speed);
        // A site that runs nothing on this machine has no use for its GPUs.
        let gpus =
            if settings.slurm.is_some() { Some(0) } else { settings.gpus.or((cores == 0).then_some(0)) };
        let gpus = Gpus::find(gpus).await.map_err(|error| settings.blame("gpus", error))?;
        Ok(Self { cores, gpus, speed, sandbox: crate::blocking(runner::probe_sandbox).await })
    }
}

impl SiteResources {
    pub fn new(settings: &Settings, hardware: Hardware, slurm: Option<Arc<SlurmCluster>>) -> Self {
        let capacity = slurm.as_ref().map(|slurm| cluster::capacity(slurm, settings)).unwrap_or_else(|| {
            let memory = settings.memory.unwrap_or_else(machine::memory);
            let resources = Resources { cores: hardware.cores, memory, gpus: hardware.gpus.count() };
            Capacity::new(resources, settings.labels.clone())
        });
        Self { gpus: hardware.gpus, sandbox: hardware.sandbox, speed: hardware.speed, slurm, capacity }
    }

    /// Returns the scheduler's configuration, for a site that is dialled at `addresses`.
    pub fn site_config(&self, settings: &Settings, addresses: Vec<String>) -> SiteConfig {
        SiteConfig {
            capacity: self.capacity.clone(),
            longest: self.slurm.as_ref().and_then(|slurm| slurm.default_time()),
            addresses,
            neighbours: settings.neighbours.clone(),
            thresholds: settings.load,
            lost_after: settings.lost_after,
            speed: self.speed,
            accept_up_to: settings.accept_up_to,
            order: settings.order,
            queues: settings.rules.clone(),
            disk: settings.classes.map(|classes| classes.disk()),
            fit: settings.reservations.fit,
            others_may_suspend: settings.reservations.others_may_suspend,
            suspend_guests: settings.suspend_guests,
            planner: settings.planner,
            probe: settings.probe.is_some(),
            sandbox: SandboxProfile::new(self.sandbox.kind(), &settings.trust),
            ..SiteConfig::default()
        }
    }
}

impl fmt::Display for SiteResources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let resources = self.capacity.resources;
        match &self.slurm {
            _ if resources.cores == 0 => write!(f, "0 cores"),
            Some(slurm) => write!(f, "a share of {resources} in Slurm's partition {}", slurm.partition.name),
            None => write!(f, "{resources}"),
        }
    }
}
