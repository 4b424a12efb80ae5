//! Credits, bids and classes. Shares over time are asserted in `sim/tests/sim/budgets.rs`.

use api::{Ledger, State};
use common::JobClass;

use crate::harness::{Grid, Site, until};

fn ledger(site: &Site) -> Ledger {
    serde_json::from_str(&site.ok(&["credits", "--json"])).unwrap()
}

#[test]
fn a_bidder_from_another_site_wins_cores_and_pays_no_more_than_its_budget_through_kills() {
    let mut grid = Grid::of(&[2, 0]);
    // Its owner's own tasks would keep any guest out.
    let flood = grid[0].submit(&["--array", "1-100000"], "sleep 0.1");
    grid[0].until_state(&flood, State::Running);
    let user = grid[0].show(&flood).summary.user;
    grid[0].ok(&["credits", "grant", &format!("{user}@b"), "1000"]);
    let bidder = grid[1].submit(&["--budget", "10", "--deadline", "1h"], "sleep 600");
    grid[1].until_state(&bidder, State::Running);
    grid[1].until_explains(&bidder, &["At a it bids"]);

    let mut spent = 0.0;
    for at in [0, 1, 0] {
        until("it is charged", || ledger(&grid[0]).accounts[0].spent > spent);
        spent = ledger(&grid[0]).accounts[0].spent;
        grid[at].kill();
        grid[at].start();
    }
    let Ledger { accounts, entries } = ledger(&grid[0]);
    let charges: Vec<_> =
        entries.iter().filter_map(|entry| Some((entry.job.as_ref()?.to_string(), -entry.credits))).collect();
    assert_eq!(charges, [(bidder, accounts[0].spent)]);
    assert!((spent..10.0).contains(&accounts[0].spent), "{accounts:?}");
}

#[test]
fn what_cannot_work_is_said_at_once() {
    let grid = Grid::of(&[2]);
    let submit = |options: &[&str]| grid[0].run(&[&["submit", "--hold"], options, &["--", "true"]].concat());
    let negative = submit(&["--budget", "-5"]);
    assert!(negative.code == Some(2) && negative.stderr.contains("cannot be negative"), "{negative:?}");
    submit(&["--budget", "5", "--array", "1-100", "--estimate", "1h", "--deadline", "2d"])
        .failed_with("the job needs 2d02h");
    assert!(submit(&["--budget", "5"]).stderr.contains("you have no credits at this site"));
    grid[0].run(&["credits", "grant", "ada@nowhere", "5"]).failed_with("no site named nowhere");
    assert_eq!(grid[0].ok(&["credits", "grant", "ada", "2.5"]), "ada@a has 2.50 credits here\n");
}

#[test]
fn a_site_that_mixes_classes_gives_each_half_of_its_cores() {
    let mut grid = Grid::empty();
    let mut site = grid.prepare(&["--cores", "4"]);
    site.configure("[classes]\ndisk_rate = \"100G\"\n");
    grid.enter(site);
    let (site, gate) = (&grid[0], grid.gate("go"));
    let first = site.submit_running(&["--cores", "4"], &gate.script());
    let jobs = ["disk", "cpu"].map(|class| site.submit(&["--class", class, "--array", "1-9"], "sleep 600"));
    gate.open();
    until("each has two", || jobs.iter().all(|id| site.show(id).summary.counts.running == 2));
    site.until_explains(&jobs[0], &["It is disk-bound, as --class says"]);
    assert_eq!(site.until_state(&first, State::Succeeded).class, Some(JobClass::Cpu));
}
