//! How traffic grows with the grid, in the simulator's virtual time.

use std::time::Duration;

use common::{SiteId, wire};
use sim::checks::agreed_roles;
use sim::world::{Machine, MachineSetup, Observation, Observer, SimulatedJob, World};
use sim::{ms, secs};

use super::results_table::{Target, growth, state};
use crate::measure::{Samples, scaled, seconds};

const WINDOW_SECONDS: u64 = 5;
const FIGURES: [(&str, &str); 3] =
    [("messages", "/s"), ("messages that the master handles", "/s"), ("what the master sends", " kB/s")];

#[derive(Default)]
struct Tally {
    master: Option<SiteId>,
    sent: u64,
    handled_by_master: u64,
    /// A count of messages would hide their growth in size.
    bytes_from_master: usize,
    started: usize,
}

struct Trial {
    sites: usize,
    idle: [f64; 3],
    loaded: [f64; 3],
    failover: Duration,
    /// Real seconds, for joining and for the rest.
    cost: [f64; 2],
}

pub fn sites() {
    let trials = [100, 300, 1_000].map(|sites| trial(scaled(sites).max(10)));
    let one = |value| Samples::from_iter([value]);
    for (load, loaded) in [("idle", false), ("under load", true)] {
        for (at, (figure, unit)) in FIGURES.iter().enumerate() {
            let pick = |trial: &Trial| (trial.sites, one(if loaded { trial.loaded } else { trial.idle }[at]));
            growth(&format!("simulated, {load}: {figure}"), unit, &trials.each_ref().map(pick));
        }
    }
    for Trial { sites, failover, .. } in &trials {
        let work = format!("simulated failover under load, at {sites} sites");
        state(&work, " ms", &one(1e3 * failover.as_secs_f64()), Target::AtMost(1_000.0));
    }
    let Trial { sites, cost, .. } = trials[2];
    state(&format!("real time to simulate {sites} sites joining"), " s", &one(cost[0]), Target::None);
    state("real time for the rest", " s", &one(cost[1]), Target::None);
}

fn trial(sites: usize) -> Trial {
    let mut world = World::new(0, Tally::default());
    let mut living: Vec<_> = (0..sites).collect();
    let joining = seconds(|| {
        world.found_grid((0..sites).map(|_| MachineSetup::cores(4)));
        elect(&mut world, &living, ms(100));
        // When a thousand join at once, the master's traffic takes 21 s to settle.
        world.run(secs(25));
    });
    let master = elect(&mut world, &living, ms(100));
    let mut trial = Trial { sites, idle: [0.0; 3], loaded: [0.0; 3], failover: ms(0), cost: [joining, 0.0] };
    trial.cost[1] = seconds(|| {
        trial.idle = traffic(&mut world, master, |world| world.run(secs(1)));
        (0..2).for_each(|_| busy_second(&mut world));
        trial.loaded = traffic(&mut world, master, busy_second);
        assert!(world.observer.started > sites * WINDOW_SECONDS as usize, "the load did not spread");

        let killed = world.now();
        world.kill(master);
        living.remove(master);
        elect(&mut world, &living, ms(1));
        trial.failover = world.now() - killed;
    });
    trial
}

/// Returns the master. It looks once in each `step`, since a look after each event would cost the most.
fn elect(world: &mut World<Tally>, sites: &[usize], step: Duration) -> usize {
    let limit = world.now() + secs(120);
    loop {
        if let Some((master, Some(_))) = agreed_roles(world, sites) {
            return master;
        }
        assert!(world.now() < limit, "the simulated sites do not agree");
        world.run(step);
    }
}

/// A tenth of the sites are given work for 60% of all cores, so most of it has to move.
fn busy_second(world: &mut World<Tally>) {
    let origins: Vec<_> = (5..world.machines().len()).step_by(10).collect();
    for &origin in &origins {
        let work = SimulatedJob { tasks: 24, length: ms(500), spread: secs(1), ..SimulatedJob::default() };
        world.submit(origin, work).expect("the job is accepted");
        world.run(secs(1) / origins.len() as u32);
    }
}

/// The [`FIGURES`], over some seconds like this one.
fn traffic(world: &mut World<Tally>, master: usize, second: fn(&mut World<Tally>)) -> [f64; 3] {
    world.observer = Tally { master: Some(world.id(master)), ..Tally::default() };
    (0..WINDOW_SECONDS).for_each(|_| second(world));
    assert_eq!(world.site(master).roles().master, world.observer.master, "the master changed");
    let Tally { sent, handled_by_master, bytes_from_master, .. } = world.observer;
    [sent as f64, handled_by_master as f64, bytes_from_master as f64 / 1e3]
        .map(|all| all / WINDOW_SECONDS as f64)
}

impl Observer for Tally {
    fn observe(&mut self, machine: &Machine, sighting: Observation<'_>) {
        let at_master = self.master == Some(machine.id);
        match sighting {
            Observation::Sent(_, message) => {
                self.sent += 1;
                self.bytes_from_master += if at_master { wire::encode(message).len() } else { 0 };
            }
            Observation::Received(..) if at_master => self.handled_by_master += 1,
            Observation::Started(..) => self.started += 1,
            _ => {}
        }
    }
}
