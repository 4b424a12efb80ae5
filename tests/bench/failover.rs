//! How evenly work spreads, how soon a dead master is replaced, and that a live one never is.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use api::{Client, Status};
use rustix::process::Signal;

use crate::harness::{Grid, lines, signal, until};
use crate::row;

pub fn spread() {
    let run = |_| {
        let mut grid = Grid::of(&[4; 5]);
        let ((master, _), ledger) = (grid.settle(), grid.ledger("ledger"));
        let script = format!("echo $GRIDLB_TASK_ID $GRIDLB_SITE >> {}; sleep 1", ledger.display());
        let start = Instant::now();
        let id = grid[4].submit(&["--array", "1-200"], &script);
        until("half have started", || lines(&ledger).len() >= 100);
        grid[master].kill();
        grid.settle();
        grid[master].start();
        grid[4].ok(&["wait", &id]);
        let seconds = start.elapsed().as_secs_f64();
        let ran = lines(&ledger);
        let distinct =
            |column| ran.iter().map(|line| line.split(' ').nth(column)).collect::<BTreeSet<_>>().len();
        assert_eq!((ran.len(), distinct(0), distinct(1)), (200, 200, 5));
        seconds
    };
    row("200 of `sleep 1` on five 4-core sites, master killed and restarted", "s", (0..3).map(run).collect());
}

pub fn failover() {
    let mut grid = Grid::of(&[4; 5]);
    let mut measure = |case, runs, how, both: bool| {
        let run = |run: u64| {
            let (master, backup) = grid.settle();
            let victims: Vec<_> = [master].into_iter().chain(backup.filter(|_| both)).collect();
            // Lets the links settle, and varies where in a heartbeat the blow falls.
            std::thread::sleep(Duration::from_millis(700 + run * 7));
            let elapsed = time_to_recover(&grid, &victims, how, both);
            victims.iter().for_each(|&victim| grid[victim].kill());
            victims.iter().for_each(|&victim| grid[victim].start());
            elapsed.as_secs_f64() * 1e3
        };
        row(case, "ms", (0..runs).map(run).collect());
    };
    measure("SIGKILL of the master, until all follow the backup", 30, Signal::KILL, false);
    measure("SIGTERM of the master, until all follow the backup", 15, Signal::TERM, false);
    measure("SIGKILL of master and backup, until all know a new pair", 10, Signal::KILL, true);
}

/// Asks over the control socket, since starting a command would blur a few milliseconds.
pub fn time_to_recover(grid: &Grid, victims: &[usize], how: Signal, needs_backup: bool) -> Duration {
    let survivors = grid.sites.iter().enumerate().filter(|(at, _)| !victims.contains(at));
    let clients: Vec<_> = survivors.map(|(_, site)| Client::new(&site.dir)).collect();
    let is_alive = |name: &common::SiteName| victims.iter().all(|&victim| grid[victim].name != name.as_str());
    let recovered = |view: &Status| {
        view.master.as_ref().is_some_and(is_alive)
            && (!needs_backup || view.backup.as_ref().is_some_and(is_alive))
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let start = Instant::now();
    victims.iter().for_each(|&victim| signal(grid[victim].pid(), how));
    // One site at a time: asking fifty over and over would take the cores that they need.
    let new_master = |client: &Client| loop {
        let view = runtime.block_on(client.status()).unwrap();
        assert!(start.elapsed() < Duration::from_secs(120), "no recovery: {view:#?}");
        if recovered(&view) {
            break view.master;
        }
        std::thread::sleep(Duration::from_millis(1));
    };
    while clients.iter().map(new_master).collect::<BTreeSet<_>>().len() > 1 {}
    start.elapsed()
}

/// Ten minutes with a busy thread for each core.
pub fn calm() {
    let grid = Grid::of(&[4; 5]);
    let totals = || {
        let views: Vec<_> = grid.sites.iter().map(|site| site.status()).collect();
        let reports: u64 = views.iter().map(|view| view.counters.load_reports_sent).sum();
        (views.iter().map(|view| view.epoch).max().unwrap(), reports)
    };
    until("each site has reported", || {
        grid.sites.iter().all(|site| site.status().counters.load_reports_sent > 0)
    });
    let (before, done) = (totals(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| while !std::hint::black_box(done.load(Ordering::Relaxed)) {});
        }
        std::thread::sleep(Duration::from_secs(600));
        done.store(true, Ordering::Relaxed);
    });
    let after = totals();
    row("Ten minutes with every core saturated", "takeovers", vec![(after.0 - before.0) as f64]);
    row("The same ten minutes", "load reports", vec![(after.1 - before.1) as f64]);
}
