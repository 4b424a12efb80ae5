//! The commands of Snakemake's profile, called as its executor calls them. `tests/snakemake` runs the real one.

use std::fs::{self, File};
use std::process::Stdio;

use api::State;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Grid, Ran, Site, until};

const RUN: &str = ".snakemake/tmp.k3j2h1ab";
const SUBMIT: [&str; 3] = ["snakemake", "submit", "job.sh"];

fn script(properties: impl std::fmt::Display, command: &str) -> String {
    format!("#!/bin/sh\n# properties = {properties}\n{command}\n")
}

fn rule(resources: Value) -> Value {
    json!({"rule": "fit", "threads": 1, "resources": resources})
}

fn submit(site: &Site, properties: impl std::fmt::Display, command: &str) -> Ran {
    fs::write(site.cwd.join("job.sh"), script(properties, command)).unwrap();
    site.run(&SUBMIT)
}

fn status(site: &Site, id: &str) -> String {
    site.ok(&["snakemake", "status", id])
}

#[test]
fn a_rules_properties_become_the_jobs_options() {
    let mut grid = Grid::empty();
    grid.add(&["--cores", "2", "--gpus", "1", "--memory", "8G", "--label", "gpu=a100"]);
    let site = &grid[0];
    let properties = r#"{"rule": "fit", "wildcards": {"s": "--x 'y'"}, "params": {"threads": NaN}, "threads": 2,
        "resources": {"mem_mb": 800, "runtime": 90, "gpu": 1, "gpu_model": "a100", "gridlb_options": "--priority -3"}}"#;
    let ran = submit(site, properties.replace('\n', ""), "true");
    assert_eq!((&*ran.stdout, &*ran.stderr), ("a-1\n", ""));
    let job = site.show("1");
    assert_eq!((&*job.summary.name, job.summary.cores, job.gpus, job.priority), ("fit s=--x 'y'", 2, 1, -3));
    assert_eq!((job.memory_bytes, job.time_limit_seconds), (Some(1_000_000_000), Some(5_400.0)));
    assert_eq!((&*job.require["gpu"], job.workdir), ("a100", site.cwd.canonicalize().ok()));

    let group =
        json!({"groupid": "é".repeat(200), "threads": 0, "resources": {"mem_mb": 0, "runtime": null}});
    submit(site, group, "true");
    let job = site.show("2");
    assert_eq!((job.summary.name, job.summary.cores), ("é".repeat(128), 1));
    assert_eq!((job.memory_bytes, job.time_limit_seconds), (None, None));
}

#[test]
fn a_rule_that_cannot_be_honoured_is_refused_with_nothing_queued() {
    let grid = Grid::of(&[1]);
    for (properties, words) in [
        (json!([]), "not Snakemake's"),
        (rule(json!({"mem_mb": "<TBD>"})), "cannot submit fit: mem_mb is \"<TBD>\""),
        (rule(json!({"runtime": u64::MAX})), "--time"),
        (rule(json!({"gpu": 1})), "the job needs 1 GPU"),
        (rule(json!({"gridlb_options": "--colour red"})), "--colour"),
        (rule(json!({"gridlb_options": "other.sh"})), "no option"),
    ] {
        submit(&grid[0], properties, "true").failed_with(words);
    }
    fs::write(grid[0].cwd.join("job.sh"), "true").unwrap();
    grid[0].run(&SUBMIT).failed_with("--jobscript");
    assert_eq!(grid[0].submit(&[], "true"), "a-1");
}

#[test]
fn a_job_fails_only_once_it_cannot_be_running() {
    let mut grid = Grid::of(&[0, 1]);
    let id = grid[0].submit_running(&[], "sleep 600");
    grid[1].kill();
    grid[0].until_state(&id, State::Unreachable);
    assert_eq!(status(&grid[0], &id), "running\n");
    grid[1].signal_keeper(Signal::KILL);
    grid[1].start();
    grid[0].until_state(&id, State::Lost);
    assert_eq!(status(&grid[0], &id), "failed\n");
    grid[1].run(&["snakemake", "status", &id]).failed_with("submitted at a");

    grid[0].ok(&["run", "--", "true"]);
    assert_eq!(status(&grid[0], "a-2"), "success\n");
    grid[0].ok(&["prune", "--all"]);
    let ran = grid[0].run(&["snakemake", "status", "a-2"]);
    assert!(ran.code == Some(0) && ran.stdout == "failed\n" && ran.stderr.contains("pruned"), "{ran:?}");
}

#[test]
fn submit_and_status_wait_for_an_agent_that_is_down() {
    let mut grid = Grid::of(&[1]);
    submit(&grid[0], rule(json!({})), "sleep 600");
    for (args, answer) in [(SUBMIT, "a-2\n"), (["snakemake", "status", "a-1"], "running\n")] {
        grid[0].kill();
        let said = grid[0].home().join("stderr");
        let mut call = grid[0].command(&args);
        let call = call.stdout(Stdio::piped()).stderr(File::create(&said).unwrap()).spawn().unwrap();
        until("it says that it waits", || fs::read_to_string(&said).unwrap().contains("lost the agent"));
        grid[0].start();
        assert_eq!(Ran::from(call.wait_with_output().unwrap()).stdout, answer);
    }
    assert_eq!(grid[0].submit(&[], "true"), "a-3");
}

#[test]
fn a_run_that_shuts_down_has_its_jobs_cancelled_and_no_others() {
    let mut grid = Grid::of(&[2]);
    let (folder, path) = (grid[0].cwd.join(RUN), format!("{RUN}/job.sh"));
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("job.sh"), script(rule(json!({})), "sleep 600")).unwrap();
    let other = grid[0].submit_running(&["--name", "fit"], "sleep 600");
    let ids = [(); 2].map(|()| grid[0].ok(&["snakemake", "submit", &path]));
    assert_eq!(grid[0].show("2").summary.name, "fit (run k3j2h1ab)");
    grid[0].kill();
    fs::remove_dir_all(folder).unwrap();
    grid[0].start();
    ids.iter().for_each(|id| drop(grid[0].until_state(id.trim(), State::Cancelled)));
    assert_eq!(grid[0].show(&other).summary.state, State::Running);
}

#[test]
fn a_profile_replaces_nothing_and_holds_no_path_that_snakemake_would_expand() {
    let grid = Grid::empty();
    let site = grid.prepare(&[]);
    site.ok(&["snakemake", "profile", "one"]);
    assert!(!fs::read_to_string(site.cwd.join("one/config.yaml")).unwrap().contains("--dir"));
    site.run(&["snakemake", "profile", "one"]).failed_with("exists");
    site.run(&["snakemake", "profile", "$HOME"]).failed_with("misread");
    site.run(&["snakemake", "profile", "--dir", "{rule}", "two"]).failed_with("misread");
    assert_eq!(site.cwd.read_dir().unwrap().count(), 1);
}
