//! Jobs whose `--site` is removed while they wait for something else.

use api::State;

use crate::harness::Grid;

const CAUSE: &str = "its --site and this site are no longer in one grid";

#[test]
fn a_job_whose_site_is_removed_fails_whatever_it_was_waiting_for() {
    let grid = Grid::of(&[1, 1]);
    let site = &grid[0];
    let parent = site.submit(&["--hold"], "true");
    let slot = site.ok(&["reserve", "--cores", "1", "--for", "1h", "--from", "2d", "--site", "b"]);
    let held = site.submit(&["--site", "b", "--hold"], "true");
    let child = site.submit(&["--site", "b", "--after", &parent], "true");
    let reserved = site.submit(&["--site", "b", "--reservation", slot.trim()], "true");
    let capped = site.submit(&["--site", "b", "--array", "1-3%1"], "sleep 600");
    site.until_state(&capped, State::Running);
    site.ok(&["site", "remove", "b"]);
    site.ok(&["release", &held]);
    for id in [&held, &child, &reserved, &format!("{capped}.3")] {
        site.run(&["wait", id]).failed_with(CAUSE);
    }
    assert_eq!(site.show(&parent).summary.state, State::Pending);
}

#[test]
fn so_does_one_that_had_not_been_read_since_a_restart() {
    let mut grid = Grid::of(&[1, 1]);
    let ids: Vec<_> = (0..5).map(|_| grid[0].submit(&["--site", "b", "--hold"], "true")).collect();
    grid[0].kill();
    grid[0].agent_env.push(("GRIDLB_SLOW_START".into(), "1".into()));
    grid[0].start();
    grid[0].ok(&["site", "remove", "b"]);
    for id in ids.iter().rev() {
        grid[0].run(&["wait", id]).failed_with(CAUSE);
    }
}
