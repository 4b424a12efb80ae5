//! A Slurm site that an earlier release ran is taken over by today's build, and no job is lost or runs twice.
//!
//! `make-fixture.sh` writes the fixture, and names the jobs in it.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::UNIX_EPOCH;

use api::State;
use serde_json::Value;

use crate::cluster::TestCluster;
use crate::harness::{Grid, Site, lines, until};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/slurm/site-0.1.0.tar.gz");
/// Where the fixture was made. The jobs in it hold paths under this.
const MADE_IN: &str = "/tmp/gridlb-slurm-fixture.000000";

#[test]
fn the_first_releases_directory_opens_and_each_job_in_it_comes_to_its_end() {
    let root =
        tempfile::Builder::new().prefix("gridlb-slurm-fixture.").rand_bytes(6).tempdir_in("/tmp").unwrap();
    let root = root.path();
    let grid = Grid::empty();
    let cluster = TestCluster::start(&grid, &[]);
    let mut site = cluster.prepare(&grid, &["--cores", "3"]);
    site.dir = root.join("a/state");
    site.cwd = root.join("a/work");
    unpack(root, cluster.uid);
    let note = |name: &str| lines(&root.join("notes").join(name)).concat();
    let starts = || lines(&root.join("shared/starts"));

    // This cluster is given a batch job with the name that the first release chose. The fixture lacks the copy of
    // gridlb that the real one would run, so this one fails at its launch.
    let old_tag = name_tag(&Path::new(MADE_IN).join("a/state"));
    let name = note("queued-batch-job").replace(&old_tag, &name_tag(&site.dir));
    let batch_job =
        cluster.ok(&format!("sbatch --parsable --hold -J {name} --mem 100 -o /dev/null --wrap false"));
    site.start();

    assert_succeeded_once(&site, &note("ended"), "ended");
    assert_succeeded_once(&site, &note("waiting"), "waiting");
    site.until_state(&note("running"), State::Lost);
    assert_eq!(site.ok(&["logs", &note("running")]), "running began\n");
    site.until_explains(&note("queued"), &[&format!("Slurm has it as job {batch_job} ")]);
    assert_eq!(starts(), ["ended", "running", "waiting"]);
    assert_eq!(cluster.calls("--parsable").len(), 1);

    cluster.ok(&format!("scontrol release {batch_job}"));
    assert_succeeded_once(&site, &note("queued"), "queued");
    assert_eq!(starts(), ["ended", "running", "waiting", "queued"]);
    until("nothing of the runs is left", || fs::read_dir(site.dir.join("slurm/runs")).unwrap().count() == 1);
}

#[test]
#[ignore = "needs a released binary in GRIDLB_RELEASED; `.ci/run upgrade` builds one"]
fn a_site_of_an_earlier_release_is_upgraded_under_a_running_and_a_queued_batch_job() {
    let released = std::env::var_os("GRIDLB_RELEASED").expect("GRIDLB_RELEASED names the binary");
    let grid = Grid::empty();
    let cluster = TestCluster::start(&grid, &[]);
    let mut site = cluster.prepare(&grid, &["--cores", "2"]);
    let todays = std::mem::replace(&mut site.binary, grid.root().join("released"));
    assert!(Command::new("cp").arg(released).arg(&site.binary).status().unwrap().success());
    site.start();

    let (starts, gate) = (grid.ledger("starts"), grid.gate("go"));
    let submit = |site: &Site, name: &str| {
        let began = format!("echo {name} >> {}; echo {name} began", starts.display());
        site.submit(&["--results", name], &format!("{began}; {}; echo {name} > product", gate.script()))
    };
    let running = submit(&site, "running");
    until("it has begun", || lines(&starts) == ["running"]);
    cluster.ok("scontrol update PartitionName=main State=DOWN");
    let queued = submit(&site, "queued");
    site.until_explains(&queued, &["Slurm has it as job"]);
    let waiting = submit(&site, "waiting");

    site.stop();
    site.binary = todays;
    site.start();
    site.until_state(&running, State::Running);
    site.until_explains(&queued, &["Slurm has it as job"]);
    cluster.ok("scontrol update PartitionName=main State=UP");
    site.until_state(&queued, State::Running);
    gate.open();
    for (id, name) in [(running, "running"), (queued, "queued"), (waiting, "waiting")] {
        assert_succeeded_once(&site, &id, name);
    }
    assert_eq!((lines(&starts).len(), cluster.calls("--parsable").len()), (3, 3));
}

/// Waits for the job to succeed, and checks its output and its result file, which both hold its `name`.
#[track_caller]
fn assert_succeeded_once(site: &Site, id: &str, name: &str) {
    assert_eq!(site.until_state(id, State::Succeeded).tasks[0].attempts, 1);
    assert_eq!(site.ok(&["logs", id]), format!("{name} began\n"));
    assert_eq!(lines(&site.cwd.join(name).join("product")), [name]);
}

/// The part of a batch job's name by which a site knows it for its own. It must be the same in every release.
fn name_tag(state_dir: &Path) -> String {
    let bytes = state_dir.as_os_str().as_encoded_bytes();
    let hash = bytes.iter().fold(0u32, |hash, &byte| hash.wrapping_mul(131).wrapping_add(byte.into()));
    format!("@gridlb-{hash:08x}-")
}

/// Unpacks the fixture into `root`, whose path is as long as [`MADE_IN`] and takes its place in every file.
fn unpack(root: &Path, owner: u32) {
    tar::Archive::new(flate2::read::GzDecoder::new(File::open(FIXTURE).unwrap())).unpack(root).unwrap();
    for path in tree(root) {
        chown(&path, Some(owner), Some(owner)).unwrap();
        let Ok(mut bytes) = fs::read(&path) else { continue };
        for at in 0..bytes.len() {
            if bytes[at..].starts_with(MADE_IN.as_bytes()) {
                bytes[at..][..MADE_IN.len()].copy_from_slice(root.as_os_str().as_encoded_bytes());
            }
        }
        fs::write(path, bytes).unwrap();
    }
    // The counter names the file that it was written to. A site that finds it in another takes itself for a backup.
    let path = root.join("a/state/store.counter");
    let file = path.metadata().unwrap();
    let created = file.created().map(|time| time.duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64);
    let mut counter: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    counter["birth"] = created.unwrap_or(file.ino()).into();
    fs::write(path, counter.to_string()).unwrap();
}

/// Returns a path and all under it.
fn tree(path: &Path) -> Vec<PathBuf> {
    let children = path.read_dir().into_iter().flatten().flat_map(|entry| tree(&entry.unwrap().path()));
    children.chain([path.into()]).collect()
}
