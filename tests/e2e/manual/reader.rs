//! Plays the manual's reader: a shell with an account at the sites `lab` and `server`.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use super::page::repository;
use crate::harness::{BINARY, Grid, Site, install, until_some};

const SITES: [&str; 2] = ["lab", "server"];

/// Stands for `gridlb`. It pastes the last invitation over `TOKEN`, keeps agents on loopback, and gives them cores
/// however busy the machine is.
const WRAPPER: &str = r#"#!/bin/sh
for word; do
    shift
    [ "$word" != TOKEN ] || word=$(grep -oh 'gridlb1_[[:alnum:]_-]*' "$ROOT/stderr" "$ROOT/stdout" | tail -n 1)
    set -- "$@" "$word"
done
case "$*" in
    start) [ -e "$GRIDLB_DIR/agent.log" ] || set -- start --listen 127.0.0.1:0 --cores 8 ;;
    start\ *--cores* | agent*--cores*) set -- "$@" --listen 127.0.0.1:0 ;;
    start\ * | agent*) set -- "$@" --listen 127.0.0.1:0 --cores 8 ;;
esac
exec "$REAL" "$@"
"#;

/// `at SITE` goes to that site, and back to the directory where the reader left it.
const PROLOGUE: &str = r#"set -euo pipefail
declare -A left
at() {
    local -; set +x
    left[${site-none}]=$PWD site=$1
    export HOME=$ROOT/$site/work GRIDLB_DIR=$ROOT/$site/state
    cd "${left[$site]-$HOME}"
}
at lab
set -x
"#;

pub struct Reader {
    grid: Grid,
    shell: Option<Child>,
}

/// Turns the prompts in a block, such as `server$`, into moves between the sites.
pub fn at_their_sites(block: &str) -> String {
    let place = |line: &str| match line.split_once("$ ") {
        Some((site, command)) if SITES.contains(&site) => format!("at {site}\n{command}\nat lab\n"),
        _ => format!("{line}\n"),
    };
    block.lines().map(place).collect()
}

impl Reader {
    pub fn without_a_grid() -> Self {
        let mut grid = Grid::empty();
        grid.sites = SITES.map(|name| Site::new(grid.root(), name, &[])).into();
        Self { grid, shell: None }
    }

    pub fn with_a_grid() -> Self {
        let mut grid = Grid::empty();
        for name in SITES {
            grid.enter(Site::new(grid.root(), name, &["--cores", "8"]));
        }
        grid.settle();
        Self { grid, shell: None }
    }

    /// What the script printed, or if it failed, the end of its trace.
    pub fn run(mut self, script: &str) -> Result<String, String> {
        let root = self.grid.root();
        let examples = repository().join("examples");
        assert!(
            Command::new("cp").arg("-R").arg(examples).arg(&self.grid[0].cwd).status().unwrap().success()
        );
        // The examples may have been run in the checkout.
        for left in ["sweep/results", "pipeline/results", "slurm/logs"] {
            let _ = fs::remove_dir_all(self.grid[0].cwd.join("examples").join(left));
        }
        fs::create_dir(root.join("bin")).unwrap();
        install(&root.join("bin/gridlb"), WRAPPER);

        let mut shell = Command::new("bash");
        shell.args(["-c", &format!("{PROLOGUE}{script}")]).process_group(0).env_clear();
        shell
            .env("PATH", format!("{}/bin:/usr/bin:/bin", root.display()))
            .env("ROOT", root)
            .env("REAL", BINARY);
        let file = |name| File::create(root.join(name)).unwrap();
        shell.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr"));
        let shell = self.shell.insert(shell.spawn().unwrap());
        let exit = until_some("the page's commands have ended", || shell.try_wait().unwrap());
        self.shell = None;
        if exit.success() { Ok(self.printed("stdout")) } else { Err(self.trace()) }
    }

    fn printed(&self, channel: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.grid.root().join(channel)).unwrap_or_default()).into()
    }

    fn trace(&self) -> String {
        let trace = self.printed("stderr");
        let lines: Vec<_> = trace.lines().collect();
        lines[lines.len().saturating_sub(20)..].join("\n")
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if let Some(mut shell) = self.shell.take() {
            let _ = kill_process_group(Pid::from_child(&shell), Signal::KILL);
            let _ = shell.wait();
            eprintln!("--- the page got as far as\n{}", self.trace());
        }
        // An agent that the page started is no child of ours.
        for site in &mut self.grid.sites {
            site.kill();
            site.run(&["stop"]);
        }
    }
}
