//! At most one start, whichever of agent, keeper, machine and disk fails.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;

use common::{Exit, RunId};
use gridlb_runner::{KeeperEvent, KeeperSnapshot, Launch};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, getsid, kill_process, prlimit};

use crate::test_site::{TestSite, inline, is_alive, is_root, names, pid, script, until};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_new_agent_adopts_a_running_job,
    a_known_run_never_starts_again,
    a_snapshot_follows_all_that_the_old_agent_sent,
    an_idle_keeper_exits_and_leaves_nothing,
    an_agent_can_connect_just_as_the_keeper_exits,
    a_killed_keepers_jobs_are_killed_and_lost,
    a_terminated_keeper_stops_its_jobs,
    the_lineage_changes_unless_the_journal_is_surely_complete,
    a_launch_waits_while_the_journal_cannot_be_written,
    queued_launches_start_in_turn_or_are_given_back,
    a_long_state_path_works,
    a_launch_that_the_keeper_cannot_read_ends,
    a_launch_with_a_field_that_the_keeper_does_not_know_is_refused,
    a_launch_waits_at_whichever_step_descriptors_run_out,
    a_launch_waits_for_processes_and_can_be_withdrawn,
];

fn ended(snapshot: &KeeperSnapshot, run: RunId) -> &common::Outcome {
    &snapshot.ended.iter().find(|(other, _)| *other == run).expect("not ended").1
}

/// Appends a line to the file `starts`.
fn counted(site: &TestSite) -> (Launch, impl Fn() -> usize + use<>) {
    let path = site.root().join("starts");
    (script(&format!("echo >>{}", path.display())), move || fs::read(&path).map_or(0, |bytes| bytes.len()))
}

fn a_new_agent_adopts_a_running_job() {
    let mut site = TestSite::new();
    let keeper = site.keeper_pid();
    assert_eq!(getsid(Some(keeper)), Ok(keeper));
    let run = site.start(&script("echo $$; exec sleep 999"));
    let job = site.first_line(run);
    site.disconnect();
    for signal in [Signal::HUP, Signal::INT] {
        kill_process(keeper, signal).unwrap();
    }
    assert_eq!(site.connect().running[0].0, run);
    site.keeper().forget(run);
    site.keeper().cancel(run);
    assert_eq!(site.outcome(run).exit, Exit::Cancelled);
    assert!(!is_alive(&job[0]));
}

fn a_known_run_never_starts_again() {
    let mut site = TestSite::new();
    let (job, starts) = counted(&site);
    site.start(&job);
    let outcome = site.run(&job);
    site.disconnect();
    site.await_keepers_exit();
    assert_eq!(ended(&site.connect(), job.run), &outcome);
    site.start(&job);
    assert!(site.connect().running.is_empty());
    assert_eq!(starts(), 1);
}

fn a_snapshot_follows_all_that_the_old_agent_sent() {
    let mut site = TestSite::new();
    let (_, starts) = counted(&site);
    let mut known = 0;
    for _ in 0..10 {
        let old_agent = site.keeper().clone();
        for _ in 0..10 {
            old_agent.start(counted(&site).0);
        }
        let snapshot = site.connect();
        old_agent.start(counted(&site).0);
        known = snapshot.running.len() + snapshot.ended.len();
    }
    until("all have ended", || site.connect().running.is_empty());
    assert_eq!(starts(), known);
}

fn an_idle_keeper_exits_and_leaves_nothing() {
    let mut site = TestSite::new();
    let job = script("touch made; echo $HOME");
    let home = site.stdout(&job);
    site.keeper().forget(job.run);
    site.disconnect();
    site.await_keepers_exit();
    assert_eq!(names(&site.state.join("keeper")), ["journal", "lock", "spool", "version"]);
    assert!(names(&site.state.join("keeper/spool")).is_empty());
    assert!(!std::path::Path::new(&home).ancestors().nth(2).unwrap().exists());
}

fn an_agent_can_connect_just_as_the_keeper_exits() {
    let mut site = TestSite::new();
    let journal_id = site.connect().journal_id;
    for _ in 0..20 {
        site.disconnect();
        assert_eq!(site.connect().journal_id, journal_id);
    }
}

