//! Reads the partitions and the settings that `scontrol show` prints.

use std::time::Duration;

use super::number;
use crate::time;

/// The arguments whose reply [`partitions`] reads.
pub const PARTITIONS_ARGS: [&str; 4] = ["--all", "--oneliner", "show", "partition"];
/// The arguments whose reply [`has_default_memory`] reads.
pub const CONFIG_ARGS: [&str; 2] = ["show", "config"];

/// The settings of one partition that gridlb uses.
#[derive(Debug, PartialEq, Eq)]
pub struct PartitionSettings {
    pub name: String,
    /// Whether it takes the jobs that name no partition.
    pub is_default: bool,
    pub max_time: Option<Duration>,
    /// Whether it says how much memory a job gets that asks for none.
    pub has_default_memory: bool,
}

pub fn partitions(reply: &str) -> Vec<PartitionSettings> {
    reply.lines().filter_map(parse_partition).collect()
}

/// Whether the cluster as a whole says how much memory a job gets that asks for none.
pub fn has_default_memory(config: &str) -> bool {
    config.lines().any(sets_default_memory)
}

fn parse_partition(line: &str) -> Option<PartitionSettings> {
    let field = |key: &str| line.rsplit(' ').find_map(|field| field.strip_prefix(key)?.strip_prefix('='));
    Some(PartitionSettings {
        name: field("PartitionName")?.into(),
        is_default: field("Default") == Some("YES"),
        max_time: field("MaxTime").and_then(|text| time::parse(text).ok().flatten()),
        has_default_memory: line.split(' ').any(sets_default_memory),
    })
}

fn sets_default_memory(setting: &str) -> bool {
    setting.split_once('=').is_some_and(|(key, value)| key.starts_with("DefMemPer") && number(value) > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unlimited_time_or_memory_counts_as_not_set() {
        let all = partitions(
            "PartitionName=main Default=YES DefaultTime=NONE MaxTime=UNLIMITED DefMemPerNode=UNLIMITED\n\
             PartitionName=short Default=NO MaxTime=00:10:00 DefMemPerCPU=100\n",
        );
        let read = |it: &PartitionSettings| (it.is_default, it.max_time, it.has_default_memory);
        assert_eq!((all[0].name.as_str(), read(&all[0])), ("main", (true, None, false)));
        assert_eq!(read(&all[1]), (false, Some(Duration::from_secs(600)), true));
        assert!(has_default_memory("DefMemPerCPU            = 100\n"));
        assert!(!has_default_memory("DefMemPerNode           = UNLIMITED\n"));
    }
}
