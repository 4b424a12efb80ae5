//! Each mistake gets its own message, and changes nothing.

use crate::harness::{Grid, until};

#[test]
fn a_token_that_is_garbled_spent_or_expired_says_which() {
    let grid = Grid::of(&[1]);
    let join = |token: &str| grid.prepare(&["--join", token.trim()]).start_in_vain();
    let brief = grid[0].ok(&["invite", "--expires", "1s"]);
    let issued = std::time::Instant::now();
    let token = grid[0].ok(&["invite"]);
    join("hello").failed_with("not an invitation");
    join(&token[..token.len() - 9]).failed_with("cut short");
    until("the invitation has expired", || issued.elapsed().as_millis() > 1_100);
    join(&brief).failed_with("expired");

    let mut first = crate::harness::Site::new(grid.root(), "first", &["--join", token.trim()]);
    first.start();
    join(&token).failed_with("used already");
}

#[test]
fn a_duplicate_name_is_refused_and_spends_no_invitation() {
    let grid = Grid::of(&[1]);
    let token = grid[0].ok(&["invite"]);
    grid.prepare(&["--join", token.trim(), "--name", "A"])
        .start_in_vain()
        .failed_with("already has a site named a");
    grid.prepare(&["--join", token.trim()]).start();
    assert_eq!(grid[0].status().sites.len(), 2);
}

#[test]
fn a_taken_port_or_directory_is_named() {
    let grid = Grid::of(&[1]);
    let address = grid[0].status().sites[0].addresses[0].clone();
    grid.prepare(&["--listen", &address]).start_in_vain().failed_with(&format!("{address} is taken"));
    grid[0].start_in_vain().failed_with("another agent is running");
    grid[0].ok(&["run", "--", "true"]);
}

#[test]
fn a_directory_keeps_its_name_and_its_grid() {
    let (mut grid, other) = (Grid::of(&[1]), Grid::of(&[1]));
    grid[0].stop();
    grid[0].options = vec!["--name".into(), "z".into()];
    grid[0].start_in_vain().failed_with("is named a");
    grid[0].options = vec!["--join".into(), other[0].ok(&["invite"]).trim().into()];
    grid[0].start_in_vain().failed_with("another grid");
}

#[test]
fn commands_without_an_agent_say_how_to_start_one() {
    let mut grid = Grid::of(&[1]);
    grid.prepare(&[]).run(&["status"]).failed_with("no agent is running");
    grid[0].kill();
    grid[0].run(&["wait", "1"]).failed_with("no agent is running");
}

#[test]
fn an_impossible_job_is_refused_and_nothing_is_queued() {
    let grid = Grid::of(&[2, 4]);
    let site = &grid[0];
    site.run(&["submit", "--", "no-such-program"]).failed_with("no-such-program");
    site.run(&["submit", "--cores", "5", "--", "true"])
        .failed_with("the most that it could get is 4 cores, at b");
    site.run(&["submit", "--cores", "3", "--site", "a", "--", "true"]).failed_with("is 2 cores, at a");
    site.run(&["submit", "--site", "z", "--", "true"]).failed_with("no site named z");
    site.run(&["submit", "--workdir", "/no/such/dir", "--", "true"]).failed_with("/no/such/dir");
    assert_eq!(site.run(&["submit", "--array", "9-1", "--", "true"]).code, Some(2));
    assert_eq!(site.submit(&[], "true"), "a-1");

    for command in ["show", "wait", "logs", "cancel", "retry"] {
        site.run(&[command, "7"]).failed_with("there is no job 7");
    }
    site.run(&["show", "1.2"]).failed_with("has no task 2");
    site.run(&["show", "b-1"]).failed_with("submitted at b");
}

#[test]
fn a_bad_config_file_is_named_with_its_line() {
    let grid = Grid::empty();
    let site = grid.prepare(&["--config", "site.toml"]);
    for (text, words) in
        [("cores = 2\ncorse = 3", "line 2"), ("\nlost_after = \"soon\"", "not a length of time")]
    {
        std::fs::write(site.cwd.join("site.toml"), text).unwrap();
        site.start_in_vain().failed_with(words);
    }
    assert!(!site.dir.exists());
}
