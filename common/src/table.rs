//! The master's table of every site's load, and the copies that others keep of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Load, SiteId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub load: Load,
    /// Whether the master hears from the site.
    pub up: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Table {
    /// Each entry, with the version at which it last changed.
    entries: BTreeMap<SiteId, (Entry, u64)>,
    version: u64,
}

/// What changed after version `from`. From zero, it is a whole copy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableDelta {
    pub from: u64,
    pub to: u64,
    pub entries: Vec<(SiteId, Entry)>,
}

impl Table {
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn get(&self, site: SiteId) -> Option<Entry> {
        self.entries.get(&site).map(|&(entry, _)| entry)
    }

    pub fn iter(&self) -> impl Iterator<Item = (SiteId, Entry)> + '_ {
        self.entries.iter().map(|(&site, &(entry, _))| (site, entry))
    }

    /// Returns whether this changed anything.
    pub fn update(&mut self, site: SiteId, change: impl FnOnce(&mut Entry)) -> bool {
        let old = self.get(site);
        let mut entry = old.unwrap_or_default();
        change(&mut entry);
        if old == Some(entry) {
            return false;
        }
        self.version += 1;
        self.entries.insert(site, (entry, self.version));
        true
    }

    pub fn since(&self, from: u64) -> TableDelta {
        let changed = self.entries.iter().filter(|(_, (_, version))| *version > from);
        TableDelta {
            from,
            to: self.version,
            entries: changed.map(|(&site, &(entry, _))| (site, entry)).collect(),
        }
    }

    /// Ignores a delta that is old or would leave a gap; the next heartbeat fetches what is missing.
    pub fn apply(&mut self, delta: TableDelta) {
        if delta.from <= self.version && self.version < delta.to {
            self.entries.extend(delta.entries.into_iter().map(|(site, entry)| (site, (entry, delta.to))));
            self.version = delta.to;
        }
    }

    /// Begins a new master's numbering. The entries stay, as the best guess until it sends its own.
    pub fn renumber(&mut self, version: u64) {
        self.version = version;
        self.entries.values_mut().for_each(|(_, changed)| *changed = version);
    }
}
