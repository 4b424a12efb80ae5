//! Work flows into the cluster and out of it.

use api::State;

use crate::ClusterGrid;
use crate::harness::{Site, lines, until};

/// This is longer than any wait that Slurm predicts here, although it counts a day for each job that has no limit.
const LONG_ESTIMATE: &str = "100d";

/// Takes a workstation's one core with a job that is expected to run for `estimate`.
fn occupy(site: &Site, estimate: &str, script: &str) {
    let id = site.submit(&["--site", &site.name, "--estimate", estimate], script);
    site.until_state(&id, State::Running);
}

/// Waits for the job to succeed, and returns the name of each task's site, in one string.
fn sites_of(home: &Site, id: &str) -> String {
    home.until_state(id, State::Succeeded)
        .tasks
        .iter()
        .map(|task| task.site.as_ref().unwrap().as_str())
        .collect()
}

/// Waits until the site knows the cluster's load. The predicted wait comes in the same report.
fn until_load(site: &Site, load: f64) {
    until("the cluster's load is known", || site.status().sites[0].load == load);
}

#[test]
fn a_flooded_workstation_spills_into_an_idle_cluster_up_to_its_share() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&["--cores", "4"], &[1]);
    let (home, gate, ledger) = (&grid[1], grid.gate("go"), grid.ledger("ran"));
    occupy(home, LONG_ESTIMATE, "sleep 600");
    let script = format!("echo $GRIDLB_TASK_ID >> {}; {}; sleep 0.3", ledger.display(), gate.script());
    let id = home.submit(&["--array", "1-9"], &script);
    until("the share is in use", || home.show(&id).summary.counts.running == 4);
    until_load(home, 4.0 / 6.0);
    assert_eq!(cluster.calls("--parsable").len(), 4);

    gate.open();
    assert_eq!(sites_of(home, &id), "a".repeat(9));
    let mut ran = lines(&ledger);
    ran.sort();
    assert_eq!(ran.concat(), "123456789");
}

#[test]
fn a_task_stays_while_the_wait_at_home_beats_slurms_predicted_start() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&["--cores", "2"], &[1]);
    cluster.fill_with_other_jobs(120);
    cluster.ok("sbatch -J others -a 1-6 --mem 100 -t 1 -o /dev/null --wrap true");
    let (home, gate) = (&grid[1], grid.gate("go"));
    until_load(home, 2.0);

    occupy(home, "10m", &gate.script());
    let stays = home.submit(&["--estimate", "1m"], "true");
    until("the cluster has been weighed", || {
        home.ok(&["explain", &stays]).contains("a would not finish it sooner")
    });
    gate.open();
    assert_eq!(sites_of(home, &stays), "b");
    assert_eq!(cluster.calls("--parsable"), [""; 0]);
}

#[test]
fn a_full_cluster_takes_guests_up_to_its_share_when_its_predicted_start_beats_the_wait_at_home() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&["--cores", "2"], &[1]);
    cluster.fill_with_other_jobs(120);
    let home = &grid[1];
    until_load(home, 1.0);
    occupy(home, LONG_ESTIMATE, "sleep 600");
    let goes = home.submit(&["--array", "1-3", "--estimate", "1m"], "sleep 0.3");
    until("two wait in the cluster", || cluster.jobs("pending", "%i").len() == 2);
    until("home knows why", || home.ok(&["explain", &goes]).contains("pending at a: Slurm has it"));
    cluster.cancel_other_jobs();
    assert_eq!(sites_of(home, &goes), "aaa");
}

#[test]
fn a_guest_that_slurm_holds_up_comes_back_when_its_home_falls_idle() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&[], &[1]);
    cluster.fill_with_other_jobs(60);
    let (home, gate) = (&grid[1], grid.gate("go"));
    occupy(home, LONG_ESTIMATE, &gate.script());
    let id = home.submit(&[], "true");
    until("it waits in the cluster", || cluster.jobs("pending", "%i").len() == 1);
    gate.open();
    assert_eq!(sites_of(home, &id), "b");
    assert_eq!(home.show(&id).tasks[0].attempts, 1);
    until("it has left the queue", || cluster.jobs("pending", "%i").is_empty());
}

#[test]
fn a_full_cluster_spills_out_and_a_job_that_nobody_else_can_run_keeps_its_place() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&["--cores", "3"], &[1]);
    cluster.fill_with_other_jobs(60);
    let (site, gate, ledger) = (&grid[0], grid.gate("go"), grid.ledger("ran"));
    occupy(&grid[1], "1h", &gate.script());
    // Guests cannot reach the site's own directory.
    let stays = site
        .ok(&["submit", "--env", &format!("VIRTUAL_ENV={}", site.cwd.display()), "--", "true"])
        .trim()
        .to_owned();
    let moves = site.submit(&["--array", "1-4"], &format!("echo $GRIDLB_TASK_ID >> {}", ledger.display()));
    until("the share is queued", || cluster.jobs("pending", "%i").len() == 3);
    let place = cluster.jobs("pending", "%i").remove(0);

    gate.open();
    assert_eq!(sites_of(site, &moves), "bbbb");
    until("the others are withdrawn", || cluster.jobs("pending", "%i") == [place.clone()]);
    cluster.cancel_other_jobs();
    assert_eq!(sites_of(site, &stays), "a");
    assert_eq!(lines(&ledger).len(), 4);
}

#[test]
fn a_job_too_long_for_the_partition_runs_elsewhere_and_a_hold_withdraws_one() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&[], &[1]);
    let site = &grid[0];
    assert_eq!(sites_of(site, &site.submit(&["--time", "3d"], "true")), "b");

    cluster.fill_with_other_jobs(60);
    let id = site.submit(&["--site", "a"], "true");
    site.ok(&["hold", &id]);
    site.until_explains(&id, &["held: `gridlb release"]);
    until("it has left the queue", || cluster.jobs("pending", "%i").is_empty());
}
