//! The master's table of every site's load, and the copies that others keep of it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Load, SiteId, SiteMap};

/// What the master knows about one site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadEntry {
    pub load: Load,
    /// Whether the master hears from the site.
    pub up: bool,
}

/// Every site's load. The table has a version, so that a copy can be updated with only what has changed.
#[derive(Clone, Debug, Default)]
pub struct LoadTable {
    /// Each entry, with the version at which it last changed.
    entries: SiteMap<(LoadEntry, u64)>,
    /// The same versions in order, so that the cost of finding the changes depends only on how many there are.
    changes: BTreeSet<(u64, SiteId)>,
    version: u64,
}

/// The entries that changed after version `from`. If that is zero, this is the whole table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadTableDelta {
    pub from: u64,
    pub to: u64,
    pub entries: Vec<(SiteId, LoadEntry)>,
}

impl LoadTable {
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn get(&self, site: SiteId) -> Option<LoadEntry> {
        self.entries.get(&site).map(|&(entry, _)| entry)
    }

    pub fn iter(&self) -> impl Iterator<Item = (SiteId, LoadEntry)> + '_ {
        self.entries.iter().map(|(&site, &(entry, _))| (site, entry))
    }

    /// Changes a site's entry, and returns whether it is now different.
    pub fn update(&mut self, site: SiteId, change: impl FnOnce(&mut LoadEntry)) -> bool {
        let old = self.get(site);
        let mut entry = old.unwrap_or_default();
        change(&mut entry);
        if old == Some(entry) {
            return false;
        }
        self.version += 1;
        self.set(site, entry);
        true
    }

    pub fn since(&self, from: u64) -> LoadTableDelta {
        let changed = self.changes.range((from.saturating_add(1), SiteId([0; 32]))..);
        let entries = changed.map(|&(_, site)| (site, self.entries[&site].0)).collect();
        LoadTableDelta { from, to: self.version, entries }
    }

    /// Ignores a delta that is old or would leave a gap; the next heartbeat fetches what is missing.
    pub fn apply(&mut self, delta: LoadTableDelta) {
        if delta.from <= self.version && self.version < delta.to {
            self.version = delta.to;
            for (site, entry) in delta.entries {
                self.set(site, entry);
            }
        }
    }

    /// Begins a new master's numbering. The entries stay, as the best guess until it sends its own.
    pub fn renumber(&mut self, version: u64) {
        self.version = version;
        for (_, changed) in self.entries.values_mut() {
            *changed = version;
        }
        self.changes = self.entries.keys().map(|&site| (version, site)).collect();
    }

    fn set(&mut self, site: SiteId, entry: LoadEntry) {
        if let Some((_, old)) = self.entries.insert(site, (entry, self.version)) {
            self.changes.remove(&(old, site));
        }
        self.changes.insert((self.version, site));
    }
}
