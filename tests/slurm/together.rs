//! Arrays, inputs, dependencies, quotas, Slurm and failover, all at once.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use api::State;

use crate::Lab;
use crate::cluster::Cluster;
use crate::harness::{Gate, Grid, lines, until};

const TASKS: u32 = 6;
const HOME: usize = 1;
/// The cores that the pipeline may hold at the cluster, `a`, and at home, `b`. Each has twice as many.
const ALLOWED: [(&str, usize); 2] = [("a", 2), ("b", 1)];
const CLUSTER_QUEUES: &str = "[queues.guests]\nlimit = 50";
const HOME_QUEUES: &str = "[queues.physics]\nquota = 50\n[queues.biology]\nquota = 50\nshareable = false";

/// One array. Each task reads a number from its folder of the input, and leaves another among its results.
struct Stage {
    name: &'static str,
    id: String,
    gate: Gate,
    /// Shared by all stages: `STAGE TASK SITE began` or `ended`, in the order of events.
    ledger: PathBuf,
}

impl Stage {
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
    fn noted(&self, what: &str) -> Vec<(u32, String)> {
        let read = |line: &String| match line.split(' ').collect::<Vec<_>>()[..] {
            [stage, task, site, word] if (stage, word) == (self.name, what) => {
                Some((task.parse().unwrap(), site.to_owned()))
            }
            _ => None,
        };
        let mut noted: Vec<_> = lines(&self.ledger).iter().filter_map(read).collect();
        noted.sort();
        noted
    }

    /// The tasks that hold cores when `victim` is killed end while it is down.
    fn outlive(&self, Lab { cluster, grid }: &mut Lab, victim: impl Fn(&Grid) -> usize) {
        until("it holds all the cores that it may", || self.noted("began").len() >= 3);
        let mut held = cluster.jobs("pending,running", "%j");
        held.retain(|name| name.starts_with(&format!("{}.", self.id)));
        assert_eq!(held.len(), 2);
        let victim = victim(grid);
        grid[victim].kill();
        grid.settle();
        self.gate.open();
        until("those tasks have ended", || self.noted("ended").len() >= 3);
        until("their batch jobs have too", || {
            cluster.jobs("running", "%j").iter().all(|job| !held.contains(job))
        });
        grid[victim].start();
        grid[HOME].until_state(&self.id, State::Succeeded);
    }

    /// Each task began once, where its record says, and its result is at home.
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
        assert_eq!((self.noted("began"), self.noted("ended")), (recorded.clone(), recorded));
    }
}

/// A cluster, a workstation, and a site that runs nothing.
fn lab() -> Lab {
    let mut grid = Grid::empty();
    let (cluster, shared) = (Cluster::start(&grid, &[]), grid.shared());
    let site = cluster.prepare(&grid, &["--cores", "4"]);
    let config = site.home().join("site.toml");
    fs::write(&config, fs::read_to_string(&config).unwrap() + "\n" + CLUSTER_QUEUES).unwrap();
    grid.enter(site);
    let mut home = grid.prepare(&["--cores", "2", "--share", shared.to_str().unwrap()]);
    home.configure(HOME_QUEUES);
    grid.enter(home);
    grid.add(&["--cores", "0"]);
    grid.settle();
    Lab { cluster, grid }
}

/// The most tasks that each site ran at once.
fn peaks(ledger: &[String]) -> Vec<(&str, usize)> {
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
    let lab = &mut lab();
    let ledger = lab.grid.ledger("ledger");
    for task in 1..=TASKS {
        let dir = lab.grid[HOME].cwd.join(format!("data/{task}"));
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join("number"), format!("{}\n", 10 + task)).unwrap();
    }
    let squares = Stage::submit(&lab.grid, "squares", "data", "n * n", &[]);
    let doubles = Stage::submit(&lab.grid, "doubles", "squares", "2 * n", &["--after", &squares.id]);

    squares.outlive(lab, |grid| grid.settle().0);
    doubles.outlive(lab, |_| HOME);

    squares.check(&lab.grid, |task| (10 + task).pow(2));
    doubles.check(&lab.grid, |task| 2 * (10 + task).pow(2));
    let ledger = lines(&ledger);
    assert!(ledger.is_sorted_by_key(|line| line.starts_with(doubles.name)), "{ledger:#?}");
    assert_eq!(peaks(&ledger), ALLOWED, "{ledger:#?}");
}
