//! Draws the machines of a random grid: their sizes, their settings and the ways in which they misbehave.

use std::time::Duration;

use scheduler::sharing::{DiskClassRules, GUESTS, QueueDiscipline, QueueRules, SharingRules};
use scheduler::{Algorithm, FitRule};

use crate::world::{MachineSetup, SeededRng, SimulatedJob};
use crate::{ms, secs};

/// The kinds of machine in one run. Most fields are the chance that a machine has that trait.
#[derive(Clone, Copy)]
pub struct MachineMix {
    nat: f64,
    skew_ppm: u64,
    sync: Duration,
    start_failure_rate: f64,
    preflight_failures: f64,
    fails_guests: f64,
    lost_after: Duration,
    clusters: f64,
    queues: f64,
}

impl MachineMix {
    pub fn draw(rng: &mut SeededRng) -> Self {
        Self {
            nat: rng.pick(&[0.0, 0.4]),
            skew_ppm: rng.pick(&[0, 200, 50_000]),
            sync: rng.pick(&[ms(1), ms(20), ms(300)]),
            start_failure_rate: rng.pick(&[0.0, 0.0, 0.2]),
            preflight_failures: rng.pick(&[0.0, 0.0, 0.3]),
            fails_guests: rng.pick(&[0.0, 0.0, 1.0]),
            lost_after: rng.pick(&[secs(1), secs(5), secs(600)]),
            clusters: rng.pick(&[0.0, 0.0, 0.4]),
            queues: rng.pick(&[0.0, 0.0, 0.7]),
        }
    }

    pub fn setup(self, rng: &mut SeededRng) -> MachineSetup {
        let mut setup = MachineSetup { nat: rng.chance(self.nat), ..self.setup_with_address(rng) };
        // The other sites behind NAT advertise addresses, and find out later that nobody can dial them.
        if setup.nat && rng.chance(0.5) {
            setup.config.addresses.clear();
        }
        setup
    }

    pub fn setup_with_address(self, rng: &mut SeededRng) -> MachineSetup {
        let mut setup = MachineSetup {
            skew_ppm: rng.number(0..=2 * self.skew_ppm) as i64 - self.skew_ppm as i64,
            sync: self.sync,
            start_failure_rate: rng.pick(&[0.0, self.start_failure_rate]),
            preflight_failures: rng.pick(&[0.0, self.preflight_failures]),
            fails_guests: rng.pick(&[0.0, 0.0, self.fails_guests]),
            ..MachineSetup::cores(rng.pick(&[0, 1, 2, 2, 4, 4, 8]))
        };
        let capacity = &mut setup.config.capacity;
        capacity.resources.memory = rng.pick(&[2, 4, 8]);
        capacity.resources.gpus = rng.pick(&[0, 0, 1, 2]);
        if rng.chance(0.5) {
            let (key, value) = SimulatedJob::label();
            capacity.labels.insert(key, value);
        }
        setup.config.lost_after = self.lost_after;
        setup.config.speed = common::Speed::new(rng.pick(&[1.0, 1.0, 0.3, 2.0]));
        setup.config.planner = rng.pick(&[Algorithm::Default, Algorithm::Bnpp]);
        // Naming one neighbour, who may not exist, leaves the rest to the master.
        if rng.chance(0.3) {
            setup.config.neighbours.extend(format!("s{}", rng.below(8)).parse().ok());
        }
        if rng.chance(self.queues) {
            setup.config.queues = queues(rng).into();
        }
        setup.config.disk =
            rng.chance(self.queues / 2.0).then_some(DiskClassRules { rate: 1_000, share: 10 });
        setup.config.fit = rng.pick(&FitRule::ALL);
        setup.config.others_may_suspend = rng.chance(0.5);
        setup.config.suspend_guests = rng.chance(0.8);
        if rng.chance(self.clusters) {
            setup.into_cluster(rng.pick(&[ms(20), ms(400), secs(2)]))
        } else {
            setup
        }
    }
}

fn queues(rng: &mut SeededRng) -> SharingRules {
    let quotas = rng.pick(&[[70, 30, 0], [50, 25, 25], [25, 0, 0], [100, 0, 0]]);
    let mut queue = |(name, quota): (&str, u32)| {
        let policies = [
            QueueDiscipline::Fifo,
            QueueDiscipline::Capacity,
            QueueDiscipline::Fair,
            QueueDiscipline::Deadline,
        ];
        let policy = if name == GUESTS { QueueDiscipline::default() } else { rng.pick(&policies) };
        let limit = rng.pick(&[100, 100, 50]).max(quota);
        (name.into(), QueueRules { members: Vec::new(), quota, limit, shareable: rng.chance(0.7), policy })
    };
    let queues = ["a", "b", GUESTS].into_iter().zip(quotas).map(&mut queue).collect();
    SharingRules::new(queues, rng.pick(&[Duration::ZERO, ms(100), secs(1)])).expect("the quotas add up")
}
