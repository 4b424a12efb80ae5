//! Amounts of cores, memory and GPUs, and what a task needs of a site.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::limits;

/// Amounts of cores, memory and GPUs. Sums and differences saturate. The ordering is only for sorting: use
/// [`Resources::covers`] to compare amounts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Resources {
    pub cores: u32,
    /// Memory in bytes. A task that does not ask for any counts as needing none.
    pub memory: u64,
    pub gpus: u32,
}

/// Keys and values by which an owner describes a site, and a job asks for one.
pub type Labels = BTreeMap<String, String>;

/// What one task needs of the site that runs it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Requirements {
    pub resources: Resources,
    pub labels: Labels,
}

impl Resources {
    pub fn cores(cores: u32) -> Self {
        Self { cores, ..Self::default() }
    }

    /// Whether each amount is at least that of `need`.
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

impl Requirements {
    pub fn cores(cores: u32) -> Self {
        Self::new(Resources::cores(cores), Labels::new())
    }

    pub const fn new(resources: Resources, labels: Labels) -> Self {
        Self { resources, labels }
    }

    pub fn is_within_limits(&self) -> bool {
        is_within_limits(self.resources, &self.labels)
    }
}

pub(crate) fn is_within_limits(resources: Resources, labels: &Labels) -> bool {
    let fits =
        |(key, value): (&String, &String)| !key.is_empty() && key.len() + value.len() <= limits::LABEL_BYTES;
    resources.cores <= limits::CORES
        && resources.gpus <= limits::GPUS
        && labels.len() <= limits::LABELS
        && labels.iter().all(fits)
}

/// Names one of the amounts in [`Resources`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
