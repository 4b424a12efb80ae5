//! Runs a random grid under random users and faults, all drawn from one seed.
//!
//! Each seed enables only a few kinds of fault, so that no kind always hides another. This is known as swarm
//! testing.

mod faults;
mod machine_mix;
mod workload;

use std::panic::catch_unwind;
use std::time::Duration;

use crate::checks::{InvariantChecker, run_until_converged};
use crate::world::{EventTrace, NetworkConditions, SeededRng, World};
use crate::{ms, secs};
use faults::FaultInjector;
use machine_mix::MachineMix;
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
    let latency = world.rng.pick(&[Duration::from_micros(100), ms(1), ms(10), ms(50)]);
    let healthy = NetworkConditions { latency, jitter: latency / 4, ..NetworkConditions::default() };
    world.conditions = draw_bad_conditions(&mut world.rng, healthy);

    let machine_mix = MachineMix::draw(&mut world.rng);
    let setup = machine_mix.setup_with_address(&mut world.rng);
    let founder = world.add_machine("s0", setup);
    world.found(founder);
    for number in 1..world.rng.number(2..=6) {
        let setup = machine_mix.setup(&mut world.rng);
        let at = world.add_machine(&format!("s{number}"), setup);
        let admin = world.rng.chance(0.4);
        world.join(at, founder, admin);
    }

    let workload = RandomWorkload::draw(&mut world.rng);
    let mut faults = FaultInjector::draw(&mut world.rng, machine_mix);
    let gap = world.rng.pick(&[ms(300), secs(1), secs(3)]);
    for _ in 0..world.rng.number(10..80) {
        let span = world.rng.span(gap);
        world.run(span);
        if world.rng.chance(0.5) { workload.act(&mut world) } else { faults.inject(&mut world) }
    }

    world.conditions = healthy;
    // An agent that was told to stop takes a moment to exit, and must then be booted again.
    world.heal();
    world.run(ms(100));
    world.heal();
    run_until_converged(&mut world);
    world.trace
}

fn draw_bad_conditions(rng: &mut SeededRng, healthy: NetworkConditions) -> NetworkConditions {
    let mut rate = |rates: [f64; 2]| rng.pick(&[0.0, 0.0, rates[0], rates[1]]);
    NetworkConditions {
        loss: rate([0.02, 0.2]),
        duplicates: rate([0.02, 0.2]),
        long_delays: rate([0.02, 0.2]),
        late_duplicates: rate([0.1, 0.5]),
        ..healthy
    }
}
