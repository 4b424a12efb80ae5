//! A store that is torn, damaged or restored, and a disk that fills.

pub mod pruning;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use api::State;
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

use crate::harness::{Grid, Site, is_root, lines, until};

fn store_files(site: &Site) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = ["store.db", "store.db-wal", "store.counter"].map(|name| site.dir.join(name));
    paths.into_iter().filter_map(|path| Some((path.clone(), fs::read(path).ok()?))).collect()
}

fn append_id(ledger: &Path) -> String {
    format!("echo $GRIDLB_JOB_ID >> {}", ledger.display())
}

fn has_notice(site: &Site, words: &str) -> bool {
    site.status().notices.concat().contains(words)
}

/// Job 1 runs and job 2 waits when the state is saved. Both have ended, and job 3 too, when it is put back.
fn after_going_back<Saved>(cores: &[u32], save: impl Fn(&Site) -> Saved, restore: impl Fn(&Site, Saved)) {
    let mut grid = Grid::of(cores);
    let (ledger, gate) = (grid.ledger("ledger"), grid.gate("go"));
    let script = format!("{}; {}", append_id(&ledger), gate.script());
    let ids = [(); 2].map(|()| grid[0].submit(&[], &script));
    grid[0].until_state(&ids[0], State::Running);
    grid[0].kill();
    let saved = save(&grid[0]);
    grid[0].start();
    gate.open();
    grid[0].ok(&["wait", &ids[0], &ids[1]]);
    grid[0].ok(&["wait", &grid[0].submit(&[], &script)]);
    grid[0].kill();
    grid[0].signal_keeper(Signal::TERM);
    restore(&grid[0], saved);
    grid[0].start();

    until("the site has noticed", || has_notice(&grid[0], "went back in time"));
    let fresh = grid[0].submit(&[], &script);
    grid[0].ok(&["wait", &fresh]);
    grid[0].kill();
    grid[0].start();
    assert!(grid[0].show(&ids[1]).summary.reason.unwrap().starts_with("held"));
    until("the first job has ended", || grid[0].show(&ids[0]).summary.state.has_ended());
    assert_ne!(fresh, "a-3");
    assert_eq!(lines(&ledger), ["a-1", "a-2", "a-3", &fresh]);
    grid[0].ok(&["retry", &ids[1]]);
    grid[0].ok(&["wait", &ids[1]]);
    assert_eq!(lines(&ledger)[4..], ["a-2"]);
}

fn put_back(files: BTreeMap<PathBuf, Vec<u8>>) {
    files.into_iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
}

#[test]
fn a_directory_restored_from_a_copy_holds_its_jobs_and_skips_numbers() {
    let copy = |site: &Site| {
        let copy = site.home().join("copy");
        assert!(Command::new("cp").arg("-a").args([&site.dir, &copy]).status().unwrap().success());
        copy
    };
    after_going_back(&[1], copy, |site, copy| {
        fs::remove_dir_all(&site.dir).unwrap();
        fs::rename(copy, &site.dir).unwrap();
    });
}

#[test]
fn a_store_that_has_lost_its_last_commits_holds_its_jobs_and_skips_numbers() {
    after_going_back(&[1], store_files, |site, mut files| {
        files.remove(&site.dir.join("store.counter"));
        put_back(files);
    });
}

/// The copy of a site's commit counter that is outside its directory.
fn mirror(site: &Site) -> Option<PathBuf> {
    let folder = format!("/var/tmp/gridlb-counters-{}", rustix::process::geteuid().as_raw());
    let dir = site.dir.canonicalize().unwrap();
    let is_ours = |path: &PathBuf| {
        fs::read(path).is_ok_and(|bytes| bytes.ends_with(dir.as_os_str().as_encoded_bytes()))
    };
    fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path()).find(is_ours)
}

/// As a snapshot of the whole machine does.
fn put_back_and_forget(site: &Site, files: BTreeMap<PathBuf, Vec<u8>>) {
    put_back(files);
    if let Some(mirror) = mirror(site) {
        fs::remove_file(mirror).unwrap();
    }
}

#[test]
fn a_snapshot_that_only_a_peer_can_tell_from_the_present_holds_its_jobs_and_skips_numbers() {
    after_going_back(&[0, 1], store_files, put_back_and_forget);
}

#[test]
fn a_directory_that_is_rolled_back_in_place_holds_its_jobs_with_no_peer_to_tell() {
    after_going_back(&[1], store_files, |_, files| put_back(files));
}

