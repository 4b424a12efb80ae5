//! Puts the files of the attempt that stands in their place, and deletes what other attempts of its task had sent.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use common::Note;
use runner::Account;
use scheduler::{Event, Job, Land, Landed, Staged};

use super::{attempt_dir, place_in, results_dir, staging_key};
use crate::agent::Agent;
use crate::blocking;

impl Agent {
    pub async fn land(self: Arc<Self>, Land { job, index, attempts, landing }: Land) {
        for loser in &landing.losers {
            self.collector.stop(loser.ticket).await;
            self.remove_logs(job.spec.number, index, loser.number).await;
        }
        let (number, account) = (job.spec.number, self.trust.account(job.spec.user.uid).await);
        let land = move || {
            let standing = landing.staged.as_ref().and(landing.end.attempt).map(|(attempt, _)| attempt);
            let work = || {
                let others: Vec<_> = (1..=attempts).filter(|&attempt| Some(attempt) != standing).collect();
                discard_staged(&job, index, &others);
                landing.staged.as_ref().map(move_into_place).unwrap_or_default()
            };
            Account::act(account.as_ref(), work).unwrap_or_else(|error| {
                landing.staged.as_ref().map(|staged| left_staged(staged, &error)).unwrap_or_default()
            })
        };
        let landed = blocking(land).await;
        self.handle(Event::Landed { job: number, index, landed });
    }
}

/// Deletes what these attempts of a task had sent and was never given its name. Blocks.
pub fn discard_staged(job: &Job, index: u32, attempts: &[u32]) {
    let (Some(results), Some(&last)) = (results_dir(job), attempts.iter().max()) else { return };
    let unstage = |dir: &Path| {
        let dest = place_in(dir.into(), job, index);
        for &attempt in attempts {
            if let Err(error) = runner::unstage(&dest, &staging_key(job, index, attempt)) {
                tracing::warn!(%error, ?dest, "cannot delete the files of an attempt that does not stand");
            }
        }
    };
    unstage(&results);
    // One that failed was bound for a folder beside the results, whose number is at most its own.
    for dir in (1..=last).map(|ordinal| attempt_dir(&results, ordinal)).filter(|dir| dir.is_dir()) {
        unstage(&dir);
        // This removes it only if nothing has arrived there.
        let _ = std::fs::remove_dir(dir);
    }
}

fn move_into_place(staged @ Staged { path, inode, dest }: &Staged) -> Landed {
    match runner::land(path, *inode, dest) {
        Ok(place) => {
            let note = (place != *dest).then(|| displaced(dest, &place, "it was taken after the submit"));
            Landed { results: Some(place), note }
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Landed { results: None, note: Some(Note::ResultsRemoved { wanted: dest.display().to_string() }) }
        }
        Err(error) => left_staged(staged, &error),
    }
}

fn left_staged(Staged { path, dest, .. }: &Staged, error: &std::io::Error) -> Landed {
    Landed { results: Some(path.clone()), note: Some(displaced(dest, path, error)) }
}

pub fn displaced(wanted: &Path, actual: &Path, cause: impl ToString) -> Note {
    let [wanted, actual] = [wanted, actual].map(|path| path.display().to_string());
    Note::ResultsDisplaced { wanted, actual, cause: cause.to_string() }
}
