//! What sites measure and learn, and the moves that follow from it.
//!
//! A site waits only so long for a better one's answer, so the choice among several that would do is asserted in
//! `sim/tests/sim/placing.rs`.

use std::fs::File;
use std::process::{Child, Command};
use std::time::Duration;

use api::{Explanation, MoveTimeEstimates, SiteStatus, State};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::harness::{Grid, Relay, Site, Wire, lines, until, until_some};

const SLOW: Wire = Wire { bytes_per_second: 100_000, delay: Duration::from_millis(5) };

fn explain(site: &Site, id: &str) -> Explanation {
    serde_json::from_str(&site.ok(&["explain", id, "--json"])).unwrap()
}

/// Once the job has been given one.
#[track_caller]
fn site_of(site: &Site, id: &str) -> String {
    until_some("the job has a site", || site.show(id).tasks.remove(0).site).to_string()
}

/// A site, as the first sees it.
fn seen(grid: &Grid, at: usize) -> SiteStatus {
    grid[0].status().sites.remove(at)
}

fn input(site: &Site, name: &str, bytes: u64) {
    File::create(site.cwd.join(name)).unwrap().set_len(bytes).unwrap();
}

/// Holds one of the site's own cores, by a job that is expected to take `estimate`.
fn occupy(site: &Site, estimate: &str, script: &str) {
    site.submit_running(&["--site", &site.name, "--estimate", estimate], script);
}

/// One site for each number of cores and speed, once the first knows them all.
fn grid_of(sites: &[(&str, &str)]) -> Grid {
    let mut grid = Grid::empty();
    let shared = grid.shared();
    for (cores, speed) in sites {
        grid.add(&["--cores", cores, "--speed", speed, "--share", shared.to_str().unwrap()]);
    }
    grid.settle();
    until("all speeds are known", || {
        grid[0].status().sites.iter().all(|it| it.cores == 0 || it.speed.is_some())
    });
    grid
}

/// Two sites of one core with a slow link between them. The second is twice as fast.
fn slow_pair(config: &str) -> (Grid, [Relay; 2]) {
    let mut grid = Grid::empty();
    let relays = ["1", "2"].map(|speed| {
        let mut site = grid.prepare(&["--cores", "1", "--speed", speed]);
        site.configure(config);
        grid.enter_behind(SLOW, site)
    });
    grid.settle();
    (grid, relays)
}

#[test]
fn over_a_slow_link_a_short_job_with_a_large_input_stays_and_a_long_one_moves() {
    let (grid, _relays) = slow_pair("");
    let (home, gate) = (&grid[0], grid.gate("go"));
    // It takes over ten minutes on this link, and seconds on the one that a site assumes without a probe.
    input(home, "data", 64 << 20);
    occupy(home, "30s", &gate.script());
    let short = home.submit(&["--name", "short", "--input", "data", "--estimate", "10s"], "true");
    let figures = until_some("the move has been weighed", || explain(home, &short).sites.pop()?.figures);
    assert!(Some(figures.transfer_seconds) > figures.wait_seconds, "{figures:?}");
    assert_eq!((figures.run_here_seconds, figures.run_there_seconds), (Some(10.0), Some(5.0)));
    home.until_explains(&short, &["b would not finish it sooner: wait ", "+ run 10.0s", "+ run 5.0s"]);
    let link = seen(&grid, 1);
    assert!(link.bandwidth_bytes_per_second.is_some() && link.round_trip_seconds.is_some(), "{link:?}");
    assert!(home.ok(&["status"]).contains("B/s"));

    let long = home.submit(&["--name", "long", "--input", "data", "--estimate", "10h"], "true");
    assert_eq!(site_of(home, &long), "b");
    home.until_explains(&long, &["moved to b", "+ run 10h00m", "+ run 5h00m"]);
    gate.open();
    home.ok(&["wait", &short]);
    home.until_explains(&short, &["stayed at a, although b had room. Predicted: wait "]);
}

#[test]
fn with_probes_off_a_link_is_known_only_from_real_transfers() {
    let (grid, _relays) = slow_pair("probe = \"off\"");
    let home = &grid[0];
    input(home, "data", 300 << 10);
    occupy(home, "1h", "sleep 600");
    let id = home.submit(&["--input", "data"], "true");
    home.ok(&["wait", &id]);
    // A probe would have shown that this takes seconds.
    assert!(explain(home, &id).decisions[0].figures.transfer_seconds < 2.0);
    until("the transfer has been measured", || seen(&grid, 1).bandwidth_bytes_per_second.is_some());
}

#[test]
fn what_a_parent_made_counts_towards_the_transfer() {
    let (grid, _relays) = slow_pair("");
    let (home, gate) = (&grid[0], grid.gate("go"));
    let make = format!("{}; truncate -s 64M data", gate.script());
    let parent = home.submit(&["--site", "a", "--results", "made"], &make);
    home.submit(&["--site", "a", "--after", &parent, "--estimate", "30s"], "sleep 600");
    let child = home.submit(&["--name", "child", "--after", &parent, "--input", "made"], "true");
    gate.open();
    until("the child is kept at home", || explain(home, &child).sites.iter().any(|at| at.figures.is_some()));
}

