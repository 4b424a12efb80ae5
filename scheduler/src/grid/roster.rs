//! The grid's members, worked out from a set of signed records that any two sites can merge.

use std::collections::{BTreeMap, BTreeSet};

use common::{
    Capacity, RosterChange, RosterRecord, Signature, SiteId, SiteMap, SiteName, SiteProfile, limits, wire,
};

use super::member_lookup::NO_CAPACITY;
use super::roster_validity;

/// Joins and removals are kept for ever, so there is room for members to come and go.
const MAX_MEMBERSHIP_RECORDS: usize = 4 * limits::SITES;
/// The whole roster travels in one frame. No site joins past this size, which leaves room for drains and removals.
const FULL_ROSTER_BYTES: usize = limits::FRAME_BYTES / 8 * 5;
/// The most records that a connecting site may show. That is far more than any real chain of admins inviting
/// admins.
pub(crate) const MAX_CREDENTIALS: usize = 64;
const MAX_CREDENTIAL_BYTES: usize = 48 << 10;

/// The signed records of a grid's membership, and the members that follow from them.
#[derive(Clone, Debug)]
pub struct Roster {
    grid: SiteId,
    records: BTreeMap<RosterRecordKey, RosterRecord>,
    /// Every site that ever joined, and whether as an admin. Only their records are kept.
    known: BTreeMap<SiteId, KnownSite>,
    /// The members, in order of id.
    members: SiteMap<Member>,
    names: BTreeMap<SiteName, SiteId>,
    membership_records: usize,
    /// The size of all records on the wire.
    bytes: usize,
    digest: u64,
}

/// One site of the grid.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: SiteName,
    pub admin: bool,
    pub invited_by: SiteId,
    pub profile: SiteProfile,
    pub draining: bool,
    /// Whether it is draining, and must evict its guests too.
    pub evicting: bool,
}

impl Member {
    /// What new tasks may start on.
    pub fn open_capacity(&self) -> &Capacity {
        if self.draining { &NO_CAPACITY } else { &self.profile.capacity }
    }
}

#[derive(Clone, Debug)]
struct KnownSite {
    name: SiteName,
    admin: bool,
}

/// What a record is about. A record replaces an older one with the same key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum RosterRecordKey {
    Membership(Signature),
    Profile(SiteId),
    Drain { site: SiteId, by: SiteId },
}

#[derive(Debug, Default)]
pub(crate) struct MergedRecords {
    pub added: Vec<RosterRecord>,
    pub replaced: Vec<Signature>,
}

impl Roster {
    pub(crate) fn new(grid: SiteId) -> Self {
        Self {
            grid,
            records: BTreeMap::new(),
            known: BTreeMap::new(),
            members: SiteMap::default(),
            names: BTreeMap::new(),
            membership_records: 0,
            bytes: 0,
            digest: 0,
        }
    }

    /// Builds a roster from records whose signatures are known to be good.
    pub fn of(grid: SiteId, records: Vec<RosterRecord>) -> Self {
        let mut roster = Self::new(grid);
        roster.merge(records);
        roster
    }

    pub fn get(&self, site: SiteId) -> Option<&Member> {
        self.members.get(&site)
    }

    pub fn find(&self, name: &SiteName) -> Option<SiteId> {
        self.names.get(name).copied()
    }

    /// The name of a member, or of a site that has been removed.
    pub fn name(&self, site: SiteId) -> Option<&SiteName> {
        self.get(site).map(|member| &member.name).or_else(|| self.known.get(&site).map(|known| &known.name))
    }

    pub fn iter(&self) -> impl Iterator<Item = (SiteId, &Member)> + Clone {
        self.members.iter().map(|(&site, member)| (site, member))
    }

    pub(crate) fn len(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn is_full(&self) -> bool {
        // Half the records stay free for removals.
        self.len() >= limits::SITES
            || self.known.len() >= MAX_MEMBERSHIP_RECORDS / 2
            || self.bytes >= FULL_ROSTER_BYTES
    }

    /// A hash that is equal at two sites when they hold the same records.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    pub fn records(&self) -> impl Iterator<Item = &RosterRecord> {
        self.records.values()
    }

    pub(crate) fn holds(&self, record: &RosterRecord) -> bool {
        self.records.get(&record_key(record)) == Some(record)
    }

    /// The records that prove `site` a member, even to someone who knows only the founder, or who
    /// believes in a removal that is void. If they are too many to show, only its chain of joins.
    pub fn credentials(&self, site: SiteId) -> Vec<RosterRecord> {
        let evidence = self.evidence(site);
        if evidence.len() <= MAX_CREDENTIALS && wire::size(&evidence) <= MAX_CREDENTIAL_BYTES {
            return evidence;
        }
        let records: Vec<_> = evidence.iter().collect();
        let joins = roster_validity::valid_joins(
            self.grid,
            &records,
            &roster_validity::valid_removals(self.grid, &records),
        );
        roster_validity::chain(&joins, site).cloned().collect()
    }

    /// The records that prove `site` out, if it once joined.
    pub(crate) fn proof_of_removal(&self, site: SiteId) -> Option<Vec<RosterRecord>> {
        (self.known.contains_key(&site) && self.get(site).is_none()).then(|| self.evidence(site))
    }

    fn evidence(&self, site: SiteId) -> Vec<RosterRecord> {
        roster_validity::evidence(&self.records().collect::<Vec<_>>(), site).into_iter().cloned().collect()
    }

    /// The version that a new profile or drain record of `site` needs.
    pub(crate) fn next_version(&self, site: SiteId) -> u64 {
        let held = self.records.get(&RosterRecordKey::Profile(site)).into_iter().chain(self.drains(site));
        held.map(version).max().map_or(1, |version| version.saturating_add(1))
    }

