//! A task's processes: their output on a full disk, their helpers and their memory.

mod inheriting;

use std::fs;
use std::path::Path;
use std::process::Command;

use api::State;

use crate::harness::{Grid, Ran, until};
use crate::jobs::at_home_and_abroad;
use crate::storage::{on_a_small_disk, unshare};

const PYTHON: &str = "/usr/bin/python3";

fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

#[test]
fn output_waits_for_room_on_the_disk_and_arrives_whole() {
    let Some((grid, filler)) = on_a_small_disk() else { return };
    let (site, gate, marks) = (&grid[0], grid.gate("go"), grid.shared());
    let script = format!("{}; seq 100000; touch {}/printed", gate.script(), marks.display());
    let id = site.submit_running(&[], &script);
    fs::write(&filler, vec![0; 4 << 20]).unwrap();
    gate.open();
    let spool = filler.with_file_name("keeper/spool");
    until("the task prints", || {
        fs::read_dir(&spool).unwrap().any(|file| file.unwrap().path().extension() == Some("stdout".as_ref()))
    });
    assert!(!marks.join("printed").exists());
    fs::remove_file(&filler).unwrap();
    site.until_state(&id, State::Succeeded);
    assert!(site.ok(&["logs", &id]) == numbers(100_000));
}

#[test]
fn a_task_whose_output_finds_no_room_does_not_succeed_and_leaves_the_site_its_reserve() {
    let Some((grid, _)) = on_a_small_disk() else { return };
    let site = &grid[0];
    let id = site.submit(&[], "seq 3000000");
    site.until_state(&id, State::Failed);
    let kept = site.ok(&["logs", &id]);
    assert!(kept.len() > 1 << 20 && numbers(3_000_000).starts_with(&kept));
    assert_eq!(site.ok(&["run", "--", "echo", "next"]), "next\n");
}

#[test]
fn a_task_that_waits_for_room_is_still_held_to_its_time_limit() {
    let Some((grid, _)) = on_a_small_disk() else { return };
    let id = grid[0].submit(&["--time", "2s"], "seq 3000000");
    let job = grid[0].until_state(&id, State::Failed);
    assert!(job.tasks[0].reason.as_ref().is_some_and(|why| why.contains("time limit")), "{job:#?}");
}

#[test]
fn a_slurm_script_whose_output_file_fills_its_disk_does_not_succeed() {
    let mut grid = Grid::empty();
    let mut site = grid.prepare(&["--cores", "1"]);
    let small = site.cwd.join("small");
    fs::create_dir(&small).unwrap();
    let mount =
        format!("{} sh -c 'mount -t tmpfs -o size=1m none {} && exec \"$@\"' sh", unshare(), small.display());
    if !Command::new("sh").args(["-c", &format!("{mount} true")]).status().unwrap().success() {
        return eprintln!("skipped: this system allows no mount namespace");
    }
    site.wrap(&format!(r#"[ $1 = agent ] || exec $real "$@"; exec {mount} $real "$@""#));
    grid.enter(site);
    for (last, state) in [(1_000, State::Succeeded), (1_000_000, State::Failed)] {
        let script = format!("#!/bin/sh\n#SBATCH --output=small/log\nseq {last}\nexit 0\n");
        fs::write(grid[0].cwd.join("job.sh"), script).unwrap();
        let id = grid[0].ok(&["submit", "job.sh"]);
        grid[0].until_state(id.trim(), state);
    }
}

#[test]
fn what_a_scripts_helpers_write_comes_home_whole() {
    at_home_and_abroad(|grid, _| {
        let script = "exec > >(tee log); seq 300000 > >(gzip > n.gz); echo answer";
        assert_eq!(grid[0].ok(&["run", "--results", "out", "--", "bash", "-c", script]), "answer\n");
        let out = grid[0].cwd.join("out");
        assert_eq!(fs::read_to_string(out.join("log")).unwrap(), "answer\n");
        let unzipped = Command::new("gzip").arg("-dc").arg(out.join("n.gz")).output().unwrap();
        assert!(unzipped.stdout == numbers(300_000).as_bytes());
    });
}

#[test]
fn the_pages_of_a_mapped_file_do_not_count_as_memory_and_shared_ones_do() {
    if !Path::new(PYTHON).exists() {
        return eprintln!("skipped: there is no {PYTHON}");
    }
    at_home_and_abroad(|grid, _| {
        let file = grid.shared().join("genome");
        fs::File::create(&file).unwrap().set_len(300 << 20).unwrap();
        if rustix::fs::statfs(&file).unwrap().f_type == 0x0102_1994 {
            return eprintln!("skipped: a file on tmpfs is shared memory");
        }
        let mapped =
            format!("f = open({file:?}); m = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ); m[::4096]");
        let shared = "m = mmap.mmap(-1, 300 << 20); m[::4096] = bytes(76800); time.sleep(600)";
        let run = |code: &str| {
            let code = format!("import mmap, time; {code}");
            grid[0].run(&["run", "--memory", "100M", "--", PYTHON, "-c", &code])
        };
        for code in [format!("{mapped}; time.sleep(0.5)"), mapped] {
            let ran = run(&code);
            assert_eq!(ran.code, Some(0), "{ran:#?}");
        }
        let ran = run(shared);
        assert!(ran.code != Some(0) && ran.stderr.contains("memory limit"), "{ran:#?}");
    });
}

#[test]
fn a_leftover_that_ignores_the_jobs_standard_input_does_not_fail_it() {
    let grid = Grid::of(&[1]);
    let mut run = grid[0].command(&["run", "--", "sh", "-c", "setsid -f sleep 600; sleep 0.5"]);
    let input = grid.shared().join("input");
    fs::write(&input, "unread\n").unwrap();
    let ran = Ran::from(run.stdin(fs::File::open(input).unwrap()).output().unwrap());
    assert!(ran.code == Some(0) && ran.stderr.contains("were idle"), "{ran:#?}");
}
