//! Injects random faults, and random actions by admins.

use std::collections::BTreeMap;

use common::Time;
use scheduler::Event;

use super::MachineMix;
use crate::checks::InvariantChecker;
use crate::world::{RollbackEvidence, SeededRng, SimulatedStore, World};
use crate::{ms, secs};

const MAX_SITES: usize = 8;

/// A kind of fault or admin's action.
#[derive(Clone, Copy)]
enum Fault {
    Kill,
    KillAfterEffects,
    Stop,
    Pause,
    Partition,
    OneWay,
    BreakConnection,
    WallJump,
    Background,
    Join,
    Drain,
    KillKeeper,
    Reboot,
    Restore,
    Remove,
}

/// No task may be lost to any of these.
const COMMON_FAULTS: [Fault; 11] = {
    use Fault::*;
    [
        Kill,
        KillAfterEffects,
        Stop,
        Pause,
        Partition,
        OneWay,
        BreakConnection,
        WallJump,
        Background,
        Join,
        Drain,
    ]
};
/// After any of these a task may end as lost, which weakens the checks, so few seeds enable them.
const RARE_FAULTS: [Fault; 4] = [Fault::KillKeeper, Fault::Reboot, Fault::Restore, Fault::Remove];

/// Injects the kinds of fault that one seed has enabled.
pub struct FaultInjector {
    enabled: Vec<Fault>,
    machine_mix: MachineMix,
    /// The copies of machines' stores that a later restore will put back.
    copies: BTreeMap<usize, SimulatedStore>,
    restore_network_at: Option<Time>,
}

impl FaultInjector {
    pub fn draw(rng: &mut SeededRng, machine_mix: MachineMix) -> Self {
        let mut enabled: Vec<_> = COMMON_FAULTS.into_iter().filter(|_| rng.chance(0.4)).collect();
        enabled.extend(RARE_FAULTS.into_iter().filter(|_| rng.chance(0.18)));
        Self { enabled, machine_mix, copies: BTreeMap::new(), restore_network_at: None }
    }

    /// Injects one random fault.
    pub fn inject(&mut self, world: &mut World<InvariantChecker>) {
        if self.restore_network_at.take_if(|at| *at <= world.now()).is_some() {
            world.restore_network();
        }
        if self.enabled.is_empty() {
            return;
        }
        let sites = world.machines().len();
        let at = world.rng.below(sites);
        let other = world.rng.below(sites);
        let span = world.rng.span(secs(15));
        match world.rng.pick(&self.enabled) {
            Fault::Kill => world.kill(at),
            Fault::KillAfterEffects => {
                let effects = world.rng.below(12) as u32;
                world.kill_after_effects(at, effects, span);
            }
            Fault::Stop => world.stop(at),
            Fault::Pause => world.pause(at, span),
            Fault::Partition => {
                world.partition(&[at, other]);
                self.restore_network_at.get_or_insert(world.now() + span);
            }
            Fault::OneWay => {
                world.cut(at, other);
                self.restore_network_at.get_or_insert(world.now() + span);
            }
            Fault::BreakConnection if world.rng.chance(0.5) => world.close_connection(at, other),
            Fault::BreakConnection => world.swap_connection(at, other),
            Fault::WallJump => {
                let error = world.rng.span(secs(7_200)).as_millis() as i64 * world.rng.pick(&[-1, 1]);
                world.set_wall_error(at, error);
            }
            Fault::Background => {
                let load = world.rng.number(0..3_000);
                world.tell(at, Event::Background(common::BackgroundLoad::steady(load)));
                world.tell_after(at, span, Event::Background(Default::default()));
            }
            Fault::Join => self.join(world, at),
            Fault::Drain => {
                let target = world.id(other);
                let draining = world.rng.chance(0.6);
                if draining && world.rng.chance(0.5) {
                    world.note(at, format_args!("drains {target:?} at once"));
                    world.call(at, |site, now| site.drain_now(now, target));
                } else {
                    world.note(at, format_args!("sets draining of {target:?} to {draining}"));
                    world.call(at, |site, now| site.set_draining(now, target, draining));
                }
            }
            Fault::KillKeeper => world.kill_keeper(at, span / 4),
            Fault::Reboot => world.reboot(at),
            Fault::Restore => self.copy_or_restore(world, at),
            Fault::Remove => {
                remove(world, at, other);
                if world.rng.chance(0.3) {
                    remove(world, other, at);
                }
            }
        }
        // The boot comes late enough for a graceful stop to have finished.
        world.boot_after(at, span + ms(60));
    }

    fn join(&self, world: &mut World<InvariantChecker>, admin: usize) {
        if world.machines().len() < MAX_SITES && !world.machines()[admin].setup.nat {
            // There are only two names to choose from, so that two admins sometimes give out the same one.
            let name = world.rng.pick(&["s6", "s7"]);
            let setup = self.machine_mix.setup(&mut world.rng);
            let at = world.add_machine(name, setup);
            let as_admin = world.rng.chance(0.5);
            world.join(at, admin, as_admin);
        }
    }

    /// Restores the machine's store if there is a copy, and otherwise takes one. Each copy is used once, and none
    /// is taken of a store that is itself an undetected old copy.
    fn copy_or_restore(&mut self, world: &mut World<InvariantChecker>, at: usize) {
        let machine = &world.machines()[at];
        if let Some(copy) = self.copies.remove(&at) {
            let evidence = world.rng.pick(&[
                RollbackEvidence::Counter,
                RollbackEvidence::Copied,
                RollbackEvidence::Peers,
            ]);
            world.restore(at, copy, evidence);
        } else if !machine.is_behind()
            && !world.observer.has_undetected_rollback(machine.id)
            && let Some(disk) = &machine.disk
        {
            self.copies.insert(at, disk.clone());
        }
    }
}

fn remove(world: &mut World<InvariantChecker>, admin: usize, target: usize) {
    // The daemon lets no site remove itself.
    if admin == target {
        return;
    }
    let target = world.id(target);
    if world.machines()[admin].site().is_some_and(|site| site.roster().get(target).is_some()) {
        world.note(admin, format_args!("is told to remove {target:?}"));
        world.call(admin, |site, now| site.remove(now, target));
    }
}
