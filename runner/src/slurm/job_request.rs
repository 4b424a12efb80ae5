//! What to ask of Slurm for a job.

use std::time::Duration;

use common::{JobSpec, Resources};

use super::SlurmCluster;

/// Beyond a job's own limits, which its node enforces: for the keeper, and for copying files in and out.
const TIME_MARGIN: Duration = Duration::from_secs(120);
const MEMORY_MARGIN: u64 = 32 << 20;

impl SlurmCluster {
    /// The time after which a job without a limit is ended.
    pub fn default_time(&self) -> Option<Duration> {
        self.terms.time.into_iter().chain(self.partition.longest).min()
    }

    /// Whether the partition could ever run the job.
    pub fn vet(&self, spec: &JobSpec, is_confined: bool) -> Result<(), String> {
        let (name, size) = (&self.partition.name, spec.requirements.resources);
        match self.partition.longest {
            Some(longest) if spec.time_limit > Some(longest) => Err(format!(
                "the partition {name} allows a --time of at most {} minutes",
                longest.as_secs() / 60
            )),
            _ if self.nodes_that_fit(size).next().is_none() => {
                Err(format!("no one node of the partition {name} has {size}"))
            }
            _ if is_confined && spec.requirements.labels.contains_key("srun") => {
                Err("a guest cannot call srun from its sandbox".into())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn options_for(&self, spec: &JobSpec) -> Vec<String> {
        let size = spec.requirements.resources;
        // A script's `srun` counts on the tasks that it asked for.
        let tasks = spec.slurm.as_ref().and_then(|_| spec.env.get("SLURM_NTASKS")?.parse().ok());
        let tasks = tasks.filter(|&tasks| size.cores.is_multiple_of(tasks)).unwrap_or(1);
        self.options(size, tasks, spec.time_limit)
    }

    /// The owner's options come first, so that they cannot undo the others.
    pub(super) fn options(&self, size: Resources, tasks: u32, limit: Option<Duration>) -> Vec<String> {
        let mut options = self.terms.options.clone();
        options.extend(["--no-requeue", "--nodes=1", "--export=ALL"].map(String::from));
        options.push(format!("--partition={}", self.partition.name));
        options.extend(self.terms.account.iter().map(|account| format!("--account={account}")));
        options.extend([format!("--ntasks={tasks}"), format!("--cpus-per-task={}", size.cores / tasks)]);
        options.extend((size.gpus > 0).then(|| format!("--gres=gpu:{}", size.gpus)));
        options.extend(self.memory_for(size).map(|bytes| format!("--mem={}M", bytes.div_ceil(1 << 20))));
        // The owner's default may be the most that a QOS allows.
        let ceiling = |limit| {
            self.terms.time.filter(|&time| limit <= time).into_iter().chain(self.partition.longest).min()
        };
        let own =
            limit.map(|limit| limit.saturating_add(TIME_MARGIN).min(ceiling(limit).unwrap_or(Duration::MAX)));
        // Left out, it would be the partition's default, which is often minutes. Zero is no limit.
        options.push(format!(
            "--time={}",
            own.or(self.default_time()).map_or(0, |time| time.as_secs().div_ceil(60))
        ));
        options
    }

    fn memory_for(&self, size: Resources) -> Option<u64> {
        let counted = self.nodes_that_fit(size).filter(|node| node.memory > 0);
        match size.memory {
            0 if self.partition.has_default_memory => None,
            0 => counted
                .map(|node| {
                    ((node.memory >> 20) * u64::from(size.cores) / u64::from(node.cores)).max(1) << 20
                })
                .min(),
            asked => counted.map(|node| node.memory.min(asked.saturating_add(MEMORY_MARGIN))).max(),
        }
    }

    fn nodes_that_fit(&self, size: Resources) -> impl Iterator<Item = Resources> {
        let fits = move |node: &Resources| {
            node.covers(Resources { memory: if node.memory == 0 { 0 } else { size.memory }, ..size })
        };
        self.partition.nodes.iter().map(|nodes| nodes.size).filter(fits)
    }
}

#[cfg(test)]
mod tests {
    use super::super::partition::NodeGroup;
    use super::super::{Partition, SlurmOptions};
    use super::*;

    fn asked(size: Resources, minutes: Option<u64>) -> String {
        let node = Resources { cores: 8, memory: 8_000 << 20, gpus: 2 };
        let nodes = vec![NodeGroup { count: 1, size: node, allocated: 0, idle: 8 }];
        let longest = Some(Duration::from_secs(3_600));
        let partition = Partition { name: "p".into(), longest, has_default_memory: false, nodes };
        let terms = SlurmOptions {
            partition: None,
            account: None,
            time: None,
            options: Vec::new(),
            poll: Duration::ZERO,
        };
        let limit = minutes.map(|minutes| Duration::from_secs(minutes * 60));
        SlurmCluster { terms, partition }.options(size, 1, limit)[5..].join(" ")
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
