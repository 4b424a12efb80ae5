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
    let id = grid[4].submit(&["--array", "1-100"], &script);
    until("every core is busy", || lines(&ledger).len() == 10);
    let (master, _) = grid.settle();
    grid[master].kill();
    gate.open();
    grid.settle();
    grid[master].start();
    grid[4].ok(&["wait", &id]);

    let tasks = grid[4].show(&id).tasks;
    let mut recorded: Vec<_> =
        tasks.iter().map(|task| format!("{} {}", task.index, task.site.as_ref().unwrap())).collect();
    let mut ran = lines(&ledger);
    recorded.sort();
    ran.sort();
    assert_eq!(ran, recorded);
    assert_eq!(tasks.iter().map(|task| &task.site).collect::<BTreeSet<_>>().len(), 5);
    let forwarded = tasks.iter().filter(|task| task.forwarded).count() as u64;
    assert_eq!(grid[4].status().counters.jobs_forwarded, forwarded);
}

#[test]
fn five_points_send_no_report_and_six_send_one() {
    let grid = Grid::of(&[0, 100]);
    until("the master has the first report", || {
        grid[0].status().sites[1].cores == 100 && grid[1].status().counters.load_reports_sent > 0
    });
    let before = grid[1].status().counters.load_reports_sent;
    for cores in ["5", "1"] {
        let id = grid[1].submit(&["--cores", cores], "sleep 600");
        grid[1].until_state(&id, State::Running);
    }
    until("the master sees six points", || grid[0].status().sites[1].load == 0.06);
    assert_eq!(grid[1].status().counters.load_reports_sent, before + 1);
}

#[test]
fn a_job_stays_at_home_until_some_site_can_start_it() {
    let grid = Grid::of(&[1, 1]);
    let gate = grid.gate("go");
    let here = grid[0].submit(&[], "sleep 600");
    let there = grid[1].submit(&[], &gate.script());
    grid[0].until_state(&here, State::Running);
    grid[1].until_state(&there, State::Running);
    let id = grid[0].submit(&[], "echo $GRIDLB_ORIGIN to $GRIDLB_SITE");
    let waiting = grid[0].show(&id);
    assert_eq!(
        (waiting.tasks[0].attempts, waiting.summary.reason.as_deref()),
        (0, Some("waiting for 1 core to be free"))
    );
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
    site.submit(&["--cores", "2", "--estimate", "1h"], &gate.script());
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
