//! How busy the partition is with everyone's jobs, and when another would start.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use common::{ClusterLoad, Indices, Resources};

use super::SlurmCluster;
use super::commands::{SlurmError, call};
use super::partition::{NodeGroup, number};

/// From `sbatch` to a start on idle cores.
const LAUNCH_DELAY: Duration = Duration::from_secs(1);

impl SlurmCluster {
    /// A prediction uses up a job id, so one is asked for only if the partition is busy or `is_in_doubt`.
    pub async fn survey(&self, is_in_doubt: bool) -> Result<ClusterLoad, SlurmError> {
        let name = &self.partition.name;
        let nodes = NodeGroup::list(name).await?;
        let args = ["--noheader", "--states=PENDING", "--format=%C|%K|%r", "--partition", name];
        let queued =
            call("squeue", args).await?.stdout.lines().filter_map(queued_cores).fold(0, u64::saturating_add);
        let (allocated, idle) =
            nodes.iter().fold((0, 0), |(allocated, idle), it| (allocated + it.allocated, idle + it.idle));
        let wait =
            if is_in_doubt || idle == 0 || queued > 0 { self.predict_wait().await? } else { Duration::ZERO };
        Ok(ClusterLoad {
            cores: allocated + idle,
            demand: queued.saturating_add(allocated),
            wait: Some(wait + LAUNCH_DELAY),
        })
    }

    /// Whether any node has a core idle, so that a refusal cannot be put down to maintenance.
    pub(super) async fn has_idle_core(&self) -> bool {
        let args = ["--noheader", "--format=%a %C", "--partition", &self.partition.name];
        let has_idle = |line: &str| {
            line.starts_with("up ") && line.split('/').nth(1).is_some_and(|idle| number(idle) > 0)
        };
        call("sinfo", args).await.is_ok_and(|reply| reply.stdout.lines().any(has_idle))
    }

    /// Slurm's own forecast of the wait for one core.
    pub(super) async fn predict_wait(&self) -> Result<Duration, SlurmError> {
        let mut args = self.options(Resources::cores(1), 1, None);
        args.extend(["--test-only", "--wrap=true"].map(String::from));
        let said = call("sbatch", args).await?.stderr;
        let start = said
            .split_once("to start at ")
            .and_then(|(_, rest)| rest.split([' ', '\n']).next()?.parse::<u32>().ok());
        let start = start
            .ok_or_else(|| SlurmError::Refused(format!("sbatch --test-only names no start: {said:?}")))?;
        Ok((UNIX_EPOCH + Duration::from_secs(start.into()))
            .duration_since(SystemTime::now())
            .unwrap_or_default())
    }
}

/// `None` for a job that waits for something other than its turn, such as a hold or a parent.
fn queued_cores(line: &str) -> Option<u64> {
    let [cores, indices, "None" | "Priority" | "Resources"] = *line.splitn(3, '|').collect::<Vec<_>>() else {
        return None;
    };
    let (indices, at_once) =
        indices.split_once('%').map_or((indices, u64::MAX), |(indices, most)| (indices, number(most)));
    Some(
        number(cores)
            .saturating_mul(indices.parse::<Indices>().map_or(1, |indices| indices.len().min(at_once))),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_counts_as_often_as_it_may_run_and_a_held_job_not_at_all() {
        let lines = ["4|N/A|Priority", "2|7-20|Resources", "2|7-20%3|Resources", "8|N/A|JobHeldUser"];
        assert_eq!(lines.map(queued_cores), [Some(4), Some(28), Some(6), None]);
    }
}
