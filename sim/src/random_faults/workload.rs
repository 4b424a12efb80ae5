//! Plays users who submit, cancel, retry, hold and reorder jobs at random, and owners who end guests.

use common::{JobClass, JobNo};
use scheduler::GuestSelection;

use crate::checks::InvariantChecker;
use crate::world::{SeededRng, SimulatedJob, World};
use crate::{ms, secs};

/// How the users of one run behave. Each field is a probability.
pub struct RandomWorkload {
    cancels: f64,
    retries: f64,
    pins: f64,
    wide: f64,
    /// The chance that a job needs memory, GPUs or a label.
    extra_needs: f64,
    /// The chance that a job has parents, a cap or a priority, or that its owner holds or reorders one.
    ordered: f64,
    /// The chance that a job goes to the founder, which then has more than its share.
    to_founder: f64,
    /// The chance that a user makes or cancels a reservation.
    reserves: f64,
    /// The chance that an owner grants credits. It also decides how many jobs have a budget.
    bids: f64,
    /// The chance that a user retries a job as soon as its site is unreachable, and that its tasks often fail.
    early_retries: f64,
    /// The chance that an owner ends guests, or deletes their files.
    evicts: f64,
}

impl RandomWorkload {
    pub fn draw(rng: &mut SeededRng) -> Self {
        let mut rate = |rate| rng.pick(&[0.0, rate]);
        Self {
            cancels: rate(0.25),
            retries: rate(0.25),
            pins: rate(0.3),
            wide: rate(0.5),
            extra_needs: rate(0.3),
            ordered: rate(0.3),
            to_founder: rate(0.7),
            reserves: rate(0.25) * rate(1.0),
            bids: rate(0.25) * rate(1.0),
            early_retries: rate(0.9) * rate(1.0),
            evicts: rate(0.25),
        }
    }

    /// Makes one user do one random thing.
    pub fn act(&self, world: &mut World<InvariantChecker>) {
        let sites = world.machines().len();
        let at = if world.rng.chance(self.to_founder) { 0 } else { world.rng.below(sites) };
        if world.rng.chance(self.early_retries)
            && let Some(job) = job_out_of_reach(world, at)
        {
            world.retry(at, job, None);
        } else if world.rng.chance(self.evicts) {
            evict_or_clear(world);
        } else if world.rng.chance(self.cancels) {
            if let Some((job, only)) = pick_job(world, at) {
                world.cancel(at, job, only);
            }
        } else if world.rng.chance(self.reserves) {
            reserve_or_cancel(world, at);
        } else if world.rng.chance(self.bids) {
            let host = world.rng.below(sites);
            let credits = world.rng.pick(&[0.01, 1.0, 100.0]);
            world.grant(host, at, credits);
        } else if world.rng.chance(self.retries) {
            if let Some((job, only)) = pick_job(world, at) {
                world.retry(at, job, only);
            }
        } else if world.rng.chance(self.ordered) {
            let Some((job, _)) = pick_job(world, at) else { return };
            let held = world.rng.chance(0.5);
            let priority = world.rng.pick(&[-1, 0, 1]);
            world.call(at, |site, now| site.set_held(now, job, held) + site.set_priority(now, job, priority));
        } else {
            let mut work = self.work(&mut world.rng, sites);
            while world.rng.chance(self.ordered) {
                let picked = pick_job(world, at).map(|(job, _)| job);
                let unfinished =
                    |&job: &JobNo| world.machines()[at].site().is_some_and(|site| site.is_unfinished(job));
                work.after.extend(picked.filter(unfinished));
                work.late_input = world.rng.chance(0.5);
            }
            if let Some(reservation) = latest_reservation(world, at)
                && world.rng.chance(0.5)
            {
                work.reservation = Some(reservation);
            }
            work.budget = world.rng.chance(self.bids * 3.0).then(|| world.rng.pick(&[0.05, 1.0, 20.0]));
            world.submit(at, work);
        }
    }

