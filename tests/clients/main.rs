//! The API under other people's tools. Needs `schemathesis`, `promtool` and `python3` on the `PATH`.

#[path = "../harness/mod.rs"]
mod harness;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use api::SiteState;
use harness::{Grid, Ran, Site, owners, until};
use serde_json::json;

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Without the environment, where a proxy might be named.
fn tool(name: &str, site: &Site) -> Command {
    let mut command = Command::new(name);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("PYTHONDONTWRITEBYTECODE", "1");
    command.current_dir(&site.cwd);
    command
}

#[track_caller]
fn ok(command: &mut Command) -> String {
    let ran = Ran::from(command.output().expect("the tool is installed: `.ci/run clients` does that"));
    assert_eq!(ran.code, Some(0), "{}\n{}", ran.stdout, ran.stderr);
    ran.stdout
}

#[test]
fn schemathesis_finds_the_api_as_its_document_says() {
    let (mut grid, weakest) = (Grid::empty(), *owners().last().unwrap());
    grid.add_as(weakest, &["--cores", "0"]);
    grid.add_as(weakest, &["--cores", "1"]);
    grid.settle();
    let web = grid[0].web("schemathesis", "full");
    let id = web.post("jobs", json!({"script": "echo out; echo made > file"}))["id"].clone();
    grid[0].ok(&["wait", id.as_str().unwrap()]);
    // The grid's only cores go, so that jobs are accepted and none ever runs.
    grid[1].stop();
    until("b is out of reach", || grid[0].status().sites[1].state == SiteState::Unreachable);
    let forwarded = grid[0].status().counters.jobs_forwarded;
    for job in [json!({"command": ["true"]}), json!({"script": "", "lines": ["x", "y"]})] {
        web.post("jobs", job);
    }

    let mut command = tool("schemathesis", &grid[0]);
    command.env("SCHEMATHESIS_HOOKS", source("tests/clients/hooks.py")).env("PLAYGROUND", &grid[0].cwd);
    command.env("PYTHONHASHSEED", "0");
    command.arg("--config-file").arg(source("tests/clients/schemathesis.toml"));
    command.args(["run", &format!("http://{}/api/v1/openapi.json", web.address)]);
    // The stateful phase chooses each request by the last answer, so no seed repeats it.
    command.args(["--phases", "examples,coverage,fuzzing"]);
    command.args(std::env::var("GRIDLB_FUZZ").unwrap_or_default().split_whitespace());
    println!("{}", ok(command.args(["--header", &format!("Authorization: Bearer {}", web.secret.unwrap())])));
    assert!(!grid[0].log().contains("panicked"));
    assert_eq!(grid[0].status().counters.jobs_forwarded, forwarded);
}

#[test]
fn promtool_accepts_the_metrics() {
    let grid = Grid::of(&[0, 1]);
    grid[0].ok(&["run", "--", "true"]);
    let (page, file) =
        (grid[0].web("prometheus", "read").send("GET", "/metrics", "").text(), grid.root().join("page"));
    assert!(page.contains("gridlb_site_up{site=\"b\"}"), "{page}");
    fs::write(&file, page).unwrap();
    ok(tool("promtool", &grid[0]).args(["check", "metrics"]).stdin(File::open(file).unwrap()));
}

#[test]
fn the_example_client_runs_its_sweep_in_clear_on_loopback_and_over_tls() {
    for (address, has_tls) in [("127.0.0.1:0", false), ("0.0.0.0:0", true)] {
        let mut grid = Grid::empty();
        grid.add(&["--cores", "2", "--http", address]);
        let (site, mut command) = (&grid[0], tool("python3", &grid[0]));
        command.arg(source("examples/client.py")).env("GRIDLB_URL", site.ok(&["api"]).trim());
        command.env("GRIDLB_TOKEN", site.web("python", "full").secret.unwrap());
        if has_tls {
            assert!(Ran::from(command.output().unwrap()).stderr.contains("CERTIFICATE_VERIFY_FAILED"));
            fs::write(site.cwd.join("site.pem"), site.ok(&["api", "--certificate"])).unwrap();
            command.env("GRIDLB_CERTIFICATE", "site.pem");
        }
        let counts = "counting grid gave 1\ncounting site gave 2\ncounting job gave 1\n";
        assert_eq!(ok(&mut command), format!("a-1 succeeded\n{counts}sweeps so far: 1\n"));
    }
}
