//! Stops all that runs in a demo's directory, and deletes it.
//!
//! Processes are found in `/proc` and not remembered, because after `--keep` the user may have
//! restarted agents, and a stored process id may by then be another program's.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, Signal, kill_process};

/// The file that tells a demo's directory from one that must not be deleted.
pub const MARKER: &str = "gridlb-demo";
/// How long keepers get to stop their jobs.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub async fn take_down(root: &Path) -> Result<()> {
    let marked = |root: &Path| {
        let named = root.file_name().is_some_and(|name| name.as_bytes().starts_with(MARKER.as_bytes()));
        named && root.join(MARKER).is_file()
    };
    let root = (root.canonicalize().ok().filter(|root| marked(root))).with_context(|| {
        format!("{root:?} holds no demo: give the directory that `gridlb demo --keep` printed")
    })?;

    // Agents go first, or they would replace their keepers. A keeper told to stop ends its jobs.
    stop_all("agent", Signal::KILL, &root).await?;
    stop_all("internal", Signal::TERM, &root).await?;
    fs::remove_dir_all(&root).map_err(|error| anyhow!("cannot delete {root:?}: {error}: delete it by hand"))
}

async fn stop_all(command: &str, signal: Signal, root: &Path) -> Result<()> {
    let since = Instant::now();
    let mut told = Vec::new();
    loop {
        let left = processes(command, root)?;
        let Some(first) = left.first() else { return Ok(()) };
        ensure!(
            since.elapsed() < STOP_TIMEOUT,
            "process {} will not stop: kill it, and run `gridlb demo --stop {}`",
            first.as_raw_nonzero(),
            root.display()
        );
        for pid in left {
            if !told.contains(&pid) {
                // One that cannot be signalled has just ended, or is reported above.
                let _ = kill_process(pid, signal);
                told.push(pid);
            }
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Finds the processes that run `gridlb COMMAND` and belong to `root`. Such a process names a path there, or holds
/// a file there open, as each agent does its store and each keeper its lock.
fn processes(command: &str, root: &Path) -> Result<Vec<Pid>> {
    let own_name = std::env::current_exe().ok().and_then(|exe| Some(exe.file_name()?.to_owned()));
    let belongs = |process: &Path| {
        let line = fs::read(process.join("cmdline")).ok()?;
        let words: Vec<&Path> =
            line.split(|&byte| byte == 0).map(|word| OsStr::from_bytes(word).as_ref()).collect();
        words.iter().find(|word| word.as_os_str() == command)?;
        let exe = fs::read_link(process.join("exe")).ok()?;
        // The name of a file that has since been rebuilt has a suffix.
        exe.file_name().filter(|name| {
            own_name.as_ref().is_some_and(|own| name.as_bytes().starts_with(own.as_bytes()))
        })?;
        let mut open =
            fs::read_dir(process.join("fd")).ok()?.flatten().flat_map(|fd| fs::read_link(fd.path()));
        let within = |path: &Path| path != root && path.starts_with(root);
        Some(words.iter().any(|word| within(word)) || open.any(|path| within(&path)))
    };
    let all = fs::read_dir("/proc").context("cannot list processes in /proc")?.flatten();
    let found = all.filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        belongs(&entry.path())?.then_some(pid)
    });
    Ok(found.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_demos_own_directory_is_deleted() {
        let dir = tempfile::Builder::new().prefix(MARKER).tempdir().unwrap();
        assert!(take_down(dir.path()).await.is_err() && dir.path().exists());
        fs::write(dir.path().join(MARKER), "").unwrap();
        assert!(take_down(dir.path()).await.is_ok() && !dir.path().exists());
    }
}
