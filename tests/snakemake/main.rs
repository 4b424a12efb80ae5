//! Real Snakemake over three sites that share a private home. `.ci/run snakemake` installs it and runs these.

#[path = "../harness/mod.rs"]
mod harness;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{DirBuilderExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use api::{JobPage, JobSummary, State};
use harness::{Grid, Site, UNPRIVILEGED, has_processes, is_root, lines, until, until_some};
use rustix::process::{Pid, Signal, kill_process_group};

/// The site that Snakemake submits to. It is the last to join, so it is not the master.
const HOME: usize = 2;
const PROFILE: &str = "it's a profile";
const VENV: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/tools/snakemake");

struct Lab {
    grid: Grid,
    home: PathBuf,
    project: PathBuf,
}

/// It is stopped on drop.
struct Snakemake {
    child: Child,
    log: PathBuf,
}

impl Lab {
    fn new(snakefile: &str) -> Self {
        let (mut grid, uid) = (Grid::empty(), is_root().then_some(UNPRIVILEGED));
        let home = grid.root().canonicalize().unwrap().join("home");
        let project = home.join("my project");
        for dir in [&home, &project] {
            fs::DirBuilder::new().mode(0o700).create(dir).unwrap();
            chown(dir, uid, uid).unwrap();
        }
        // The sites' account may have no way into the build directory.
        let mut copy = Command::new("sh");
        copy.args(["-c", r#"cp -al "$0" venv || { rm -rf venv && cp -a "$0" venv; }"#, VENV])
            .current_dir(&home);
        assert!(copy.output().unwrap().status.success(), "install Snakemake with `.ci/run snakemake`");
        fs::write(project.join("Snakefile"), snakefile).unwrap();
        fs::write(project.join("ledger"), "").unwrap();
        chown(project.join("ledger"), uid, uid).unwrap();

        for _ in 0..=HOME {
            grid.add_as(uid, &["--cores", "2", "--share", home.to_str().unwrap(), "--trust", "c"]);
        }
        grid.settle();
        let site = &grid[HOME];
        site.ok(&["--dir", site.dir.to_str().unwrap(), "snakemake", "profile", PROFILE]);
        Self { grid, home, project }
    }

    fn site(&self) -> &Site {
        &self.grid[HOME]
    }

    /// With no environment active, and neither gridlb nor its site named but in the profile.
    fn snakemake(&self, options: &[&str]) -> Snakemake {
        let log = self.grid.root().join("snakemake.log");
        let (mut command, file) = (Command::new("env"), File::create(&log).unwrap());
        // A test in the background of a shell ignores SIGINT, and Python would inherit that.
        command.arg("--default-signal=INT").arg(self.home.join("venv/bin/python"));
        command.args(["-m", "snakemake", "--profile"]).arg(self.site().cwd.join(PROFILE)).args(options);
        command.current_dir(&self.project).env_clear().env("PATH", "/usr/bin:/bin").env("HOME", &self.home);
        command.env("USER", "ada");
        if let Some(uid) = self.site().uid {
            command.uid(uid).gid(uid);
        }
        command.stdout(file.try_clone().unwrap()).stderr(file).process_group(0);
        Snakemake { child: command.spawn().unwrap(), log }
    }

    fn ledger(&self) -> Vec<String> {
        lines(&self.project.join("ledger"))
    }

    /// Each job is given the usual patience.
    fn until_started(&self, jobs: usize) {
        (1..=jobs).for_each(|count| until("another job has started", || self.ledger().len() >= count));
    }

    fn jobs(&self) -> Vec<JobSummary> {
        serde_json::from_str::<JobPage>(&self.site().ok(&["jobs", "--all", "--json"])).unwrap().jobs
    }
}

impl Snakemake {
    fn said(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    fn code(&mut self) -> Option<i32> {
        until_some("Snakemake ends", || self.child.try_wait().unwrap()).code()
    }

    fn signal(&self, which: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.child), which);
    }
}

impl Drop for Snakemake {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.signal(Signal::KILL);
            self.child.wait().unwrap();
        }
        if std::thread::panicking() {
            eprintln!("--- Snakemake said\n{}", self.said());
        }
    }
}