#[test]
fn a_job_goes_to_the_fast_site_when_the_slow_one_would_not_finish_it_sooner() {
    let grid = grid_of(&[("1", "1"), ("1", "0.5"), ("1", "4")]);
    occupy(&grid[0], "1h", "sleep 600");
    let id = grid[0].submit(&["--estimate", "2h"], "true");
    assert_eq!(site_of(&grid[0], &id), "c");
    assert_eq!(seen(&grid, 2).speed, Some(4.0));
    assert!(grid[0].ok(&["status"]).contains(" 4.00 "));
}

#[test]
fn a_batch_that_is_released_at_once_fills_both_sites() {
    let grid = grid_of(&[("0", "1"), ("1", "4"), ("1", "1")]);
    let (home, gate) = (&grid[0], grid.gate("go"));
    let parent = home.submit(&[], &gate.script());
    let batch =
        ["10m", "10h"].map(|length| home.submit(&["--after", &parent, "--estimate", length], "sleep 600"));
    gate.open();
    let mut sites = batch.map(|id| home.until_state(&id, State::Running).tasks[0].site.clone().unwrap());
    sites.sort();
    assert_eq!(sites.map(|site| site.to_string()), ["b", "c"]);
}

#[test]
fn a_site_too_slow_for_the_time_limit_is_passed_over() {
    let grid = grid_of(&[("1", "1"), ("1", "0.25")]);
    occupy(&grid[0], "10h", "sleep 600");
    let id = grid[0].submit(&["--estimate", "1h", "--time", "2h"], "true");
    grid[0].until_explains(&id, &["b would not finish it within its --time", "+ run 4h00m"]);
}

/// A process that computes until it is dropped.
struct Spinner(Child);

impl Drop for Spinner {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn a_machine_busy_with_its_owners_work_is_left_alone() {
    let mut grid = Grid::of(&[1, 1]);
    let mut workstation = grid.prepare(&[]);
    workstation.configure("sample_every = \"250ms\"");
    // What this thread starts inherits its one processor, so the rest of the machine stays free.
    let crowd = || {
        let mut one = CpuSet::new();
        one.set(sched_getcpu());
        sched_setaffinity(None, &one).unwrap();
        grid.enter(workstation);
        [(); 3].map(|()| Spinner(Command::new("sh").args(["-c", "while :; do :; done"]).spawn().unwrap()))
    };
    let _owner = std::thread::scope(|scope| scope.spawn(crowd).join().unwrap());
    grid.settle();
    until("the owner's work has been reported", || seen(&grid, 2).load == 1.0);
    until("the doctor names it", || grid[2].run(&["doctor"]).stdout.contains("other programs keep"));

    let (home, gate) = (&grid[0], grid.gate("go"));
    occupy(home, "1h", "sleep 600");
    occupy(&grid[1], "1h", &gate.script());
    let id = home.submit(&[], "true");
    grid[2].ok(&["run", "--site", "c", "--", "true"]);
    assert_eq!(home.show(&id).tasks[0].attempts, 0);
    gate.open();
    assert_eq!(site_of(home, &id), "b");

