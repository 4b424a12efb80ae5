//! Checks after each write that only guests are evicted or make way for a site's own jobs, that a site which was
//! drained at once spares none, and that an eviction uses no retry.

use common::cause::EvictionCause;
use common::message::SuspensionCause;
use common::{Exit, limits};
use scheduler::{GuestSelection, GuestStage, Row, WriteBatch};

use crate::world::Machine;

pub fn check(machine: &Machine, batch: &WriteBatch) {
    let (Some(disk), me) = (&machine.disk, machine.id) else { return };
    for row in batch.changes.values().flatten() {
        match row {
            Row::Run(run, row) => {
                let is_guest = run.origin != me;
                assert!(
                    is_guest || row.eviction.is_none() && !row.is_cleared,
                    "{me:?} evicts its own {run:?}"
                );
                if row.suspension == Some(SuspensionCause::OwnJobs) {
                    assert!(
                        is_guest && machine.setup.config.suspend_guests,
                        "{me:?} may not suspend {run:?}"
                    );
                }
            }
            Row::Task(number, index, task) => {
                let Some((job, _)) = disk.job(*number) else { continue };
                let name = (me, number, index);
                let evictions = task.evictions.as_ref().map_or(0, |evictions| evictions.count);
                assert!(evictions == 0 || job.retries > 0, "{name:?} runs again, and has no retries");
                // Each attempt but the present one has used a retry, was evicted, or was retried by its user.
                let fills_disk =
                    task.evictions.as_ref().is_some_and(|last| last.cause == EvictionCause::DiskShare);
                let free = evictions.min(if fills_disk { 1 } else { limits::FREE_EVICTIONS });
                assert!(task.retries_used + free <= task.attempts, "{name:?} has paid for an eviction");
                if let Some(end) = task.end().filter(|end| matches!(end.exit, Exit::Evicted(_))) {
                    assert!(
                        end.attempt.is_some_and(|(_, site)| site != me),
                        "{name:?} was evicted from home"
                    );
                }
            }
            _ => {}
        }
    }
    if let Some(site) =
        machine.site().filter(|site| site.roster().get(me).is_some_and(|member| member.evicting))
    {
        let mut guests = site.guests(GuestSelection::default());
        let spared = guests.find(|guest| !matches!(guest.stage, GuestStage::Stopping | GuestStage::Ended));
        assert!(spared.is_none(), "{me:?} was drained at once, and spares {spared:?}");
    }
}
