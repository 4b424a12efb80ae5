//! Runs a random grid under random users and faults, all drawn from one seed.
//!
//! Each seed enables only a few kinds of fault, so that no kind always hides another. This is known as swarm
//! testing.

mod faults;
mod workload;

use std::panic::catch_unwind;
use std::time::Duration;

use scheduler::sharing::{DiskClassRules, GUESTS, QueueDiscipline, QueueRules, SharingRules};
use scheduler::{Algorithm, FitRule};

use crate::checks::{InvariantChecker, run_until_converged};
use crate::world::{EventTrace, MachineSetup, NetworkConditions, SeededRng, SimulatedJob, World};
use crate::{ms, secs};
use faults::FaultInjector;
use workload::RandomWorkload;

/// A seed whose run broke a promise, or panicked for any other reason.
#[derive(Debug)]
pub struct SeedFailure {
    pub seed: u64,
    pub cause: String,
}

impl std::fmt::Display for SeedFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { seed, cause } = self;
        write!(
            f,
            "seed {seed} failed: {cause}\n  GRIDLB_TRACE=1 GRIDLB_SEEDS={seed} cargo test -p gridlb-sim seeds"
        )
    }
}

/// Runs one seed to its end, and returns its trace.
pub fn run(seed: u64, trace: EventTrace) -> Result<EventTrace, SeedFailure> {
    catch_unwind(|| run_seed(seed, trace)).map_err(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        SeedFailure { seed, cause: text.unwrap_or("a panic").into() }
    })
}

fn run_seed(seed: u64, trace: EventTrace) -> EventTrace {
    let mut world = World::new(seed, InvariantChecker::default());
    world.trace = trace;
    let latency = world.dice.pick(&[Duration::from_micros(100), ms(1), ms(10), ms(50)]);
    let healthy = NetworkConditions { latency, jitter: latency / 4, ..NetworkConditions::default() };
    world.conditions = draw_bad_conditions(&mut world.dice, healthy);

    let machine_mix = MachineMix::draw(&mut world.dice);
    let setup = machine_mix.setup_with_address(&mut world.dice);
    let founder = world.add_machine("s0", setup);
    world.found(founder);
    for number in 1..world.dice.number(2..=6) {
        let setup = machine_mix.setup(&mut world.dice);
        let (at, admin) = (world.add_machine(&format!("s{number}"), setup), world.dice.chance(0.4));
        world.join(at, founder, admin);
    }

    let (workload, mut faults) =
        (RandomWorkload::draw(&mut world.dice), FaultInjector::draw(&mut world.dice, machine_mix));
    let gap = world.dice.pick(&[ms(300), secs(1), secs(3)]);
    for _ in 0..world.dice.number(10..80) {
        let span = world.dice.span(gap);
        world.run(span);
        if world.dice.chance(0.5) { workload.act(&mut world) } else { faults.inject(&mut world) }
    }

    world.conditions = healthy;
    // An agent that was told to stop takes a moment to exit, and must then be booted again.
    world.heal();
    world.run(ms(100));
    world.heal();
    run_until_converged(&mut world);
    world.trace
}

fn draw_bad_conditions(dice: &mut SeededRng, healthy: NetworkConditions) -> NetworkConditions {
    let mut rate = |rates: [f64; 2]| dice.pick(&[0.0, 0.0, rates[0], rates[1]]);
    NetworkConditions {
        loss: rate([0.02, 0.2]),
        duplicates: rate([0.02, 0.2]),
        long_delays: rate([0.02, 0.2]),
        late_duplicates: rate([0.1, 0.5]),
        ..healthy
    }
}

