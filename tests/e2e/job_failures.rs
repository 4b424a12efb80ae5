//! What becomes of a job that fails, or whose site goes silent, drains, leaves or is upgraded.

use std::fs;
use std::path::Path;

use api::{SiteState, State};
use rustix::process::Signal;

use crate::harness::{Grid, has_processes, install, install_binary, lines, until};
use crate::jobs::at_home_and_abroad;

fn sorted(ledger: &Path) -> Vec<String> {
    let mut lines = lines(ledger);
    lines.sort();
    lines
}

/// A job whose attempts each write their process id, wait for a gate named after their site, and print that name.
fn submit_gated(grid: &Grid, options: &[&str]) -> String {
    let (ledger, gate) = (grid.ledger("tags"), grid.gate("$GRIDLB_SITE"));
    let id = grid[0].submit(
        options,
        &format!("echo $GRIDLB_RUN_TAG >> {}; {}; echo $GRIDLB_SITE", ledger.display(), gate.script()),
    );
    until_attempt(grid, 1);
    grid[0].until_state(&id, State::Running);
    id
}

/// Returns the attempt's tag.
fn until_attempt(grid: &Grid, number: usize) -> String {
    until("the attempt runs", || attempts(grid).len() >= number);
    attempts(grid).swap_remove(number - 1)
}

fn attempts(grid: &Grid) -> Vec<String> {
    lines(&grid.shared().join("tags"))
}

/// The site where a job's first task is, and the other of `b` and `c`.
fn host_and_spare(grid: &Grid, id: &str) -> (usize, usize) {
    if grid[0].show(id).tasks[0].site.as_ref().unwrap().to_string() == "b" { (1, 2) } else { (2, 1) }
}

#[test]
fn retries_go_on_until_a_success_or_until_none_is_left() {
    at_home_and_abroad(|grid, _| {
        let script = "echo $GRIDLB_ATTEMPT | tee result; [ $GRIDLB_ATTEMPT = 3 ]";
        let (enough, few) =
            (grid[0].submit(&["--retries", "5"], script), grid[0].submit(&["--retries", "1"], script));
        let task = &grid[0].until_state(&enough, State::Succeeded).tasks[0];
        assert_eq!((task.attempts, &*grid[0].ok(&["logs", &enough])), (3, "3\n"));
        assert_eq!(lines(&grid[0].cwd.join("gridlb-a-1/result")), ["3"]);
        let task = &grid[0].until_state(&few, State::Failed).tasks[0];
        assert_eq!((task.attempts, task.exit_code), (2, Some(1)));
    });
}

#[test]
fn retry_runs_only_what_failed_or_only_the_task_that_it_names() {
    at_home_and_abroad(|grid, _| {
        let ledger = grid.ledger("ledger");
        let script = format!(
            "echo $GRIDLB_TASK_ID.$GRIDLB_ATTEMPT >> {}; [ $GRIDLB_TASK_ID = 1 ] || [ $GRIDLB_ATTEMPT = 2 ]",
            ledger.display()
        );
        let id = grid[0].submit(&["--array", "1-4"], &script);
        grid[0].run(&["wait", &id]).failed_with("3 failed");
        assert!(grid[0].ok(&["retry", "1.1"]).contains("no task to retry"));
        assert!(grid[0].ok(&["retry", "1.3"]).contains("1 task"));
        grid[0].run(&["wait", &id]).failed_with("2 failed");
        assert!(grid[0].ok(&["retry", &id]).contains("2 tasks"));
        grid[0].ok(&["wait", &id]);
        assert!(grid[0].ok(&["retry", &id]).contains("no task to retry"));
        assert_eq!(sorted(&ledger), ["1.1", "2.1", "2.2", "3.1", "3.2", "4.1", "4.2"]);
    });
}

