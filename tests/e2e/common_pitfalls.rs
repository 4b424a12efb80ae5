//! Faults that other schedulers' users have met. Those of the disk are in `storage`.

use std::fs;
use std::process::Command;

use api::State;
use rustix::process::Signal;

use crate::harness::{Grid, has_processes, install, lines, request, until};
use crate::jobs::at_home_and_abroad;

#[test]
fn cancel_sends_term_and_leaves_no_process_behind() {
    at_home_and_abroad(|grid, _| {
        let ledger = grid.ledger("tags");
        let script = format!(
            "trap 'echo goodbye; exit' TERM; exec 3>> {}; sleep 999 & echo $GRIDLB_RUN_TAG >&3; setsid sleep 999 & echo $GRIDLB_RUN_TAG >&3
             (setsid sleep 999 & echo $GRIDLB_RUN_TAG >&3); echo $GRIDLB_RUN_TAG >&3; wait",
            ledger.display()
        );
        let id = grid[0].submit(&[], &script);
        until("all have started", || lines(&ledger).len() == 4);
        grid[0].ok(&["cancel", &id]);
        grid[0].until_state(&id, State::Cancelled);
        assert!(!lines(&ledger).iter().any(|tag| has_processes(tag)));
        assert_eq!(grid[0].ok(&["logs", &id]), "goodbye\n");
    });
}

#[test]
fn a_job_can_be_cancelled_after_its_agents_restart() {
    at_home_and_abroad(|grid, host| {
        let ledger = grid.ledger("tag");
        let id =
            grid[0].submit(&[], &format!("echo $GRIDLB_RUN_TAG >> {}; exec sleep 999", ledger.display()));
        until("it runs", || lines(&ledger).len() == 1);
        grid[host].stop();
        grid[host].start();
        grid[0].ok(&["cancel", &id]);
        grid[0].until_state(&id, State::Cancelled);
        assert!(!has_processes(&lines(&ledger).concat()));
    });
}

#[test]
fn a_submit_that_is_repeated_makes_one_job_even_across_a_crash() {
    let mut grid = Grid::of(&[1]);
    let ledger = grid.ledger("ledger");
    let job = serde_json::json!({
        "uuid": uuid::Uuid::new_v4(),
        "command": ["/bin/sh", "-c", format!("echo ran >> {}", ledger.display())],
        "submit_dir": grid[0].cwd,
    })
    .to_string();
    let first = (200, r#"{"id":"a-1","notices":[]}"#.to_owned());
    std::io::Write::write_all(&mut grid[0].connect(), request("POST", "jobs", &job).as_bytes()).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(grid[0].http("POST", "jobs", &job), first));
        }
    });
    grid[0].ok(&["wait", "1"]);
    grid[0].kill();
    grid[0].start();
    assert_eq!(grid[0].http("POST", "jobs", &job), first);
    assert_eq!(grid[0].submit(&[], "true"), "a-2");
    assert_eq!(lines(&ledger), ["ran"]);
}

#[test]
fn balancing_goes_on_while_the_role_passes_from_one_site_to_another_and_back() {
    let mut grid = Grid::of(&[1, 1]);
    let (first, _) = grid.settle();
    let (ledger, gate) = (grid.ledger("ledger"), grid.gate("$GRIDLB_TASK_ID"));
    let id = grid[0].submit(
        &["--array", "1-6"],
        &format!("echo $GRIDLB_TASK_ID >> {}; {}", ledger.display(), gate.script()),
    );
    let release_a_pair = |grid: &Grid, started| {
        until("both sites are busy", || lines(&ledger).len() == started);
        lines(&ledger).iter().for_each(|index| grid.gate(index).open());
    };
    for (master, started) in [(first, 2), (1 - first, 4)] {
        until("both sites are busy", || lines(&ledger).len() == started);
        grid[master].kill();
        assert_eq!(grid.settle().0, 1 - master);
        grid[master].start();
        grid.settle();
        release_a_pair(&grid, started);
    }
    release_a_pair(&grid, 6);
    grid[0].ok(&["wait", &id]);
    let mut ran = lines(&ledger);
    ran.sort();
    assert_eq!(ran, ["1", "2", "3", "4", "5", "6"]);
}

/// Shifts the wall clock by as many seconds as the file `SHIFT` holds.
const CLOCK_SHIM: &str = r#"
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    char seconds[32] = {0};
    int file = clock == CLOCK_REALTIME ? open(getenv("SHIFT"), O_RDONLY | O_CLOEXEC) : -1;
    if (file >= 0 && read(file, seconds, 31) > 0) now->tv_sec += atol(seconds);
    if (file >= 0) close(file);
    return result;
}"#;

#[test]
#[cfg_attr(target_feature = "crt-static", ignore = "a static program takes no shim")]
fn a_wall_clock_that_jumps_drops_no_site_and_stalls_no_job() {
    let mut grid = Grid::empty();
    let [source, shim, shift] = ["shim.c", "shim.so", "shift"].map(|name| grid.root().join(name));
    fs::write(&source, CLOCK_SHIM).unwrap();
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([&shim, &source])
            .status()
            .unwrap()
            .success()
    );
    let mut site = grid.prepare(&["--cores", "2"]);
    site.agent_env = vec![
        ("LD_PRELOAD".into(), shim.display().to_string()),
        ("SHIFT".into(), shift.display().to_string()),
    ];
    grid.enter(site);
    grid.add(&["--cores", "2"]);

    let mut times = Vec::new();
    for seconds in [2 * 366 * 86_400, -120] {
        let long = grid[0].submit(&["--site", "b", "--retries", "1"], "sleep 600");
        grid[0].until_state(&long, State::Running);
        fs::write(&shift, seconds.to_string()).unwrap();
        for restart in [false, true] {
            if restart {
                grid[0].kill();
                grid[0].start();
            }
            grid.settle();
            for (from, to) in [(0, "a"), (0, "b"), (1, "a")] {
                grid[from].ok(&["run", "--site", to, "--", "true"]);
            }
        }
        assert_eq!(grid[0].until_state(&long, State::Running).tasks[0].attempts, 1);
        grid[0].ok(&["cancel", &long]);
        times.push(grid[0].until_state(&long, State::Cancelled).summary.ended.unwrap().as_second());
    }
    assert!(times[0] - times[1] > 700 * 86_400, "the clock did jump");
    assert!(!grid[0].status().notices.concat().contains("back in time"));
}

