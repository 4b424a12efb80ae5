//! The owner comes first: listing, ending, clearing and suspending the tasks of other sites.

use std::fs;
use std::path::Path;

use api::{GuestState, Guests, State};

use crate::harness::{Grid, Site, UNPRIVILEGED, is_root, lines, until, until_some};

/// A job with its own directory, whose files come home.
const AT_B: [&str; 6] = ["--site", "b", "--input", "data", "--results", "out"];

fn guests(site: &Site) -> Guests {
    serde_json::from_str(&site.ok(&["guests", "--json"])).unwrap()
}

fn until_guests(site: &Site, states: &[GuestState]) -> Guests {
    until_some(&format!("the guests are {states:?}"), || {
        Some(guests(site)).filter(|found| found.guests.iter().map(|guest| &guest.state).eq(states))
    })
}

fn with_input(site: &Site) {
    fs::write(site.cwd.join("data"), vec![7; 100_000]).unwrap();
}

fn has_file_named(dir: &Path, name: &str) -> bool {
    let mut entries = dir.read_dir().into_iter().flatten().flatten();
    entries.any(|entry| {
        entry.file_name() == name
            || entry.file_type().unwrap().is_dir() && has_file_named(&entry.path(), name)
    })
}

#[test]
fn the_owner_sees_a_guest_and_ends_it_and_its_origin_says_so_and_gets_its_files() {
    let grid = Grid::of(&[0, 2]);
    let (a, b) = (&grid[0], &grid[1]);
    with_input(a);
    let (gate, ready) = (grid.gate("go"), grid.ledger("ready"));
    let script = format!("echo half > partial; echo >> {}; {}", ready.display(), gate.script());
    let id = a.submit_running(&[&AT_B[..], &["--memory", "64M"]].concat(), &script);
    let own = b.submit_running(&[], &gate.script());
    until("the guest has written its file", || lines(&ready).len() == 1);

    let listed = guests(b);
    let [guest] = &listed.guests[..] else { panic!("{listed:#?}") };
    assert_eq!((guest.id.to_string(), &guest.user), (id.clone(), &a.show(&id).summary.user));
    assert_eq!((guest.state, guest.cores, guest.memory_bytes), (GuestState::Running, 1, Some(64 << 20)));
    assert!(guest.since.is_some() && listed.cached[0].bytes >= 100_000, "{listed:#?}");
    assert!(guest.stored_bytes >= 100_000, "its directory holds a copy of the input: {listed:#?}");
    let table = b.ok(&["guests"]);
    assert!(table.contains(&id) && table.contains("CACHED INPUTS"), "{table}");

    b.run(&["guests", "end", &own]).failed_with("gridlb cancel");
    b.run(&["guests", "end", "1"]).failed_with("whole id");
    b.run(&["guests", "end", "a-99"]).failed_with("not a guest");
    b.run(&["guests", "clear", "--site", "nowhere"]).failed_with("no site named");
    assert_eq!(b.run(&["guests", "end"]).code, Some(2));
    assert_eq!(b.http("POST", "guests/clear", "{}").0, 400);
    assert!(b.run(&["guests", "clear", "--all"]).stderr.contains("unfinished tasks stay"));
    assert_eq!(guests(b).cached, listed.cached);

    assert_eq!(b.ok(&["guests", "end", &id]), "ended 1 task\n");
    let said = "evicted from b, because the site's owner ended it";
    a.run(&["wait", &id]).failed_with(said);
    for command in [&["show", &id][..], &["explain", &id], &["jobs"]] {
        assert!(a.ok(command).contains(said), "{command:?}");
    }
    assert_eq!(a.show(&id).tasks[0].reason_code.as_deref(), Some("evicted-by-owner"));
    assert_eq!(lines(&a.cwd.join("out/partial")), ["half"]);
    assert_eq!(b.show(&own).summary.state, State::Running);

    until_guests(b, &[]);
    assert!(b.ok(&["guests", "clear", "--site", "a"]).contains("of cached inputs"));
    assert_eq!(guests(b).cached, []);
}