#[test]
fn a_task_at_a_silent_site_is_unreachable_and_finishes_when_the_site_returns() {
    let mut grid = Grid::of(&[0, 1]);
    let id = submit_gated(&grid, &[]);
    grid[1].kill();
    let job = grid[0].until_state(&id, State::Unreachable);
    assert!(job.tasks[0].reason.as_ref().unwrap().contains("b is out of reach"));
    assert_eq!(job.tasks[0].reason_code.as_deref(), Some("site-unreachable"));
    grid[0].run(&["logs", &id]).failed_with("out of reach");
    grid.gate("b").open();
    grid[1].start();
    grid[0].ok(&["wait", &id]);
    assert_eq!((&*grid[0].ok(&["logs", &id]), attempts(&grid).len()), ("b\n", 1));
}

#[test]
fn a_cancel_waits_for_a_silent_site_and_takes_effect_when_it_returns() {
    let mut grid = Grid::of(&[0, 1]);
    let id = submit_gated(&grid, &[]);
    grid[1].kill();
    grid[0].ok(&["cancel", &id]);
    grid[0].kill();
    grid[0].start();
    grid[1].start();
    grid[0].until_state(&id, State::Cancelled);
    assert!(!has_processes(&until_attempt(&grid, 1)));
}

#[test]
fn retry_gives_an_unreachable_task_a_new_attempt_and_the_stale_one_is_cancelled_on_contact() {
    let mut grid = Grid::of(&[0, 1, 1]);
    let id = submit_gated(&grid, &[]);
    let (host, spare) = host_and_spare(&grid, &id);
    grid[host].kill();
    grid[0].until_state(&id, State::Unreachable);
    assert!(grid[0].ok(&["retry", &id]).contains("1 task"));
    grid.gate(&grid[spare].name).open();
    grid[0].ok(&["wait", &id]);

    let stale = until_attempt(&grid, 1);
    assert!(has_processes(&stale));
    grid[host].start();
    until("the stale attempt has gone", || !has_processes(&stale));
    assert_eq!(grid[0].ok(&["logs", &id]).trim(), grid[spare].name);
    assert_eq!(grid[0].show(&id).summary.state, State::Succeeded);
}

#[test]
fn the_first_result_stands_even_if_it_is_the_stale_attempts() {
    let mut grid = Grid::of(&[0, 1, 1]);
    let id = submit_gated(&grid, &[]);
    let (host, _) = host_and_spare(&grid, &id);
    grid[host].kill();
    grid[0].until_state(&id, State::Unreachable);
    grid[0].ok(&["retry", &id]);
    let (first, second) = (until_attempt(&grid, 1), until_attempt(&grid, 2));
    grid.gate(&grid[host].name).open();
    until("the first attempt has ended", || !has_processes(&first));
    grid[host].start();
    grid[0].ok(&["wait", &id]);
    until("the second attempt has gone", || !has_processes(&second));
    assert_eq!(grid[0].ok(&["logs", &id]).trim(), grid[host].name);
    assert_eq!(host_and_spare(&grid, &id).0, host);
}

#[test]
fn after_lost_after_only_a_task_with_retries_gets_a_new_attempt() {
    let mut grid = Grid::of(&[0, 2]);
    grid[0].stop();
    grid[0].configure("lost_after = \"1s\"");
    grid[0].start();
    let patient = grid[0].submit(&[], "sleep 600");
    grid[0].until_state(&patient, State::Running);
    let id = submit_gated(&grid, &["--retries", "1"]);
    grid.gate("c").open();
    grid.add(&["--cores", "2", "--share", grid.shared().to_str().unwrap()]);
    grid[1].kill();
    grid[0].ok(&["wait", &id]);
    assert_eq!((&*grid[0].ok(&["logs", &id]), grid[0].show(&id).tasks[0].attempts), ("c\n", 2));
    let task = &grid[0].show(&patient).tasks[0];
    assert_eq!((task.state, task.attempts), (State::Unreachable, 1));
}

