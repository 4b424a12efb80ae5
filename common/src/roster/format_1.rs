//! Records that release 0.1.0 signed. Grids that it founded hold them for ever.
//!
//! Their signatures cover the bincode of the types below, so no field or variant here may be added, moved or removed.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::record::SignedChange;
use super::{Reachability, RosterChange, RosterRecord, Signature, SiteProfile};
use crate::wire::{self, BadFrame};
use crate::{BackendCapabilities, Capacity, Labels, Resources, SiteId, SiteName, WallTime};

/// A record as a store of format 1 holds it: with its change as JSON, and without the bytes that were signed.
#[derive(Deserialize)]
pub struct Format1Record {
    by: SiteId,
    fact: Format1Change,
    signature: Signature,
}

#[derive(Serialize, Deserialize)]
enum Format1Change {
    Join { site: SiteId, name: SiteName, admin: bool, at: WallTime },
    Remove { site: SiteId, keeps: Vec<Signature> },
    Drain { site: SiteId, draining: bool, version: u64 },
    Profile { profile: Format1Profile, version: u64 },
}

#[derive(Serialize, Deserialize)]
struct Format1Profile {
    kit: Format1Capacity,
    addresses: Vec<String>,
    dialable: bool,
}

#[derive(Serialize, Deserialize)]
struct Format1Capacity {
    resources: Format1Resources,
    labels: Labels,
    most: Option<Format1Resources>,
    is_cluster: bool,
    longest: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
struct Format1Resources {
    cores: u32,
    memory: u64,
    gpus: u32,
}

/// The change that these signed bytes hold.
pub(super) fn read(bytes: &[u8]) -> Result<RosterChange, BadFrame> {
    wire::decode::<Format1Change>(bytes).map(RosterChange::from)
}

impl From<Format1Record> for RosterRecord {
    fn from(Format1Record { by, fact, signature }: Format1Record) -> Self {
        Self::from_parts(by, SignedChange::new(wire::encode(&fact), fact.into()), signature)
    }
}

impl From<Format1Change> for RosterChange {
    fn from(change: Format1Change) -> Self {
        match change {
            Format1Change::Join { site, name, admin, at } => Self::Join { site, name, admin, at },
            Format1Change::Remove { site, keeps } => Self::Remove { site, keeps },
            Format1Change::Drain { site, draining, version } => {
                Self::Drain { site, draining, evicting: false, version }
            }
            Format1Change::Profile { profile, version } => Self::Profile { profile: profile.into(), version },
        }
    }
}

impl From<Format1Profile> for SiteProfile {
    fn from(Format1Profile { kit, addresses, dialable }: Format1Profile) -> Self {
        let capacity = Capacity {
            resources: kit.resources.into(),
            labels: kit.labels,
            per_task_limit: kit.most.map(Resources::from),
            backend: if kit.is_cluster { BackendCapabilities::SLURM } else { BackendCapabilities::LOCAL },
            max_time_limit: kit.longest,
        };
        let reachability = if dialable { Reachability::Dialable } else { Reachability::OutboundOnly };
        Self { capacity, addresses, reachability, ..Self::default() }
    }
}

impl From<Format1Resources> for Resources {
    fn from(Format1Resources { cores, memory, gpus }: Format1Resources) -> Self {
        Self { cores, memory, gpus }
    }
}