#[test]
fn a_hundred_jobs_run_once_each_through_the_masters_death_and_a_restart_of_their_agent() {
    let mut lab = Lab::new(include_str!("hundred.smk"));
    let mut snakemake = lab.snakemake(&["--jobs", "12", "--scheduler", "greedy"]);
    lab.until_started(6);
    let (master, _) = lab.grid.settle();
    lab.grid[master].kill();
    fs::write(lab.project.join("go"), "").unwrap();
    lab.grid.settle();
    if master != HOME {
        lab.until_started(12);
    }
    lab.grid[master].start();

    lab.until_started(30);
    let before = snakemake.said().len();
    lab.grid[HOME].kill();
    until("Snakemake has missed the agent", || snakemake.said()[before..].contains("lost the agent"));
    lab.grid[HOME].start();
    lab.until_started(100);
    assert_eq!(snakemake.code(), Some(0));

    let ledger = lab.ledger();
    let distinct =
        |column| ledger.iter().map(|line| line.split(' ').nth(column)).collect::<BTreeSet<_>>().len();
    assert_eq!((ledger.len(), distinct(0), distinct(1)), (100, 100, 3));
    assert_eq!(lab.jobs().iter().map(|job| job.state).collect::<Vec<_>>(), [State::Succeeded; 100]);
}

#[test]
fn a_failing_rule_fails_and_says_where_its_log_is() {
    let lab = Lab::new("rule broken:\n  output: 'out'\n  shell: 'touch out; echo no luck >&2; exit 3'\n");
    let mut snakemake = lab.snakemake(&[]);
    assert_eq!(snakemake.code(), Some(1));
    assert!(snakemake.said().contains("see `gridlb logs --stderr c-1`"));
    assert!(lab.site().ok(&["logs", "--stderr", "c-1"]).contains("no luck"));
    assert!(!lab.project.join("out").exists());
}

#[test]
fn an_interrupt_cancels_what_runs_and_what_waits() {
    let lab = Lab::new(
        "rule all:\n  input: expand('{n}.out', n=range(25))\n\
         rule nap:\n  output: '{n}.out'\n  threads: 2\n  shell: 'echo $GRIDLB_RUN_TAG >> ledger; sleep 600'\n",
    );
    // Asked so slowly, Snakemake is nearly always in a round of status checks, and then cancels nothing itself.
    for (round, options) in [(1, &[][..]), (2, &["--max-status-checks-per-second", "5"])] {
        let mut snakemake = lab.snakemake(&[options, &["--rerun-incomplete"]].concat());
        lab.until_started(3 * round);
        until("all are submitted", || snakemake.said().matches("with external jobid").count() == 25);
        snakemake.signal(Signal::INT);
        assert_ne!(snakemake.code(), Some(0));
        until("all are cancelled", || lab.jobs().iter().all(|job| job.state == State::Cancelled));
        assert_eq!(lab.jobs().len(), 25 * round);
        assert!(!lab.ledger().iter().any(|tag| has_processes(tag)));
    }
}

#[test]
fn the_example_gets_its_resources_and_then_has_nothing_to_do() {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/snakemake/Snakefile");
    let lab = Lab::new(&fs::read_to_string(example).unwrap());
    assert_eq!(lab.snakemake(&[]).code(), Some(0));
    assert_eq!(lines(&lab.project.join("results/total")), ["4203 primes below 40000"]);
    let asked = |name| {
        let id = lab.jobs().into_iter().find(|job| job.name.starts_with(name)).unwrap().id;
        let job = lab.site().show(&id.to_string());
        (job.summary.cores, job.memory_bytes, job.time_limit_seconds)
    };
    assert_eq!(asked("count block=3 (run "), (2, Some(700_000_000), Some(600.0)));
    assert_eq!(asked("total (run "), (1, None, None));
    assert_eq!((lab.snakemake(&[]).code(), lab.jobs().len()), (Some(0), 5));
}
