//! How busy the partition is with everyone's jobs, and when another would start.

use std::time::{Duration, SystemTime};

use common::{ClusterLoad, Resources};
use slurm_dialect::replies::{sbatch, sinfo, squeue};

use super::commands::call;
use super::partition::list_nodes;
use super::{SlurmCluster, SlurmError};

/// The time from `sbatch` to a start on idle cores.
const LAUNCH_DELAY: Duration = Duration::from_secs(1);

impl SlurmCluster {
    /// Measures the partition's load.
    ///
    /// A prediction of the wait uses up a job id. So Slurm is asked for one only if the partition is busy, or if
    /// the caller sets `must_predict` to learn whether a submit would work.
    pub async fn read_load(&self, must_predict: bool) -> Result<ClusterLoad, SlurmError> {
        let name = &self.partition.name;
        let nodes = list_nodes(name).await?;
        let pending = squeue::pending_cores(&call("squeue", squeue::pending_cores_args(name)).await?.stdout);
        let allocated: u64 = nodes.iter().map(|group| group.allocated).sum();
        let idle: u64 = nodes.iter().map(|group| group.idle).sum();
        let is_busy = idle == 0 || pending > 0;
        let wait = if must_predict || is_busy { self.predict_wait().await? } else { Duration::ZERO };
        Ok(ClusterLoad {
            cores: allocated + idle,
            demand: pending.saturating_add(allocated),
            wait: Some(wait + LAUNCH_DELAY),
        })
    }

    /// Whether any node has a core idle, so that a refusal cannot be put down to maintenance.
    pub(super) async fn has_idle_core(&self) -> bool {
        let reply = call("sinfo", sinfo::idle_cores_args(&self.partition.name)).await;
        reply.is_ok_and(|reply| sinfo::has_idle_core(&reply.stdout))
    }

    /// Asks Slurm how long a job of one core would wait.
    pub(super) async fn predict_wait(&self) -> Result<Duration, SlurmError> {
        let mut args = self.sbatch_options(Resources::cores(1), 1, None);
        args.extend(["--test-only", "--wrap=true"].map(String::from));
        let stderr = call("sbatch", args).await?.stderr;
        let start = sbatch::predicted_start(&stderr)
            .ok_or_else(|| SlurmError::Refused(format!("sbatch --test-only names no start: {stderr:?}")))?;
        Ok(start.duration_since(SystemTime::now()).unwrap_or_default())
    }
}
