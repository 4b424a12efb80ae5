//! Puts the files of the attempt that stands in their place, and deletes what other attempts of its task had sent.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::Note;
use runner::Account;
use scheduler::{Event, Job, LandResults, LandedResults, StagedFiles};

use super::ResultsCollector;
use super::paths::{attempt_dir, place_in, results_dir, staging_key};
use crate::blocking;
use crate::disk::fs_timeout;

impl ResultsCollector {
    /// Moves a task's staged files into place, and tells the scheduler where they are.
    pub async fn land(self: Arc<Self>, LandResults { job, index, attempts, landing }: LandResults) {
        for loser in &landing.losers {
            self.stop(loser.ticket).await;
            self.remove_logs(job.spec.number, index, loser.number).await;
        }
        let winner = landing.staged.as_ref().and(landing.end.attempt).map(|(attempt, _)| attempt);
        let others: Vec<_> = (1..=attempts).filter(|&attempt| Some(attempt) != winner).collect();
        let began = Instant::now();
        let moved = loop {
            match self.try_to_land(job.clone(), index, others.clone(), landing.staged.clone()).await {
                Err(error)
                    if fs_timeout::is_transient(&error) && began.elapsed() < self.settings.lost_after =>
                {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                moved => break moved.transpose(),
            }
        };
        let landed = match (landing.staged, moved) {
            (Some(staged), Some(moved)) => blocking(move || describe_move(staged, moved)).await,
            _ => LandedResults::default(),
        };
        self.core.handle(Event::Landed { job: job.spec.number, index, landed });
    }

    /// Returns where the staged files now are, if there are any.
    async fn try_to_land(
        &self,
        job: Arc<Job>,
        index: u32,
        others: Vec<u32>,
        staged: Option<StagedFiles>,
    ) -> io::Result<Option<PathBuf>> {
        let account = self.accounts.exact_account(job.spec.user.uid).await?;
        let work = move || {
            discard_staged(&job, index, &others);
            staged.map(|StagedFiles { path, inode, dest }| files::land(&path, inode, &dest)).transpose()
        };
        blocking(move || Account::act(account.as_ref(), work)).await?
    }
}

/// Deletes what these attempts of a task had sent and was never given its name. This blocks.
pub fn discard_staged(job: &Job, index: u32, attempts: &[u32]) {
    let (Some(results), Some(&last)) = (results_dir(job), attempts.iter().max()) else { return };
    let unstage = |dir: &Path| {
        let dest = place_in(dir.into(), job, index);
        for &attempt in attempts {
            if let Err(error) = files::unstage(&dest, &staging_key(job, index, attempt)) {
                tracing::warn!(%error, ?dest, "cannot delete the files of an attempt that does not stand");
            }
        }
    };
    unstage(&results);
    // An attempt that failed was bound for a folder beside the results, whose number is at most its own.
    for dir in (1..=last).map(|ordinal| attempt_dir(&results, ordinal)).filter(|dir| dir.is_dir()) {
        unstage(&dir);
        // This removes it only if nothing has arrived there.
        let _ = std::fs::remove_dir(dir);
    }
}

/// Says what the task's owner must know about how the move went. This blocks.
fn describe_move(StagedFiles { path, dest, .. }: StagedFiles, moved: io::Result<PathBuf>) -> LandedResults {
    let wanted = dest.display().to_string();
    match moved {
        Ok(place) => {
            let note = (place != dest).then(|| displaced(&dest, &place, "it was taken after the submit"));
            LandedResults { results: Some(place), note }
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            LandedResults { results: None, note: Some(Note::ResultsRemoved { wanted }) }
        }
        // A folder beside its place moves in one step, so it is still whole.
        Err(error) if path.parent() != Some(&dest) && path.exists() => {
            LandedResults { note: Some(displaced(&dest, &path, error)), results: Some(path) }
        }
        Err(error) => {
            let note =
                Note::ResultsSplit { wanted, rest: path.display().to_string(), cause: error.to_string() };
            LandedResults { results: Some(dest), note: Some(note) }
        }
    }
}

/// Returns the note that tells a user that results are not where they were wanted.
pub fn displaced(wanted: &Path, actual: &Path, cause: impl ToString) -> Note {
    let [wanted, actual] = [wanted, actual].map(|path| path.display().to_string());
    Note::ResultsDisplaced { wanted, actual, cause: cause.to_string() }
}
