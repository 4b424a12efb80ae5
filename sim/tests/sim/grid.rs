//! What the scenarios are told in.

use std::time::Duration;

use common::JobNo;
use gridlb_sim::checks::{Checks, agreed_roles, come_to_rest};
use gridlb_sim::secs;
use gridlb_sim::world::{Setup, Trace, Weather, Work, World};
use scheduler::{Task, TaskStage};

pub type Grid = World<Checks>;

/// Each scenario is told with this many seeds, so that none passes by a lucky order of events.
const TELLINGS: u64 = 10;

/// Tells a story of a grid at rest, whose sites have these many cores.
pub fn with_cores(cores: &[u32], story: impl Fn(&mut Grid)) {
    with_sites(cores.iter().copied().map(Setup::cores).collect(), Weather::default(), story);
}

pub fn with_sites(setups: Vec<Setup>, weather: Weather, story: impl Fn(&mut Grid)) {
    for seed in 0..TELLINGS {
        println!("seed {seed}");
        let mut grid = World::new(seed, Checks::default());
        if std::env::var_os("GRIDLB_TRACE").is_some() {
            grid.trace = Trace::Print;
        }
        grid.weather = weather;
        grid.found_grid(setups.clone());
        come_to_rest(&mut grid);
        story(&mut grid);
    }
}

pub fn tasks(tasks: u32, length: Duration) -> Work {
    Work { tasks, length, ..Work::default() }
}

pub fn pinned(site: usize, length: Duration) -> Work {
    Work { pin: Some(site), length, ..Work::default() }
}

pub trait Story {
    fn all_but(&self, absent: &[usize]) -> Vec<usize>;
    /// The master and the backup, on whom all agree.
    fn pair(&self) -> (usize, usize);
    /// Waits for these sites to agree on a master and a backup from among themselves.
    fn elect(&mut self, sites: &[usize], limit: Duration) -> (usize, usize);
    fn epoch(&self, at: usize) -> u64;
    fn give(&mut self, at: usize, work: Work) -> JobNo;
    /// Waits for the job to end, and returns how long that took.
    fn finish(&mut self, at: usize, job: JobNo) -> Duration;
    fn count(&self, at: usize, job: JobNo, stage: TaskStage) -> u64;
    fn first_task(&self, at: usize, job: JobNo) -> &Task;
    /// Where the job's commands have started, in order.
    fn ran_at(&self, at: usize, job: JobNo) -> Vec<usize>;
}

impl Story for Grid {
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
        let pair =
            |grid: &Grid| agreed_roles(grid, sites).and_then(|(master, backup)| Some((master, backup?)));
        self.run_until(limit, |grid| pair(grid).is_some());
        pair(self).expect("a master and a backup in time")
    }

    fn epoch(&self, at: usize) -> u64 {
        self.site(at).roles().epoch
    }

    #[track_caller]
    fn give(&mut self, at: usize, work: Work) -> JobNo {
        self.submit(at, work).expect("the job is accepted")
    }

    #[track_caller]
    fn finish(&mut self, at: usize, job: JobNo) -> Duration {
        let ended = |grid: &Grid| {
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
            self.watcher.starts().iter().filter(|start| (start.origin, start.job) == (self.id(at), job));
        starts.filter_map(|start| self.index_of(start.site)).collect()
    }
}
