//! Helpers for writing scenarios: a grid that has formed, and short steps to take in it.

use std::time::Duration;

use common::JobNo;
use gridlb_sim::checks::{InvariantChecker, agreed_roles, run_until_converged};
use gridlb_sim::secs;
use gridlb_sim::world::{EventTrace, MachineSetup, NetworkConditions, SimulatedJob, World};
use scheduler::{Task, TaskStage};

/// A world in which every promise is checked.
pub type CheckedWorld = World<InvariantChecker>;

/// Each scenario runs with this many seeds, so that none passes by a lucky order of events.
const SEEDS_PER_SCENARIO: u64 = 10;

/// Runs a scenario on a settled grid, whose sites have these numbers of cores.
pub fn with_cores(cores: &[u32], scenario: impl Fn(&mut CheckedWorld)) {
    with_sites(
        cores.iter().copied().map(MachineSetup::cores).collect(),
        NetworkConditions::default(),
        scenario,
    );
}

pub fn with_sites(
    setups: Vec<MachineSetup>,
    conditions: NetworkConditions,
    scenario: impl Fn(&mut CheckedWorld),
) {
    for seed in 0..SEEDS_PER_SCENARIO {
        println!("seed {seed}");
        let mut grid = World::new(seed, InvariantChecker::default());
        if std::env::var_os("GRIDLB_TRACE").is_some() {
            grid.trace = EventTrace::Print;
        }
        grid.conditions = conditions;
        grid.found_grid(setups.clone());
        run_until_converged(&mut grid);
        scenario(&mut grid);
    }
}

pub fn tasks(tasks: u32, length: Duration) -> SimulatedJob {
    SimulatedJob { tasks, length, ..SimulatedJob::default() }
}

pub fn pinned(site: usize, length: Duration) -> SimulatedJob {
    SimulatedJob { pin: Some(site), length, ..SimulatedJob::default() }
}

/// The steps and questions that scenarios have in common.
pub trait ScenarioSteps {
    fn all_but(&self, absent: &[usize]) -> Vec<usize>;
    /// Returns the master and the backup, on whom all sites must agree.
    fn pair(&self) -> (usize, usize);
    /// Waits for these sites to agree on a master and a backup from among themselves.
    fn elect(&mut self, sites: &[usize], limit: Duration) -> (usize, usize);
    fn epoch(&self, at: usize) -> u64;
    fn give(&mut self, at: usize, work: SimulatedJob) -> JobNo;
    /// Waits for the job to end, and returns how long that took.
    fn finish(&mut self, at: usize, job: JobNo) -> Duration;
    fn count(&self, at: usize, job: JobNo, stage: TaskStage) -> u64;
    fn first_task(&self, at: usize, job: JobNo) -> &Task;
    /// Where the job's commands have started, in order.
    fn ran_at(&self, at: usize, job: JobNo) -> Vec<usize>;
}

impl ScenarioSteps for CheckedWorld {
    fn all_but(&self, absent: &[usize]) -> Vec<usize> {
        (0..self.machines().len()).filter(|at| !absent.contains(at)).collect()
    }

    #[track_caller]
    fn pair(&self) -> (usize, usize) {
        let (master, backup) = agreed_roles(self, &self.all_but(&[])).expect("all agree");
        (master, backup.expect("there is a backup"))
    }

    #[track_caller]
    fn elect(&mut self, sites: &[usize], limit: Duration) -> (usize, usize) {
        let pair = |grid: &CheckedWorld| {
            agreed_roles(grid, sites).and_then(|(master, backup)| Some((master, backup?)))
        };
        self.run_until(limit, |grid| pair(grid).is_some());
        pair(self).expect("a master and a backup in time")
    }

    fn epoch(&self, at: usize) -> u64 {
        self.site(at).roles().epoch
    }

    #[track_caller]
    fn give(&mut self, at: usize, work: SimulatedJob) -> JobNo {
        self.submit(at, work).expect("the job is accepted")
    }

    #[track_caller]
    fn finish(&mut self, at: usize, job: JobNo) -> Duration {
        let ended = |grid: &CheckedWorld| {
            let stored = grid.machines()[at].disk.as_ref().and_then(|disk| disk.job(job));
            stored.is_some_and(|(_, progress)| progress.ended.is_some()) && !grid.site(at).is_unfinished(job)
        };
        self.run_until(secs(300), ended).expect("the job ends")
    }

    fn count(&self, at: usize, job: JobNo, stage: TaskStage) -> u64 {
        self.machines()[at].disk.as_ref().unwrap().job(job).unwrap().1.count(stage)
    }

    fn first_task(&self, at: usize, job: JobNo) -> &Task {
        self.machines()[at].disk.as_ref().unwrap().tasks(job).next().expect("a task has a row").1
    }

    fn ran_at(&self, at: usize, job: JobNo) -> Vec<usize> {
        let starts =
            self.observer.starts().iter().filter(|start| (start.origin, start.job) == (self.id(at), job));
        starts.filter_map(|start| self.index_of(start.site)).collect()
    }
}
