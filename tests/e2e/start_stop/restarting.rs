//! What a restart keeps: the options, and the site itself when the host has a new name.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use api::Status;
use serde_json::Value;

use crate::harness::{Grid, Ran, Site, is_root, until};

/// One user's home, and the commands that they give on hosts of any name. Its agents are stopped on drop.
struct Home {
    site: Site,
    _grid: Grid,
}

impl Home {
    /// `None` on a system where a test cannot choose its host's name.
    fn new() -> Option<Self> {
        let grid = Grid::empty();
        let home = Self { site: grid.prepare(&[]), _grid: grid };
        if home.on("probe", "true").code != Some(0) {
            eprintln!("skipped: this system allows no UTS namespace");
            return None;
        }
        Some(home)
    }

    /// Runs a shell script in a UTS namespace of its own, where `start` is `gridlb start` on loopback.
    fn on(&self, host: &str, script: &str) -> Ran {
        let mut command = std::process::Command::new("unshare");
        command.args(if is_root() { &["-u"][..] } else { &["-cu", "--keep-caps"] });
        let script = format!(
            r#"set -e; hostname {host}
               gridlb() {{ "$0" "$@"; }}
               start() {{ gridlb start --listen 127.0.0.1:0 --cores 0 --speed 1 "$@"; }}
               {script}"#
        );
        command.args(["sh", "-c", &script]).arg(&self.site.binary).stdin(Stdio::null());
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", self.site.home());
        command.output().unwrap().into()
    }

    #[track_caller]
    fn ok(&self, host: &str, script: &str) -> String {
        let ran = self.on(host, script);
        assert_eq!(ran.code, Some(0), "{script}: {ran:#?}");
        ran.stdout
    }

    /// The name of the site that commands reach.
    #[track_caller]
    fn site_of(&self, host: &str) -> String {
        serde_json::from_str::<Status>(&self.ok(host, "gridlb status --json")).unwrap().site.to_string()
    }

    fn dir(&self, name: &str) -> PathBuf {
        self.site.home().join(".local/state/gridlb").join(name)
    }

