//! The API over TCP, at a site where a million tasks wait.

use std::io::BufReader;

use serde_json::json;

use crate::harness::{Answer, Grid, Web};
use crate::measure::{milliseconds, scaled, seconds};
use crate::peers::{busy_site, fill, flush_disk};
use crate::row;

const MILLION: usize = 1_000_000;
/// How many clients submit at once, each waiting for one answer before it sends the next.
const CLIENTS: [usize; 2] = [16, 64];

pub fn http() {
    let tasks = scaled(MILLION);
    let array = busy_site();
    array[0].submit(&["--array", &format!("1-{tasks}")], "true");
    // So that a page is full.
    fill(&array[0], 50);
    measure(&array, &format!("an array of {tasks}"));
    drop(array);

    let separate = busy_site();
    fill(&separate[0], tasks);
    measure(&separate, &format!("{tasks} jobs"));
}

fn measure(grid: &Grid, holding: &str) {
    let web = grid[0].web("bench", "full");
    flush_disk();
    let ids: Vec<_> = (1..=50).map(|number| number.to_string()).collect();
    for (what, route) in [
        ("status", "status"),
        ("a page of 50 jobs", "jobs"),
        ("the running jobs", "jobs?state=running"),
        ("a name that no job has", "jobs?name=absent"),
        ("a job with 50 tasks", "jobs/2?limit=50"),
        ("50 jobs by id", &format!("summaries?ids={}", ids.join(","))),
        ("metrics", "/metrics"),
    ] {
        // Each on a new connection.
        let call = || {
            let mut answer = web.send("GET", route, "");
            assert!(answer.status == 200 && answer.body().is_ok(), "{route}");
        };
        row(
            &format!("HTTP, {holding}: {what}"),
            "ms",
            (0..scaled(100)).map(|_| milliseconds(call)).collect(),
        );
    }
    for clients in CLIENTS {
        let each = scaled(20_000).div_ceil(clients);
        let round = |_| {
            let took = seconds(|| {
                std::thread::scope(|scope| {
                    (0..clients).for_each(|_| drop(scope.spawn(|| submit(&web, each))))
                })
            });
            (clients * each) as f64 / took
        };
        row(
            &format!("HTTP, {holding}: durable submits, {clients} clients"),
            "/s",
            (0..3).map(round).collect(),
        );
    }
}

/// As a careful remote client would: with a UUID, and leaving the program for the agent to find.
fn submit(web: &Web, jobs: usize) {
    let mut stream = BufReader::new(web.connect());
    for _ in 0..jobs {
        let job = json!({"uuid": uuid::Uuid::new_v4(), "command": ["true"]});
        let mut answer = Answer::to(stream, &web.request("POST", "jobs", &job.to_string()));
        assert!(answer.json()["id"].is_string());
        stream = answer.into_stream();
    }
}
