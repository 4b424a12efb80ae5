//! Scripts written for Slurm, submitted as they are.

use std::fs;

use api::State;

use crate::harness::{Grid, Ran, Site};

fn submit(site: &Site, options: &[&str], script: &str) -> Ran {
    fs::write(site.cwd.join("job.sbatch"), script).unwrap();
    let mut command = site.command(&[&["submit"], options, &["job.sbatch"]].concat());
    command.envs([("MINE", "mine"), ("OTHER", "other"), ("SLURM_ARRAY_TASK_ID", "stale")]);
    command.output().unwrap().into()
}

#[track_caller]
fn accepted(site: &Site, options: &[&str], script: &str) -> String {
    let ran = submit(site, options, script);
    assert_eq!(ran.code, Some(0), "{ran:#?}");
    ran.stdout.trim().into()
}

/// Runs the script to its end, and reads a file that it left.
#[track_caller]
fn left_by(site: &Site, options: &[&str], script: &str, file: &str) -> String {
    site.ok(&["wait", &accepted(site, options, script)]);
    fs::read_to_string(site.cwd.join(file)).unwrap()
}

/// One site, which has no `srun` even if this machine does.
fn without_srun() -> Grid {
    let mut grid = Grid::empty();
    grid.add(&["--cores", "1", "--label", "srun=no"]);
    grid
}

#[test]
fn a_script_runs_in_its_directory_with_slurms_variables_and_output_file() {
    let grid = Grid::of(&[4]);
    let script = "\u{feff}#!/bin/sh\r\n#SBATCH -n 2 -c 2 # four\r\n#SBATCH --mem-per-cpu=50 -t 10\r\n\
        #SBATCH --mail-type=END\r\necho $SLURM_JOB_ID $SLURM_JOB_NAME $SLURM_NTASKS $SLURM_CPUS_PER_TASK $MINE\r\n\
        echo $SLURM_SUBMIT_DIR $(pwd) $SLURM_ARRAY_TASK_ID >&2\r\n";
    let ran = submit(&grid[0], &[], script);
    for words in ["--mail-type (line 4)", "slurm-%j.out", "--input"] {
        assert!(ran.stderr.contains(words), "{ran:#?}");
    }
    grid[0].ok(&["wait", "1"]);
    let here = grid[0].cwd.canonicalize().unwrap();
    let expected = format!("1 job.sbatch 2 2 mine\n{0} {0}\n", here.display());
    assert_eq!(fs::read_to_string(here.join("slurm-1.out")).unwrap(), expected);
    assert!(grid[0].run(&["logs", "--stderr", "1"]).stderr.contains("slurm-%j.out"));
    let job = grid[0].show("1");
    assert_eq!(
        (job.summary.cores, job.memory_bytes, job.time_limit_seconds),
        (4, Some(200 << 20), Some(600.0))
    );
}

#[test]
fn the_command_line_overrides_directives_even_those_that_would_be_refused() {
    let grid = Grid::of(&[2]);
    let script = "#SBATCH -J old -c 64 -p absent --array=1-9 --gres=gpu:a100:2 -o %x-%3a.log\n\
        echo $SLURM_CPUS_PER_TASK $SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_MIN $SLURM_ARRAY_TASK_MAX";
    let options = ["--name", "new", "--cores", "2", "--site", "a", "--array", "3-7:4", "--gpus", "0"];
    assert_eq!(left_by(&grid[0], &options, script, "new-007.log"), "2 2 3 7\n");
}

#[test]
fn export_and_chdir_choose_the_environment_and_the_directory() {
    let grid = Grid::of(&[1]);
    fs::create_dir(grid[0].cwd.join("sub")).unwrap();
    for (export, expected) in [("NONE", "//\n"), ("MINE,NEW=1", "mine//1\n"), ("ALL,NEW=1", "mine/other/1\n")]
    {
        let script = format!("#SBATCH --export={export} -D sub -o logs/out\necho $MINE/$OTHER/$NEW");
        assert_eq!(left_by(&grid[0], &[], &script, "sub/logs/out"), expected);
    }
}

#[test]
fn all_that_cannot_be_honoured_is_refused_by_line_with_nothing_queued() {
    let grid = without_srun();
    let script = "#!/bin/bash\n#SBATCH -N 2\n#SBATCH -p long\n#SBATCH --colour=red\n#SBATCH -t soon\n\
        #SBATCH -d afterany:1\nmodule load gcc\nsrun ./a.out";
    let ran = submit(&grid[0], &[], script);
    let faults = ["--nodes=2", "--partition=long", "--colour", "--time=soon", "--dependency"];
    for (line, fault) in
        (2..).zip(faults.into_iter().chain(["the script uses module", "the script uses srun"]))
    {
        ran.failed_with(&format!("job.sbatch, line {line}: {fault}"));
    }
    grid[0].run(&["show", "1"]).failed_with("no job");
}

#[test]
fn a_held_script_and_the_one_that_depends_on_it_wait_for_its_release() {
    let grid = Grid::of(&[1]);
    accepted(&grid[0], &[], "#SBATCH --hold --nice=5\necho first > order");
    accepted(&grid[0], &[], "#SBATCH --dependency=afterok:1\necho second >> order");
    grid[0].ok(&["run", "--priority", "-9", "--", "true"]);
    let held = grid[0].show("1");
    assert_eq!((held.summary.state, held.priority), (State::Pending, -5));
    grid[0].ok(&["release", "1"]);
    grid[0].ok(&["wait", "2"]);
    assert_eq!(fs::read_to_string(grid[0].cwd.join("order")).unwrap(), "first\nsecond\n");
}

#[test]
fn a_script_with_inputs_moves_to_its_partition_and_its_output_comes_home() {
    let mut grid = without_srun();
    grid.add(&["--cores", "1", "--label", "partition=long", "--label", "srun=yes"]);
    grid.settle();
    fs::write(grid[0].cwd.join("data"), "data\n").unwrap();
    for (number, need) in [(1, "#SBATCH -p absent,long"), (2, "#SBATCH -p b"), (3, "false && srun x")] {
        let script = format!(
            "#SBATCH -o logs/%j.out\n{need}\ncd $SLURM_SUBMIT_DIR; echo $GRIDLB_SITE | cat - data; touch kept"
        );
        let file = format!("gridlb-a-{number}/{number}.out");
        assert_eq!(left_by(&grid[0], &["--input", "data", "--output", "kept"], &script, &file), "b\ndata\n");
    }
}

#[test]
fn the_output_of_another_sites_job_with_the_same_number_is_kept() {
    let grid = Grid::of(&[1]);
    let path = |name| grid[0].cwd.join(name);
    for name in ["slurm-1.out", "slurm-1.out.1", "fixed"] {
        fs::write(path(name), name).unwrap();
    }
    assert_eq!(left_by(&grid[0], &[], "#SBATCH -e fixed\necho new", "slurm-1.out"), "new\n");
    let left =
        ["slurm-1.out.1", "slurm-1.out.2", "fixed"].map(|name| fs::read_to_string(path(name)).unwrap());
    assert_eq!(left, ["slurm-1.out.1", "slurm-1.out", ""]);
}
