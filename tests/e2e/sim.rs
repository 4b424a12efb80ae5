//! `gridlb sim`, on traces small enough to check by hand and on workloads that it generates.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::process::Command;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::harness::{BINARY, Ran};

const IMBALANCE: &str = include_str!("../../examples/sim/imbalance.toml");
const QUEUES: &str = include_str!("../../examples/sim/queues.toml");
const LAB: &str = include_str!("../../examples/sim/lab.toml");

/// A folder with a grid's file in it.
struct Study(tempfile::TempDir);

#[derive(Debug)]
struct Row {
    origin: String,
    site: String,
    submit: f64,
    start: f64,
    end: f64,
    cores: i64,
}

impl Study {
    fn new(grid: &str) -> Self {
        let study = Self(tempfile::tempdir().unwrap());
        study.write("grid.toml", grid);
        study
    }

    /// Site `a` gets `jobs`. `rest` goes on with its table.
    fn of(jobs: &[[i64; 3]], rest: &str) -> Self {
        let study = Self::new(&format!("[[site]]\nname = 'a'\ntrace = 'a.swf'\n{rest}"));
        study.write("a.swf", swf(jobs));
        study
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// With no home, no state directory and no agent.
    fn run(&self, options: &str) -> Ran {
        let mut command = Command::new(BINARY);
        command.args(["sim", "grid.toml"]).args(options.split_whitespace()).current_dir(&self.0).env_clear();
        command.output().unwrap().into()
    }

    #[track_caller]
    fn ok(&self, options: &str) -> Ran {
        let ran = self.run(options);
        assert_eq!(ran.code, Some(0), "{ran:#?}");
        ran
    }

    #[track_caller]
    fn json(&self, options: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("--json {options}")).stdout).unwrap()
    }

    /// One policy's figures and schedule.
    #[track_caller]
    fn replay(&self, policy: &str) -> (Value, Vec<Row>) {
        let figures = self.json(&format!("--policy {policy} --schedule out.csv"))["policies"][0].take();
        let row = |line: &str| {
            let cells: Vec<&str> = line.split(',').collect();
            let [submit, start, end] = [3, 4, 5].map(|cell| cells[cell].parse().unwrap());
            Row {
                origin: cells[0].into(),
                site: cells[2].into(),
                submit,
                start,
                end,
                cores: cells[6].parse().unwrap(),
            }
        };
        (figures, self.read("out.csv").lines().skip(1).map(row).collect())
    }
}