fn a_killed_keepers_jobs_are_killed_and_lost() {
    let mut site = TestSite::new();
    let (journal_id, keeper) = (site.connect().journal_id, site.keeper_pid());
    let whole = site.start(&script("setsid env -i sleep 999 & echo $$ $!; exec env -i sleep 999"));
    let headless = site.start(&script("setsid sleep 999 & echo $$ $!; exec sleep 999"));
    let pids = [whole, headless].map(|run| site.first_line(run));
    // Both have started, so their ids are in the journal.
    for _ in 0..2 {
        drop(site.event());
    }
    site.signal_keeper(keeper, Signal::KILL);
    kill_process(pid(&pids[1][0]), Signal::KILL).unwrap();
    until("the main process is gone", || !is_alive(&pids[1][0]));

    let snapshot = site.connect();
    assert_eq!(snapshot.journal_id, journal_id);
    assert!(!pids.iter().flatten().any(|pid| is_alive(pid)));
    assert!(matches!(ended(&snapshot, whole).exit, Exit::Lost(_)));
    assert_eq!(ended(&snapshot, whole).output, inline(&(pids[0].join(" ") + "\n"), ""));
}

fn a_terminated_keeper_stops_its_jobs() {
    let mut site = TestSite::new();
    let keeper = site.keeper_pid();
    let run = site.start(&script("echo $$; exec sleep 999"));
    let job = site.first_line(run);
    site.signal_keeper(keeper, Signal::TERM);
    assert!(!is_alive(&job[0]));
    assert!(matches!(ended(&site.connect(), run).exit, Exit::Lost(_)));
}

fn the_lineage_changes_unless_the_journal_is_surely_complete() {
    let mut site = TestSite::new();
    let job = script("echo kept");
    let outcome = site.run(&job);
    let journal = site.state.join("keeper/journal");
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let reboot = |text: String| text.replace(boot.trim(), &uuid::Uuid::nil().to_string());
    let mut survives = |signal, damage: &dyn Fn(String) -> String| {
        let (journal_id, keeper) = (site.connect().journal_id, site.keeper_pid());
        site.signal_keeper(keeper, signal);
        fs::write(&journal, damage(fs::read_to_string(&journal).unwrap())).unwrap();
        let snapshot = site.connect();
        assert_eq!(ended(&snapshot, job.run), &outcome);
        snapshot.journal_id == journal_id
    };
    assert!(survives(Signal::KILL, &|text| text));
    assert!(survives(Signal::TERM, &reboot));
    assert!(!survives(Signal::KILL, &reboot));
    assert!(!survives(Signal::KILL, &|text| text + "{\"Inte"));
    assert!(!survives(Signal::TERM, &|text| text.replacen('\n', "\n\0\0\0\n", 1)));
}

fn a_launch_waits_while_the_journal_cannot_be_written() {
    let mut site = TestSite::new();
    let keeper = site.keeper_pid();
    let allow =
        |bytes| prlimit(Some(keeper), Resource::Fsize, Rlimit { current: bytes, maximum: None }).unwrap();
    let [(abandoned, starts), (cancelled, _), (patient, _)] = [(); 3].map(|()| counted(&site));
    allow(Some(0));
    site.start(&abandoned);
    site.start(&cancelled);
    site.keeper().cancel(cancelled.run);
    assert_eq!(site.outcome(cancelled.run).exit, Exit::Cancelled);
    assert!(site.connect().running.is_empty());
    site.start(&patient);
    assert_eq!(starts(), 0);
    allow(None);
    assert_eq!(site.outcome(patient.run).exit, Exit::Code(0));
    assert_eq!(starts(), 1);
}

