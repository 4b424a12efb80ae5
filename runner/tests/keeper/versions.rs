//! Agents, keepers and directories of different releases.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use common::{Channel, Exit, Resources};
use gridlb_runner::{
    KeeperClient, KeeperDirs, KeeperError, KeeperEvent, KeeperEvents, KeeperSnapshot, Launch,
};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::test_site::{EXE, TestSite, inline, is_alive, names, script, until};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_directory_of_a_newer_release_is_refused_untouched,
    a_newer_keeper_is_left_alone,
    a_keeper_of_the_first_release_is_understood,
    keepers_of_three_binaries_each_keep_their_own_runs,
    a_launch_that_can_be_given_back_keeps_off_an_older_keepers_cores,
];

/// All that it can say: its greeting, and then events. This text must never change.
const FIRST_RELEASE: &str = include_str!("first-release.jsonl");

/// Connects to a keeper that says this, and no more.
fn adopt(runtime: &Runtime, said: &str) -> Result<(KeeperClient, KeeperSnapshot, KeeperEvents), KeeperError> {
    let state = TempDir::new().unwrap();
    let dirs = KeeperDirs::new(state.path()).unwrap();
    let listener = UnixListener::bind(state.path().join("keeper/socket")).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| listener.accept().unwrap().0.write_all(said.as_bytes()).unwrap());
        runtime.block_on(KeeperClient::connect(&dirs, Path::new(EXE)))
    })
}

fn a_directory_of_a_newer_release_is_refused_untouched() {
    let state = TempDir::new().unwrap();
    let keeper = state.path().join("keeper");
    KeeperDirs::new(state.path()).unwrap();
    assert_eq!(fs::read_to_string(keeper.join("version")).unwrap(), "2\n");

    fs::remove_dir(keeper.join("spool")).unwrap();
    for (version, complaint) in [("1000\n", "a newer gridlb"), ("two", "does not hold a version")] {
        fs::write(keeper.join("version"), version).unwrap();
        assert!(KeeperDirs::new(state.path()).unwrap_err().to_string().contains(complaint));
        let started = std::process::Command::new(EXE).args(["internal", "keeper"]).arg(state.path()).output();
        assert!(String::from_utf8(started.unwrap().stdout).unwrap().contains(complaint));
        assert_eq!(names(&keeper), ["version"]);
        assert_eq!(fs::read_to_string(keeper.join("version")).unwrap(), version);
    }
}

fn a_newer_keeper_is_left_alone() {
    let refusal = adopt(&Runtime::new().unwrap(), "{\"version\":1000,\"snapshot\":\"in a new form\"}\n");
    assert!(matches!(refusal, Err(KeeperError::Newer(1000))), "{refusal:?}");
}

fn a_keeper_of_the_first_release_is_understood() {
    let runtime = Runtime::new().unwrap();
    let (_keeper, snapshot, mut events) = adopt(&runtime, FIRST_RELEASE).unwrap();
    let ([(running, _)], [(_, outcome)]) = (&snapshot.running[..], &snapshot.ended[..]) else {
        panic!("{snapshot:?}")
    };
    assert_eq!((&outcome.exit, &outcome.output), (&Exit::Code(3), &inline("out\n", "")));
    let events: Vec<_> = std::iter::from_fn(|| runtime.block_on(events.next())).collect();
    assert_eq!(events.len(), FIRST_RELEASE.lines().count() - 1);
    assert!(
        matches!(&events[..], [KeeperEvent::Started(..), KeeperEvent::Ended(run, _), ..] if run == running)
    );
}

/// Connects as an agent of another binary.
fn upgrade(site: &mut TestSite, name: &str) -> KeeperSnapshot {
    site.exe = site.root().join(name);
    fs::copy(EXE, &site.exe).unwrap();
    site.connect()
}

fn keepers_of_three_binaries_each_keep_their_own_runs() {
    let mut site = TestSite::new();
    let (mut jobs, mut journal_ids) = (Vec::new(), vec![site.connect().journal_id]);
    for name in ["second", "third"] {
        let run = site.start(&script("echo $PPID $$; exec sleep 999"));
        jobs.push((run, site.first_line(run)));
        let snapshot = upgrade(&mut site, name);
        assert_eq!((&snapshot.older, snapshot.running.len()), (&journal_ids, jobs.len()));
        journal_ids.push(snapshot.journal_id);
    }
    assert_ne!(jobs[0].1[0], jobs[1].1[0]);
    assert_eq!(fs::read_link(format!("/proc/{}/exe", site.keeper_pid())).unwrap(), site.exe);

    for (run, words) in jobs {
        // So does an agent that has met no keeper yet find it.
        assert!(KeeperDirs::new(&site.state).unwrap().output(run, Channel::Stdout).exists());
        site.keeper().suspend(run, true);
        let stat = format!("/proc/{}/stat", words[1]);
        until("the job is suspended", || fs::read_to_string(&stat).unwrap().contains(") T "));
        site.keeper().cancel(run);
        assert_eq!(site.outcome(run).exit, Exit::Cancelled);
        site.keeper().forget(run);
        until("its keeper leaves", || !is_alive(&words[0]));
    }
    assert_eq!(site.stdout(&script("echo still")), "still\n");

    // Their directories are used again, and still vouch for what never started there.
    site.disconnect();
    site.await_keepers_exit();
    let snapshot = upgrade(&mut site, "fourth");
    assert_eq!([vec![snapshot.journal_id], snapshot.older].concat(), journal_ids);
}

fn a_launch_that_can_be_given_back_keeps_off_an_older_keepers_cores() {
    let (room, patience) = (Some(Resources::cores(0)), Some(Duration::from_millis(10)));
    assert_eq!(TestSite::new().run(&Launch { room, patience, ..script("") }).exit, Exit::Returned);
}
