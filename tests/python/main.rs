//! A Python project with its virtual environment inside a private home. Needs `python3 -m venv`.

#[path = "../harness/mod.rs"]
mod harness;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use api::State;
use harness::{Grid, Ran, Site, UNPRIVILEGED, is_root, until};

/// It imports one module from beside itself, and one that only the environment has.
const TRAIN: &str = "import os, sys, model, only_here
print(os.environ['GRIDLB_SITE'], sys.prefix)
open('trained', 'w').close()
";
const SET_UP: &str = "mkdir project && cd project && python3 -m venv --without-pip .venv && touch model.py \
    && touch \"$(echo .venv/lib/python*/site-packages)/only_here.py\" && printf %s \"$0\" > train.py";

struct Project {
    uid: Option<u32>,
    home: PathBuf,
    dir: PathBuf,
}

impl Project {
    fn new(grid: &Grid) -> Self {
        let (uid, home) =
            (is_root().then_some(UNPRIVILEGED), grid.root().canonicalize().unwrap().join("home"));
        fs::create_dir(&home).unwrap();
        fs::set_permissions(&home, Permissions::from_mode(0o700)).unwrap();
        chown(&home, uid, uid).unwrap();
        let mut shell = Command::new("sh");
        shell
            .args(["-c", SET_UP, TRAIN])
            .current_dir(&home)
            .env_clear()
            .env("PATH", "/usr/local/bin:/usr/bin:/bin");
        if let Some(uid) = uid {
            shell.uid(uid).gid(uid);
        }
        assert!(shell.status().unwrap().success(), "install python3-venv");
        Self { uid, dir: home.join("project"), home }
    }

    /// As from a shell in the project, with its environment active.
    fn gridlb(&self, site: &Site, args: &[&str]) -> Ran {
        let venv = self.dir.join(".venv");
        let mut command = site.command(args);
        command.current_dir(&self.dir).env("HOME", &self.home).env("VIRTUAL_ENV", &venv);
        command
            .env("PATH", format!("{}/bin:/usr/local/bin:/usr/bin:/bin", venv.display()))
            .output()
            .unwrap()
            .into()
    }

    /// What `train.py` prints under the right Python.
    fn output_at(&self, site: &str) -> String {
        format!("{site} {}/.venv\n", self.dir.display())
    }
}

#[test]
fn it_runs_at_home_with_no_options() {
    let mut grid = Grid::empty();
    let project = Project::new(&grid);
    grid.add_as(project.uid, &["--cores", "1"]);
    let ran = project.gridlb(&grid[0], &["run", "--", "python", "train.py"]);
    assert_eq!(ran.stdout, project.output_at("a"), "{ran:#?}");
    assert!(project.dir.join("trained").exists());
}

#[test]
fn it_moves_to_a_site_that_shares_the_home_and_trusts_this_one() {
    let mut grid = Grid::empty();
    let project = Project::new(&grid);
    let home = project.home.to_str().unwrap();
    grid.add_as(project.uid, &["--cores", "1", "--share", home]);
    grid.add_as(project.uid, &["--cores", "1", "--share", home, "--trust", "a"]);
    grid.settle();
    let busy = grid[0].submit(&["--site", "a"], &grid.gate("never").script());
    grid[0].until_state(&busy, State::Running);
    let ran = project.gridlb(&grid[0], &["run", "--", "python", "train.py"]);
    assert_eq!(ran.stdout, project.output_at("b"), "{ran:#?}");
    assert!(project.dir.join("trained").exists());
}

#[test]
fn it_waits_for_its_own_python_though_an_idle_site_has_another() {
    let mut grid = Grid::empty();
    let project = Project::new(&grid);
    grid.add_as(project.uid, &["--cores", "1"]);
    grid.add_as(project.uid, &["--cores", "1"]);
    grid.settle();
    let gate = grid.gate("gate");
    let busy = grid[0].submit(&["--site", "a"], &gate.script());
    grid[0].until_state(&busy, State::Running);

    // With their files declared, only the environment keeps these from moving.
    let commands: [&[&str]; 3] =
        [&["--", "python3", "train.py"], &["--", "sh", "-c", "python3 train.py"], &["go.sh"]];
    fs::write(project.dir.join("go.sh"), "python3 train.py").unwrap();
    let ids = commands.map(|command| {
        let inputs = ["submit", "--input", "model.py", "--input", "train.py"];
        let id = project.gridlb(&grid[0], &[&inputs, command].concat()).stdout.trim().to_owned();
        until("the idle site has refused", || grid[0].ok(&["explain", &id]).contains(".venv"));
        id
    });
    gate.open();
    for id in ids {
        grid[0].ok(&["wait", &id]);
        assert_eq!(grid[0].ok(&["logs", &id]), project.output_at("a"));
    }
}
