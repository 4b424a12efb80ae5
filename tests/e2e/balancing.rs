//! Load reports, and where work goes.

use std::collections::BTreeSet;

use api::State;

use crate::harness::{Grid, lines, until};

#[test]
fn a_flood_spreads_over_every_site_through_the_masters_death_and_each_task_runs_once() {
    let mut grid = Grid::of(&[2, 2, 2, 2, 2]);
    let (ledger, gate) = (grid.ledger("ledger"), grid.gate("go"));
    let script =
        format!("echo $GRIDLB_TASK_ID $GRIDLB_SITE >> {}; {}; sleep 0.05", ledger.display(), gate.script());
    let (master, _) = grid.settle();
    let home = (master + 4) % 5;
    let id = grid[home].submit(&["--array", "1-100"], &script);
    until("every core is busy", || lines(&ledger).len() == 10);
    grid[master].kill();
    gate.open();
    grid.settle();
    grid[master].start();
    grid[home].ok(&["wait", &id]);

    let tasks = grid[home].show(&id).tasks;
    let mut recorded: Vec<_> =
        tasks.iter().map(|task| format!("{} {}", task.index, task.site.as_ref().unwrap())).collect();
    let mut ran = lines(&ledger);
    recorded.sort();
    ran.sort();
    assert_eq!(ran, recorded);
    assert_eq!(tasks.iter().map(|task| &task.site).collect::<BTreeSet<_>>().len(), 5);
    // A task that its site gave back unstarted was forwarded too.
    let forwarded = tasks.iter().map(|task| u64::from(task.forwarded) + u64::from(task.unstarted));
    assert_eq!(grid[home].status().counters.jobs_forwarded, forwarded.sum::<u64>());
}

/// The site is its own master: with a second, any election or new connection would bring a report too.
#[test]
fn five_points_send_no_report_and_six_send_one() {
    let grid = Grid::of(&[100]);
    let sent = || grid[0].status().counters.load_reports_sent;
    assert_eq!(sent(), 1);
    grid[0].submit_running(&["--cores", "5"], "sleep 600");
    assert_eq!(sent(), 1);
    grid[0].submit_running(&[], "sleep 600");
    until("six points are reported", || sent() > 1);
    grid[0].submit_running(&["--cores", "5"], "sleep 600");
    assert_eq!(sent(), 2);
}

#[test]
fn a_job_stays_at_home_until_some_site_can_start_it() {
    let grid = Grid::of(&[1, 1]);
    let gate = grid.gate("go");
    grid[0].submit_running(&[], "sleep 600");
    grid[1].submit_running(&[], &gate.script());
    let id = grid[0].submit(&[], "echo $GRIDLB_ORIGIN to $GRIDLB_SITE");
    until("it says why it waits", || {
        grid[0].show(&id).summary.reason.as_deref() == Some("waiting for 1 core to be free")
    });
    assert_eq!(grid[0].show(&id).tasks[0].attempts, 0);
    gate.open();
    grid[0].ok(&["wait", &id]);
    assert_eq!(grid[0].ok(&["logs", &id]), "a to b\n");
}

#[test]
fn a_job_too_wide_for_home_goes_where_it_fits() {
    let grid = Grid::of(&[2, 2, 8]);
    assert_eq!(
        grid[1].ok(&[
            "run",
            "--cores",
            "6",
            "--",
            "sh",
            "-c",
            "echo $GRIDLB_SITE $GRIDLB_CORES $OMP_NUM_THREADS"
        ]),
        "c 6 6\n"
    );
}

#[test]
fn backfill_lets_a_short_job_pass_a_wide_one_but_not_a_long_one() {
    let grid = Grid::of(&[4]);
    let (site, gate) = (&grid[0], grid.gate("go"));
    site.submit_running(&["--cores", "2", "--estimate", "1h"], &gate.script());
    let wide = site.submit(&["--cores", "4"], "true");
    let long = site.submit(&["--estimate", "2h"], "true");
    let short = site.submit(&["--estimate", "1m"], "true");
    site.ok(&["wait", &short]);
    assert_eq!([&wide, &long].map(|id| site.show(id).summary.state), [State::Pending; 2]);
    gate.open();
    site.ok(&["wait", &wide, &long]);
    assert!(site.show(&wide).tasks[0].started <= site.show(&long).tasks[0].started);
}

#[test]
fn a_job_in_place_moves_only_between_sites_that_share_its_directory() {
    let mut grid = Grid::of(&[0, 1]);
    let shared = grid.shared();
    let in_place = |site| {
        ["run", "--site", site, "--workdir", shared.to_str().unwrap(), "--", "sh", "-c", "pwd > where"]
    };
    grid[0].ok(&in_place("b"));
    assert_eq!(lines(&shared.join("where")), [shared.to_str().unwrap()]);
    until("the job's token has gone", || shared.read_dir().unwrap().count() == 1);

    grid.add(&["--cores", "1"]);
    grid.settle();
    grid[0].run(&in_place("c")).failed_with("c cannot run it: it does not --share");
    grid[0].run(&["submit", "--site", "b", "--workdir", ".", "--", "true"]).failed_with("does not share");
}
