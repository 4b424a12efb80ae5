//! At each limit that a user can reach, the job works. Past it, and for nonsense, there is a refusal that says why.

use std::fs;
use std::io::Read;

use api::{Problem, ProblemKind, State};
use common::limits;
use serde_json::{Value, json};

use crate::harness::{Grid, Ran, Site, is_root, until};

#[track_caller]
fn refused((status, body): (u16, String), kind: ProblemKind, words: &str) {
    let problem: Problem = serde_json::from_str(&body).unwrap_or_else(|_| panic!("{status}: {body:?}"));
    assert!(
        status != 200 && problem.kind == kind && problem.message.contains(words),
        "{status}: {body:.300}"
    );
}

#[track_caller]
fn misused(ran: Ran, limit: impl ToString) {
    assert!(ran.code == Some(2) && ran.stderr.contains(&limit.to_string()), "{ran:#?}");
}

/// Submits `true` with these fields changed.
fn post(site: &Site, mut fields: Value) -> (u16, String) {
    for (name, value) in [("command", json!(["/bin/true"])), ("submit_dir", json!(site.cwd))] {
        fields.as_object_mut().unwrap().entry(name).or_insert(value);
    }
    site.http("POST", "jobs", &fields.to_string())
}

#[test]
fn the_command_line_refuses_a_job_past_a_limit() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    let submit = |option, value: String| site.run(&["submit", option, &value, "--", "true"]);
    submit("--name", "n".repeat(limits::JOB_NAME_BYTES + 1)).failed_with("at most 256 bytes");
    submit("--array", format!("0-{}", limits::ARRAY_TASKS)).failed_with("at most 10000000 tasks");
    submit("--array", format!("0-{}", u32::MAX)).failed_with("at most 10000000 tasks");
    misused(submit("--array", format!("0-{}:2", u32::MAX)), limits::ARRAY_RANGES);
    misused(submit("--retries", (limits::RETRIES + 1).to_string()), limits::RETRIES);
    misused(submit("--cores", (limits::CORES + 1).to_string()), limits::CORES);
    misused(submit("--site", "s".repeat(limits::SITE_NAME_BYTES + 1)), limits::SITE_NAME_BYTES);
    fs::write(site.cwd.join("job.sh"), "#".repeat(limits::SCRIPT_BYTES + 1)).unwrap();
    site.run(&["submit", "job.sh"]).failed_with("over 1024 KiB");
    let word = "w".repeat(limits::COMMAND_BYTES / 10);
    site.run(&[&["submit", "--", "true"][..], &[&*word; 11]].concat()).failed_with("over 1024 KiB together");
    site.run(&["invite", "--uses", &(limits::SITES + 1).to_string()]).failed_with("from 1 to 4096 uses");
    assert_eq!(site.submit(&[], "true"), "a-1");
}

#[test]
fn the_api_refuses_a_job_past_a_limit() {
    let grid = Grid::of(&[1]);
    let cases = [
        (json!({"command": ["/bin/true", "w".repeat(limits::ARGUMENT_BYTES)]}), "128 KiB"),
        (json!({"env": {"NAME": "w".repeat(limits::ARGUMENT_BYTES)}}), "128 KiB"),
        (json!({"command": ["job.sh"], "script": "#".repeat(limits::SCRIPT_BYTES + 1)}), "1024 KiB"),
        (json!({"array": format!("0-{}:2", u32::MAX)}), "separate ranges"),
        (json!({"retries": limits::RETRIES + 1}), "1000 retries"),
        (json!({"cores": limits::CORES + 1}), "1000000 cores"),
        (json!({"cores": 0}), "from 1 to"),
        (json!({"estimate_seconds": 1e300}), "ten years"),
        (json!({"submit_dir": format!("/{}", "d".repeat(limits::PATH_BYTES))}), "4096 bytes"),
        (json!({"submit_dir": "/tmp/\0"}), "NUL"),
        (json!({"command": ["/bin/true", "\0"]}), "NUL"),
        (json!({"command": ["../job.sh"], "script": ""}), "plain file name"),
        (json!({"command": []}), "empty"),
    ];
    for (fields, words) in cases {
        refused(post(&grid[0], fields), ProblemKind::Invalid, words);
    }
    refused(
        grid[0].http("POST", "jobs", &" ".repeat(limits::REQUEST_BYTES + 1)),
        ProblemKind::TooLarge,
        "128 MiB",
    );
    assert_eq!(grid[0].submit(&[], "true"), "a-1");
}

#[test]
fn a_job_at_the_limits_runs_at_another_site() {
    let grid = Grid::of(&[0, 1]);
    let line = "\necho $# ${#1}";
    fs::write(grid[0].cwd.join("job.sh"), "#".repeat(limits::SCRIPT_BYTES - line.len()) + line).unwrap();
    let (name, word) = ("n".repeat(limits::JOB_NAME_BYTES), "w".repeat(limits::ARGUMENT_BYTES - 2));
    let args = [&["run", "--name", &name, "--retries", "1000", "job.sh"][..], &[&*word; 7]].concat();
    assert_eq!(grid[0].ok(&args), format!("7 {}\n", word.len()));

    let id = grid[0].submit(&["--array", &format!("1-{}", limits::ARRAY_TASKS)], "sleep 600");
    grid[0].until_state(&format!("{id}.1"), State::Running);
    let last =
        grid[0].submit(&["--array", &format!("{}-{}", u32::MAX - 1, u32::MAX)], "echo $GRIDLB_TASK_ID");
    grid[0].ok(&["cancel", &id]);
    assert_eq!(grid[0].ok(&["logs", "-f", &last]), "4294967294\n4294967295\n");
}