#[test]
fn an_owner_who_switches_the_network_off_hears_of_the_guests_that_keep_it() {
    let grid = Grid::of(&[0, 1]);
    let gate = grid.gate("go");
    let id = grid[0].submit_running(&["--site", "b", "--results", "out"], &gate.script());
    grid[1].ok(&["stop"]);
    let restarted = grid[1].run(&["start", "--guest-network", "off"]);
    gate.open();
    let ended = grid[0].run(&["wait", &id]);
    grid[1].ok(&["stop"]);
    assert!(restarted.stderr.contains("gridlb guests end --all"), "{}", restarted.stderr);
    assert_eq!(ended.code, Some(0));
}

#[test]
fn clearing_works_while_the_origin_is_away_and_never_leaves_a_success_without_its_files() {
    let mut grid = Grid::of(&[0, 3]);
    with_input(&grid[0]);
    let (gate, never) = (grid.gate("go"), grid.gate("never"));
    let script = format!(
        "head -c 200000 /dev/zero > made-$GRIDLB_TASK_ID; {}; [ $GRIDLB_TASK_ID != 3 ] || {}",
        gate.script(),
        never.script()
    );
    let id = grid[0].submit(&[&AT_B[..], &["--array", "1-3"]].concat(), &script);
    until_guests(&grid[1], &[GuestState::Running; 3]);
    grid[0].kill();
    gate.open();
    let b = &grid[1];
    let listed = until_guests(b, &[GuestState::Ended, GuestState::Ended, GuestState::Running]);
    assert!(listed.guests[0].stored_bytes >= 200_000, "{listed:#?}");

    assert!(b.ok(&["guests", "clear", &format!("{id}.1")]).contains("files of 1 task"));
    b.ok(&["guests", "end", &format!("{id}.3"), "--clear"]);
    assert_eq!(b.ok(&["guests", "end", &id]), "there was nothing to do\n");
    let listed = guests(b);
    assert_eq!(
        listed.guests.iter().map(|guest| guest.stored_bytes > 0).collect::<Vec<_>>(),
        [false, true, false]
    );
    assert!(listed.cached.is_empty() && !has_file_named(&b.dir, "made-1"), "{listed:#?}");

    grid[1].kill();
    grid[1].start();
    grid[0].start();
    let tasks = grid[0].until_state(&id, State::Failed).tasks;
    let ends: Vec<_> =
        tasks.iter().map(|task| (task.state, task.notes.first().map(|note| &*note.code))).collect();
    let cleared = (State::Failed, Some("cleared-by-owner"));
    assert_eq!(ends, [cleared, (State::Succeeded, None), cleared]);
    let out = grid[0].cwd.join("out");
    assert_eq!(["made-1", "made-2", "made-3"].map(|name| has_file_named(&out, name)), [false, true, false]);
    until_guests(&grid[1], &[]);
}

#[test]
fn files_that_are_cleared_on_their_way_home_do_not_pass_for_a_whole_result() {
    let mut grid = Grid::of(&[0, 1]);
    with_input(&grid[0]);
    let id = grid[0].submit(&AT_B, "head -c 64000000 /dev/urandom | split -a 3 -b 64000");
    until("the files begin to arrive", || has_file_named(&grid[0].cwd, "xaaa"));
    grid[0].freeze();
    grid[1].ok(&["guests", "clear", &id]);
    grid[0].thaw();
    let ended = grid[0].run(&["wait", &id]);
    // On a busy machine, the transfer may have ended before the freeze.
    if ended.code == Some(0) {
        assert_eq!(grid[0].cwd.join("out").read_dir().unwrap().count(), 1_000);
    } else {
        ended.failed_with("its site's owner");
    }
}

#[test]
fn draining_at_once_ends_every_guest_and_only_those_with_retries_run_again_without_using_one() {
    let grid = Grid::of(&[0, 3]);
    let (a, b) = (&grid[0], &grid[1]);
    let (gate, starts) = (grid.gate("go"), grid.ledger("starts"));
    let submit = |options: &[&str], script: &str| {
        a.submit_running(&[&["--site", "b", "--results"], options].concat(), script)
    };
    let script = format!("echo >> {}; {}; [ $GRIDLB_ATTEMPT = 4 ]", starts.display(), gate.script());
    let (once, again) = (submit(&["once"], &gate.script()), submit(&["again", "--retries", "1"], &script));
    let own = b.submit_running(&[], &gate.script());
    b.run(&["site", "drain", "a", "--now"]).failed_with("not an admin");

    // The site's own owner drains it first, and then an admin does from another site.
    for (round, at) in [(1, b), (2, a)] {
        until("the task has started", || lines(&starts).len() == round);
        at.ok(&["site", "drain", "b", "--now"]);
        let waiting = a.until_state(&again, State::Pending);
        assert_eq!(waiting.tasks[0].notes[0].code, "evicted-earlier");
        at.ok(&["site", "resume", "b"]);
    }
    assert_eq!(a.until_state(&once, State::Failed).tasks[0].reason_code.as_deref(), Some("evicted-by-drain"));
    gate.open();
    // The third attempt fails by itself, and the one retry is still there for that.
    assert_eq!(a.until_state(&again, State::Succeeded).tasks[0].attempts, 4);
    b.ok(&["wait", &own]);
}