    /// Takes in records whose signatures have been checked, but only from authors with a right to them.
    pub(crate) fn merge(&mut self, mut records: Vec<RosterRecord>) -> MergedRecords {
        let mut merged = MergedRecords::default();
        // A join can give the author of an earlier record its right, so go round until none does.
        loop {
            let (now, later): (Vec<_>, Vec<_>) =
                records.into_iter().partition(|record| self.may_keep(record));
            if now.is_empty() {
                break;
            }
            for record in now {
                self.keep(record, &mut merged);
            }
            records = later;
        }
        if merged.added.iter().any(|record| matches!(record_key(record), RosterRecordKey::Membership(_))) {
            self.rebuild_members();
        }
        for record in &merged.added {
            if let RosterRecordKey::Profile(site) | RosterRecordKey::Drain { site, .. } = record_key(record) {
                self.refresh_member(site);
            }
        }
        merged
    }

    fn may_keep(&self, record: &RosterRecord) -> bool {
        if record.is_padded() {
            return false;
        }
        let author = self.known.get(&record.by);
        let admin = record.by == self.grid || author.is_some_and(|author| author.admin);
        match record.change() {
            RosterChange::Join { site, .. } if *site == self.grid => record.by == self.grid,
            RosterChange::Join { .. } | RosterChange::Remove { .. } => {
                admin && self.membership_records < MAX_MEMBERSHIP_RECORDS
            }
            RosterChange::Drain { site, .. } => {
                self.known.contains_key(site) && (admin || *site == record.by)
            }
            RosterChange::Profile { profile, .. } => {
                author.is_some()
                    && profile.capacity.is_within_limits()
                    && profile.sandbox.is_within_limits()
                    && profile.addresses.len() <= limits::ADDRESSES
                    && profile.addresses.iter().all(|address| address.len() <= limits::ADDRESS_BYTES)
            }
        }
    }

    fn keep(&mut self, record: RosterRecord, merged: &mut MergedRecords) {
        let record_key = record_key(&record);
        if let Some(old) = self.records.get(&record_key) {
            if (version(old), &old.signature) >= (version(&record), &record.signature) {
                return;
            }
            self.bytes -= wire::size(old);
            self.digest ^= old.signature.fingerprint();
            merged.added.retain(|added| added != old);
            merged.replaced.push(old.signature.clone());
        }
        if let RosterChange::Join { site, name, admin, .. } = record.change() {
            self.known.entry(*site).or_insert(KnownSite { name: name.clone(), admin: false }).admin |= admin;
        }
        self.membership_records += usize::from(matches!(record_key, RosterRecordKey::Membership(_)));
        self.bytes += wire::size(&record);
        self.digest ^= record.signature.fingerprint();
        merged.added.push(record.clone());
        self.records.insert(record_key, record);
    }

    fn rebuild_members(&mut self) {
        let records: Vec<_> = self.records.values().collect();
        let removals = roster_validity::valid_removals(self.grid, &records);
        let removed: BTreeSet<_> =
            removals.iter().filter_map(|removal| roster_validity::target(removal)).collect();
        let mut joined = Vec::new();
        for join in roster_validity::valid_joins(self.grid, &records, &removals).into_values() {
            if let RosterChange::Join { site, ref name, admin, at } = *join.change()
                && !removed.contains(&site)
            {
                joined.push((at, site, name.clone(), admin, join.by));
            }
        }
        joined.sort();
        (self.members, self.names) = Default::default();
        for (_, site, name, admin, invited_by) in joined {
            // Two admins may have given out one name at once. The first to join keeps it.
            let name = if self.names.contains_key(&name) { name.qualified(site) } else { name };
            self.names.insert(name.clone(), site);
            let member = Member {
                name,
                admin,
                invited_by,
                profile: SiteProfile::default(),
                draining: false,
                evicting: false,
            };
            self.members.insert(site, member);
        }
        self.members.sort_unstable_keys();
        for site in self.members.keys().copied().collect::<Vec<_>>() {
            self.refresh_member(site);
        }
    }

    /// Brings a member's profile and draining state up to date with its records.
    fn refresh_member(&mut self, site: SiteId) {
        let standing = self.drains(site).filter(|record| self.members.contains_key(&record.by));
        let latest = standing.max_by_key(|record| version(record));
        let (draining, evicting) = match latest.map(RosterRecord::change) {
            Some(&RosterChange::Drain { draining: true, evicting, .. }) => (true, evicting),
            _ => (false, false),
        };
        let Some(member) = self.members.get_mut(&site) else { return };
        member.draining = draining;
        member.evicting = evicting;
        if let Some(RosterChange::Profile { profile, .. }) =
            self.records.get(&RosterRecordKey::Profile(site)).map(RosterRecord::change)
        {
            member.profile = profile.clone();
        }
    }

    fn drains(&self, site: SiteId) -> impl Iterator<Item = &RosterRecord> {
        let record_key = |byte| RosterRecordKey::Drain { site, by: SiteId([byte; 32]) };
        self.records.range(record_key(u8::MIN)..=record_key(u8::MAX)).map(|(_, record)| record)
    }
}

fn record_key(record: &RosterRecord) -> RosterRecordKey {
    match *record.change() {
        RosterChange::Join { .. } | RosterChange::Remove { .. } => {
            RosterRecordKey::Membership(record.signature.clone())
        }
        RosterChange::Profile { .. } => RosterRecordKey::Profile(record.by),
        RosterChange::Drain { site, .. } => RosterRecordKey::Drain { site, by: record.by },
    }
}

fn version(record: &RosterRecord) -> u64 {
    match *record.change() {
        RosterChange::Join { .. } | RosterChange::Remove { .. } => 0,
        RosterChange::Profile { version, .. } | RosterChange::Drain { version, .. } => version,
    }
}
