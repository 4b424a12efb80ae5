//! Turns what a job needs into options for `sbatch`.

use std::time::Duration;

use common::cause::UnfitCause;
use common::{JobSpec, Resources};
use slurm_dialect::size::{MEBIBYTE, to_mebibytes};
use slurm_dialect::{time, variables};

use super::SlurmCluster;

/// Slurm is asked for this much more time than the job's own limit, for copying files in and out.
const TIME_MARGIN: Duration = Duration::from_secs(120);
/// Slurm is asked for this much more memory than the job's own limit, for the process that supervises it.
const MEMORY_MARGIN: u64 = 32 * MEBIBYTE;

impl SlurmCluster {
    /// The time after which a job without a limit is ended.
    pub fn default_time(&self) -> Option<Duration> {
        self.options.time.into_iter().chain(self.partition.longest).min()
    }

    /// Checks that the partition could ever run the job.
    pub fn check_job(&self, spec: &JobSpec, is_confined: bool) -> Result<(), UnfitCause> {
        let partition = self.partition.name.as_str().into();
        let size = spec.requirements.resources;
        if let Some(longest) = self.partition.longest
            && spec.time_limit > Some(longest)
        {
            let minutes = longest.as_secs() / 60;
            return Err(UnfitCause::OverPartitionTime { partition, minutes });
        }
        if self.nodes_that_fit(size).next().is_none() {
            return Err(UnfitCause::NoNodeFits { partition, size });
        }
        if is_confined && spec.requirements.labels.contains_key("srun") {
            return Err(UnfitCause::SrunInSandbox);
        }
        Ok(())
    }

    pub(super) fn sbatch_options_for(&self, spec: &JobSpec) -> Vec<String> {
        let size = spec.requirements.resources;
        // A script's `srun` counts on the tasks that it asked for.
        let tasks = spec.slurm.as_ref().and_then(|_| spec.env.get(variables::TASK_COUNT)?.parse().ok());
        let tasks = tasks.filter(|&tasks| size.cores.is_multiple_of(tasks)).unwrap_or(1);
        self.sbatch_options(size, tasks, spec.time_limit)
    }

    /// The owner's options come first, so that they cannot undo the others.
    pub(super) fn sbatch_options(&self, size: Resources, tasks: u32, limit: Option<Duration>) -> Vec<String> {
        let mut options = self.options.options.clone();
        options.extend(["--no-requeue", "--nodes=1", "--export=ALL"].map(String::from));
        options.push(format!("--partition={}", self.partition.name));
        if let Some(account) = &self.options.account {
            options.push(format!("--account={account}"));
        }
        options.extend([format!("--ntasks={tasks}"), format!("--cpus-per-task={}", size.cores / tasks)]);
        if size.gpus > 0 {
            options.push(format!("--gres=gpu:{}", size.gpus));
        }
        if let Some(bytes) = self.memory_to_request(size) {
            options.push(format!("--mem={}M", to_mebibytes(bytes)));
        }
        // Without `--time` the job would get the partition's default, which is often only minutes.
        options.push(format!("--time={}", time::to_minutes(self.time_to_request(limit))));
        options
    }

    fn time_to_request(&self, limit: Option<Duration>) -> Option<Duration> {
        let Some(limit) = limit else { return self.default_time() };
        // The owner's default may be the most that a QOS allows, so the margin alone must not pass it.
        let owners_default = self.options.time.filter(|&time| limit <= time);
        [Some(limit.saturating_add(TIME_MARGIN)), owners_default, self.partition.longest]
            .into_iter()
            .flatten()
            .min()
    }

    /// A job without a limit gets the cluster's default, or else the share of a node that its cores are.
    fn memory_to_request(&self, size: Resources) -> Option<u64> {
        let counted = self.nodes_that_fit(size).filter(|node| node.memory > 0);
        let share_of = |node: Resources| {
            (node.memory / MEBIBYTE * u64::from(size.cores) / u64::from(node.cores)).max(1) * MEBIBYTE
        };
        match size.memory {
            0 if self.partition.has_default_memory => None,
            0 => counted.map(share_of).min(),
            asked => counted.map(|node| node.memory.min(asked.saturating_add(MEMORY_MARGIN))).max(),
        }
    }

    /// The sizes of the nodes that could hold the job. Memory that Slurm does not count is taken to be enough.
    fn nodes_that_fit(&self, size: Resources) -> impl Iterator<Item = Resources> {
        let fits = move |node: &Resources| {
            node.covers(Resources { memory: if node.memory == 0 { 0 } else { size.memory }, ..size })
        };
        self.partition.nodes.iter().map(|nodes| nodes.size).filter(fits)
    }
}

#[cfg(test)]
mod tests {
    use slurm_dialect::replies::sinfo::NodeGroup;

    use super::super::{Partition, SlurmOptions};
    use super::*;

    fn asked(size: Resources, minutes: Option<u64>) -> String {
        let node = Resources { cores: 8, memory: 8_000 << 20, gpus: 2 };
        let nodes = vec![NodeGroup { count: 1, size: node, allocated: 0, idle: 8 }];
        let longest = Some(Duration::from_secs(3_600));
        let partition = Partition { name: "p".into(), longest, has_default_memory: false, nodes };
        let options = SlurmOptions {
            partition: None,
            account: None,
            time: None,
            options: Vec::new(),
            poll: Duration::ZERO,
        };
        let limit = minutes.map(|minutes| Duration::from_secs(minutes * 60));
        SlurmCluster { options, partition }.sbatch_options(size, 1, limit)[5..].join(" ")
    }

    #[test]
    fn a_job_without_limits_gets_its_cores_share_of_memory_and_the_longest_time() {
        assert_eq!(asked(Resources::cores(2), None), "--cpus-per-task=2 --mem=2000M --time=60");
    }

    #[test]
    fn limits_get_a_margin_as_far_as_the_partition_allows() {
        let size = |mebibytes: u64| Resources { cores: 1, memory: mebibytes << 20, gpus: 1 };
        assert_eq!(asked(size(100), Some(10)), "--cpus-per-task=1 --gres=gpu:1 --mem=132M --time=12");
        assert_eq!(asked(size(8_000), Some(60)), "--cpus-per-task=1 --gres=gpu:1 --mem=8000M --time=60");
    }
}