fn queued_launches_start_in_turn_or_are_given_back() {
    let mut site = TestSite::new();
    let (_, starts) = counted(&site);
    let queued = |launch, patience| Launch { room: Some(common::Resources::cores(1)), patience, ..launch };
    let blocker = site.start(&queued(script("exec sleep 999"), None));
    let [dropped, cancelled] = [(); 2].map(|()| site.start(&queued(counted(&site).0, None)));
    site.keeper().cancel(cancelled);
    assert_eq!(site.outcome(cancelled), common::Outcome::bare(Exit::Cancelled));
    let impatient = queued(counted(&site).0, Some(std::time::Duration::from_millis(10)));
    assert_eq!(site.run(&impatient).exit, Exit::Returned);
    assert!(site.connect().running.iter().all(|&(run, _)| run != dropped));

    let last = site.start(&queued(counted(&site).0, None));
    site.keeper().cancel(blocker);
    assert_eq!(site.outcome(last).exit, Exit::Code(0));
    assert_eq!(starts(), 1);
}

fn a_long_state_path_works() {
    assert_eq!(TestSite::at(&"deep/".repeat(40)).stdout(&script("echo hello")), "hello\n");
}

fn a_launch_that_the_keeper_cannot_read_ends() {
    let mut site = TestSite::new();
    let run = script("").run;
    let mut newer_agent = UnixStream::connect(site.state.join("keeper/socket")).unwrap();
    let start = serde_json::json!({ "Start": { "run": run, "spec": "of a later version" } });
    writeln!(newer_agent, "{{\"Unheard\":1}}\n{start}").unwrap();
    assert!(matches!(ended(&site.connect(), run).exit, Exit::NotStarted(_)));
}

fn a_launch_with_a_field_that_the_keeper_does_not_know_is_refused() {
    let mut site = TestSite::new();
    let (job, starts) = counted(&site);
    let mut start = serde_json::json!({ "Start": job });
    start["Start"]["spec"]["flavour"] = "of a later version".into();
    let mut newer_agent = UnixStream::connect(site.state.join("keeper/socket")).unwrap();
    writeln!(newer_agent, "{start}").unwrap();
    let snapshot = site.connect();
    let exit = &ended(&snapshot, job.run).exit;
    assert!(
        matches!(exit, Exit::NotStarted(cause) if cause.to_string().contains("spec.flavour")),
        "{exit:?}"
    );
    assert_eq!(starts(), 0);
}

fn a_launch_waits_at_whichever_step_descriptors_run_out() {
    let mut site = TestSite::new();
    let keeper = site.keeper_pid();
    let usual = getrlimit(Resource::Nofile);
    let allow = |current| prlimit(Some(keeper), Resource::Nofile, Rlimit { current, ..usual }).unwrap();
    let (job, starts) = counted(&site);
    let mut refusals = 0;
    // Each try has one descriptor more, until a start succeeds.
    for limit in 8.. {
        allow(Some(limit));
        let run = site.start(&Launch { run: script("").run, ..job.clone() });
        match site.event().unwrap() {
            KeeperEvent::Short(_, cause) => {
                assert!(cause.to_string().contains("Too many open files"), "{cause}")
            }
            KeeperEvent::Ended(_, outcome) if outcome.started.is_none() => {
                panic!("with {limit}: {outcome:?}")
            }
            _ => break,
        }
        site.keeper().withdraw(run);
        assert_eq!(site.outcome(run).exit, Exit::Returned);
        refusals += 1;
    }
    allow(usual.maximum);
    until("the job has run", || starts() == 1);
    assert!(refusals > 1);
}

fn a_launch_waits_for_processes_and_can_be_withdrawn() {
    // The limit does not bind root.
    if is_root() {
        return;
    }
    let mut site = TestSite::new();
    let (keeper, usual) = (site.keeper_pid(), getrlimit(Resource::Nproc));
    prlimit(Some(keeper), Resource::Nproc, Rlimit { current: Some(0), ..usual }).unwrap();
    let [(withdrawn, starts), (patient, _)] = [(); 2].map(|()| counted(&site));
    for job in [&withdrawn, &patient] {
        site.start(job);
        while !matches!(site.event(), Some(KeeperEvent::Short(run, _)) if run == job.run) {}
    }
    site.keeper().withdraw(withdrawn.run);
    assert_eq!(site.outcome(withdrawn.run).exit, Exit::Returned);
    prlimit(Some(keeper), Resource::Nproc, usual).unwrap();
    assert_eq!(site.outcome(patient.run).exit, Exit::Code(0));
    assert_eq!(starts(), 1);
}
