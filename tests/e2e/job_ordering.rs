//! Ordering work: dependencies, caps, priorities and holds, and asking why.

use std::fs;

use api::{Explanation, JobPage, State};

use crate::harness::{Grid, Site, lines, until};
use crate::jobs::at_home_and_abroad;

fn listed(site: &Site, options: &[&str]) -> Vec<u64> {
    let page: JobPage = serde_json::from_str(&site.ok(&[&["jobs", "--json"], options].concat())).unwrap();
    page.jobs.iter().map(|job| job.id.number.0).collect()
}

#[test]
fn a_job_waits_for_all_of_its_parents_through_a_restart() {
    at_home_and_abroad(|grid, _| {
        let (ledger, gate) = (grid.ledger("ledger"), grid.gate("go"));
        let note = |word| format!("echo {word} >> {}", ledger.display());
        let quick = grid[0].submit(&[], &note("quick"));
        let slow = grid[0].submit(&[], &format!("{}; {}", gate.script(), note("slow")));
        let child = grid[0].submit(&["--after", &quick, "--after", &slow], &note("child"));
        grid[0].ok(&["wait", &quick]);
        grid[0].kill();
        grid[0].start();
        grid[0].until_explains(&child, &["waiting for a-2 to succeed"]);
        gate.open();
        grid[0].ok(&["wait", &child]);
        assert_eq!(lines(&ledger), ["quick", "slow", "child"]);
        grid[0].ok(&["run", "--after", &child, "--", "true"]);
    });
}

#[test]
fn a_failed_parent_ends_its_dependants_until_they_are_retried() {
    let grid = Grid::of(&[2]);
    let (site, gate) = (&grid[0], grid.gate("go"));
    let parent = site.submit(&[], &format!("{}; [ $GRIDLB_ATTEMPT = 2 ]", gate.script()));
    let child = site.submit(&["--after", &parent, "--array", "1-3"], "true");
    let grandchild = site.submit(&["--after", &child], "true");
    gate.open();
    site.run(&["wait", &grandchild]).failed_with("after a-2, which did not succeed");
    assert_eq!(site.show(&child).summary.counts.cancelled, 3);
    site.run(&["run", "--after", &parent, "--", "true"]).failed_with("after a-1, which did not succeed");
    site.run(&["retry", &child]).failed_with("it follows a-1");
    assert_eq!(site.show(&child).summary.state, State::Cancelled);

    for id in [&parent, &child, &grandchild] {
        site.ok(&["retry", id]);
    }
    site.ok(&["wait", &grandchild]);
    site.run(&["submit", "--after", "99", "--", "true"]).failed_with("there is no job 99");
}

#[test]
fn a_capped_array_never_runs_more_than_its_cap_across_sites() {
    let grid = Grid::of(&[2, 4]);
    let (ledger, gate) = (grid.ledger("ledger"), grid.gate("go"));
    let script = format!("echo + >> {0}; {1}; echo - >> {0}", ledger.display(), gate.script());
    let id = grid[0].submit(&["--array", "1-30%3"], &script);
    until("three run", || lines(&ledger).len() == 3);
    grid[0].until_explains(&id, &["only 3 at once"]);
    gate.open();
    grid[0].ok(&["wait", &id]);
    let running = lines(&ledger).into_iter().scan(0, |running, sign| {
        *running += if sign == "+" { 1 } else { -1 };
        Some(*running)
    });
    assert_eq!(running.max(), Some(3));
}

#[test]
fn each_line_becomes_a_last_argument_and_only_failures_are_retried() {
    at_home_and_abroad(|grid, _| {
        fs::write(grid[0].cwd.join("lines"), "one  two\n$HOME 'x'\nbad\n").unwrap();
        let script = "echo \"$GRIDLB_ATTEMPT $1\"; [ \"$GRIDLB_ATTEMPT $1\" != '1 bad' ]";
        grid[0].run(&["run", "--each-line", "lines", "--", "sh", "-c", script, "sh"]).failed_with("1 failed");
        assert_eq!(grid[0].show("1.3").tasks[0].line.as_deref(), Some("bad"));
        grid[0].kill();
        grid[0].start();
        grid[0].ok(&["retry", "1"]);
        grid[0].ok(&["wait", "1"]);
        assert_eq!(grid[0].ok(&["logs", "1"]), "1 one  two\n1 $HOME 'x'\n2 bad\n");
    });
}

