//! Puts the files of the attempt that stands in their place, and deletes what other attempts of its task had sent.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use common::Note;
use runner::Account;
use scheduler::{Event, Job, Land, Landed, Staged};

use super::{results_place, staging_key};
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
                for attempt in (1..=attempts).filter(|&attempt| Some(attempt) != standing) {
                    discard_staged(&job, index, attempt);
                }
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

/// Blocks.
pub fn discard_staged(job: &Job, index: u32, attempt: u32) {
    let Some(dest) = results_place(job, index) else { return };
    if let Err(error) = runner::unstage(&dest, &staging_key(job, index, attempt)) {
        tracing::warn!(%error, ?dest, "cannot delete the files of an attempt that does not stand");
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
