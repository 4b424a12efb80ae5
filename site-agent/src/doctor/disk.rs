//! Checks the room on the disks that hold a site's state and its jobs' directories.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use api::{Check, Finding, Severity};
use bytesize::ByteSize;

use crate::disk::fs_timeout;

/// A network file system can hang.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(4);
/// A disk is nearly full with less than this free.
const LOW_FREE_BYTES: u64 = 100 << 20;
/// A disk is also nearly full with less than a twentieth of its size free, unless it has this much.
const AMPLE_FREE_BYTES: u64 = 5 << 30;
/// A disk counts as full with room for fewer files than this, since one job makes several.
const MIN_FREE_INODES: u64 = 16;

/// `writes_fail` is the agent's own experience, which also shows a quota.
pub async fn check(state: &Path, writes_fail: bool) -> Vec<Finding> {
    let dir = state.to_owned();
    let measured =
        tokio::time::timeout(MEASURE_TIMEOUT, fs_timeout::brief(move || measure(&dir, writes_fail))).await;
    measured.ok().and_then(Result::ok).unwrap_or_else(|| {
        let summary = format!("the disk that holds {} does not answer", state.display());
        vec![Check::Disk.finds(Severity::Problem, summary).fix("check its mount, or use a local --dir")]
    })
}

fn measure(state: &Path, writes_fail: bool) -> Vec<Finding> {
    let (on, jobs) = (existing(state), existing(&runner::jobs_dir(state)));
    let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
    let prune = "free some space there; `gridlb prune --older-than 7d` deletes old jobs' output";
    let mut findings = vec![check_space(&on, "this site's state", writes_fail, prune)];
    if device(&jobs) != device(&on) {
        findings.push(check_space(&jobs, "jobs' directories", false, "free some space there"));
    }
    findings
}

/// A directory that is yet to be made will be on its parent's disk.
fn existing(path: &Path) -> PathBuf {
    path.ancestors().find_map(|dir| dir.canonicalize().ok()).unwrap_or_else(|| path.into())
}

fn check_space(dir: &Path, holds: &str, writes_fail: bool, free_some: &str) -> Finding {
    let found = |severity, state: &str| {
        Check::Disk.finds(severity, format!("the disk for {holds} ({}) {state}", dir.display()))
    };
    let disk = match rustix::fs::statvfs(dir) {
        Ok(disk) => disk,
        Err(error) => {
            return found(Severity::Warning, &format!("cannot be measured: {error}")).fix("check its mount");
        }
    };
    let [free, size] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
    let room = format!("{} free of {}", ByteSize(free), ByteSize(size));
    // A file system that does not keep count reports no blocks, or no files, at all.
    if size > 0 && free < files::RESERVE_BYTES {
        found(Severity::Problem, &format!("is full, with {room}")).fix(free_some)
    } else if disk.f_files > 0 && disk.f_favail < MIN_FREE_INODES {
        found(Severity::Problem, "is full: it has room for no more files").fix("delete some files there")
    } else if writes_fail {
        found(Severity::Problem, &format!("is full for this account, though it has {room}"))
            .fix(format!("have the account's quota raised, or {free_some}"))
    } else if size == 0 {
        found(Severity::Ok, "sets no limit")
    } else if free < (size / 20).clamp(LOW_FREE_BYTES, AMPLE_FREE_BYTES) {
        found(Severity::Warning, &format!("is nearly full, with {room}")).fix(free_some)
    } else {
        found(Severity::Ok, &format!("has {room}"))
    }
}
