//! What the API must keep safe: tokens, their ends, and the files that it serves and deletes.

use std::fs;
use std::io::{BufReader, Read};
use std::os::unix::fs::symlink;

use api::State;
use serde_json::json;

use crate::harness::{Answer, Grid, Web, install, is_root, until};

/// Sends a head that promises this many bytes, and returns once the agent asks for them.
fn hold_back(web: &Web, route: &str, bytes: usize) -> Answer {
    let length = format!("Expect: 100-continue\r\nContent-Length: {bytes}");
    let head = web.request("POST", route, "").replace("Content-Length: 0", &length);
    Answer::to(BufReader::new(web.connect()), &head)
}

#[test]
fn a_request_that_is_still_arriving_ends_with_its_token_and_so_does_an_idle_connection() {
    let grid = Grid::of(&[1]);
    let web = grid[0].web("gone", "full");
    let mut idle = web.send("GET", "me", "");
    idle.json();
    let held =
        [("tokens", 40), ("jobs", 40), ("jobs", 1 << 20)].map(|(to, bytes)| hold_back(&web, to, bytes));
    grid[0].ok(&["token", "revoke", "gone"]);
    for asked in held {
        assert_eq!(asked.status, 100);
        Answer::to(asked.into_stream(), "").refused(401, "revoked");
    }
    assert_eq!(idle.into_stream().read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_revocation_that_cannot_be_saved_holds_and_can_be_repeated() {
    let mut grid = Grid::of(&[0]);
    let (web, draft) = (grid[0].web("gone", "read"), grid[0].dir.join("tokens.new"));
    fs::create_dir(&draft).unwrap();
    grid[0].run(&["token", "revoke", "gone"]).failed_with("only until the agent restarts");
    web.send("GET", "me", "").refused(401, "revoked");
    fs::remove_dir(draft).unwrap();
    grid[0].ok(&["token", "revoke", "gone"]);
    grid[0].kill();
    grid[0].start();
    Web { address: grid[0].stranger().address, ..web }.send("GET", "me", "").refused(401, "revoked");
}

#[test]
fn under_root_a_token_does_not_pass_to_the_next_holder_of_its_uid() {
    if !is_root() {
        return;
    }
    let mut grid = Grid::of(&[0]);
    let (web, file) = (grid[0].web("old", "read"), grid[0].dir.join("tokens"));
    grid[0].stop();
    fs::write(&file, fs::read_to_string(&file).unwrap().replace(r#""root""#, r#""former""#)).unwrap();
    grid[0].start();
    Web { address: grid[0].stranger().address, ..web }.send("GET", "me", "").refused(401, "gone or renamed");
}

#[test]
fn a_job_in_place_does_not_get_its_submitters_token() {
    let grid = Grid::of(&[1]);
    let script = "echo ${GRIDLB_TOKEN-none} $OTHER";
    let mut run = grid[0].command(&["run", "--workdir", ".", "--", "sh", "-c", script]);
    let output = run.env("GRIDLB_TOKEN", "glb_secret").env("OTHER", "kept").output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "none kept\n");
}

#[test]
fn a_link_in_place_of_the_results_or_on_the_way_to_them_leads_nowhere() {
    let grid = Grid::of(&[1]);
    let (web, home, alias) =
        (grid[0].web("user", "full"), grid.root().join("home"), grid.root().join("alias"));
    // The owner's own link, where no guest can write, is followed.
    symlink(grid.shared(), &alias).unwrap();
    let job = json!({"script": "echo made > key; ln -s key same", "results": alias.join("way/out")});
    let id = web.post("jobs", job)["id"].as_str().unwrap().to_owned();
    grid[0].ok(&["wait", &id]);
    assert_eq!(web.send("GET", &format!("jobs/{id}/file?path=same"), "").text(), "made\n");

    fs::create_dir_all(home.join("out")).unwrap();
    fs::write(home.join("out/key"), "secret").unwrap();
    for (place, target) in [("way/out", home.join("out")), ("way", home)] {
        let place = grid.shared().join(place);
        fs::remove_dir_all(&place).unwrap();
        symlink(target, place).unwrap();
        for route in ["file?path=key", "results"] {
            web.send("GET", &format!("jobs/{id}/{route}"), "").refused(404, "cannot read");
        }
    }
}

#[test]
fn pruning_spares_results_that_a_later_job_has_yet_to_read() {
    let grid = Grid::of(&[1]);
    let (site, web) = (&grid[0], grid[0].web("user", "full"));
    web.post("jobs", json!({"script": "echo made > file", "held": true}));
    web.post("jobs", json!({"command": ["true"], "after": ["a-1"], "held": true}));
    let inputs = json!([{"source": site.show("a-1").results.unwrap().join("file"), "name": "file"}]);
    web.post("jobs", json!({"command": ["cat", "file"], "after": ["a-2"], "inputs": inputs}));
    web.post("jobs", json!({"command": ["true"]}));
    let release = |id: &str| web.send("PATCH", &format!("jobs/{id}"), r#"{"held": false}"#).json();
    release("a-1");
    site.ok(&["wait", "a-1"]);
    site.ok(&["wait", "a-4"]);
    let until_pruned = |id: &str| {
        until("the job is pruned", || {
            site.ok(&["prune", "--all"]);
            web.send("GET", &format!("jobs/{id}"), "").status == 404
        });
    };
    until_pruned("a-4");
    site.until_state("a-1", State::Succeeded);
    release("a-2");
    site.ok(&["wait", "a-3"]);
    assert_eq!(web.send("GET", "jobs/a-3/logs", "").text(), "made\n");
    until_pruned("a-1");
}

#[test]
fn an_interpreter_is_fixed_at_submit_whatever_the_form_of_the_request() {
    let grid = Grid::of(&[0, 1]);
    let (web, shared, text) = (grid[0].web("user", "full"), grid.shared(), "#!/usr/bin/env sh\n");
    let program = shared.join("program");
    install(&program, text);
    let ids = [
        json!({"script": text}),
        json!({"command": [program]}),
        json!({"command": ["./go"], "files": [{"name": "go", "content": text, "executable": true}]}),
        json!({"command": ["./go"], "inputs": [{"name": "go", "source": program}]}),
    ]
    .map(|mut job| {
        job["env"] = json!({"PATH": format!("{}:/usr/bin:/bin", shared.display())});
        (job["submit_dir"], job["held"]) = (json!(grid[0].cwd), json!(true));
        web.post("jobs", job)["id"].as_str().unwrap().to_owned()
    });
    install(&shared.join("sh"), "#!/bin/sh\n");
    for id in ids {
        web.send("PATCH", &format!("jobs/{id}"), r#"{"held": false}"#).json();
        grid[0].until_explains(&id, &["would run instead of"]);
    }
}
