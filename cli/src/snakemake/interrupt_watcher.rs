//! Cancels what a run of Snakemake leaves behind when it is interrupted.
//!
//! Snakemake does not cancel the jobs whose status it is asking for at that moment, which may be all of them.
//! But it always deletes the run's folder of job scripts, so a process of ours watches for that. The executor's
//! own sidecar will not do: with one, Snakemake never exits if there is nothing to be done.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use api::{CHANGES_LIMIT, Change, Changes, JobsQuery};
use rustix::process::{Pid, test_kill_process};

use crate::follow::ReconnectingClient;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// One invocation of Snakemake, whose job scripts are in the folder `.snakemake/tmp.ID`.
pub struct SnakemakeRun {
    folder: PathBuf,
    id: String,
}

/// The arguments of the hidden command that watches a run: a file in the run's folder, and Snakemake's process id.
#[derive(Debug, clap::Args)]
pub struct WatchArgs {
    marker: PathBuf,
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    snakemake: i32,
}

impl SnakemakeRun {
    /// Returns the run whose folder holds this file.
    pub fn of(file: &Path) -> Option<Self> {
        let folder = file.parent()?;
        let id = folder.file_name()?.to_str()?.strip_prefix("tmp.")?;
        folder.parent()?.ends_with(".snakemake").then(|| Self { folder: folder.into(), id: id.into() })
    }

    /// Returns the text that ends the name of each of the run's jobs.
    pub fn tag(&self) -> String {
        format!("(run {})", self.id)
    }

    /// Starts the watcher, unless an earlier job has. The profile makes Snakemake our parent.
    pub fn start_watcher(&self, state_dir: &Path) -> Result<()> {
        let marker = self.folder.join("gridlb-watches");
        match File::create_new(&marker) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(()),
            made => made.with_context(|| format!("cannot write in {:?}", self.folder))?,
        };
        let mut watcher = Command::new(std::env::current_exe().context("cannot find gridlb's own file")?);
        watcher.arg("--dir").arg(state_dir).args(["snakemake", "watch", "--"]);
        watcher.arg(&marker).arg(parent_id().to_string());
        // Snakemake reads our output to its end, and Ctrl-C goes to its whole group.
        watcher.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        watcher.spawn().map(drop).context("cannot start the process that cancels jobs on an interrupt")
    }
}

/// Cancels the run's jobs once its folder is deleted. A Snakemake that is killed leaves its folder, so its jobs go
/// on, as they do after any hang-up.
pub async fn watch(agent: &ReconnectingClient<'_>, WatchArgs { marker, snakemake }: WatchArgs) -> Result<()> {
    let run = SnakemakeRun::of(&marker).context("that file is not in the folder of a run of Snakemake")?;
    loop {
        let is_alive = Pid::from_raw(snakemake).is_some_and(|pid| test_kill_process(pid).is_ok());
        match marker.try_exists() {
            Ok(false) => break,
            _ if is_alive => tokio::time::sleep(POLL_INTERVAL).await,
            _ => return Ok(()),
        }
    }
    let mut query =
        JobsQuery { active: true, name: Some(run.tag()), limit: Some(CHANGES_LIMIT), ..JobsQuery::default() };
    loop {
        let page = agent.call(async || agent.client.jobs(&query).await).await?;
        let changes =
            Changes { ids: page.jobs.into_iter().map(|job| job.id).collect(), change: Change::Cancel };
        if !changes.ids.is_empty() {
            agent.call(async || agent.client.change(&changes).await).await?;
        }
        let Some(next) = page.next else { return Ok(()) };
        query.before = Some(next);
    }
}
