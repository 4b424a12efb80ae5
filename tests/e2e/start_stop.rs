//! `start`, `stop` and `generate`.

mod restarting;

use std::fs;
use std::process::Stdio;

use api::State;

use crate::harness::{Grid, Site, until};

/// A site whose agent is no child of the test's, and so is stopped by its command.
struct Detached(Site);

impl Drop for Detached {
    fn drop(&mut self) {
        self.0.run(&["stop"]);
    }
}

fn start(site: &Site, options: &[&str]) -> String {
    site.ok(&[&["start", "--listen", "127.0.0.1:0", "--name", &site.name], options].concat())
}

#[test]
fn the_line_that_the_founder_prints_joins_a_second_site() {
    let grid = Grid::empty();
    let [Detached(lab), Detached(server)] =
        &["lab", "server"].map(|name| Detached(Site::new(grid.root(), name, &[])));
    let said = start(lab, &["--cores", "0"]);
    let token = said.split_once("  gridlb start --join ").unwrap().1.trim();
    let said = start(server, &["--cores", "1", "--trust", "lab", "--join", token]);
    assert!(said.contains("a grid of 2 sites") && !said.contains("--join"), "{said}");
    assert_eq!(lab.ok(&["run", "--site", "server", "--", "sh", "-c", "echo $GRIDLB_SITE"]), "server\n");
    assert!(lab.ok(&["start", "--join", token]).contains("a grid of 2 sites"));
    assert!(!fs::read_to_string(server.dir.join("options")).unwrap().contains(token));
}

#[test]
fn a_restart_keeps_the_options_and_the_running_job() {
    let grid = Grid::empty();
    let Detached(site) = &Detached(Site::new(grid.root(), "lab", &[]));
    fs::write(site.cwd.join("my site.toml"), "gpus = 0\n[labels]\nroom = \"7\"").unwrap();
    start(site, &["--cores", "3", "--config", "my site.toml", "--label", "a=-b c", "--label", "d=e"]);
    let gate = grid.gate("gate");
    let id = site.submit_running(&[], &gate.script());
    assert!(site.run(&["start"]).stderr.contains("running already"));
    site.run(&["start", "--cores", "1"]).failed_with("`gridlb stop` it first");

    site.ok(&["stop"]);
    site.run(&["status"]).failed_with("gridlb start");
    site.ok(&["stop"]);
    // A start that fails leaves the options as they were.
    site.run(&["start", "--config", "missing.toml"]).failed_with("missing.toml: No such file");
    assert!(site.command(&["start"]).current_dir("/").output().unwrap().status.success());
    let offered = site.status().sites.remove(0);
    let label = |key: &str| offered.labels[key].as_str();
    assert_eq!((offered.cores, label("room"), label("a"), label("d")), (3, "7", "-b c", "e"));
    assert_eq!(site.show(&id).summary.state, State::Running);
    gate.open();
    site.ok(&["wait", &id]);

    site.ok(&["stop"]);
    let mut agent = site.command(&["start", "--foreground"]).stderr(Stdio::null()).spawn().unwrap();
    until("the agent answers", || site.try_status().is_some_and(|status| status.sites[0].cores == 3));
    site.ok(&["stop"]);
    assert!(agent.wait().unwrap().success());
}

#[test]
fn start_repeats_the_options_of_a_foreground_agent() {
    let grid = Grid::empty();
    let mut site = Detached(grid.prepare(&["--cores", "5"]));
    site.0.start();
    site.0.kill();
    site.0.ok(&["start"]);
    assert_eq!(site.0.status().sites[0].cores, 5);
}

#[test]
fn a_start_that_fails_says_why() {
    let grid = Grid::empty();
    let Detached(site) = &Detached(Site::new(grid.root(), "lab", &[]));
    site.run(&["start", "--join", "nonsense"]).failed_with("token");
    site.run(&["start", "--join", "nonsense", "--log-format", "json"]).failed_with("token");
    site.run(&["start", "--join", ""]).failed_with("is empty");
    site.run(&["status"]).failed_with("no agent is running");
}

#[test]
fn completions_man_pages_and_the_unit_are_made_without_an_agent() {
    let grid = Grid::empty();
    let site = grid.prepare(&[]);
    for shell in ["bash", "zsh", "fish"] {
        assert!(site.ok(&["generate", "completions", shell]).contains("each-line"), "{shell}");
    }
    site.ok(&["generate", "man", "man/man1"]);
    let page = fs::read_to_string(site.cwd.join("man/man1/gridlb-site-drain.1")).unwrap();
    assert!(page.contains(".SH EXAMPLES\n.nf\ngridlb site drain hpc\n"), "{page}");
    let program = site.binary.canonicalize().unwrap();
    assert!(site.ok(&["generate", "unit"]).contains(&format!("ExecStart=\"{}\" start", program.display())));
}
