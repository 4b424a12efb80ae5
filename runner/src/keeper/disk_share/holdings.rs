//! Finds and measures all that other sites' tasks have on this site's disks.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use common::{Channel, RunId, SiteId};
use files::BlobStore;
use files::tree::usage::DiskUsage;

use crate::KeeperDirs;
use crate::keeper::scratch::recorded_run_dir;

/// A file that has changed within this time may still be growing.
const RECENT: Duration = Duration::from_secs(2);

/// One run directory, output file, folder of results or origin's stored inputs.
pub(super) struct Holding {
    /// Its run's id as text. Stored inputs belong to no one run.
    pub run: Option<String>,
    pub device: u64,
    pub usage: DiskUsage,
}

impl Holding {
    fn measure(run: Option<&str>, path: &Path) -> Option<Self> {
        let device = path.symlink_metadata().ok()?.dev();
        Some(Self { run: run.map(Into::into), device, usage: DiskUsage::of_tree(path, recent_since()) })
    }
}

pub(super) fn recent_since() -> SystemTime {
    SystemTime::now() - RECENT
}

/// The holdings of every site but `host`, with all of the site's keepers.
pub(super) fn of_site(dirs: &KeeperDirs, host: Option<SiteId>) -> Vec<Holding> {
    let mut holdings = Vec::new();
    for origin in BlobStore::origins(dirs).unwrap_or_default() {
        if Some(origin) != host {
            holdings.extend(Holding::measure(None, BlobStore::new(dirs, origin).path()));
        }
    }
    let own_prefix = host.map(|host| format!("{host}-"));
    // A recovery file that is renamed while the spool is listed may show twice.
    let mut seen = HashSet::new();
    for scratch in dirs.scratches() {
        // Listing comes first. Results that leave a run directory after it was measured would otherwise count twice.
        let listed: Vec<_> =
            children(&scratch.with_file_name("spool")).chain(children(&scratch.join("kept"))).collect();
        for path in listed {
            let Some(run) = path.file_stem().and_then(|stem| stem.to_str()) else { continue };
            if own_prefix.as_ref().is_some_and(|own| run.starts_with(own)) {
                continue;
            }
            let held = recorded_run_dir(&path).map_or_else(|| path.clone(), |name| scratch.join(name));
            if seen.insert(held.clone()) {
                holdings.extend(Holding::measure(Some(run), &held));
            }
        }
    }
    holdings
}

/// The directory and the output of one live run.
pub(super) fn of_run(dirs: &KeeperDirs, run: RunId) -> Vec<Holding> {
    let run_dir = recorded_run_dir(&dirs.recovery_file(run)).map(|name| dirs.scratch().join(name));
    let output = [Channel::Stdout, Channel::Stderr].map(|channel| dirs.output(run, channel));
    let name = run.to_string();
    output.iter().chain(&run_dir).filter_map(|path| Holding::measure(Some(&name), path)).collect()
}

/// The disk space that one run takes. Once it has ended, its directory is a spare, and no longer its own. This blocks.
pub fn stored_bytes(dirs: &KeeperDirs, run: RunId, has_ended: bool) -> u64 {
    let holdings = if has_ended {
        output_and_results(dirs, run).iter().filter_map(|path| Holding::measure(None, path)).collect()
    } else {
        of_run(dirs, run)
    };
    holdings.iter().map(|holding| holding.usage.all.bytes).sum()
}

/// Whether the run has output or results on the disk. This blocks.
pub fn has_stored_files(dirs: &KeeperDirs, run: RunId) -> bool {
    output_and_results(dirs, run).iter().any(|path| path.symlink_metadata().is_ok())
}

fn output_and_results(dirs: &KeeperDirs, run: RunId) -> Vec<PathBuf> {
    [[Channel::Stdout, Channel::Stderr].map(|channel| dirs.output(run, channel)), dirs.results(run)].concat()
}

fn children(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}
