//! Agents, keepers and directories of different releases.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixListener;
use std::path::Path;

use common::Exit;
use gridlb_runner::{Dirs, Error, Event, Events, Keeper, Snapshot};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::site::{EXE, inline, names};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_directory_of_a_newer_release_is_refused_untouched,
    a_newer_keeper_is_left_alone,
    a_keeper_of_the_first_release_is_understood,
];

/// All that it can say: its greeting, and then events. This text must never change.
const FIRST_RELEASE: &str = include_str!("first-release.jsonl");

/// Connects to a keeper that says this, and no more.
fn adopt(runtime: &Runtime, said: &str) -> Result<(Keeper, Snapshot, Events), Error> {
    let state = TempDir::new().unwrap();
    let dirs = Dirs::new(state.path()).unwrap();
    let listener = UnixListener::bind(state.path().join("keeper/socket")).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| listener.accept().unwrap().0.write_all(said.as_bytes()).unwrap());
        runtime.block_on(Keeper::connect(&dirs, Path::new(EXE)))
    })
}

fn a_directory_of_a_newer_release_is_refused_untouched() {
    let state = TempDir::new().unwrap();
    let keeper = state.path().join("keeper");
    Dirs::new(state.path()).unwrap();
    assert_eq!(fs::read_to_string(keeper.join("version")).unwrap(), "2\n");

    fs::remove_dir(keeper.join("spool")).unwrap();
    for (version, complaint) in [("1000\n", "a newer gridlb"), ("two", "does not hold a version")] {
        fs::write(keeper.join("version"), version).unwrap();
        assert!(Dirs::new(state.path()).unwrap_err().to_string().contains(complaint));
        let started = std::process::Command::new(EXE).args(["internal", "keeper"]).arg(state.path()).output();
        assert!(String::from_utf8(started.unwrap().stdout).unwrap().contains(complaint));
        assert_eq!(names(&keeper), ["version"]);
        assert_eq!(fs::read_to_string(keeper.join("version")).unwrap(), version);
    }
}

fn a_newer_keeper_is_left_alone() {
    let refusal = adopt(&Runtime::new().unwrap(), "{\"version\":2,\"snapshot\":\"in a new form\"}\n");
    assert!(matches!(refusal, Err(Error::Newer(2))), "{refusal:?}");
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
    assert!(matches!(&events[..], [Event::Started(..), Event::Ended(run, _), ..] if run == running));
}
