//! The folders of `examples/`, run as a new user would over three sites with separate directories.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{BINARY, Grid, Ran, Site};

fn three_sites(cores_at_home: &str) -> Grid {
    let mut grid = Grid::empty();
    for cores in [cores_at_home, "1", "1"] {
        grid.add(&["--cores", cores]);
    }
    grid.settle();
    grid
}

fn copy(example: &str, site: &Site) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples").join(example);
    assert!(Command::new("cp").arg("-R").arg(source).arg(&site.cwd).status().unwrap().success());
    site.cwd.join(example)
}

#[track_caller]
fn run(dir: &Path, site: &Site) -> String {
    let path = format!("{}:/usr/bin:/bin", Path::new(BINARY).parent().unwrap().display());
    let mut shell = Command::new("sh");
    shell.arg(dir.join("run.sh")).env_clear().env("PATH", path).env("GRIDLB_DIR", &site.dir);
    let ran = Ran::from(shell.output().unwrap());
    assert_eq!(ran.code, Some(0), "{ran:#?}");
    ran.stdout
}

#[test]
fn the_sweep_finds_the_best_weight_at_other_sites() {
    let grid = three_sites("0");
    let dir = copy("sweep", &grid[0]);
    assert_eq!(run(&dir, &grid[0]), "best weight: 0.4\n");
    for task in 1..=9 {
        let results = dir.join(format!("results/{task}"));
        assert!(fs::read_to_string(results.join("error.txt")).unwrap().ends_with(&format!(" 0.{task}\n")));
        assert_eq!(results.read_dir().unwrap().count(), 1, "the input does not come back");
    }
}

#[test]
fn the_pipeline_runs_at_other_sites_and_again_on_changed_data() {
    let grid = three_sites("0");
    let dir = copy("pipeline", &grid[0]);
    assert_eq!(run(&dir, &grid[0]), "station 2: 18.0\nstation 1: 12.0\nstation 3: 6.0\n");

    let readings = dir.join("readings.csv");
    fs::write(&readings, fs::read_to_string(&readings).unwrap().replace("1,11.0", "1,31.0")).unwrap();
    assert_eq!(run(&dir, &grid[0]), "station 1: 22.0\nstation 2: 18.0\nstation 3: 6.0\n");
}

#[test]
fn the_slurm_array_runs_unchanged() {
    let grid = three_sites("1");
    let dir = copy("slurm", &grid[0]);
    assert_eq!(run(&dir, &grid[0]), "4203 primes below 40000\n");
    assert_eq!(fs::read_to_string(dir.join("logs/primes-1_3.out")).unwrap(), "block 3 of 4, on 1 core\n");
}
