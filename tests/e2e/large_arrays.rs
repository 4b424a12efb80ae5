//! Commands on large arrays and long lists of jobs, which go through pages and batches.

use std::fs;

use crate::harness::Grid;

#[test]
fn a_huge_array_is_summed_up_from_the_tasks_that_have_run() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    let script = "echo $GRIDLB_TASK_ID; case $GRIDLB_TASK_ID in 30) exit 3;; 31) sleep 600;; esac";
    let id = site.submit(&["--array", "1-10000000%1"], script);
    site.until_state(&format!("{id}.31"), api::State::Running);
    site.ok(&["cancel", &format!("{id}.10000000"), &id]);
    site.run(&["wait", &id]);

    let shown = site.ok(&["show", &id]);
    let listed: Vec<_> = shown.lines().filter(|line| line.starts_with("a-1.")).collect();
    assert!(listed.len() == 20 && listed[0].starts_with("a-1.30 ") && listed[2].starts_with("a-1.32 "));
    assert!(shown.contains("31 at a") && shown.contains("and 9999980 more"), "{shown}");
    assert!(site.ok(&["explain", &id]).contains("Task 32, like 9999968 more, was cancelled"));
    assert!(
        site.ok(&["logs", &id]).starts_with(&(1..=30).map(|task| format!("{task}\n")).collect::<String>())
    );
}

#[test]
fn short_long_and_binary_outputs_come_in_the_order_of_their_tasks() {
    let grid = Grid::of(&[4]);
    let script =
        r"case $GRIDLB_TASK_ID in 40) seq 9000;; 50) printf '\377\n';; *) echo $GRIDLB_TASK_ID;; esac";
    let printed = |task| match task {
        40 => (1..=9000).flat_map(|line| format!("{line}\n").into_bytes()).collect(),
        50 => vec![0xff, b'\n'],
        _ => format!("{task}\n").into_bytes(),
    };
    let expected: Vec<u8> = (1..=100).flat_map(printed).collect();
    for args in [&["run", "--array", "1-100", "--", "sh", "-c", script][..], &["logs", "1"]] {
        assert!(grid[0].command(args).output().unwrap().stdout == expected, "{args:?}");
    }
}

#[test]
fn each_task_keeps_its_line_across_a_restart() {
    let mut grid = Grid::of(&[4]);
    let text: String = (1..=600).map(|line| format!("\"{line}\n")).collect();
    fs::write(grid[0].cwd.join("lines"), &text).unwrap();
    grid[0].ok(&["submit", "--hold", "--each-line", "lines", "--", "echo"]);
    grid[0].kill();
    grid[0].start();
    for task in [1, 256, 257, 600] {
        assert_eq!(grid[0].show(&format!("1.{task}")).tasks[0].line, Some(format!("\"{task}")));
    }
    grid[0].ok(&["release", "1"]);
    assert_eq!(grid[0].ok(&["logs", "-f", "1"]), text);
}

#[test]
fn one_bad_id_among_many_spares_none_of_the_rest() {
    let grid = Grid::of(&[1]);
    grid[0].submit(&["--hold", "--array", "1-1200"], "true");
    let ids: Vec<_> = (0..=1_200).map(|task| format!("1.{task}")).collect();
    let ran = grid[0].run(&["cancel"].into_iter().chain(ids.iter().map(String::as_str)).collect::<Vec<_>>());
    ran.failed_with("has no task 0");
    assert_eq!((ran.stdout.lines().count(), grid[0].show("1").summary.counts.cancelled), (1_200, 1_200));
}

#[test]
fn pruning_a_job_leaves_its_environment_to_those_that_share_it() {
    let mut grid = Grid::of(&[1]);
    let held = grid[0].submit(&["--hold", "--env", "WORD=kept"], "echo $WORD");
    grid[0].ok(&["run", "--env", "WORD=kept", "--", "true"]);
    assert_eq!(grid[0].ok(&["prune", "--all"]), "deleted 1 ended job\n");
    grid[0].kill();
    grid[0].start();
    grid[0].ok(&["release", &held]);
    assert_eq!(grid[0].ok(&["logs", "-f", &held]), "kept\n");
}
