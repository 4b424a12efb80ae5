//! A site that is a Slurm cluster: what it offers, and keeping the scheduler told of the cluster's load.

use std::sync::Arc;

use common::{BackendCapabilities, Capacity, ClusterLoad, Resources};
use runner::slurm::{Slurm, SlurmOptions, Trouble};
use scheduler::Event;

use crate::agent::Agent;
use crate::settings::{BadSettings, Settings};
use crate::{machine, trust};

/// The share where the owner names none, unless one node has more.
const DEFAULT_CORES: u32 = 64;
/// The whole partition costs more to look at than our own jobs do.
const POLLS_PER_SURVEY: u32 = 3;

/// `None` for a site that runs its jobs itself.
pub async fn find(settings: &Settings, dirs: &runner::KeeperDirs) -> Result<Option<Arc<Slurm>>, BadSettings> {
    let refuse = |problem: String| Err(settings.blame("slurm", problem));
    let Some(given) = settings.slurm.clone() else {
        // A forgotten option must not put a cluster's jobs on its login node.
        return match runner::slurm::is_used(dirs) {
            true => {
                refuse("the site in this directory submits to Slurm: add --slurm, or use a new --dir".into())
            }
            false => Ok(None),
        };
    };
    if trust::is_root() {
        return refuse(
            "every job would run as root on the cluster: start this agent as an ordinary user".into(),
        );
    }
    let terms = SlurmOptions {
        partition: given.partition,
        account: given.account,
        time: given.time,
        options: given.options,
        poll: given.poll,
    };
    match Slurm::find(dirs, terms).await {
        Ok(slurm) => Ok(Some(slurm.into())),
        Err(Trouble::Refused(cause)) => refuse(format!(
            "cannot submit to Slurm: {cause}: run the agent on a login node, with a --partition, --account and slurm.time that sbatch accepts"
        )),
        Err(outage) => refuse(format!("{outage}: try again once `sbatch` works")),
    }
}

pub fn capacity(slurm: &Slurm, settings: &Settings) -> Capacity {
    let (all, node) = slurm.partition.resources(machine::memory());
    let share = Resources {
        cores: settings.cores.unwrap_or(DEFAULT_CORES.max(node.cores)),
        memory: settings.memory.unwrap_or(all.memory),
        gpus: settings.gpus.unwrap_or(all.gpus),
    };
    let mut capacity = Capacity {
        resources: share.meet(all),
        labels: settings.labels.clone(),
        most: Some(node),
        backend: BackendCapabilities::SLURM,
        longest: slurm.partition.longest,
    };
    // So that a script's `#SBATCH --partition` leads here.
    if capacity.labels.len() < common::limits::LABELS {
        capacity.labels.entry("partition".into()).or_insert(slurm.partition.name.clone());
    }
    capacity
}

impl Agent {
    pub async fn survey_cluster(self: &Arc<Self>, slurm: &Slurm) {
        let mut cluster = ClusterLoad::default();
        loop {
            let survey = slurm.survey(cluster.wait.is_none()).await;
            let trouble = |trouble| format!("this site takes no guests until it can submit again: {trouble}");
            self.notice("slurm", survey.as_ref().err().map(trouble));
            cluster = survey.unwrap_or(ClusterLoad { wait: None, ..cluster });
            self.handle(Event::Cluster(cluster));
            tokio::time::sleep(slurm.terms.poll * POLLS_PER_SURVEY).await;
        }
    }
}
