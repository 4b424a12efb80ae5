//! What a partition has: its nodes and its limits.

use std::time::Duration;
use std::{fs, io};

use common::{Resources, limits};
use serde::{Deserialize, Serialize};
use slurm_dialect::replies::scontrol;
use slurm_dialect::replies::sinfo::{self, NodeGroup};

use super::SlurmError;
use super::commands::call;
use crate::KeeperDirs;

/// The partition that a site submits to. It is saved in the state directory, for a start during an outage.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Partition {
    pub name: String,
    /// The longest time limit that it allows.
    pub longest: Option<Duration>,
    /// Whether the cluster says what a job gets that asks for no memory. If not, it gets a whole node's.
    pub(super) has_default_memory: bool,
    pub(super) nodes: Vec<NodeGroup>,
}

impl Partition {
    /// Asks Slurm about the partition with that name, or else about the default one.
    pub(super) async fn find(wanted: Option<&str>) -> Result<Self, SlurmError> {
        let all = scontrol::partitions(&call("scontrol", scontrol::PARTITIONS_ARGS).await?.stdout);
        let found =
            all.iter().find(|settings| wanted.map_or(settings.is_default, |name| name == settings.name));
        let Some(settings) = found else {
            let names: Vec<_> = all.iter().map(|settings| settings.name.as_str()).collect();
            let missing =
                wanted.map_or("default partition".into(), |name| format!("partition named {name:?}"));
            return Err(SlurmError::Refused(format!(
                "the cluster has no {missing}, only {}",
                names.join(", ")
            )));
        };
        let config = call("scontrol", scontrol::CONFIG_ARGS).await?.stdout;
        let name = settings.name.clone();
        let nodes = list_nodes(&name).await?;
        if nodes.is_empty() {
            return Err(SlurmError::Refused(format!("the partition {name} has no nodes")));
        }
        let has_default_memory = settings.has_default_memory || scontrol::has_default_memory(&config);
        Ok(Self { name, longest: settings.max_time, has_default_memory, nodes })
    }

    pub(super) fn load(dirs: &KeeperDirs) -> Option<Self> {
        serde_json::from_slice(&fs::read(dirs.slurm().join("partition")).ok()?).ok()
    }

    pub(super) fn save(&self, dirs: &KeeperDirs) -> io::Result<()> {
        fs::create_dir_all(dirs.slurm())?;
        files::write_atomically(&dirs.slurm().join("partition"), &serde_json::to_vec(self)?)
    }

    /// Returns the sum over all nodes, and the most of each resource on any one node. A node whose memory Slurm
    /// does not count is taken to have `assumed_memory`.
    pub fn resources(&self, assumed_memory: u64) -> (Resources, Resources) {
        let mut total = Resources::default();
        let mut most = Resources::default();
        for &NodeGroup { count, mut size, .. } in &self.nodes {
            if size.memory == 0 {
                size.memory = assumed_memory;
            }
            total = (0..count).fold(total, |total, _| total + size);
            most = most + (size - most);
        }
        (total.meet(Resources { cores: limits::CORES, memory: u64::MAX, gpus: limits::GPUS }), most)
    }
}

pub(super) async fn list_nodes(partition: &str) -> Result<Vec<NodeGroup>, SlurmError> {
    Ok(sinfo::node_groups(&call("sinfo", sinfo::node_groups_args(partition)).await?.stdout))
}