    fn work(&self, rng: &mut SeededRng, sites: usize) -> SimulatedJob {
        // Only a guest that outlasts its grace is ever suspended for a site's own jobs.
        let length = if rng.chance(0.15) { secs(3) } else { rng.span(secs(2)) };
        // Short tasks come in numbers, so that they move in batches.
        let most = if length < ms(50) { 30 } else { 6 };
        SimulatedJob {
            tasks: if rng.chance(0.4) { 1 } else { rng.number(2..=most) as u32 },
            cores: if rng.chance(self.wide) { rng.pick(&[2, 2, 3, 4, 8]) } else { 1 },
            memory: if rng.chance(self.extra_needs) { rng.pick(&[1, 3]) } else { 0 },
            gpus: if rng.chance(self.extra_needs) { rng.pick(&[1, 1, 2]) } else { 0 },
            needs_label: rng.chance(self.extra_needs),
            priority: if rng.chance(self.ordered) { rng.pick(&[-1, 1]) } else { 0 },
            queue: rng.pick(&[None, Some("a"), Some("b")]),
            user: rng.pick(&[1, 2]),
            budget: None,
            class: rng.pick(&[None, None, Some(JobClass::Disk)]),
            disk_rate: rng.pick(&[0, 1_000]),
            reservation: None,
            deadline: rng.pick(&[None, None, Some(secs(3))]),
            at_once: rng.chance(self.ordered).then(|| rng.pick(&[1, 3])),
            after: Vec::new(),
            late_input: false,
            input: rng.pick(&[0, 0, 0, 1 << 20, 1 << 26]),
            estimate: rng.pick(&[None, None, Some(length / 2), Some(length * 2)]),
            pin: rng.chance(self.pins).then(|| rng.below(sites)),
            retries: rng.pick(&[0, 0, 0, 1, 2]),
            movable: rng.chance(0.9),
            length,
            spread: length / 2,
            stalls_after: if rng.chance(0.05) { most as u32 - 3 } else { u32::MAX },
            fails: if rng.chance(self.early_retries) { 0.5 } else { rng.pick(&[0.0, 0.0, 0.3]) },
            spooled: rng.chance(0.25),
            ..SimulatedJob::default()
        }
    }
}

fn job_out_of_reach(world: &World<InvariantChecker>, at: usize) -> Option<JobNo> {
    let machine = &world.machines()[at];
    let (site, disk) = (machine.site()?, machine.disk.as_ref()?);
    disk.jobs().map(|(job, _)| job.spec.number).find(|&job| site.out_of_reach(job).next().is_some())
}

/// Picks a guest at any site, and ends or clears it, or its whole job.
fn evict_or_clear(world: &mut World<InvariantChecker>) {
    let mut guests = Vec::new();
    for (at, site) in world.machines().iter().enumerate().filter_map(|(at, it)| Some((at, it.site()?))) {
        for guest in site.guests(GuestSelection::default()) {
            let (origin, job) = (Some(guest.run.origin), Some(guest.spec.number));
            guests.push((at, GuestSelection { origin, job, task: guest.index }));
        }
    }
    if guests.is_empty() {
        return;
    }
    let (at, mut selection) = world.rng.pick(&guests);
    if world.rng.chance(0.5) {
        selection.task = None;
    }
    if world.rng.chance(0.8) {
        world.evict(at, selection);
    }
    if world.rng.chance(0.3) {
        world.clear(at, selection);
    }
}

fn reserve_or_cancel(world: &mut World<InvariantChecker>, at: usize) {
    if world.rng.chance(0.2) {
        let held = world.machines()[at].site().and_then(|site| site.holds().last().map(|(id, _)| id));
        if let Some((asker, number)) = held {
            world.call(at, |site, now| site.cancel_reservation(now, asker, number));
        }
        return;
    }
    let sites: Vec<_> =
        (0..world.rng.number(1..=3)).map(|_| world.rng.below(world.machines().len())).collect();
    let cores = world.rng.pick(&[1, 1, 2, 4]);
    let length = secs(world.rng.number(1..=5));
    let from = world.rng.span(secs(3));
    let by = world.rng.pick(&[None, Some(from + length), Some(from + length * 4)]);
    world.reserve(at, (cores, &sites), length, (from, by));
}

fn latest_reservation(world: &World<InvariantChecker>, at: usize) -> Option<JobNo> {
    world.machines()[at].site()?.reservations().last().map(|(number, _)| number)
}

/// Picks one of the site's latest jobs, and perhaps one task of it. That task may not exist.
fn pick_job(world: &mut World<InvariantChecker>, at: usize) -> Option<(JobNo, Option<u32>)> {
    let disk = world.machines()[at].disk.as_ref()?;
    let jobs: Vec<_> = disk.jobs().map(|(job, _)| (job.spec.number, job.tasks.len())).collect();
    let &(job, tasks) = jobs.iter().rev().cycle().nth(world.rng.below(4))?;
    Some((job, world.rng.chance(0.5).then(|| world.rng.number(1..=tasks + 1) as u32)))
}