#[test]
fn a_local_job_gets_a_guests_core_and_the_guest_goes_on_afterwards() {
    let grid = Grid::of(&[0, 2]);
    let (a, b) = (&grid[0], &grid[1]);
    let (guest_gate, own_gate) = (grid.gate("guest"), grid.gate("own"));
    let id = a.submit(&["--site", "b", "--results", "out", "--array", "1-2"], &guest_gate.script());
    until_guests(b, &[GuestState::Running; 2]);
    let own = b.submit_running(&[], &own_gate.script());
    let suspended: Vec<_> =
        guests(b).guests.into_iter().filter(|it| it.state == GuestState::Suspended).collect();
    let [suspended] = &suspended[..] else { panic!("{suspended:#?}") };
    let task = suspended.id.to_string();
    a.until_explains(&task, &["suspended at b", "the jobs of the site where it runs"]);

    // The other guest ends, and the suspended one goes on with its core.
    guest_gate.open();
    a.ok(&["wait", &id]);
    own_gate.open();
    b.ok(&["wait", &own]);
    assert!(a.show(&id).tasks.iter().all(|task| task.attempts == 1));
}

#[test]
fn explain_names_the_guest_that_holds_what_a_local_job_needs() {
    let mut grid = Grid::of(&[0]);
    let shared = grid.shared();
    grid.add(&["--cores", "1", "--memory", "1G", "--share", shared.to_str().unwrap()]);
    grid.settle();
    let id = grid[0]
        .submit_running(&["--site", "b", "--results", "out", "--memory", "800M"], &grid.gate("go").script());
    let command = format!("`gridlb guests end {id}`");
    let needs_memory = grid[1].submit(&["--memory", "800M"], "true");
    grid[1].until_explains(&needs_memory, &["a suspension would not free", &command]);

    grid[1].stop();
    grid[1].options.extend(["--suspend-guests".into(), "off".into()]);
    grid[1].start();
    grid[1].ok(&["cancel", &needs_memory]);
    let needs_a_core = grid[1].submit(&[], "true");
    grid[1].until_explains(&needs_a_core, &["holds 1 core here, and this site suspends no guests", &command]);
    grid[1].ok(&["guests", "end", "--all"]);
    grid[1].ok(&["wait", &needs_a_core]);
}

#[test]
fn under_a_root_agent_only_root_may_list_or_end_guests() {
    if !is_root() {
        return;
    }
    let mut grid = Grid::empty();
    grid.add_as(None, &["--cores", "1"]);
    for command in [
        &["guests"][..],
        &["guests", "end", "--all"],
        &["guests", "clear", "--all"],
        &["site", "drain", "a", "--now"],
    ] {
        grid[0].run_as(UNPRIVILEGED, command).failed_with("use sudo");
    }
}

#[test]
fn the_settings_for_guests_are_checked_and_kept() {
    let grid = Grid::empty();
    for (option, value, advice) in [
        ("--guest-network", "maybe", "on or off"),
        ("--guest-port", "0", "1 to 65535"),
        ("--guest-disk", "0", "1 to 100"),
    ] {
        assert!(grid.prepare(&[option, value]).start_in_vain().stderr.contains(advice), "{option}");
    }
    let mut site = grid.prepare(&[]);
    site.configure("guest_network = false\nguest_ports = [5432, 70000]\n");
    site.start_in_vain().failed_with("not a port");

    let mut site = grid.prepare(&["--guest-port", "80", "--guest-port", "81", "--guest-disk", "20%"]);
    site.start();
    site.stop();
    site.options = vec!["--unset".into(), "guest-port=80".into()];
    site.start();
    assert!(site.log().contains("--speed=1 --guest-port=81 --guest-disk=20%"));
}
