//! What a partition has: its nodes and its limits.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, io};

use common::{Resources, limits};
use serde::{Deserialize, Serialize};

use super::commands::{SlurmError, call};
use super::parse_time;
use crate::KeeperDirs;
use crate::disk::write_whole;

/// Slurm's word for a node whose memory nobody has configured.
const UNCOUNTED_MEMORY: u64 = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Partition {
    pub name: String,
    pub longest: Option<Duration>,
    /// Whether the cluster says what a job gets that asks for no memory. If not, it gets a whole node's.
    pub(super) has_default_memory: bool,
    pub(super) nodes: Vec<NodeGroup>,
}

/// Nodes of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct NodeGroup {
    pub count: u32,
    /// Of each. The memory is zero if Slurm does not count it.
    pub size: Resources,
    /// Cores, over all of them.
    pub allocated: u64,
    pub idle: u64,
}

impl Partition {
    pub(super) async fn find(wanted: Option<&str>) -> Result<Self, SlurmError> {
        let listing = call("scontrol", ["--all", "--oneliner", "show", "partition"]).await?.stdout;
        let all: Vec<BTreeMap<_, _>> = listing
            .lines()
            .map(|line| line.split(' ').filter_map(|field| field.split_once('=')).collect())
            .collect();
        let (key, value) = wanted.map_or(("Default", "YES"), |name| ("PartitionName", name));
        let Some(fields) = all.iter().find(|fields| fields.get(key) == Some(&value)) else {
            let names: Vec<_> =
                all.iter().filter_map(|fields| fields.get("PartitionName").copied()).collect();
            let lack = wanted.map_or("default partition".into(), |name| format!("partition named {name:?}"));
            return Err(SlurmError::Refused(format!("the cluster has no {lack}, only {}", names.join(", "))));
        };
        let config = call("scontrol", ["show", "config"]).await?.stdout;
        let general = config.lines().filter_map(|line| line.split_once('='));
        let mut settings = general.chain(fields.iter().map(|(&key, &value)| (key, value)));
        let name = fields.get("PartitionName").copied().unwrap_or_default().to_owned();
        let nodes = NodeGroup::list(&name).await?;
        if nodes.is_empty() {
            return Err(SlurmError::Refused(format!("the partition {name} has no nodes")));
        }
        Ok(Self {
            longest: fields.get("MaxTime").and_then(|text| parse_time(text).ok().flatten()),
            has_default_memory: settings
                .any(|(key, value)| key.starts_with("DefMemPer") && number(value) > 0),
            name,
            nodes,
        })
    }

    pub(super) fn load(dirs: &KeeperDirs) -> Option<Self> {
        serde_json::from_slice(&fs::read(dirs.slurm().join("partition")).ok()?).ok()
    }

    pub(super) fn save(&self, dirs: &KeeperDirs) -> io::Result<()> {
        fs::create_dir_all(dirs.slurm())?;
        write_whole(&dirs.slurm().join("partition"), &serde_json::to_vec(self)?)
    }

    /// All that its nodes have, and the most of each thing on any one. Uncounted memory is taken to be `memory`.
    pub fn resources(&self, memory: u64) -> (Resources, Resources) {
        let (mut all, mut most) = (Resources::default(), Resources::default());
        for &NodeGroup { count, mut size, .. } in &self.nodes {
            size.memory = if size.memory == 0 { memory } else { size.memory };
            all = (0..count).fold(all, |all, _| all + size);
            most = most + (size - most);
        }
        (all.meet(Resources { cores: limits::CORES, memory: u64::MAX, gpus: limits::GPUS }), most)
    }
}

impl NodeGroup {
    pub async fn list(partition: &str) -> Result<Vec<Self>, SlurmError> {
        let args = ["--noheader", "--exact", "--format=%D|%c|%m|%C|%G", "--partition", partition];
        Ok(call("sinfo", args).await?.stdout.lines().filter_map(Self::parse).collect())
    }

    fn parse(line: &str) -> Option<Self> {
        let [count, cores, memory, usage, gres] = *line.splitn(5, '|').collect::<Vec<_>>() else {
            return None;
        };
        let mut usage = usage.split('/').map(number);
        let memory = Some(number(memory) << 20).filter(|&bytes| bytes > UNCOUNTED_MEMORY).unwrap_or(0);
        // As in `gpu:a100:4(S:0,1),mps:200`.
        let gpus = gres
            .split([',', '('])
            .filter(|item| item.starts_with("gpu:"))
            .filter_map(|item| item.rsplit(':').next());
        let size =
            Resources { cores: number(cores) as u32, memory, gpus: gpus.map(number).sum::<u64>() as u32 };
        let nodes = Self { count: number(count) as u32, size, allocated: usage.next()?, idle: usage.next()? };
        (nodes.count > 0).then_some(nodes)
    }
}

/// Zero for anything else, such as `UNLIMITED`.
pub(super) fn number(text: &str) -> u64 {
    text.trim().trim_end_matches('+').parse::<u32>().map_or(0, u64::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_read_with_their_gpus_of_every_model() {
        let nodes = NodeGroup::parse("3|64|512000|10/54/128/192|gpu:a100:4(S:0,1),gpu:t4:2,mps:200").unwrap();
        let size = Resources { cores: 64, memory: 512_000 << 20, gpus: 6 };
        assert_eq!(nodes, NodeGroup { count: 3, size, allocated: 10, idle: 54 });
        assert_eq!(NodeGroup::parse("2|8|1|0/16/0/16|(null)").unwrap().size, Resources::cores(8));
        assert_eq!(NodeGroup::parse("0|0|0|0/0/0/0|(null)"), None);
    }
}
