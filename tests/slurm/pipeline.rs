//! One pipeline that uses arrays, inputs, dependencies, quotas, Slurm and failover together.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use api::State;

use crate::ClusterGrid;
use crate::cluster::TestCluster;
use crate::harness::{Gate, Grid, lines, until};

const TASKS: u32 = 6;
const HOME: usize = 1;
/// The cores that the pipeline may hold at the cluster, `a`, and at home, `b`. Each has twice as many.
const ALLOWED_CORES: [(&str, usize); 2] = [("a", 2), ("b", 1)];
const CLUSTER_QUEUES: &str = "[queues.guests]\nlimit = 50";
const HOME_QUEUES: &str = "[queues.physics]\nquota = 50\n[queues.biology]\nquota = 50\nshareable = false";

/// One array. Each task reads a number from its folder of the input, and leaves another among its results.
struct PipelineStage {
    name: &'static str,
    id: String,
    gate: Gate,
    /// All stages append `STAGE TASK SITE began` or `ended` to this file, in the order of events.
    ledger: PathBuf,
}

impl PipelineStage {
    fn submit(grid: &Grid, name: &'static str, input: &str, formula: &str, more: &[&str]) -> Self {
        let (gate, ledger) = (grid.gate(name), grid.shared().join("ledger"));
        let note = |what| format!("echo {name} $GRIDLB_TASK_ID $GRIDLB_SITE {what} >> {}", ledger.display());
        let work = format!("read n < {input}/$GRIDLB_TASK_ID/number && echo $(({formula})) > number");
        let script = [note("began"), gate.script(), work, note("ended")].join(" && ");
        let array = format!("1-{TASKS}");
        let options = [
            "--array",
            &array,
            "--queue",
            "physics",
            "--estimate",
            "10m",
            "--input",
            input,
            "--results",
            name,
        ];
        Self { name, id: grid[HOME].submit(&[&options, more].concat(), &script), gate, ledger }
    }

    /// The task and the site of each line that says `what`.
    fn logged(&self, what: &str) -> Vec<(u32, String)> {
        let read = |line: &String| match line.split(' ').collect::<Vec<_>>()[..] {
            [stage, task, site, word] if (stage, word) == (self.name, what) => {
                Some((task.parse().unwrap(), site.to_owned()))
            }
            _ => None,
        };
        let mut logged: Vec<_> = lines(&self.ledger).iter().filter_map(read).collect();
        logged.sort();
        logged
    }

    /// Kills the site that `victim` picks, lets the running tasks end while it is down, and starts it again.
    fn finish_while_site_is_down(
        &self,
        ClusterGrid { cluster, grid }: &mut ClusterGrid,
        victim: impl Fn(&Grid) -> usize,
    ) {
        until("it holds all the cores that it may", || self.logged("began").len() >= 3);
        let mut held = cluster.jobs("pending,running", "%j");
        held.retain(|name| name.starts_with(&format!("{}.", self.id)));
        assert_eq!(held.len(), 2);
        let victim = victim(grid);
        grid[victim].kill();
        grid.settle();
        self.gate.open();
        until("those tasks have ended", || self.logged("ended").len() >= 3);
        until("their batch jobs have too", || {
            cluster.jobs("running", "%j").iter().all(|job| !held.contains(job))
        });
        grid[victim].start();
        grid[HOME].until_state(&self.id, State::Succeeded);
    }

    /// Checks that each task began once, where its record says, and its result is at home.
    fn check(&self, grid: &Grid, expected: impl Fn(u32) -> u32) {
        let (home, mut recorded) = (&grid[HOME], Vec::new());
        for task in home.show(&self.id).tasks {
            let site = task.site.unwrap().to_string();
            assert_eq!((task.attempts, task.forwarded), (1, site == "a"));
            let result = lines(&home.cwd.join(format!("{}/{}/number", self.name, task.index)));
            assert_eq!(result, [expected(task.index).to_string()]);
            recorded.push((task.index, site));
        }
        assert_eq!(recorded.len(), TASKS as usize);
        assert_eq!((self.logged("began"), self.logged("ended")), (recorded.clone(), recorded));
    }
}

/// A cluster, a workstation, and a site that runs nothing.
fn setup() -> ClusterGrid {
    let mut grid = Grid::empty();
    let (cluster, shared) = (TestCluster::start(&grid, &[]), grid.shared());
    let site = cluster.prepare(&grid, &["--cores", "4"]);
    let config = site.home().join("site.toml");
    fs::write(&config, fs::read_to_string(&config).unwrap() + "\n" + CLUSTER_QUEUES).unwrap();
    grid.enter(site);
    let mut home = grid.prepare(&["--cores", "2", "--share", shared.to_str().unwrap()]);
    home.configure(HOME_QUEUES);
    grid.enter(home);
    grid.add(&["--cores", "0"]);
    grid.settle();
    ClusterGrid { cluster, grid }
}

/// The most tasks that each site ran at once.
fn peak_tasks_by_site(ledger: &[String]) -> Vec<(&str, usize)> {
    let mut sites = BTreeMap::<_, (usize, usize)>::new();
    for line in ledger {
        let (now, peak) = sites.entry(line.split(' ').nth(2).unwrap()).or_default();
        *now = if line.ends_with("began") { *now + 1 } else { *now - 1 };
        *peak = (*peak).max(*now);
    }
    sites.into_iter().map(|(site, (_, peak))| (site, peak)).collect()
}

#[test]
fn a_pipeline_of_arrays_keeps_to_its_quota_and_runs_once_in_a_cluster_through_failovers() {
    let setup = &mut setup();
    let ledger = setup.grid.ledger("ledger");
    for task in 1..=TASKS {
        let dir = setup.grid[HOME].cwd.join(format!("data/{task}"));
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join("number"), format!("{}\n", 10 + task)).unwrap();
    }
    let squares = PipelineStage::submit(&setup.grid, "squares", "data", "n * n", &[]);
    let doubles =
        PipelineStage::submit(&setup.grid, "doubles", "squares", "2 * n", &["--after", &squares.id]);

    squares.finish_while_site_is_down(setup, |grid| grid.settle().0);
    doubles.finish_while_site_is_down(setup, |_| HOME);

    squares.check(&setup.grid, |task| (10 + task).pow(2));
    doubles.check(&setup.grid, |task| 2 * (10 + task).pow(2));
    let ledger = lines(&ledger);
    assert!(ledger.is_sorted_by_key(|line| line.starts_with(doubles.name)), "{ledger:#?}");
    assert_eq!(peak_tasks_by_site(&ledger), ALLOWED_CORES, "{ledger:#?}");
}
