//! Which joins and removals stand. Every site gets the same answer from the same records.

use std::collections::{BTreeMap, BTreeSet};

use common::{RosterChange, RosterRecord, Signature, SiteId};

/// The joins that lead back to the founder and that no removal voids, by the site that joined.
/// Removed sites are among them: the joins that they signed in good time still need a chain.
pub fn valid_joins<'a>(
    grid: SiteId,
    records: &[&'a RosterRecord],
    removals: &[&RosterRecord],
) -> BTreeMap<SiteId, &'a RosterRecord> {
    let mut by_author: BTreeMap<SiteId, Vec<&RosterRecord>> = BTreeMap::new();
    for &record in records {
        by_author.entry(record.by).or_default().push(record);
    }
    let mut joins = BTreeMap::new();
    let mut admins = vec![grid];
    while let Some(author) = admins.pop() {
        for record in by_author.remove(&author).unwrap_or_default() {
            let RosterChange::Join { site, admin, .. } = *record.change() else { continue };
            let founding = site == grid;
            // An admin's join beats a plain one, or a removed admin could demote its remover.
            let settled = joins.contains_key(&site) && (!admin || is_admin(&joins, site));
            if settled || !founding && removals.iter().any(|removal| voids(removal, record)) {
                continue;
            }
            joins.insert(site, record);
            if admin && !founding {
                admins.push(site);
            }
        }
    }
    joins
}

/// The removals that stand. One is void if its author had lost its authority without knowing.
pub fn valid_removals<'a>(grid: SiteId, records: &[&'a RosterRecord]) -> Vec<&'a RosterRecord> {
    let mut open: Vec<&RosterRecord> =
        records.iter().copied().filter(|record| target(record).is_some()).collect();
    let mut standing = Vec::new();
    while !open.is_empty() {
        let joins = valid_joins(grid, records, &standing);
        open.retain(|removal| {
            is_admin(&joins, removal.by) && !standing.iter().any(|other| voids(other, removal))
        });
        // Only the removal of an admin can void anything.
        let weighty: Vec<_> =
            open.iter().copied().filter(|r| target(r).is_some_and(|t| is_admin(&joins, t))).collect();
        let threatens = |a: &RosterRecord, b: &RosterRecord| {
            a != b && (voids(a, b) || chain(&joins, b.by).any(|j| voids(a, j)))
        };
        let (mut safe, mut rest): (Vec<_>, Vec<_>) =
            open.iter().partition(|removal| !weighty.iter().any(|other| threatens(other, removal)));
        if safe.is_empty() {
            // Admins have removed each other. Removal wins: all of them go.
            let ring = unthreatened_ring(&open, threatens);
            (safe, rest) = open.iter().partition(|removal| ring.contains(&removal.signature));
        }
        standing.extend(safe);
        open = rest;
    }
    standing
}

/// Removals that threaten each other in a ring, and that no other threatens. What they threaten
/// besides is left to be voided, so that no removal's fate depends on those that it threatens.
fn unthreatened_ring<'a>(
    open: &[&'a RosterRecord],
    threatens: impl Fn(&RosterRecord, &RosterRecord) -> bool,
) -> BTreeSet<&'a Signature> {
    let spread = |from: &'a RosterRecord,
                  seen: &mut BTreeSet<_>,
                  leads: &dyn Fn(&RosterRecord, &RosterRecord) -> bool| {
        let mut todo = vec![from];
        seen.insert(&from.signature);
        while let Some(at) = todo.pop() {
            todo.extend(open.iter().filter(|next| leads(at, next) && seen.insert(&next.signature)));
        }
    };
    // The last removal that no earlier one leads to is in such a ring, with all that lead to it.
    let (mut seen, mut ring, mut last) = (BTreeSet::new(), BTreeSet::new(), None);
    for &removal in open {
        if !seen.contains(&removal.signature) {
            spread(removal, &mut seen, &threatens);
            last = Some(removal);
        }
    }
    if let Some(last) = last {
        spread(last, &mut ring, &|a, b| threatens(b, a));
    }
    ring
}

/// All that bears on whether `site` is a member: its joins and removals, then those of their authors,
/// and so on. Void ones are among them, so two sites that swap these come to the same answer.
pub fn evidence<'a>(records: &[&'a RosterRecord], site: SiteId) -> Vec<&'a RosterRecord> {
    let (mut found, mut named, mut todo) = (Vec::new(), BTreeSet::from([site]), vec![site]);
    while let Some(subject) = todo.pop() {
        for &record in records {
            if matches!(*record.change(), RosterChange::Join { site, .. } | RosterChange::Remove { site, .. } if site == subject)
            {
                found.push(record);
                if named.insert(record.by) {
                    todo.push(record.by);
                }
            }
        }
    }
    found
}

/// The join of `site`, then that of the admin who signed it, and so on up to the founder's.
pub fn chain<'a>(
    joins: &BTreeMap<SiteId, &'a RosterRecord>,
    site: SiteId,
) -> impl Iterator<Item = &'a RosterRecord> {
    let parent = |join: &&RosterRecord| joins.get(&join.by).copied().filter(|parent| parent != join);
    std::iter::successors(joins.get(&site).copied(), parent)
}

fn is_admin(joins: &BTreeMap<SiteId, &RosterRecord>, site: SiteId) -> bool {
    joins.get(&site).is_some_and(|join| matches!(*join.change(), RosterChange::Join { admin: true, .. }))
}

pub fn target(record: &RosterRecord) -> Option<SiteId> {
    match *record.change() {
        RosterChange::Remove { site, .. } => Some(site),
        _ => None,
    }
}

fn voids(removal: &RosterRecord, record: &RosterRecord) -> bool {
    matches!(removal.change(), RosterChange::Remove { site, keeps } if *site == record.by && !keeps.contains(&record.signature))
}
