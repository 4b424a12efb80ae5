//! Which joins and removals stand. Every site gets the same answer from the same records.

use std::collections::BTreeMap;

use common::{Fact, Record, SiteId};

/// The joins that lead back to the founder and that no removal voids, by the site that joined.
/// Removed sites are among them: the joins that they signed in good time still need a chain.
pub fn valid_joins<'a>(
    grid: SiteId,
    records: &[&'a Record],
    removals: &[&Record],
) -> BTreeMap<SiteId, &'a Record> {
    let mut by_author: BTreeMap<SiteId, Vec<&Record>> = BTreeMap::new();
    for &record in records {
        by_author.entry(record.by).or_default().push(record);
    }
    let mut joins = BTreeMap::new();
    let mut admins = vec![grid];
    while let Some(author) = admins.pop() {
        for record in by_author.remove(&author).unwrap_or_default() {
            let Fact::Join { site, admin, .. } = record.fact else { continue };
            let founding = site == grid;
            if joins.contains_key(&site) || !founding && removals.iter().any(|removal| voids(removal, record))
            {
                continue;
            }
            joins.insert(site, record);
            admins.extend((admin && !founding).then_some(site));
        }
    }
    joins
}

/// The removals that stand. One is void if its author had lost its authority without knowing.
pub fn valid_removals<'a>(grid: SiteId, records: &[&'a Record]) -> Vec<&'a Record> {
    let mut open: Vec<&Record> = records.iter().copied().filter(|record| target(record).is_some()).collect();
    let mut standing = Vec::new();
    while !open.is_empty() {
        let joins = valid_joins(grid, records, &standing);
        open.retain(|removal| {
            is_admin(&joins, removal.by) && !standing.iter().any(|other| voids(other, removal))
        });
        // Only the removal of an admin can void anything.
        let weighty: Vec<_> =
            open.iter().copied().filter(|r| target(r).is_some_and(|t| is_admin(&joins, t))).collect();
        let threatens =
            |a: &Record, b: &Record| a != b && (voids(a, b) || chain(&joins, b.by).any(|j| voids(a, j)));
        let (mut safe, mut rest): (Vec<_>, Vec<_>) =
            open.iter().partition(|removal| !weighty.iter().any(|other| threatens(other, removal)));
        if safe.is_empty() {
            // Admins have removed each other. Removal wins: all of them go.
            (safe, rest) =
                open.iter().partition(|removal| open.iter().any(|other| threatens(removal, other)));
        }
        standing.extend(safe);
        open = rest;
    }
    standing
}

/// The join of `site`, then that of the admin who signed it, and so on up to the founder's.
pub fn chain<'a>(joins: &BTreeMap<SiteId, &'a Record>, site: SiteId) -> impl Iterator<Item = &'a Record> {
    let parent = |join: &&Record| joins.get(&join.by).copied().filter(|parent| parent != join);
    std::iter::successors(joins.get(&site).copied(), parent)
}

pub fn is_admin(joins: &BTreeMap<SiteId, &Record>, site: SiteId) -> bool {
    joins.get(&site).is_some_and(|join| matches!(join.fact, Fact::Join { admin: true, .. }))
}

pub fn target(record: &Record) -> Option<SiteId> {
    match record.fact {
        Fact::Remove { site, .. } => Some(site),
        _ => None,
    }
}

fn voids(removal: &Record, record: &Record) -> bool {
    matches!(&removal.fact, Fact::Remove { site, keeps } if *site == record.by && !keeps.contains(&record.signature))
}
