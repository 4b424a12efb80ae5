//! A client that has only HTTP: it submits, follows and fetches jobs, and monitors the site.

use std::collections::BTreeMap;
use std::io::Read;

use api::State;
use serde_json::{Value, json};

use crate::harness::{Grid, UNPRIVILEGED, Web, is_root, owners, until};

#[track_caller]
fn submit(web: &Web, job: Value) -> String {
    web.post("jobs", job)["id"].as_str().unwrap().into()
}

/// Returns its id once it has succeeded.
#[track_caller]
fn run(web: &Web, job: Value) -> String {
    let id = submit(web, job);
    assert_eq!(
        web.get(&format!("jobs/{id}/wait"))["state"],
        "succeeded",
        "{}",
        web.get(&format!("jobs/{id}"))
    );
    id
}

fn text(web: &Web, route: &str) -> String {
    let mut answer = web.send("GET", route, "");
    let text = answer.text();
    assert_eq!(answer.status, 200, "{text}");
    text
}

/// What each entry but the folders holds. A link holds nothing.
fn results(web: &Web, id: &str) -> Value {
    let bytes = web.send("GET", &format!("jobs/{id}/results"), "").body().unwrap();
    let mut files = BTreeMap::new();
    for mut entry in tar::Archive::new(&*bytes).entries().unwrap().map(Result::unwrap) {
        if !entry.header().entry_type().is_dir() {
            let name = entry.path().unwrap().display().to_string();
            entry.read_to_string(files.entry(name).or_insert_with(String::new)).unwrap();
        }
    }
    json!(files)
}

#[test]
fn a_bare_command_or_script_is_a_whole_request() {
    let grid = Grid::of(&[1]);
    let web = grid[0].web("user", "full");
    let id = run(&web, json!({"command": ["echo", "hi", "$HOME"]}));
    assert_eq!(text(&web, &format!("jobs/{id}/logs")), "hi $HOME\n");
    assert_eq!((&web.get(&format!("jobs/{id}"))["name"], results(&web, &id)), (&json!("echo"), json!({})));
    let id = run(&web, json!({"script": "seq 2 | tr -d '\\n'"}));
    assert_eq!(text(&web, &format!("jobs/{id}/logs")), "12");

    let file =
        |name, content| json!({"script": "", "files": [{"name": name, "content": content, "base64": true}]});
    for (job, words) in [
        (json!({}), "the command is empty"),
        (json!({"command": ["echo hi"]}), "not found on the job's PATH"),
        (json!({"command": ["echo"], "env": {"PATH": "/nowhere"}}), "/nowhere"),
        (file("../up", ""), "relative path"),
        (file("/root", ""), "relative path"),
        (file(".", ""), "relative path"),
        (file("a\0b", ""), "NUL"),
        (file("a", "?"), "not in base64"),
    ] {
        web.send("POST", "jobs", &job.to_string()).refused(400, words);
    }
}

#[test]
fn files_go_out_with_a_request_and_results_come_back_until_the_job_is_pruned() {
    for owner in owners() {
        let mut grid = Grid::empty();
        grid.add_as(owner, &["--cores", "0"]);
        grid.add_as(owner, &["--cores", "1"]);
        grid.settle();
        let mut web = grid[0].web("user", "full");
        if owner.is_none() && is_root() {
            let made = grid[0].run_as(UNPRIVILEGED, &["token", "create", "user", "--scope", "full"]);
            web.secret = Some(made.stdout.trim().into());
        }
        let program =
            "#!/bin/sh\nmkdir out; od -An -tx1 data/raw > out/$GRIDLB_TASK_ID; ln -s /etc/passwd link";
        let files = json!([
            {"name": "go", "content": program, "executable": true},
            {"name": "data/raw", "content": "AP8=", "base64": true},
        ]);
        let id = run(&web, json!({"command": ["./go"], "files": files, "array": "1-2"}));
        let all = json!({"1/out/1": " 00 ff\n", "1/link": "", "2/out/2": " 00 ff\n", "2/link": ""});
        assert_eq!(results(&web, &id), all);
        assert_eq!(results(&web, &format!("{id}.2")), json!({"out/2": " 00 ff\n", "link": ""}));
        assert_eq!(text(&web, &format!("jobs/{id}.1/file?path=out/1")), " 00 ff\n");
        for path in ["link", "/etc/passwd", "../2/out/2", "out", "absent"] {
            web.send("GET", &format!("jobs/{id}.1/file?path={path}"), "").refused(404, "cannot read");
        }
        let uploads = grid[0].dir.join("results/uploads");
        until("the upload has gone", || uploads.read_dir().unwrap().next().is_none());

        let held = submit(&web, json!({"command": ["true"], "held": true}));
        web.send("GET", &format!("jobs/{held}/results"), "").refused(409, "has not ended");
        let kept = grid[0].show(&id).results.unwrap();
        assert!(kept.exists());
        until("the results have gone with the job", || {
            grid[0].ok(&["prune", "--all"]);
            !kept.exists()
        });
    }
}