    fn dirs(&self) -> Vec<String> {
        let entries = self.dir("").read_dir().into_iter().flatten();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Makes the site look as if it last ran on a clone of this machine, with the same machine id.
    fn move_to_a_clone(&self, name: &str) {
        let path = self.dir(name).join("machine");
        let mut machine: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        machine["boot"] = uuid::Uuid::new_v4().to_string().into();
        machine["cards"] = vec!["02:00:00:00:00:01"].into();
        fs::write(path, machine.to_string()).unwrap();
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        for name in self.dirs() {
            self.site.run(&["stop", "--dir", self.dir(&name).to_str().unwrap()]);
        }
    }
}

#[test]
fn a_renamed_host_finds_its_site_and_founds_no_other() {
    let Some(home) = Home::new() else { return };
    let said = home.ok(
        "old",
        r#"start > /dev/null; hostname new
           gridlb start --join "$(gridlb invite)" 2>&1; gridlb stop; gridlb start"#,
    );
    assert!(said.contains("running already") && !said.contains("no agent"), "{said}");
    assert_eq!(home.site_of("newer"), "old");
    assert_eq!(home.dirs(), ["old"]);
}

#[test]
fn a_renamed_host_finds_a_site_that_kept_no_record_of_its_machine() {
    let Some(home) = Home::new() else { return };
    home.ok("old", "start");
    let journal = home.dir("old").join("keeper/journal");
    until("the keeper has started", || journal.exists());
    fs::remove_file(home.dir("old").join("machine")).unwrap();
    assert_eq!(home.site_of("new"), "old");
    home.ok("new", "gridlb stop; gridlb start");
    assert_eq!((home.site_of("new").as_str(), home.dirs()), ("old", vec!["old".into()]));
}

#[test]
fn clones_that_share_a_home_each_get_their_own_site() {
    let Some(home) = Home::new() else { return };
    let token = home.ok("lab", "start > /dev/null; gridlb invite");
    home.move_to_a_clone("lab");
    home.on("server", "gridlb status").failed_with("no agent is running");
    home.ok("server", &format!("start --join {token}"));
    assert_eq!([home.site_of("lab"), home.site_of("server")], ["lab", "server"]);
}

#[test]
fn a_site_that_may_be_another_machines_is_named_and_not_taken() {
    let Some(home) = Home::new() else { return };
    home.ok("old", "start; gridlb stop");
    home.move_to_a_clone("old");
    let dir = home.dir("old");
    for command in ["gridlb status", "start", "gridlb stop"] {
        let ran = home.on("new", command);
        ran.failed_with(&format!("ran the site in {}", dir.display()));
        assert!(!ran.stderr.contains("`gridlb start`"), "{ran:?}");
    }
    assert_eq!(home.dirs(), ["old"]);
    home.ok("new", &format!("gridlb start --dir {}", dir.display()));
    assert_eq!(home.site_of("new"), "old");
}

#[test]
fn a_machine_that_takes_a_renamed_ones_name_does_not_take_its_site() {
    let Some(home) = Home::new() else { return };
    let token =
        home.ok("lab", "(start; gridlb stop; hostname attic; gridlb start) > /dev/null; gridlb invite");
    home.move_to_a_clone("lab");
    home.ok("lab", &format!("start --name second --join {token}"));
    assert_eq!([home.site_of("attic"), home.site_of("lab")], ["lab", "second"]);
}

#[test]
fn the_user_service_starts_nothing_on_a_machine_without_a_site() {
    let Some(home) = Home::new() else { return };
    assert!(home.ok("lab", "gridlb generate unit").contains(" start --foreground --if-site\n"));
    home.ok("lab", "start --if-site");
    assert_eq!(home.dirs(), [""; 0]);
}

/// Restarts the site, and returns the options that `start` says are in force, but for those that every test has.
#[track_caller]
fn restart(home: &Home, options: &[&str]) -> String {
    home.site.ok(&["stop"]);
    let ran = home.site.run(&[&["start", "--listen=127.0.0.1:0", "--speed=1"], options].concat());
    assert_eq!(ran.code, Some(0), "{ran:#?}");
    let line = ran.stderr.lines().find_map(|line| line.strip_prefix("gridlb: options in force: ")).unwrap();
    let words = line.split(' ').filter(|word| !word.starts_with("--listen") && !word.starts_with("--speed"));
    words.collect::<Vec<_>>().join(" ")
}

/// A home whose one site is also what `home.site` reaches.
fn named_site() -> Home {
    let grid = Grid::empty();
    let mut home = Home { site: grid.prepare(&[]), _grid: grid };
    home.site.dir = home.dir("a");
    restart(&home, &["--name", "a"]);
    restart(&home, &["--reset"]);
    home
}

#[test]
fn a_change_of_one_option_keeps_the_rest() {
    let home = named_site();
    restart(&home, &["--cores", "3", "--label", "a=1", "--label", "b=2", "--trust", "x"]);
    assert_eq!(
        restart(&home, &["--gpus", "0", "--label", "b=3", "--trust", "y"]),
        "--cores=3 --gpus=0 --label=a=1 --label=b=3 --trust=y"
    );
    let offered = home.site.status().sites.remove(0);
    assert_eq!((offered.cores, offered.labels["a"].as_str(), offered.labels["b"].as_str()), (3, "1", "3"));

    fs::write(home.site.cwd.join("site.toml"), "cores = 5\ntrust = []").unwrap();
    let said = restart(&home, &["--config", "site.toml"]);
    assert!(said.starts_with("--gpus=0 --label=a=1 --label=b=3 --config="), "{said}");
    assert_eq!(home.site.status().sites[0].cores, 5);
}

#[test]
fn a_kept_option_can_be_dropped_by_value_by_name_or_with_all_the_rest() {
    let home = named_site();
    let trusts = |name| home.site.status().notices.concat().contains(&format!("--trust names {name}"));
    restart(&home, &["--cores", "3", "--share", ".", "--trust", "x", "--trust", "y", "--label", "a=1"]);
    let said = restart(&home, &["--unset", "trust=x", "--unset", "share=./", "--unset", "label=a"]);
    assert_eq!(said, "--cores=3 --trust=y");
    assert!(trusts("y") && !trusts("x"));
    home.site.run(&["start", "--unset", "trust=typo"]).failed_with("not among the kept options");
    assert_eq!(home.site.run(&["start", "--unset", "trsut"]).code, Some(2));
    home.site.run(&["start", "--unset", "trust"]).failed_with("`gridlb stop` it first");
    assert_eq!(restart(&home, &["--unset", "trust"]), "--cores=3");
    assert!(!trusts("y"));
    assert_eq!(restart(&home, &["--reset", "--gpus", "0"]), "--gpus=0");
}

#[test]
fn a_foreground_agent_keeps_the_options_too() {
    let mut grid = Grid::empty();
    grid.add(&["--cores", "5", "--label", "a=1"]);
    for (options, has_label) in [(&[][..], true), (&["--reset", "--cores", "5"], false)] {
        grid[0].stop();
        grid[0].options = options.iter().map(|&word| word.into()).collect();
        grid[0].start();
        let offered = grid[0].status().sites.remove(0);
        assert_eq!((offered.cores, offered.labels.contains_key("a")), (5, has_label));
    }
}

#[test]
fn a_join_at_a_running_site_advises_a_move_only_for_another_grids_token() {
    let (grid, other) = (Grid::of(&[0]), Grid::of(&[0]));
    let ran = grid[0].run(&["start", "--cores", "0", "--join", grid[0].ok(&["invite"]).trim()]);
    assert!(
        ran.code == Some(0) && ran.stderr.contains("running already") && !ran.stderr.contains("move"),
        "{ran:?}"
    );
    let ran = grid[0].run(&["start", "--join", other[0].ok(&["invite"]).trim()]);
    ran.failed_with(&format!("move {} away", grid[0].dir.display()));
}