    grid[2].submit(&["--site", "c", "--array", "1-2"], "sleep 600");
    let mut since = None;
    until("it goes on counting beside a task that runs and one that waits", || {
        since = (seen(&grid, 2).load == 3.0).then(|| since.unwrap_or_else(std::time::Instant::now));
        since.is_some_and(|since| since.elapsed() > Duration::from_secs(1))
    });
}

#[test]
fn a_site_measures_its_speed_unless_it_is_given_one() {
    let grid = Grid::empty();
    let mut site = grid.prepare(&[]);
    site.measures_speed = true;
    site.start();
    assert!(site.status().sites[0].speed.is_some());
    site.stop();
    site.configure("speed = 2.5\nplanner = \"min-min\"\nprobe = false\naccept_up_to = \"80%\"");
    site.start();
    assert_eq!(site.status().sites[0].speed, Some(2.5));
    site.stop();
    site.measures_speed = false;
    site.start();
    assert_eq!(site.status().sites[0].speed, Some(1.0));
}

/// The order in which three waiting jobs start, after a restart. The last is known to take no time.
fn order_of_starts(config: &str) -> Vec<String> {
    let mut grid = Grid::empty();
    let mut site = grid.prepare(&["--cores", "1"]);
    site.configure(config);
    grid.enter(site);
    let (ledger, gate) = (grid.ledger("ledger"), grid.gate("go"));
    let submit = |site: &Site, (name, estimate)| {
        site.submit(
            &["--name", name, "--estimate", estimate],
            &format!("echo {name} >> {}", ledger.display()),
        )
    };
    grid[0].ok(&["wait", &submit(&grid[0], ("known", "2h"))]);
    grid[0].kill();
    grid[0].start();

    occupy(&grid[0], "1h", &gate.script());
    let ids = [("long", "2h"), ("short", "20m"), ("known", "2h")].map(|job| submit(&grid[0], job));
    gate.open();
    grid[0].ok(&["wait", &ids[0], &ids[1], &ids[2]]);
    lines(&ledger).split_off(1)
}

#[test]
fn learned_run_times_reorder_the_queue_and_survive_a_kill() {
    assert_eq!(order_of_starts(""), ["known", "short", "long"]);
}

#[test]
fn an_owner_can_keep_the_order_of_arrival() {
    assert_eq!(order_of_starts("order = \"arrival\""), ["long", "short", "known"]);
}

#[test]
fn an_estimate_never_kills_a_job_and_an_overrun_makes_the_forecast_a_guess() {
    let grid = Grid::of(&[1]);
    let (site, gate) = (&grid[0], grid.gate("go"));
    let late = site.submit_running(&["--estimate", "10ms"], &gate.script());
    let next = site.submit(&[], "true");
    until("it has overrun a hundredfold", || {
        explain(site, &next).forecast.is_some_and(|it| it.is_guess && it.wait_seconds > Some(1.0))
    });
    site.until_explains(&next, &["Its length is unknown", "At a guess it starts here in"]);
    assert_eq!(explain(site, &next).expected_start, None);
    gate.open();
    site.ok(&["wait", &late]);
}

#[test]
fn explain_gives_an_arrays_figures_once() {
    let grid = grid_of(&[("1", "1"), ("2", "2")]);
    let home = &grid[0];
    occupy(home, "10h", "sleep 600");
    let moved = home.submit(&["--array", "1-30", "--estimate", "1h"], "true");
    home.ok(&["wait", &moved]);
    let Explanation { findings, decisions, .. } = explain(home, &moved);
    assert!(matches!(&findings[..], [it] if it.contains("like 29 more, moved to b")), "{findings:?}");
    let [decision] = &decisions[..] else { panic!("{decisions:?}") };
    assert_eq!((decision.site.as_str(), decision.moved, decision.tasks), ("b", true, 30));
    let MoveTimeEstimates { wait_seconds, run_here_seconds, run_there_seconds, .. } = decision.figures;
    assert_eq!((run_here_seconds, run_there_seconds), (Some(3_600.0), Some(1_800.0)));
    assert!(wait_seconds > Some(35_000.0));

    let waiting = home.submit(&["--site", "a", "--array", "1-3", "--estimate", "2h"], "true");
    let said = explain(home, &waiting);
    let forecast = said.forecast.unwrap();
    let spread = forecast.last_wait_seconds.unwrap() - forecast.wait_seconds.unwrap();
    assert!(!forecast.is_guess && (spread - 2.0 * said.expected_seconds.unwrap()).abs() < 1.0, "{said:?}");
    home.until_explains(&waiting, &["Each task should take", "should start here in", "its last task in"]);
}

#[test]
fn guests_are_taken_only_up_to_the_owners_ceiling_and_the_owners_jobs_past_it() {
    let mut grid = Grid::of(&[0]);
    grid.add(&["--cores", "4", "--accept-up-to", "50"]);
    grid.settle();
    let guests = grid[0].submit(&["--array", "1-4"], "sleep 600");
    until("two guests run", || grid[0].show(&guests).summary.counts.running == 2);
    grid[1].ok(&["run", "--cores", "2", "--", "true"]);
    assert_eq!(grid[1].status().counters.jobs_received, 2);
}

#[test]
fn a_bad_setting_is_named_with_its_line_and_what_would_do() {
    let grid = Grid::empty();
    let site = grid.prepare(&["--config", "site.toml"]);
    for (advice, settings) in [
        ("from 0.01 to 100", &["speed = 0", "speed = nan", "speed = 1e9", "speed = \"fast\""][..]),
        ("from 0 to 100", &["accept_up_to = 101", "accept_up_to = -1", "accept_up_to = 0.8"]),
        ("from 64K to 16M", &["probe = \"1K\"", "probe = \"1G\"", "probe = 1000", "probe = \"maybe\""]),
        ("from 100ms to 10m", &["sample_every = \"1ms\"", "sample_every = \"1d\""]),
        ("add a unit", &["sample_every = 5"]),
        ("use shortest or arrival", &["order = \"random\"", "order = 1"]),
        ("use default, bnpp, min-min", &["planner = \"best\""]),
        ("write one value", &["speed = [1, 2]"]),
    ] {
        for setting in settings {
            std::fs::write(site.cwd.join("site.toml"), format!("cores = 1\n{setting}")).unwrap();
            let ran = site.start_in_vain();
            ran.failed_with("line 2");
            ran.failed_with(advice);
        }
    }
    for (option, advice) in [("--speed=0", "from 0.01 to 100"), ("--accept-up-to=150", "from 0 to 100")] {
        let ran = grid.prepare(&[]).run(&["agent", "--listen", "127.0.0.1:0", option]);
        assert!(ran.code == Some(2) && ran.stderr.contains(advice), "{ran:?}");
    }
    assert!(!site.dir.exists());
}