/// Each job is its submit time, run time and width. Estimates are exact.
fn swf(jobs: &[[i64; 3]]) -> String {
    let record = |([submit, run, cores], number): (&[i64; 3], u32)| {
        format!("{number} {submit} -1 {run} {cores} -1 -1 -1 {run} -1 1 1 -1 -1 -1 -1 -1 -1\n")
    };
    jobs.iter().zip(1..).map(record).collect()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn a_site_alone_backfills_and_its_figures_add_up() {
    // The third job ends before the second can start. The fourth would delay it.
    let study = Study::of(&[[0, 100, 7], [10, 50, 8], [20, 30, 1], [60, 200, 1]], "cores = 8");
    let (figures, _) = study.replay("isolated");
    let expected = "origin,job,site,submit,start,end,cores
a,1,a,0,0,100,7
a,2,a,10,100,150,8
a,3,a,20,20,50,1
a,4,a,60,150,350,1
";
    assert_eq!(study.read("out.csv"), expected);
    let keys = ["mean_wait_s", "p99_wait_s", "max_wait_s", "makespan_s", "moved"];
    assert_eq!(keys.map(|key| number(&figures[key])), [45.0, 90.0, 90.0, 350.0, 0.0]);
    assert!((number(&figures["bounded_slowdown"]) - (1.0 + 2.8 + 1.0 + 1.45) / 4.0).abs() < 1e-9);
    assert_eq!((&figures["wide"]["jobs"], &figures["wide"]["mean_wait_s"]), (&json!(2), &json!(45.0)));
    assert_eq!(figures["sites"][0]["use_pct"], 47.5);
}

#[test]
fn every_policy_runs_each_job_once_and_within_its_sites_cores() {
    let study = Study::new(LAB);
    let grid = study.json("--policy isolated");
    for policy in ["isolated", "published", "default"] {
        let (figures, rows) = study.replay(policy);
        assert_eq!(grid["jobs"], rows.len(), "{policy}");
        assert_eq!(figures["moved"], rows.iter().filter(|row| row.site != row.origin).count());
        assert!(rows.iter().all(|row| row.submit <= row.start && row.start < row.end), "{policy}");
        for site in grid["sites"].as_array().unwrap() {
            let mut changes = BTreeMap::<u64, i64>::new();
            for row in rows.iter().filter(|row| site["name"] == row.site) {
                *changes.entry((row.start * 1e6).round() as u64).or_default() += row.cores;
                *changes.entry((row.end * 1e6).round() as u64).or_default() -= row.cores;
            }
            let mut busy = 0;
            for (time, change) in changes {
                busy += change;
                assert!(busy <= site["cores"].as_i64().unwrap(), "{policy}: {busy} at {time} µs on {site}");
            }
        }
    }
}

#[test]
fn sharing_cures_the_imbalance() {
    let report = Study::new(IMBALANCE).json("");
    assert_eq!(number(&report["sites"][0]["jobs"]), 50.0 * number(&report["sites"][1]["jobs"]));
    let [isolated, published, default] = [0, 1, 2].map(|at| number(&report["policies"][at]["mean_wait_s"]));
    assert!(default < isolated / 20.0 && published < isolated, "{isolated} {published} {default}");
}

#[test]
fn the_same_input_gives_the_same_output_and_another_seed_does_not() {
    let outputs = |grid: &str, options: &str| {
        let study = Study::new(grid);
        let ran = study.ok(&format!("--schedule out.csv --svg out.svg {options}"));
        assert_eq!(ran.stderr, "", "a pipe gets no progress");
        [ran.stdout, study.read("out.csv"), study.read("out.svg")]
    };
    let first = outputs(LAB, "");
    assert!(first == outputs(LAB, ""));
    assert!(first[1] == outputs(LAB, "--policy default")[1], "the schedule is the default policy's");
    assert!(first[1] != outputs(&LAB.replace("seed = 1", "seed = 2"), "--policy default")[1]);
    for words in ["ISOLATED", "99th percentile wait", "wide jobs", "reruns", "annex"] {
        assert!(first[0].contains(words), "{words}: {}", first[0]);
    }
    for words in ["<svg", "Load: published", "days since", "wait (s", "annex"] {
        assert!(first[2].contains(words), "{words}");
    }
}

#[test]
fn a_faster_site_runs_a_job_in_less_time() {
    let (_, rows) = Study::of(&[[5, 100, 1]], "cores = 1\nspeed = 4").replay("default");
    assert_eq!((rows[0].start, rows[0].end), (5.0, 30.0));
}

#[test]
fn a_job_too_wide_for_home_moves_and_pays_for_the_link() {
    let wait = |link: &str| {
        let study =
            Study::of(&[[100, 5000, 2]], &format!("cores = 1\n{link}\n[[site]]\nname = 'b'\ncores = 4"));
        let (_, rows) = study.replay("default");
        assert_eq!(rows[0].site, "b");
        rows[0].start - rows[0].submit
    };
    let near = wait("");
    assert!(wait("delay = '500ms'") >= near + 0.5);
    assert!(wait("input = '100M'\nbandwidth = '1MB/s'") >= 100.0);
}

#[test]
fn jobs_that_fit_nowhere_are_counted_apart() {
    let study = Study::of(&[[0, 10, 2], [0, 10, 9]], "cores = 1\n[[site]]\nname = 'b'\ncores = 4");
    assert_eq!(["isolated", "default"].map(|policy| study.replay(policy).0["could_not_run"].take()), [2, 1]);
    assert!(study.ok("--svg out.svg").stdout.contains("could not run"));
    study.ok("--policy isolated --svg out.svg");
}

#[test]
fn a_run_that_a_failure_cuts_short_is_made_again() {
    let study = Study::of(&[[0, 100, 1]], "cores = 1\n[[failure]]\nsite = 'a'\nat = '40s'\nlasts = '1m'");
    for policy in ["isolated", "published", "default"] {
        let (figures, rows) = study.replay(policy);
        assert_eq!(figures["reruns"], 1, "{policy}");
        assert!(rows[0].start >= 100.0 && (rows[0].end - rows[0].start - 100.0).abs() < 1e-6, "{rows:?}");
    }
}

#[test]
fn a_trace_is_read_as_published_and_keeps_its_clock() {
    const EPOCH: i64 = 1_700_000_000;
    let study = Study::of(&[], "cores = 1");
    let records = swf(&[[EPOCH + 5, 10, 1], [EPOCH, 10, 1], [EPOCH, -1, 1], [EPOCH, 0, 1], [EPOCH, 10, -1]]);
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(&[b"; Ume\xe5\r\n", records.replace('\n', "\r\n").as_bytes()].concat()).unwrap();
    study.write("a.swf", gzip.finish().unwrap());

    let ran = study.ok("--schedule out.csv");
    assert_eq!(ran.stderr, "gridlb: skipped 3 records: 2 with no run time, 1 with no width\n");
    assert!(study.read("out.csv").contains("a,1,a,1700000005,1700000010,1700000020,1\n"));
    let report = study.json("");
    assert_eq!([&report["jobs"], &report["skipped"], &report["sites"][0]["skipped_no_width"]], [2, 3, 1]);
}

#[test]
fn the_table_of_many_sites_is_short_and_the_json_is_whole() {
    let site = |n| format!("[[site]]\nname = 's{n}'\ncores = 2\nworkload = {{ jobs = {n}, load = 0.9 }}\n");
    let study = Study::new(&(1..=40).map(site).collect::<String>());
    let table = study.ok("--svg out.svg").stdout;
    assert!(table.lines().count() < 30 && table.contains("s40") && !table.contains("wide"), "{table}");
    assert!(study.read("out.svg").contains("median site"));
    assert_eq!(study.json("")["policies"][2]["sites"].as_array().unwrap().len(), 40);
}

#[test]
fn bad_input_is_named_by_file_and_line() {
    Study::of(&[], "cores = 'many'").run("").failed_with("grid.toml, line 4: cannot use \"many\"");
    Study::new("").run("").failed_with("there are no sites");
    let study = Study::of(&[[0, -1, 1]], "cores = 1");
    study.run("").failed_with("there are no jobs, and 1 skipped");
    study.write("a.swf", format!("; header\n{}2 0 -1 \x1b[2J\n", swf(&[[0, 1, 1]])));
    study.run("").failed_with(r#"a.swf, line 3: field 4 (run time) is "\u{1b}[2J""#);
    assert_eq!(study.run("--policy best").code, Some(2));
    fs::remove_file(study.0.path().join("a.swf")).unwrap();
    study.run("").failed_with("grid.toml, line 3: cannot read a.swf");
}

#[test]
fn outputs_replace_old_results_and_never_an_input() {
    let study = Study::of(&[[0, 1, 1]], "cores = 1");
    let inputs = || ["grid.toml", "a.swf"].map(|name| study.read(name));
    let before = inputs();
    std::os::unix::fs::symlink("a.swf", study.0.path().join("link")).unwrap();
    study.write("old", "x".repeat(1000));
    for options in ["--schedule ./grid.toml", "--svg link", "--schedule old --svg old"] {
        study.run(options).failed_with("already uses that file");
    }
    study.run("--schedule old --svg absent/out.svg").failed_with("cannot write absent/out.svg");
    assert_eq!((inputs(), study.read("old").len()), (before, 1000));
    study.ok("--schedule old");
    assert!(study.read("old").ends_with("a,1,a,0,0,1,1\n"));
}

/// Each job is its submit time, run time, width and user.
fn with_queues(jobs: &[[i64; 4]], rest: &str) -> Study {
    let record = |([submit, run, width, user], number): (&[i64; 4], i64)| {
        format!("{number} {submit} -1 {run} {width} -1 -1 {width} {run} -1 1 {user} -1 -1 -1 -1 -1 -1\n")
    };
    let study = Study::of(&[], rest);
    study.write("a.swf", jobs.iter().zip(1..).map(record).collect::<String>());
    study
}

#[test]
fn a_borrower_is_suspended_after_the_grace_and_then_runs_only_what_it_had_left() {
    // The second time, it is suspended across the moment at which it was first due to end.
    let study = with_queues(
        &[[0, 1000, 2, 1], [100, 200, 2, 2], [900, 200, 1, 2]],
        "cores = 2\ngrace = '1m'\nqueues.owners = { members = [2], quota = 100 }",
    );
    let results = study.json("--policy default --schedule out.csv");
    let rows = ["a,1,a,0,0,1400,2,400", "a,2,a,100,160,360,2,0", "a,3,a,900,960,1160,1,0"];
    assert_eq!(study.read("out.csv").lines().skip(1).collect::<Vec<_>>(), rows);
    let queues = &results["policies"][0]["sites"][0]["queues"];
    let figures = |at: usize| json!(["name", "mean_wait_s", "suspensions"].map(|key| &queues[at][key]));
    assert_eq!([figures(0), figures(1)], [json!(["default", 400.0, 2]), json!(["owners", 60.0, 0])]);
    assert_eq!(queues[0]["share_pct"], 100.0 * 2000.0 / 2600.0);
}

#[test]
fn quotas_hold_while_queues_contend() {
    let jobs: Vec<_> = (0..600).map(|job| [job / 10, 100 + job % 7, 1, 1 + job % 2]).collect();
    let queues = "queues.big = { members = [1], quota = 70 }\nqueues.small = { members = [2], quota = 30 }";
    let study = with_queues(&jobs, &format!("cores = 10\n{queues}"));
    for policy in study.json("")["policies"].as_array().unwrap() {
        let share = |key: &str| policy["sites"][0]["queues"][0][key].as_f64().unwrap();
        assert!((share("contended_share_pct") - 70.0).abs() < 2.0, "{policy}");
        assert!((share("share_pct") - 50.0).abs() < 1.0, "{policy}");
    }
    assert!(study.ok("").stdout.contains("a/small"));
}

#[test]
fn a_job_that_its_queue_refuses_could_not_run() {
    let study = with_queues(
        &[[0, 10, 1, 1], [0, 10, 3, 1], [0, 10, 1, 2]],
        "cores = 4\nqueues.default = { members = [1], limit = 50 }",
    );
    let results = &study.json("--policy default")["policies"][0];
    assert_eq!([&results["jobs"], &results["could_not_run"]], [1, 2]);
}

#[test]
fn every_job_ends_amid_suspensions_guests_and_a_failure() {
    let study = Study::new(&format!("{QUEUES}\n[[failure]]\nsite = 'hpc'\nat = '1d'\nlasts = '1h'"));
    let results = study.json("--policy default");
    let (policy, queues) = (&results["policies"][0], &results["policies"][0]["sites"][0]["queues"]);
    assert!(policy["jobs"] == results["jobs"] && policy["reruns"] != 0, "{policy}");
    assert!(queues[1]["name"] == "guests" && queues[1]["suspensions"] != 0, "{queues}");
}
