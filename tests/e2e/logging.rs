//! A job can be followed through the logs of the site that sent it and the site that ran it.

use serde_json::Value;

use crate::harness::{Grid, Site, until};

/// The lines of a JSON log that are about one job. A last line that is still being written is left out.
fn lines_about(site: &Site, job: &str) -> Vec<Value> {
    let log = site.log();
    let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    lines.filter(|line| line["job"] == job).collect()
}

fn messages(lines: &[Value]) -> Vec<&str> {
    lines.iter().map(|line| line["message"].as_str().unwrap()).collect()
}

#[test]
fn a_job_that_moves_can_be_followed_through_the_logs_of_both_sites() {
    let mut grid = Grid::empty();
    grid.add(&["--cores", "0", "--log-format", "json"]);
    let shared = grid.shared();
    grid.add(&["--cores", "1", "--log-format", "json", "--share", shared.to_str().unwrap()]);
    grid.settle();
    let (origin, host) = (&grid[0], &grid[1]);
    let gate = grid.gate("end");
    let id = origin.submit_running(&[], &format!("{}; echo done > result", gate.script()));
    gate.open();
    until("the job's end is logged", || messages(&lines_about(origin, &id)).contains(&"job ended"));
    until("the task's end is logged", || messages(&lines_about(host, &id)).contains(&"task ended"));

    let (at_origin, at_host) = (lines_about(origin, &id), lines_about(host, &id));
    assert_eq!(
        messages(&at_origin),
        [
            "job submitted",
            "offer sent",
            "offer accepted",
            "task started",
            "task ended",
            "results arrived",
            "job ended"
        ]
    );
    assert_eq!(messages(&at_host), ["offer received", "offer accepted", "task started", "task ended"]);
    for (task_lines, peer) in [(&at_origin[1..6], host), (&at_host[..], origin)] {
        for line in task_lines {
            assert_eq!(line["level"], "INFO", "{line}");
            assert_eq!(line["peer"], peer.name.as_str(), "{line}");
            assert_eq!(line["task"], 1, "{line}");
            assert_eq!(line["attempt"], 1, "{line}");
        }
        assert_eq!(task_lines[3]["detail"], "exit code 0");
    }
}
