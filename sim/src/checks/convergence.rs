//! Checks that once the faults stop, the grid agrees on its roles, finishes its jobs and falls quiet.

use std::collections::BTreeSet;
use std::time::Duration;

use common::{JobNo, SiteId, SiteName};
use scheduler::{RoleView, RowKey, SiteObstacle, WaitReason};

use super::{InvariantChecker, are_peers};
use crate::world::{Observer, World};
use crate::{ms, secs};

const CHECK_INTERVAL: Duration = ms(500);
/// This is long enough for a dead connection to time out, and for an election after that.
const AGREEMENT_TIMEOUT: Duration = secs(20);
const CONVERGENCE_TIMEOUT: Duration = secs(240);
const QUIET_PERIOD: Duration = secs(3);

/// Why a healed grid has not settled yet.
#[derive(Debug, thiserror::Error)]
enum NotConverged {
    #[error("the rosters of {0:?} differ")]
    RostersDiffer(Vec<usize>),
    #[error("two members share a name: {0:?}")]
    DuplicateName(BTreeSet<SiteName>),
    #[error("site {site} shuts out {grid:?}, and they do not know")]
    RemovalUnknown { site: usize, grid: Vec<usize> },
    #[error("the roles are not agreed: {0:?}")]
    RolesDiffer(Vec<(SiteId, RoleView)>),
    #[error("{origin:?} {job:?} is at {sites:?}, or waits: {wait:?}")]
    JobUnfinished { origin: SiteId, job: JobNo, sites: Vec<SiteId>, wait: Option<Box<WaitReason>> },
    #[error("{0:?} and {1:?} differ on a reservation")]
    ReservationDiffers(SiteId, SiteId),
    #[error("{site:?} still keeps a run from {origin:?}")]
    RunLeftOver { site: SiteId, origin: SiteId },
    #[error("sites still write or talk")]
    StillActive,
}

/// Runs a healed world until it has been settled and quiet for a while. Panics if that takes too long.
pub fn run_until_converged(world: &mut World<InvariantChecker>) {
    let start = world.now();
    let mut quiet_since = start;
    let mut activity = (0, 0);
    while world.now() - quiet_since < QUIET_PERIOD {
        world.run(CHECK_INTERVAL);
        let grids = grids(world);
        let waited = world.now() - start;
        for grid in &grids {
            act_as_owners(world, grid);
        }
        let agreement = grids.iter().try_for_each(|grid| agreement(world, grid));
        if let Err(fault) = &agreement {
            assert!(waited < AGREEMENT_TIMEOUT, "no agreement {waited:?} after healing: {fault}");
        }
        let latest = (world.observer.writes, world.observer.messages);
        let quiet = std::mem::replace(&mut activity, latest) == latest;
        let rest = agreement
            .and_then(|()| grids.iter().try_for_each(|grid| work_done(world, grid)))
            .and(if quiet { Ok(()) } else { Err(NotConverged::StillActive) });
        if let Err(fault) = rest {
            assert!(waited < CONVERGENCE_TIMEOUT, "no rest {waited:?} after healing: {fault}");
            quiet_since = world.now();
        }
    }
}

/// Returns the master and the backup, if these sites all name the same ones from among themselves.
pub fn agreed_roles<W: Observer>(world: &World<W>, sites: &[usize]) -> Option<(usize, Option<usize>)> {
    let view = |&at: &usize| world.machines()[at].site().map(|site| site.roles());
    let roles = view(sites.first()?).filter(|first| sites.iter().all(|at| view(at) == Some(*first)))?;
    let among = |site| world.index_of(site).filter(|at| sites.contains(at));
    let backup = match roles.backup {
        Some(backup) => Some(among(backup)?),
        None => None,
    };
    Some((among(roles.master?)?, backup))
}

/// Splits the sites into groups that can work together. There is more than one only after a removal.
fn grids(world: &World<InvariantChecker>) -> Vec<Vec<usize>> {
    let machines = world.machines();
    let mut left: Vec<_> = (0..machines.len()).filter(|&at| machines[at].site().is_some()).collect();
    if !world.observer.removals {
        return vec![left];
    }
    let linked = |a: usize, b: usize| {
        are_peers(&machines[a], machines[b].id)
            && are_peers(&machines[b], machines[a].id)
            && can_meet(world, a, b)
    };
    let mut grids = Vec::new();
    while let Some(first) = left.pop() {
        let mut grid = vec![first];
        while let Some(next) = left.iter().position(|&b| grid.iter().any(|&a| linked(a, b))) {
            grid.push(left.remove(next));
        }
        grids.push(grid);
    }
    grids
}

fn can_meet(world: &World<InvariantChecker>, a: usize, b: usize) -> bool {
    let dials = |from, to: usize| {
        let listed = world
            .site(from)
            .roster()
            .get(world.id(to))
            .is_some_and(|member| member.profile.reachability.is_dialable());
        !world.machines()[to].setup.nat && (listed || !world.observer.removals)
    };
    a == b || dials(a, b) || dials(b, a)
}

/// The sites that this group still lists as members, but that have left it and will never answer.
fn absent_members(world: &World<InvariantChecker>, grid: &[usize]) -> Vec<usize> {
    let listed = |at: usize| grid.iter().any(|&site| are_peers(&world.machines()[site], world.id(at)));
    (0..world.machines().len())
        .filter(|&at| !grid.contains(&at) && world.machines()[at].site().is_some() && listed(at))
        .collect()
}