#[test]
fn a_task_whose_keeper_dies_is_lost_and_runs_again_only_when_asked() {
    at_home_and_abroad(|grid, host| {
        let id = submit_gated(grid, &[]);
        grid[host].signal_keeper(Signal::KILL);
        let job = grid[0].until_state(&id, State::Lost);
        assert!(job.tasks[0].reason.as_ref().unwrap().contains("gridlb retry"));
        assert_eq!(job.tasks[0].reason_code.as_deref(), Some("keeper-died"));
        assert!(!has_processes(&until_attempt(grid, 1)));
        grid.gate(&grid[host].name).open();
        grid[0].ok(&["run", "--", "true"]);
        assert_eq!(attempts(grid).len(), 1);
        grid[0].ok(&["retry", &id]);
        grid[0].ok(&["wait", &id]);
        assert_eq!(attempts(grid).len(), 2);
    });
}

#[test]
fn a_draining_site_finishes_what_runs_and_starts_no_more_until_it_resumes() {
    at_home_and_abroad(|grid, host| {
        let name = grid[host].name.clone();
        let running = submit_gated(grid, &[]);
        grid[0].ok(&["site", "drain", &name]);
        until("it knows", || grid[host].status().sites[host].state == SiteState::Draining);
        let waiting = grid[0].submit(&[], "true");
        grid[host].kill();
        grid[host].start();
        grid.gate(&name).open();
        grid[0].ok(&["wait", &running]);
        let reason = || grid[0].show(&waiting).summary.reason.unwrap_or_default();
        until("the job says why it waits", || reason().contains(&format!("{name} is draining")));
        grid[0].ok(&["site", "resume", &name]);
        grid[0].ok(&["wait", &waiting]);
    });
}

#[test]
fn a_draining_sites_own_jobs_move_away() {
    let grid = Grid::of(&[4, 1]);
    grid[0].ok(&["site", "drain", "a"]);
    assert_eq!(grid[0].ok(&["run", "--", "sh", "-c", "echo $GRIDLB_SITE"]), "b\n");
}

#[test]
fn removing_a_site_loses_the_tasks_there_and_fails_those_bound_to_it() {
    let mut grid = Grid::of(&[0, 1]);
    let running = submit_gated(&grid, &[]);
    let bound = grid[0].submit(&["--site", "b"], "true");
    grid[0].ok(&["site", "remove", "b"]);
    grid[0].run(&["wait", &running]).failed_with("no longer in one grid");
    assert_eq!([&running, &bound].map(|id| grid[0].show(id).summary.state), [State::Lost, State::Failed]);
    let guest = until_attempt(&grid, 1);
    until("the removed site has stopped its guest", || !has_processes(&guest));

    grid.gate("c").open();
    grid.add(&["--cores", "1", "--share", grid.shared().to_str().unwrap()]);
    grid[0].ok(&["retry", &running]);
    grid[0].ok(&["wait", &running]);
}

#[test]
fn an_upgrade_does_not_disturb_running_jobs() {
    at_home_and_abroad(|grid, host| {
        let (program, draft) = (grid.root().join("gridlb"), grid.root().join("draft"));
        let replace = |write: &dyn Fn(&Path)| {
            fs::remove_file(&program).unwrap();
            write(&draft);
            fs::rename(&draft, &program).unwrap();
        };
        let client = grid[host].binary.clone();
        install_binary(&program);
        grid[host].stop();
        grid[host].signal_keeper(Signal::TERM);
        grid[host].binary = program.clone();
        grid[host].start();
        grid[host].binary = client;
        grid[0].ok(&["run", "--", "true"]);

        // Until its restart, the agent must not run whatever has taken its file's place.
        replace(&|path| install(path, "#!/bin/sh\nexit 1"));
        grid[host].signal_keeper(Signal::KILL);
        let id = submit_gated(grid, &["--retries", "1"]);
        let keeper = grid[host].keeper();

        replace(&install_binary);
        grid[host].stop();
        grid[host].binary = program.clone();
        grid[host].start();
        grid[0].ok(&["run", "--", "true"]);
        grid.gate(&grid[host].name).open();
        grid[0].ok(&["wait", &id]);
        assert_eq!((attempts(grid).len(), grid[host].keeper()), (1, keeper));
    });
}