fn queues(dice: &mut SeededRng) -> SharingRules {
    let quotas = dice.pick(&[[70, 30, 0], [50, 25, 25], [25, 0, 0], [100, 0, 0]]);
    let mut queue = |(name, quota): (&str, u32)| {
        let policies = [
            QueueDiscipline::Fifo,
            QueueDiscipline::Capacity,
            QueueDiscipline::Fair,
            QueueDiscipline::Deadline,
        ];
        let policy = if name == GUESTS { QueueDiscipline::default() } else { dice.pick(&policies) };
        let limit = dice.pick(&[100, 100, 50]).max(quota);
        (name.into(), QueueRules { members: Vec::new(), quota, limit, shareable: dice.chance(0.7), policy })
    };
    let queues = ["a", "b", GUESTS].into_iter().zip(quotas).map(&mut queue).collect();
    SharingRules::new(queues, dice.pick(&[Duration::ZERO, ms(100), secs(1)])).expect("the quotas add up")
}

/// The kinds of machine in one run. Most fields are the chance that a machine has that trait.
#[derive(Clone, Copy)]
struct MachineMix {
    nat: f64,
    skew_ppm: u64,
    sync: Duration,
    botches: f64,
    preflight_failures: f64,
    fails_guests: f64,
    lost_after: Duration,
    clusters: f64,
    queues: f64,
}

impl MachineMix {
    fn draw(dice: &mut SeededRng) -> Self {
        Self {
            nat: dice.pick(&[0.0, 0.4]),
            skew_ppm: dice.pick(&[0, 200, 50_000]),
            sync: dice.pick(&[ms(1), ms(20), ms(300)]),
            botches: dice.pick(&[0.0, 0.0, 0.2]),
            preflight_failures: dice.pick(&[0.0, 0.0, 0.3]),
            fails_guests: dice.pick(&[0.0, 0.0, 1.0]),
            lost_after: dice.pick(&[secs(1), secs(5), secs(600)]),
            clusters: dice.pick(&[0.0, 0.0, 0.4]),
            queues: dice.pick(&[0.0, 0.0, 0.7]),
        }
    }

    fn setup(self, dice: &mut SeededRng) -> MachineSetup {
        let mut setup = MachineSetup { nat: dice.chance(self.nat), ..self.setup_with_address(dice) };
        // The other sites behind NAT advertise addresses, and find out later that nobody can dial them.
        if setup.nat && dice.chance(0.5) {
            setup.config.addresses.clear();
        }
        setup
    }

    fn setup_with_address(self, dice: &mut SeededRng) -> MachineSetup {
        let mut setup = MachineSetup {
            skew_ppm: dice.number(0..=2 * self.skew_ppm) as i64 - self.skew_ppm as i64,
            sync: self.sync,
            botches: dice.pick(&[0.0, self.botches]),
            preflight_failures: dice.pick(&[0.0, self.preflight_failures]),
            fails_guests: dice.pick(&[0.0, 0.0, self.fails_guests]),
            ..MachineSetup::cores(dice.pick(&[0, 1, 2, 2, 4, 4, 8]))
        };
        let capacity = &mut setup.config.capacity;
        (capacity.resources.memory, capacity.resources.gpus) =
            (dice.pick(&[2, 4, 8]), dice.pick(&[0, 0, 1, 2]));
        capacity.labels.extend(dice.chance(0.5).then(SimulatedJob::label));
        setup.config.lost_after = self.lost_after;
        setup.config.speed = common::Speed::new(dice.pick(&[1.0, 1.0, 0.3, 2.0]));
        setup.config.planner = dice.pick(&[Algorithm::Default, Algorithm::Bnpp]);
        // Naming one neighbour, who may not exist, leaves the rest to the master.
        if dice.chance(0.3) {
            setup.config.neighbours.extend(format!("s{}", dice.below(8)).parse().ok());
        }
        if dice.chance(self.queues) {
            setup.config.queues = queues(dice).into();
        }
        setup.config.disk =
            dice.chance(self.queues / 2.0).then_some(DiskClassRules { rate: 1_000, share: 10 });
        setup.config.fit = dice.pick(&FitRule::ALL);
        setup.config.others_may_suspend = dice.chance(0.5);
        if dice.chance(self.clusters) {
            setup.into_cluster(dice.pick(&[ms(20), ms(400), secs(2)]))
        } else {
            setup
        }
    }
}