#[test]
fn an_agent_past_a_limit_does_not_start() {
    let grid = Grid::empty();
    let start = |options: &[&str]| grid.prepare(options).start_in_vain();
    start(&["--advertise", "127.0.0.1:7411"].repeat(limits::ADDRESSES + 1))
        .failed_with("at most 16 addresses");
    start(&["--advertise", &format!("{}:1", "h".repeat(limits::ADDRESS_BYTES))])
        .failed_with("cannot advertise");
    misused(start(&["--name", &"n".repeat(limits::SITE_NAME_BYTES + 1)]), limits::SITE_NAME_BYTES);
    misused(start(&["--cores", &(limits::CORES + 1).to_string()]), limits::CORES);
}

#[test]
fn a_malformed_request_gets_a_problem_and_harms_nothing() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    site.ok(&["run", "--", "seq", "10000"]);
    let nested = r#"{"env":"#.to_owned() + &"[".repeat(60_000);
    for body in
        ["", "{", "null", "\u{0}", &nested, r#"{"command": 7}"#, r#"{"colour": "red"}"#, r#"{"retries": -1}"#]
    {
        for route in ["jobs", "invitations"] {
            refused(site.http("POST", route, body), ProblemKind::Invalid, "");
        }
    }
    for route in [
        "jobs/-",
        "jobs/%ff",
        "jobs/1.99999999999",
        "jobs/18446744073709551615",
        "jobs?limit=x",
        "jobs/1/logs?channel=3",
    ] {
        refused(site.http("GET", route, ""), ProblemKind::Invalid, "");
    }
    refused(site.http("POST", "sites/a/explode", ""), ProblemKind::Invalid, "explode");
    for change in [json!({"adjust": [null, null]}), json!({"cancel": null})] {
        let body = json!({"ids": ["1"], "change": change}).to_string();
        refused(site.http("POST", "changes", &body), ProblemKind::Invalid, "change");
    }
    let most = u64::MAX;
    for route in ["nowhere", "jobs/7"] {
        refused(site.http("GET", route, ""), ProblemKind::NotFound, "");
    }
    refused(site.http("DELETE", "jobs/1", ""), ProblemKind::WrongMethod, "");
    refused(site.http("POST", "prune", &" ".repeat(100_000)), ProblemKind::TooLarge, "64 KiB");
    for route in [
        format!("jobs?before={most}&limit={most}"),
        format!("jobs/1?from={}&limit=0", u32::MAX),
        format!("jobs/1/wait?timeout_ms={most}"),
        format!("jobs/1/logs?offset={most}&follow=true"),
        format!("jobs/1/logs?attempt={}&follow=true", u32::MAX),
    ] {
        assert_eq!(site.http("GET", &route, "").0, 200, "{route}");
    }
    let bad_chunk = "POST /api/v1/jobs HTTP/1.1\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n";
    refused(site.exchange(bad_chunk.as_bytes()), ProblemKind::Invalid, "");

    // What is not HTTP gets only a status.
    assert_eq!(site.exchange(b"\xff\x00 hello\r\n\r\n").0, 400);
    assert_eq!(site.exchange(format!("GET / HTTP/1.1\r\nLong: {}", "h".repeat(1 << 20)).as_bytes()).0, 431);
    assert_eq!(site.submit(&[], "true"), "a-2");
    assert!(!site.log().contains("panicked"));
}

#[test]
fn one_user_cannot_take_all_of_the_agents_descriptors() {
    let (mut grid, share) = (Grid::empty(), 64);
    let mut site = grid.prepare_as(None, &["--cores", "1"]);
    site.wrap(r#"ulimit -Sn 100; ulimit -Hn 256; exec $real "$@""#);
    grid.enter(site);
    let site = &grid[0];
    assert_eq!(site.ok(&["run", "--", "sh", "-c", "ulimit -n"]), "100\n", "jobs keep the usual limit");

    let mut held: Vec<_> = (0..share).map(|_| site.connect()).collect();
    until("the user is told", || {
        // A connection of an earlier command may still have been counted, and left a place free.
        let told = site.run(&["status"]).stderr.contains("has 64 connections");
        held.extend((!told).then(|| site.connect()));
        told
    });
    held.extend((0..300).map(|_| site.connect()));
    assert_eq!(site.connect().read(&mut [0]).unwrap(), 0);
    if is_root() {
        assert_eq!(site.run_as(54_001, &["run", "--", "echo", "served"]).stdout, "served\n");
    }
    drop(held);
    until("the user is served again", || site.try_status().is_some());
}