#[test]
fn a_restored_machine_starts_nothing_while_its_peer_is_slow_to_answer() {
    let mut grid = Grid::of(&[1, 0]);
    let (ledger, gate) = (grid.ledger("ledger"), grid.gate("go"));
    grid[0].submit_running(&[], &gate.script());
    let id = grid[0].submit(&[], &append_id(&ledger));
    grid[0].kill();
    let saved = store_files(&grid[0]);
    grid[0].start();
    gate.open();
    grid[0].ok(&["wait", &id]);
    // The greeting of a new connection tells the peer how far the store has come.
    grid[0].stop();
    grid[0].start();
    grid.settle();
    grid[0].kill();
    put_back_and_forget(&grid[0], saved);
    let counter = grid[0].dir.join("store.counter");
    let mut contents: serde_json::Value = serde_json::from_slice(&fs::read(&counter).unwrap()).unwrap();
    contents["boot"] = uuid::Uuid::new_v4().to_string().into();
    fs::write(counter, contents.to_string()).unwrap();

    grid[1].freeze();
    grid[0].start();
    until("it leads a grid of its own", || grid[0].status().role == api::Role::Master);
    let alone = std::time::Instant::now();
    until("an ordinary restart would have gone on", || alone.elapsed().as_secs() >= 2);
    grid[1].thaw();
    until("the site has noticed", || has_notice(&grid[0], "went back in time"));
    assert!(grid[0].show(&id).summary.reason.unwrap().starts_with("held"));
    assert_eq!(lines(&ledger), [id]);
}

#[test]
fn a_copy_that_is_restored_twice_gives_no_job_number_twice() {
    let mut grid = Grid::of(&[1]);
    grid[0].ok(&["run", "--", "true"]);
    grid[0].stop();
    let (dir, copy) = (grid[0].dir.clone(), grid[0].home().join("copy"));
    let duplicate = |from: &Path, to: &Path| {
        assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success())
    };
    until("the keeper has gone", || grid[0].keeper().is_none());
    duplicate(&dir, &copy);
    let mut numbers = Vec::new();
    for round in 0..3 {
        put_back_and_forget(&grid[0], BTreeMap::new());
        fs::rename(&dir, dir.with_extension(round.to_string())).unwrap();
        duplicate(&copy, &dir);
        grid[0].start();
        numbers.push(grid[0].submit(&["--hold"], "true").parse::<api::JobRef>().unwrap().number);
        grid[0].stop();
        grid[0].signal_keeper(Signal::TERM);
    }
    assert!(numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
}

#[test]
fn a_torn_tail_recovers_with_nothing_lost_or_held() {
    let mut grid = Grid::of(&[1]);
    let (ledger, gate) = (grid.ledger("ledger"), grid.gate("go"));
    let ids = [(); 2].map(|()| grid[0].submit(&[], &format!("{}; {}", append_id(&ledger), gate.script())));
    grid[0].kill();
    let log = grid[0].dir.join("store.db-wal");
    let bytes = fs::read(&log).unwrap();
    // The start of one more frame, as a crash in the middle of a write leaves it.
    fs::write(&log, [&bytes[..], &bytes[32..2_000]].concat()).unwrap();
    grid[0].start();
    gate.open();
    grid[0].ok(&["wait", &ids[0], &ids[1]]);
    assert_eq!(lines(&ledger), ids);
    assert_eq!(grid[0].submit(&[], "true"), "a-3");
}

#[test]
fn a_store_that_cannot_be_used_is_named_and_left_as_it_is() {
    let mut grid = Grid::of(&[1]);
    let ledger = grid.ledger("ledger");
    grid[0].ok(&["run", "--", "sh", "-c", &append_id(&ledger)]);
    grid[0].stop();
    let path = grid[0].dir.join("store.db");
    let good = fs::read(&path).unwrap();
    let overwritten = |at: usize, with: &[u8]| Some([&good[..at], with, &good[at + with.len()..]].concat());
    let cases = [
        (None, "empty or missing"),
        (Some(Vec::new()), "empty or missing"),
        (Some(good[..good.len() / 2].to_vec()), "malformed"),
        (overwritten(0, &[7; 100]), "not a database"),
        (overwritten(4096, &[7; 8192]), "damaged"),
        // SQLite keeps the application's format number here.
        (overwritten(60, &99u32.to_be_bytes()), "a newer gridlb wrote it"),
    ];
    for (bytes, words) in cases {
        bytes.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
        let written =
            || store_files(&grid[0]).into_iter().filter(|(_, bytes)| !bytes.is_empty()).collect::<Vec<_>>();
        let before = written();
        let ran = grid[0].start_in_vain();
        ran.failed_with(words);
        ran.failed_with("store.db");
        assert!(written() == before, "{words}");
    }
    fs::write(&path, good).unwrap();
    grid[0].start();
    assert_eq!(grid[0].submit(&[], "true"), "a-2");
    assert_eq!(lines(&ledger), ["a-1"]);
}

