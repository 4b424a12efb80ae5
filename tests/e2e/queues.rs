//! Queues that share a site. Shares over time, and each policy's order, are asserted in `sim/tests/sim/queues.rs`.

use std::fs;

use api::{Queues, State};

use crate::harness::{Grid, Site, UNPRIVILEGED, is_root, lines, until};

const SPLIT: &str = "grace = \"200ms\"\n[queues.physics]\nquota = 70\n[queues.biology]\nquota = \"30%\"\n";

fn site_with(cores: u32, config: &str) -> Grid {
    let mut grid = Grid::empty();
    let mut site = grid.prepare(&["--cores", &cores.to_string(), "--share", grid.shared().to_str().unwrap()]);
    site.configure(config);
    grid.enter(site);
    grid
}

/// Until the job has these many tasks running and suspended.
#[track_caller]
fn until_counts(site: &Site, id: &str, wanted: (u64, u64)) {
    until(&format!("{id} has {wanted:?} running and suspended"), || {
        let counts = site.show(id).summary.counts;
        (counts.running, counts.suspended) == wanted
    });
}

fn is_stopped(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") T "))
}

#[test]
fn idle_quota_is_lent_and_taken_back_by_suspension_through_a_kill_of_the_agent() {
    let mut grid = site_with(10, SPLIT);
    let (pids, done, gate) = (grid.ledger("pids"), grid.gate("done"), grid.gate("go"));
    let script = format!("setsid sleep 600 & echo $! >> {}; {}", pids.display(), done.script());
    let borrower = grid[0].submit(&["--queue", "biology", "--array", "1-10"], &script);
    until("all of the site is lent", || lines(&pids).len() == 10);
    let stopped = || lines(&pids).iter().filter(|pid| is_stopped(pid)).count();

    let owner = grid[0].submit(&["--queue", "physics", "--array", "1-20"], &gate.script());
    until_counts(&grid[0], &owner, (7, 0));
    until("the borrowers' children have stopped too", || stopped() == 7);
    grid[0].kill();
    grid[0].start();
    let site = &grid[0];
    until_counts(site, &borrower, (3, 7));
    site.until_explains(&borrower, &["is suspended at a: its cores have gone back to the queue physics"]);
    site.until_explains(&owner, &["Its queue, physics, has no quota left for it"]);
    let Queues { queues } = serde_json::from_str(&site.ok(&["queues", "--json"])).unwrap();
    let cores = |at: usize| {
        (&*queues[at].name, queues[at].running_cores, queues[at].suspended_cores, queues[at].waiting_cores)
    };
    assert_eq!([cores(0), cores(3)], [("biology", 3, 7, 0), ("physics", 7, 0, 13)]);

    gate.open();
    site.until_state(&owner, State::Succeeded);
    until_counts(site, &borrower, (10, 0));
    until("all go on", || stopped() == 0);
    done.open();
    site.until_state(&borrower, State::Succeeded);
    assert_eq!(lines(&pids).len(), 10);
}

#[test]
fn a_suspended_guest_shows_at_its_origin_and_can_be_cancelled() {
    let mut grid = site_with(1, "grace = \"200ms\"\n[queues.guests]\nlimit = 100\n");
    grid.add(&["--cores", "0"]);
    grid.settle();
    let guest = grid[1].submit_running(&[], "sleep 600");
    grid[0].submit_running(&[], "sleep 600");
    grid[1].until_state(&guest, State::Suspended);
    assert!(grid[1].ok(&["jobs", "--state", "suspended"]).contains(&guest));
    grid[1].ok(&["cancel", &guest]);
    grid[1].until_state(&guest, State::Cancelled);
}

#[test]
fn a_borrower_with_retries_gives_its_memory_back_and_starts_again() {
    let grid = site_with(2, &format!("memory = \"1G\"\n{SPLIT}"));
    let (site, ledger) = (&grid[0], grid.ledger("attempts"));
    let script =
        format!("echo $GRIDLB_ATTEMPT >> {}; [ $GRIDLB_ATTEMPT = 2 ] || sleep 600", ledger.display());
    let borrower = site.submit(&["--queue", "biology", "--memory", "1G", "--retries", "1"], &script);
    until("it has begun", || lines(&ledger).len() == 1);
    site.until_state(&site.submit(&["--queue", "physics", "--memory", "1G"], "true"), State::Succeeded);
    site.until_state(&borrower, State::Succeeded);
    assert_eq!(lines(&ledger), ["1", "2"]);
}

#[test]
fn a_job_goes_to_its_users_queue_and_not_to_anothers() {
    // Only a root agent serves other users.
    if !is_root() {
        return;
    }
    let mut grid = Grid::empty();
    let mut site = grid.prepare_as(None, &["--cores", "1"]);
    site.configure(&format!(
        "[queues.mine]\nmembers = [\"{UNPRIVILEGED}\"]\n[queues.theirs]\nmembers = [\"ada\"]\n"
    ));
    grid.enter(site);
    let submit = |options: &[&str]| {
        grid[0].run_as(UNPRIVILEGED, &[&["submit", "--hold"], options, &["--", "true"]].concat())
    };
    assert_eq!(grid[0].show(submit(&[]).stdout.trim()).summary.queue.as_deref(), Some("mine"));
    submit(&["--queue", "theirs"]).failed_with("is not a member of the queue theirs");
}

#[test]
fn what_cannot_work_is_named() {
    let grid = site_with(4, "[queues.small]\nlimit = 50\npolicy = \"Deadline\"\n");
    let refused = |options: &[&str], words| {
        grid[0].run(&[&["submit"], options, &["--", "true"]].concat()).failed_with(words)
    };
    refused(&["--queue", "large"], "no queue named \"large\"");
    refused(&["--queue", "guests"], "is for other sites' jobs");
    refused(&["--queue", "small", "--cores", "3"], "can use at most 2 of this site's cores");
    refused(&["--deadline", "2020-01-01 12:00"], "has passed");
    refused(&["--deadline", "1h", "--estimate", "2h"], "cannot be met");

    for (config, words) in [
        ("[queues.a]\nquota = 70\n[queues.b]\nquota = 40", "line 1: the queues' quotas add up to 110%"),
        ("[queues.a]\n[queues.b]\nquota = 40\nlimit = 30", "line 2: the queue b has a limit below its quota"),
        ("[queues.Guest]\nlimit = 50", "name it guests"),
        ("[queues.a]\ngrace = \"1s\"", "`grace` is a key of the whole site: move it above the first [table]"),
        ("[queues.a]\npolicy = \"lottery\"", "use fifo, capacity, fair or deadline"),
    ] {
        let mut site = grid.prepare(&[]);
        site.configure(config);
        site.start_in_vain().failed_with(words);
    }
    let mut site = grid.prepare(&[]);
    site.configure("[queues.a]\nspace = 1");
    let ran = site.start_in_vain();
    ran.failed_with("unknown field `space`");
    assert!(!ran.stderr.contains("move it"));
}
