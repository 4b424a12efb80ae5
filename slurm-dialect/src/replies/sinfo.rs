//! Reads what `sinfo` prints about the nodes of a partition.

use common::Resources;
use serde::{Deserialize, Serialize};

use super::number;
use crate::size::MEBIBYTE;

/// What Slurm reports for a node whose memory nobody has configured.
const UNCOUNTED_MEMORY: u64 = MEBIBYTE;

/// The nodes of a partition that have the same resources. A site stores these, so the fields keep their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeGroup {
    pub count: u32,
    /// What each node has. The memory is zero if Slurm does not count it.
    pub size: Resources,
    /// The cores in use, over all the nodes.
    pub allocated: u64,
    /// The free cores, over all the nodes.
    pub idle: u64,
}

/// The arguments whose reply [`node_groups`] reads.
pub fn node_groups_args(partition: &str) -> [&str; 5] {
    ["--noheader", "--exact", "--format=%D|%c|%m|%C|%G", "--partition", partition]
}

pub fn node_groups(reply: &str) -> Vec<NodeGroup> {
    reply.lines().filter_map(parse_node_group).collect()
}

/// The arguments whose reply [`has_idle_core`] reads.
pub fn idle_cores_args(partition: &str) -> [&str; 4] {
    ["--noheader", "--format=%a %C", "--partition", partition]
}

/// Whether the partition is up, and has a core free.
pub fn has_idle_core(reply: &str) -> bool {
    reply
        .lines()
        .any(|line| line.starts_with("up ") && line.split('/').nth(1).is_some_and(|idle| number(idle) > 0))
}

fn parse_node_group(line: &str) -> Option<NodeGroup> {
    let [count, cores, memory, usage, gres] = *line.splitn(5, '|').collect::<Vec<_>>() else {
        return None;
    };
    let mut usage = usage.split('/').map(number);
    let memory = number(memory) * MEBIBYTE;
    let memory = if memory > UNCOUNTED_MEMORY { memory } else { 0 };
    let size = Resources { cores: number(cores) as u32, memory, gpus: count_gpus(gres) };
    let group =
        NodeGroup { count: number(count) as u32, size, allocated: usage.next()?, idle: usage.next()? };
    (group.count > 0).then_some(group)
}

/// Adds up the GPUs of every model in a list such as `gpu:a100:4(S:0,1),mps:200`.
fn count_gpus(gres: &str) -> u32 {
    let gpus = gres.split([',', '(']).filter(|item| item.starts_with("gpu:"));
    gpus.filter_map(|item| item.rsplit(':').next()).map(number).sum::<u64>() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_read_with_their_gpus_of_every_model() {
        let nodes = parse_node_group("3|64|512000|10/54/128/192|gpu:a100:4(S:0,1),gpu:t4:2,mps:200").unwrap();
        let size = Resources { cores: 64, memory: 512_000 << 20, gpus: 6 };
        assert_eq!(nodes, NodeGroup { count: 3, size, allocated: 10, idle: 54 });
        assert_eq!(parse_node_group("2|8|1|0/16/0/16|(null)").unwrap().size, Resources::cores(8));
        assert_eq!(parse_node_group("0|0|0|0/0/0/0|(null)"), None);
    }
}