#[test]
fn a_repeated_submit_is_one_job_even_after_a_crash() {
    let mut grid = Grid::of(&[1]);
    let job = json!({"uuid": "0b6cbd0e-5a4e-4f0c-9d53-6f4f3c1f7a11", "command": ["true"]});
    assert_eq!(submit(&grid[0].web("before", "full"), job.clone()), "a-1");
    grid[0].kill();
    grid[0].start();
    let web = grid[0].web("after", "full");
    assert_eq!([submit(&web, job), submit(&web, json!({"command": ["true"]}))], ["a-1", "a-2"]);
}

#[test]
fn jobs_are_paged_filtered_and_asked_after_in_bulk() {
    let grid = Grid::of(&[1]);
    let web = grid[0].web("user", "full");
    for (name, program, held) in
        [("odd", "true", false), ("even", "false", false), ("odd", "true", true)].repeat(3)
    {
        let id = submit(&web, json!({"name": format!("an {name}%"), "command": [program], "held": held}));
        web.get(&format!("jobs/{id}/wait{}", if held { "?timeout_ms=0" } else { "" }));
    }
    let numbers = |filter: &str| {
        let (mut all, mut before) = (Vec::new(), json!(u64::MAX));
        while !before.is_null() {
            let page = web.get(&format!("jobs?limit=2&before={before}&{filter}"));
            all.extend(
                page["jobs"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|job| job["id"].as_str().unwrap()[2..].to_owned()),
            );
            before = page["next"].clone();
        }
        all.concat()
    };
    let user = format!("user={}&name=even", web.get("me")["user"].as_str().unwrap());
    for (filter, expected) in [
        ("", "987654321"),
        ("state=failed", "852"),
        ("active=true", "963"),
        ("name=dd%25", "976431"),
        ("name=odd&state=succeeded", "741"),
        (&user, "852"),
        ("name=_", ""),
        ("user=none", ""),
        ("state=failed&active=true", ""),
        ("state=unreachable", ""),
    ] {
        assert_eq!(numbers(filter), expected, "{filter}");
    }
    let found = web.get("summaries?ids=a-2,3.1,77,1");
    assert_eq!([0, 1, 3].map(|at| found[at]["found"]["state"].clone()), ["failed", "pending", "succeeded"]);
    assert_eq!(found[2]["refused"]["kind"], "not_found");
    web.send("GET", &format!("summaries?ids=1{}", ",1".repeat(500)), "").refused(400, "at most 500");
}

#[test]
fn metrics_count_the_work_and_health_needs_no_token() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    assert_eq!(site.stranger().get("/health"), json!({"ok": true}));
    site.ok(&["run", "--array", "1-3", "--", "true"]);
    site.ok(&["cancel", &site.submit(&["--hold", "--array", "1-1000000"], "true")]);
    site.until_state(&site.submit(&[], &grid.gate("never").script()), State::Running);
    let web = site.web("prometheus", "read");
    let wanted = [
        r#"gridlb_tasks_ended_total{state="succeeded"} 3"#,
        r#"gridlb_tasks_ended_total{state="cancelled"} 1000000"#,
        r#"gridlb_site_load_ratio{site="a"} 1"#,
        r#"gridlb_role{role="master"} 1"#,
        "gridlb_jobs_unfinished 1",
        "gridlb_cores_committed 1",
    ];
    until("the metrics say so", || {
        let page = text(&web, "/metrics");
        wanted.iter().all(|wanted| page.lines().any(|line| line == *wanted))
    });
}

#[test]
fn a_json_log_is_json_to_its_last_line() {
    let mut grid = Grid::empty();
    grid.add(&["--cores", "0", "--log-format", "json"]);
    let refused = grid[0].start_in_vain();
    grid[0].stop();
    let parse =
        |log: &str| log.lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>();
    let lines = parse(&grid[0].log());
    assert!(
        lines.iter().all(|line| ["timestamp", "level", "message"].iter().all(|key| line[key].is_string()))
    );
    assert!(lines.iter().any(|line| line["message"].as_str().unwrap().starts_with("stopped")));
    refused.failed_with("another agent is running");
    assert_eq!(parse(&refused.stderr).pop().unwrap()["level"], "ERROR");
}