/// One job runs and another waits when the disk fills.
fn through_a_full_disk(grid: &Grid, fill: impl Fn(), free: impl Fn()) {
    let (site, ledger, gate) = (&grid[0], grid.ledger("ledger"), grid.gate("go"));
    let script = format!("{}; {}; seq 1000", append_id(&ledger), gate.script());
    let ids = [(); 2].map(|()| site.submit(&[], &script));
    site.until_state(&ids[0], State::Running);
    fill();
    gate.open();
    until("the site says so", || has_notice(site, "is full"));
    site.run(&["submit", "--", "true"]).failed_with("is full");
    site.ok(&["jobs"]);
    free();
    site.ok(&["wait", &ids[0], &ids[1]]);
    assert_eq!(lines(&ledger), ids);
    assert_eq!(site.ok(&["logs", &ids[0]]).lines().count(), 1000);
    until("the notice has gone", || !has_notice(site, "is full"));
    assert_eq!(site.submit(&[], "true"), "a-3");
}

#[test]
fn past_its_quota_a_site_refuses_submits_and_resumes_when_there_is_room() {
    let mut grid = Grid::empty();
    let mut site = grid.prepare(&["--cores", "1"]);
    site.wrap(r#"trap '' XFSZ; exec $real "$@""#);
    grid.enter(site);
    let limit = |current| {
        prlimit(Pid::from_raw(grid[0].pid()), Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    };
    through_a_full_disk(&grid, || limit(Some(4096)), || limit(None));
}

/// Runs a command in a mount namespace of its own.
pub fn unshare() -> &'static str {
    if is_root() { "unshare -m" } else { "unshare -cm --keep-caps" }
}

/// A site whose state is on a disk of 8 MiB, and a path on that disk.
pub fn on_a_small_disk() -> Option<(Grid, PathBuf)> {
    let unshare = unshare();
    let mut grid = Grid::empty();
    let mut site = grid.prepare(&["--cores", "1"]);
    fs::create_dir(&site.dir).unwrap();
    let mount = format!("mount -t tmpfs -o size=8m,mode=700 none {}", site.dir.display());
    if !Command::new("sh").args(["-c", &format!("{unshare} {mount}")]).output().unwrap().status.success() {
        eprintln!("skipped: this system allows no mount namespace");
        return None;
    }
    // Only the agent has the small disk, so commands reach it through the agent's view of the files.
    let view = site.home().join("view");
    site.wrap(&format!(
        r#"[ $1 = agent ] || exec $real --dir {view} "$@"
           ln -s /proc/$$/root$GRIDLB_DIR {view}
           exec {unshare} sh -c '{mount} && exec "$@"' sh $real "$@""#,
        view = view.display()
    ));
    grid.enter(site);
    Some((grid, view.join("filler")))
}

#[test]
fn on_a_full_disk_a_site_refuses_submits_and_resumes_when_there_is_room() {
    let Some((grid, filler)) = on_a_small_disk() else { return };
    let fill = || assert!(fs::write(&filler, vec![0; 8 << 20]).is_err());
    through_a_full_disk(&grid, fill, || fs::remove_file(&filler).unwrap());
}

/// A start may need room for directories and a script, so the whole queue could fail, one job after another.
#[test]
fn on_a_disk_that_is_nearly_full_waiting_jobs_do_not_start() {
    let Some((grid, filler)) = on_a_small_disk() else { return };
    let (site, gate) = (&grid[0], grid.gate("go"));
    let ids = [(); 2].map(|()| site.submit(&[], &gate.script()));
    site.until_state(&ids[0], State::Running);
    fs::write(&filler, vec![0; 6 << 20]).unwrap();
    gate.open();
    site.until_state(&ids[0], State::Succeeded);
    site.run(&["submit", "--", "true"]).failed_with("is full");
    assert!(has_notice(site, "is full"));
    assert_eq!(site.show(&ids[1]).summary.state, State::Pending);
    fs::remove_file(&filler).unwrap();
    site.until_state(&ids[1], State::Succeeded);
}