#[test]
fn priorities_and_holds_decide_what_starts_next() {
    let mut grid = Grid::of(&[1]);
    let (ledger, gate) = (grid.ledger("ledger"), grid.gate("go"));
    let note = |word| format!("echo {word} >> {}", ledger.display());
    grid[0].submit_running(&[], &gate.script());
    let held = grid[0].submit(&["--priority", "9"], &note("held"));
    let plain = grid[0].submit(&[], &note("plain"));
    grid[0].submit(&["--priority", "1"], &note("urgent"));
    let raised = grid[0].submit(&["--priority", "-1"], &note("raised"));
    grid[0].ok(&["hold", &held]);
    grid[0].ok(&["priority", &raised, "5"]);
    grid[0].kill();
    grid[0].start();
    gate.open();
    grid[0].ok(&["wait", &plain]);
    grid[0].until_explains(&held, &["gridlb release a-2"]);
    grid[0].ok(&["release", &held]);
    grid[0].ok(&["wait", &held]);
    assert_eq!(lines(&ledger), ["raised", "urgent", "plain", "held"]);
}

#[test]
fn explain_says_why_a_job_waits_moved_or_failed() {
    let grid = Grid::of(&[2, 1, 2]);
    let site = &grid[0];
    let first = site.submit_running(&["--cores", "2", "--estimate", "1h"], "sleep 600");
    let moved = site.submit(&["--cores", "2"], "exit 7");
    site.run(&["wait", &moved]).failed_with("exit code 7");
    site.until_explains(&first, &["stayed at a"]);
    site.until_explains(&moved, &["failed at c with exit code 7"]);
    site.until_explains(&moved, &["moved to c, because a was busy"]);

    site.ok(&["site", "drain", "c"]);
    let waiting = site.submit(&["--cores", "2"], "true");
    let said: Explanation = serde_json::from_str(&site.ok(&["explain", &waiting, "--json"])).unwrap();
    let sites: Vec<_> = said.sites.iter().map(|at| format!("{} {}", at.site, at.finding)).collect();
    assert_eq!(sites, ["a has no room for it now (load 200%)", "b has only 1 core", "c is draining"]);
    let codes: Vec<_> = said.sites.iter().map(|at| &at.reason_code).collect();
    assert_eq!(codes, ["site-busy", "lacks-resources", "site-draining"]);
    let wait = said.expected_start.unwrap().duration_since(site.show(&first).summary.submitted);
    assert!((59..=61).contains(&wait.as_mins()), "{wait:?}");
}

#[test]
fn jobs_are_filtered_and_paged() {
    let grid = Grid::of(&[4]);
    let site = &grid[0];
    for (name, script) in
        [("sweep-a", "true"), ("other", "false"), ("sweep-b", "false"), ("sweep-c", "sleep 600")]
    {
        site.submit(&["--name", name], script);
    }
    site.run(&["wait", "1", "2", "3"]).failed_with("a-2");
    assert_eq!(listed(site, &["--state", "failed"]), [3, 2]);
    assert_eq!(listed(site, &["--name", "sweep", "--limit", "2"]), [4, 3]);
    assert_eq!(listed(site, &["--name", "sweep", "--before", "3"]), [1]);
    assert_eq!(listed(site, &["--active"]), [4]);
    assert_eq!(listed(site, &["--user", "no one"]), [0; 0]);
}

#[test]
fn after_a_purge_and_a_kill_no_job_runs_again_and_no_number_is_reused() {
    let mut grid = Grid::of(&[2]);
    let ledger = grid.ledger("ledger");
    let done = grid[0]
        .submit(&[], &format!("echo once >> {}; head -c 100000 /dev/zero; echo > result", ledger.display()));
    let running = grid[0].submit(&[], "sleep 600");
    let last = grid[0].submit(&[], "true");
    grid[0].ok(&["wait", &done, &last]);
    assert_eq!(grid[0].ok(&["prune", "--older-than", "1h"]), "deleted 0 ended jobs\n");
    assert_eq!(grid[0].ok(&["prune", "--all"]), "deleted 2 ended jobs\n");
    assert_eq!(grid[0].dir.join("logs").read_dir().unwrap().count(), 0);
    grid[0].kill();
    grid[0].start();
    assert_eq!(grid[0].submit(&[], "true"), "a-4");
    grid[0].ok(&["wait", "4"]);
    assert_eq!(listed(&grid[0], &[]), [4, 2]);
    assert_eq!(grid[0].show(&running).summary.state, State::Running);
    assert_eq!(lines(&ledger), ["once"]);
    assert!(grid[0].cwd.join("gridlb-a-1/result").exists());
}