fn agreement(world: &World<InvariantChecker>, grid: &[usize]) -> Result<(), NotConverged> {
    let machines = world.machines();
    let roster = world.site(grid[0]).roster();
    let same = grid.iter().all(|&at| world.site(at).roster().records().eq(roster.records()));
    if !same {
        return Err(NotConverged::RostersDiffer(grid.into()));
    }
    let names: BTreeSet<_> = roster.iter().map(|(_, member)| member.name.clone()).collect();
    if names.len() != roster.iter().count() {
        return Err(NotConverged::DuplicateName(names));
    }
    for other in absent_members(world, grid) {
        let dialable = !machines[other].setup.nat
            && roster.get(world.id(other)).is_some_and(|m| m.profile.reachability.is_dialable());
        let could_tell = dialable && are_peers(&machines[other], world.id(other));
        if could_tell {
            return Err(NotConverged::RemovalUnknown { site: other, grid: grid.into() });
        }
    }
    let eligible = grid.iter().filter(|&&at| !machines[at].setup.nat).count();
    let sound = match agreed_roles(world, grid) {
        _ if eligible == 0 => true,
        Some((master, None)) => eligible == 1 && !machines[master].setup.nat,
        Some((master, Some(backup))) => {
            master != backup && !machines[master].setup.nat && !machines[backup].setup.nat
        }
        None => false,
    };
    if !sound {
        return Err(NotConverged::RolesDiffer(
            grid.iter().map(|&at| (world.id(at), world.site(at).roles())).collect(),
        ));
    }
    Ok(())
}

fn work_done(world: &World<InvariantChecker>, grid: &[usize]) -> Result<(), NotConverged> {
    let absent: Vec<_> = absent_members(world, grid).into_iter().map(|at| world.id(at)).collect();
    for machine in grid.iter().map(|&at| &world.machines()[at]) {
        let (id, Some(disk)) = (machine.id, &machine.disk) else { continue };
        for (job, _) in disk.jobs().filter(|(_, progress)| progress.ended.is_none()) {
            let number = job.spec.number;
            let open: Vec<_> = disk.tasks(number).flat_map(|(_, task)| task.awaited_sites()).collect();
            let wait = machine.site().and_then(|site| site.why_waiting(number));
            let unreachable = !open.is_empty() && open.iter().all(|site| absent.contains(site));
            if !unreachable || wait.is_some() {
                return Err(NotConverged::JobUnfinished {
                    origin: id,
                    job: number,
                    sites: open,
                    wait: wait.map(Box::new),
                });
            }
        }
        for &at in grid {
            let asker = &world.machines()[at];
            let is_settled = super::sharing::are_holds_settled(asker, machine, world.clocks(at).wall);
            if !is_settled {
                return Err(NotConverged::ReservationDiffers(id, asker.id));
            }
        }
        let stored = disk.rows.keys().filter_map(|key| match key {
            RowKey::Run(run) => Some(run.origin),
            RowKey::Spec(origin, _) => Some(*origin),
            _ => None,
        });
        let kept = stored
            .chain(machine.keeper.remembered().map(|run| run.origin))
            .find(|origin| !absent.contains(origin));
        if let Some(origin) = kept {
            return Err(NotConverged::RunLeftOver { site: id, origin });
        }
    }
    Ok(())
}

/// Does what only people can: resumes sites, releases held jobs, and cancels what has nowhere to run.
fn act_as_owners(world: &mut World<InvariantChecker>, grid: &[usize]) {
    let deserted = !absent_members(world, grid).is_empty();
    for &at in grid {
        let id = world.id(at);
        if world.site(at).roster().get(id).is_some_and(|member| member.draining) {
            world.call(at, |site, now| site.set_draining(now, id, false));
        }
        let stored = world.machines()[at].disk.iter().flat_map(|disk| disk.jobs());
        let open = stored.filter(|(_, progress)| progress.ended.is_none());
        for job in open.map(|(job, _)| job.spec.number).collect::<Vec<JobNo>>() {
            let lasting = |(site, obstacle): &(_, SiteObstacle)| match obstacle {
                SiteObstacle::Lacks(_) | SiteObstacle::Unfit(_) => true,
                SiteObstacle::Short(_) => false,
                SiteObstacle::NoSooner(_)
                | SiteObstacle::TooSlow(_)
                | SiteObstacle::TooBrief
                | SiteObstacle::Unmeasured => false,
                SiteObstacle::Busy | SiteObstacle::Draining | SiteObstacle::Unreachable => world
                    .index_of(*site)
                    .is_none_or(|other| !grid.contains(&other) || !can_meet(world, at, other)),
            };
            match world.site(at).why_waiting(job) {
                Some(WaitReason::Quarantined) => world.retry(at, job, None),
                // A clock that has jumped can put the reservation's start hours away.
                Some(WaitReason::Reserved(number, period))
                    if period.end - world.clocks(at).wall > CONVERGENCE_TIMEOUT / 4 =>
                {
                    world.call(at, |site, now| site.cancel_reservation(now, id, number));
                }
                Some(WaitReason::Held) => {
                    world.call(at, |site, now| site.set_held(now, job, false));
                }
                // The job may be waiting for a task at a site that will never answer.
                Some(WaitReason::Parents(..) | WaitReason::Capped(_)) if deserted => {
                    world.cancel(at, job, None)
                }
                Some(WaitReason::Sites(sites)) if sites.iter().all(lasting) => world.cancel(at, job, None),
                _ => {}
            }
        }
    }
}
