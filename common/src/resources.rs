//! What a site has, and what a task needs of it.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::limits;

/// Sums and differences saturate. The order is for sorting; [`Resources::covers`] compares amounts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Resources {
    pub cores: u32,
    /// In bytes. A task that does not say counts as needing none.
    pub memory: u64,
    pub gpus: u32,
}

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Kit {
    pub resources: Resources,
    pub labels: Labels,
    /// The most that one task can get, if not all: one machine of a cluster, or what a site lends to guests.
    #[serde(default)]
    pub most: Option<Resources>,
    /// `resources` is then the site's share of it.
    #[serde(default)]
    pub is_cluster: bool,
    /// The longest time limit that the site allows.
    #[serde(default)]
    pub longest: Option<Duration>,
}

impl Resources {
    pub fn cores(cores: u32) -> Self {
        Self { cores, ..Self::default() }
    }

    pub fn covers(self, need: Self) -> bool {
        need - self == Self::default()
    }

    /// The memory and GPUs alone, which is what a suspended task holds.
    pub fn without_cores(self) -> Self {
        Self { cores: 0, ..self }
    }

    /// The smaller of each amount.
    pub fn meet(self, other: Self) -> Self {
        self - (self - other)
    }
}

impl std::fmt::Display for Resources {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let some = ResourceKind::ALL.into_iter().filter(|amount| amount.of(*self) > 0);
        f.write_str(&some.map(|amount| amount.describe(amount.of(*self))).collect::<Vec<_>>().join(", "))
    }
}

impl Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            cores: self.cores.saturating_add(other.cores),
            memory: self.memory.saturating_add(other.memory),
            gpus: self.gpus.saturating_add(other.gpus),
        }
    }
}

impl Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            cores: self.cores.saturating_sub(other.cores),
            memory: self.memory.saturating_sub(other.memory),
            gpus: self.gpus.saturating_sub(other.gpus),
        }
    }
}

impl Kit {
    pub fn cores(cores: u32) -> Self {
        Self::new(Resources::cores(cores), Labels::new())
    }

    pub const fn new(resources: Resources, labels: Labels) -> Self {
        Self { resources, labels, most: None, is_cluster: false, longest: None }
    }

    pub fn allows(&self, time_limit: Option<Duration>) -> bool {
        self.longest.is_none_or(|longest| time_limit <= Some(longest))
    }

    /// The most that one task can get.
    pub fn largest(&self) -> Resources {
        self.most.map_or(self.resources, |most| most.meet(self.resources))
    }

    pub fn covers(&self, need: &Self) -> bool {
        self.largest().covers(need.resources) && self.missing_label(need).is_none()
    }

    pub fn missing_label<'a>(&self, need: &'a Self) -> Option<(&'a String, &'a String)> {
        need.labels.iter().find(|&(key, value)| self.labels.get(key) != Some(value))
    }

    /// The first thing that falls short of `need`, as in "has only 2 cores".
    pub fn shortfall(&self, need: &Self) -> Option<String> {
        let short = ResourceKind::ALL
            .into_iter()
            .find(|amount| amount.of(self.largest()) < amount.of(need.resources));
        let short = short.map(|amount| match amount.of(self.largest()) {
            0 => format!("has {}", amount.describe(0)),
            some if self.most.is_some() => format!("has only {} for one task", amount.describe(some)),
            some => format!("has only {}", amount.describe(some)),
        });
        short
            .or_else(|| self.missing_label(need).map(|(key, value)| format!("lacks the label {key}={value}")))
    }

    pub fn is_within_limits(&self) -> bool {
        let fits = |(key, value): (&String, &String)| {
            !key.is_empty() && key.len() + value.len() <= limits::LABEL_BYTES
        };
        self.resources.cores <= limits::CORES
            && self.resources.gpus <= limits::GPUS
            && self.labels.len() <= limits::LABELS
            && self.labels.iter().all(fits)
    }
}

/// One of the amounts in [`Resources`], for messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResourceKind {
    Cores,
    Memory,
    Gpus,
}

impl ResourceKind {
    pub const ALL: [Self; 3] = [Self::Cores, Self::Memory, Self::Gpus];

    pub fn of(self, resources: Resources) -> u64 {
        match self {
            Self::Cores => resources.cores.into(),
            Self::Memory => resources.memory,
            Self::Gpus => resources.gpus.into(),
        }
    }

    pub fn describe(self, count: u64) -> String {
        let plural = if count == 1 { "" } else { "s" };
        match self {
            Self::Cores => format!("{count} core{plural}"),
            Self::Memory => format!("{} of memory", ByteSize(count)),
            Self::Gpus => format!("{count} GPU{plural}"),
        }
    }
}