#[test]
fn endless_output_is_capped() {
    at_home_and_abroad(|grid, host| {
        grid[host].stop();
        grid[host].configure("output_limit = \"100 KB\"");
        grid[host].start();
        let id = grid[0].submit(&[], "yes");
        grid[0].until_state(&id, State::Running);
        until("the output is cut", || grid[0].run(&["logs", &id]).stdout.len() == 102_400);
        grid[0].ok(&["run", "--", "true"]);
        grid[0].ok(&["cancel", &id]);
        grid[0].until_state(&id, State::Cancelled);
        assert!(grid[0].ok(&["logs", &id]) == "y\n".repeat(51_200));
    });
}

#[test]
fn random_bytes_come_back_exactly() {
    at_home_and_abroad(|grid, _| {
        let source = grid.shared().join("bytes");
        for (id, length) in [("1", 1_000), ("2", 1_000_000)] {
            let bytes: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(length).collect();
            fs::write(&source, &bytes).unwrap();
            let output = |args: &[&str]| grid[0].command(args).output().unwrap();
            let ran = output(&["run", "--", "sh", "-c", "cat $0; cat $0 >&2", source.to_str().unwrap()]);
            assert!(ran.stdout == bytes && ran.stderr.ends_with(&bytes));
            assert!(
                output(&["logs", id]).stdout == bytes && output(&["logs", "--stderr", id]).stdout == bytes
            );
        }
    });
}

#[test]
fn a_secret_in_the_agents_environment_reaches_neither_a_job_nor_its_keeper() {
    at_home_and_abroad(|grid, host| {
        grid[host].stop();
        grid[host].signal_keeper(Signal::TERM);
        grid[host].agent_env.push(("PASSWORD".into(), "swordfish".into()));
        grid[host].start();
        let shared = grid.shared();
        for place in [&["run"][..], &["run", "--workdir", shared.to_str().unwrap()]] {
            let seen =
                grid[0].ok(&[place, &["--", "sh", "-c", "env; cat /proc/$PPID/environ; true"]].concat());
            assert!(seen.contains("GRIDLB_SITE") && !seen.contains("swordfish"), "{seen}");
        }
    });
}

#[test]
fn arguments_arrive_exactly() {
    at_home_and_abroad(|grid, _| {
        let words = [
            "",
            "two  words",
            "it's \"so\"",
            "$HOME `id` *",
            "back\\slash",
            "a\nb",
            "--",
            "-h",
            "größe 🙂",
            "",
        ];
        let expected = words.map(|word| format!("<{word}>")).concat();
        fs::write(grid[0].cwd.join("job.sh"), r#"printf '<%s>' "$@""#).unwrap();
        for start in [&["run", "--", "printf", "<%s>"][..], &["run", "job.sh"]] {
            assert_eq!(grid[0].ok(&[start, &words].concat()), expected);
        }
    });
}

#[test]
fn a_script_saved_on_windows_runs_as_the_clean_one_does() {
    at_home_and_abroad(|grid, _| {
        fs::write(grid[0].cwd.join("job.sh"), "\u{feff}#!/bin/sh\r\nif true; then\r\n  echo hello\r\nfi\r\n")
            .unwrap();
        assert_eq!(grid[0].ok(&["run", "job.sh"]), "hello\n");
    });
}

#[test]
fn a_site_that_lacks_the_program_does_not_take_the_job() {
    let mut grid = Grid::of(&[0, 1]);
    let program = grid.root().join("tool");
    install(&program, "#!/bin/sh\necho $GRIDLB_SITE");
    let args = ["--", program.to_str().unwrap()];
    grid[0]
        .run(&[&["run"], &args[..]].concat())
        .failed_with(&format!("b cannot run it: {} is not shared", args[1]));

    grid[0].ok(&["site", "drain", "b"]);
    let id = grid[0].ok(&[&["submit"], &args[..]].concat());
    fs::rename(&program, grid.root().join("away")).unwrap();
    grid[0].ok(&["site", "resume", "b"]);
    grid[0].run(&["wait", id.trim()]).failed_with(&format!("b cannot run it: {} does not exist", args[1]));

    fs::rename(grid.root().join("away"), &program).unwrap();
    grid.enter(grid.prepare(&["--cores", "1", "--share", grid.root().to_str().unwrap()]));
    grid.settle();
    assert_eq!(grid[0].ok(&[&["run"], &args[..]].concat()), "c\n");
    assert_eq!(grid[1].status().counters.jobs_received, 0);
}

#[test]
fn a_job_can_be_sent_to_a_site_as_soon_as_that_has_started() {
    let mut grid = Grid::of(&[0]);
    for cores in ["1", "2", "3"] {
        grid.add(&["--cores", cores]);
        grid[0].ok(&["run", "--cores", cores, "--", "true"]);
    }
}
