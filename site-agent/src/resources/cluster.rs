//! For a site that is a Slurm cluster: finds its share of the cluster, and follows the cluster's load.

use std::sync::Arc;

use common::{BackendCapabilities, Capacity, ClusterLoad, Resources};
use runner::slurm::{SlurmCluster, SlurmError, SlurmOptions};
use scheduler::Event;

use crate::core::AgentCore;
use crate::settings::{BadSettings, Settings};
use crate::{machine, users};

/// The site's share of the cores if the owner names none, unless one node has more.
const DEFAULT_CORES: u32 = 64;
/// The whole partition is looked at less often than this site's own jobs, since that costs more.
const POLLS_PER_SURVEY: u32 = 3;

/// Checks that the site can submit to Slurm. Returns `None` for a site that runs its jobs itself.
pub async fn find_cluster(
    settings: &Settings,
    dirs: &runner::KeeperDirs,
) -> Result<Option<Arc<SlurmCluster>>, BadSettings> {
    let refuse = |problem: String| Err(settings.blame("slurm", problem));
    let Some(given) = settings.slurm.clone() else {
        // A forgotten option must not put a cluster's jobs on its login node.
        if runner::slurm::is_used(dirs) {
            return refuse(
                "the site in this directory submits to Slurm: add --slurm, or use a new --dir".into(),
            );
        }
        return Ok(None);
    };
    if users::is_root() {
        return refuse(
            "every job would run as root on the cluster: start this agent as an ordinary user".into(),
        );
    }
    let options = SlurmOptions {
        partition: given.partition,
        account: given.account,
        time: given.time,
        options: given.options,
        poll: given.poll,
    };
    match SlurmCluster::find(dirs, options).await {
        Ok(slurm) => Ok(Some(slurm.into())),
        Err(SlurmError::Refused(cause)) => refuse(format!(
            "cannot submit to Slurm: {cause}: run the agent on a login node, with a --partition, --account and slurm.time that sbatch accepts"
        )),
        Err(outage) => refuse(format!("{outage}: try again once `sbatch` works")),
    }
}

/// Returns the site's share of the cluster.
pub fn capacity(slurm: &SlurmCluster, settings: &Settings) -> Capacity {
    let (all, node) = slurm.partition.resources(machine::memory());
    let share = Resources {
        cores: settings.cores.unwrap_or(DEFAULT_CORES.max(node.cores)),
        memory: settings.memory.unwrap_or(all.memory),
        gpus: settings.gpus.unwrap_or(all.gpus),
    };
    let mut capacity = Capacity {
        resources: share.meet(all),
        labels: settings.labels.clone(),
        per_task_limit: Some(node),
        backend: BackendCapabilities::SLURM,
        max_time_limit: slurm.partition.longest,
    };
    // With this label, a script's `#SBATCH --partition` leads here.
    if capacity.labels.len() < common::limits::LABELS {
        capacity.labels.entry("partition".into()).or_insert(slurm.partition.name.clone());
    }
    capacity
}

/// Keeps the scheduler told of the cluster's load, for as long as it is polled.
pub async fn monitor_cluster(core: &AgentCore, slurm: &SlurmCluster) {
    let mut load = ClusterLoad::default();
    loop {
        match slurm.read_load(load.wait.is_none()).await {
            Ok(surveyed) => {
                core.notices.clear("slurm");
                load = surveyed;
            }
            Err(error) => {
                core.notices
                    .set("slurm", format!("this site takes no guests until it can submit again: {error}"));
                load.wait = None;
            }
        }
        core.handle(Event::Cluster(load));
        tokio::time::sleep(slurm.options.poll * POLLS_PER_SURVEY).await;
    }
}