#[test]
fn the_store_stops_growing_as_jobs_come_and_go() {
    let mut grid = Grid::empty();
    let config = grid.root().join("site.toml");
    fs::write(&config, "keep_tasks = 150\nkeep_at_least = '1ms'").unwrap();
    grid.add(&["--cores", "4", "--config", config.to_str().unwrap()]);
    let mut sizes = Vec::new();
    for round in 1..=7u64 {
        let id = grid[0].submit(&["--array", "1-100"], "head -c 8000 /dev/zero");
        grid[0].ok(&["wait", &id]);
        grid[0].stop();
        sizes.push(grid[0].dir.join("store.db").metadata().unwrap().len());
        // An agent prunes when it starts, as well as every minute.
        grid[0].start();
        until("only the last two jobs are left", || listed(&grid[0], &[]).len() as u64 == round.min(2));
    }
    assert!(sizes[6] < sizes[2] + sizes[0] / 4, "{sizes:?}");
}

#[test]
fn a_later_stage_gets_whole_results_of_any_ancestor_and_no_failed_attempts() {
    let grid = Grid::of(&[3]);
    let (site, gate) = (&grid[0], grid.gate("go"));
    let script = format!(
        "[ $GRIDLB_TASK_ID = 1 ] || {}; echo $GRIDLB_ATTEMPT > r; [ $GRIDLB_ATTEMPT = 2 ]",
        gate.script()
    );
    let first = site.submit(&["--array", "1-2", "--retries", "1", "--results", "fits"], &script);
    site.run(&["submit", "--results", "fits", "--", "true"]).failed_with("--results");
    let second = site.submit(&["--after", &first], "true");
    site.ok(&["wait", "1.1"]);
    let third = site.submit(&["--after", &second, "--input", "fits"], "grep -r . fits | sort");
    gate.open();
    site.ok(&["wait", &third]);
    assert_eq!(site.ok(&["logs", &third]), "fits/1/r:2\nfits/2/r:2\n");
    assert_eq!(lines(&site.cwd.join("fits.attempt-1/2/r")), ["1"]);
}

#[test]
fn each_link_of_a_chain_waits_for_just_the_inputs_that_its_own_ancestors_make() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    fs::write(site.cwd.join("data"), "early\n").unwrap();
    std::os::unix::fs::symlink(".", site.cwd.join("here")).unwrap();
    let chain = |results: &str| {
        let mut ids = vec![site.submit(&["--hold", "--results", results], "echo made > r")];
        for link in 0..5 {
            ids.push(site.submit(&["--after", &ids[link], "--input", "data"], "cat data"));
        }
        ids
    };
    let (ours, theirs) = (chain("here/ours"), chain("theirs"));
    site.run(&["submit", "--after", &ours[5], "--input", "theirs", "--", "true"]).failed_with("theirs");
    let last = site.submit(&["--after", &ours[5], "--input", "ours", "--input", "data"], "cat ours/r data");
    let after: Vec<_> = site.show(&last).after.iter().map(ToString::to_string).collect();
    assert_eq!(after, [&*ours[0], &*ours[5]]);

    fs::write(site.cwd.join("data"), "late\n").unwrap();
    site.ok(&["release", &ours[0]]);
    site.ok(&["wait", &last]);
    assert_eq!(site.ok(&["logs", &last]), "made\nearly\n");
    assert_eq!(site.show(&theirs[0]).summary.state, State::Pending);
}

#[test]
fn two_unfinished_jobs_cannot_share_a_results_folder_and_retries_find_a_free_name() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    fs::create_dir_all(site.cwd.join("out.attempt-1/older")).unwrap();
    let id =
        site.submit(&["--hold", "--results", "out"], "echo $GRIDLB_ATTEMPT > r; [ $GRIDLB_ATTEMPT = 2 ]");
    site.run(&["submit", "--results", "out", "--", "true"]).failed_with("job 1, which has not ended");
    site.ok(&["release", &id]);
    site.run(&["wait", &id]).failed_with("exit code 1");
    site.ok(&["retry", &id]);
    site.ok(&["wait", &id]);
    assert_eq!(["out/r", "out.attempt-1.2/r"].map(|path| lines(&site.cwd.join(path))), [["2"], ["1"]]);
}

#[test]
fn pruning_a_failed_parent_does_not_free_its_dependants() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    site.run(&["run", "--", "false"]);
    let ended = std::time::Instant::now();
    until("the parent is old enough", || ended.elapsed().as_secs() >= 3);
    site.run(&["run", "--after", "1", "--", "true"]).failed_with("after a-1");
    assert_eq!(site.ok(&["prune", "--older-than", "3s"]), "deleted 1 ended job\n");
    site.run(&["retry", "2"]).failed_with("it follows a-1");
    assert_eq!(site.show("2").summary.state, State::Cancelled);
}
