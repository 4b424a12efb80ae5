//! Inputs that are a parent's results. Those may have gone elsewhere, or hold links that another site made.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use common::JobNo;
use scheduler::{InputPath, Job, Task};

use crate::agent::Agent;
use crate::blocking;
use crate::collect::results_place;
use crate::store::{StoreError, StoredJob};

/// Jobs or tasks read in one turn of the store.
const PAGE: usize = 2_000;

/// A place for a task's results that holds something else, and where they are if it made any.
struct Detour {
    parent: JobNo,
    place: PathBuf,
    real: Option<PathBuf>,
}

impl Agent {
    /// Points each input that is among a parent's results at where those really are.
    pub(super) async fn follow_results(
        &self,
        inputs: Vec<InputPath>,
        parents: &[JobNo],
    ) -> Result<Vec<InputPath>, String> {
        if parents.is_empty() {
            return Ok(inputs);
        }
        let unread = |error: StoreError| format!("cannot look up the job's parents: {error}");
        let parents = self.succeeded(parents).await.map_err(unread)?;
        let (inputs, parents) = blocking(move || {
            let parents = feeding(&inputs, parents);
            (inputs, parents)
        })
        .await;
        let mut detours = Vec::new();
        for parent in &parents {
            detours.extend(self.detours(parent).await.map_err(unread)?);
        }
        blocking(move || {
            let dirs = parents.iter().filter_map(|parent| parent.job.results.as_deref());
            let dirs =
                dirs.chain(detours.iter().filter_map(|detour| detour.real.as_deref())).map(tidy).collect();
            let follow = |input: InputPath| {
                let source = redirect(input.source, &detours)?;
                check_links(&source, &dirs).map(|()| InputPath { source, ..input })
            };
            inputs.into_iter().map(follow).collect()
        })
        .await
    }

    async fn succeeded(&self, jobs: &[JobNo]) -> Result<Vec<StoredJob>, StoreError> {
        let mut found = Vec::new();
        for page in jobs.chunks(PAGE).map(<[JobNo]>::to_vec) {
            let read = self.store.read(move |db| page.into_iter().map(|job| db.job(job)).collect());
            let page: Vec<_> = read.await?;
            found.extend(
                page.into_iter().flatten().filter(|stored: &StoredJob| stored.progress.has_succeeded()),
            );
        }
        Ok(found)
    }

    async fn detours(&self, parent: &StoredJob) -> Result<Vec<Detour>, StoreError> {
        let (mut detours, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next {
            let (stored, job) = (parent.clone(), Arc::clone(&parent.job));
            let tasks = self.store.read(move |db| db.tasks(&stored, from, PAGE)).await?;
            next = tasks.last().and_then(|(index, _)| index.checked_add(1));
            let look = move || Vec::from_iter(tasks.into_iter().filter_map(|task| detour(&job, task)));
            detours.extend(blocking(look).await);
        }
        Ok(detours)
    }
}

/// The parents whose results hold an input, or lie within one.
fn feeding(inputs: &[InputPath], mut parents: Vec<StoredJob>) -> Vec<StoredJob> {
    let sources: BTreeSet<_> = inputs.iter().flat_map(|input| input.source.ancestors()).collect();
    let on_the_way: BTreeSet<_> = sources.into_iter().map(tidy).collect();
    let named: BTreeSet<_> = inputs.iter().map(|input| tidy(&input.source)).collect();
    parents.retain(|parent| {
        let dir = parent.job.results.as_deref().map(tidy);
        dir.is_some_and(|dir| on_the_way.contains(&dir) || dir.ancestors().any(|dir| named.contains(dir)))
    });
    parents
}

fn detour(job: &Job, (index, task): (u32, Task)) -> Option<Detour> {
    let (end, place) = (task.end()?, results_place(job, index)?);
    let strayed = match &end.results {
        // If they are gone from there, their owner has put things right.
        Some(real) => *real != place && real.exists(),
        None => place.read_dir().is_ok_and(|mut entries| entries.next().is_some()),
    };
    strayed.then(|| Detour { parent: job.spec.number, place: tidy(&place), real: end.results.clone() })
}

fn redirect(source: PathBuf, detours: &[Detour]) -> Result<PathBuf, String> {
    for Detour { parent, place, real } in detours {
        let within = source.ancestors().filter(|&dir| tidy(dir) == *place).last();
        if let Some((real, rest)) = real.as_ref().zip(within.and_then(|dir| source.strip_prefix(dir).ok())) {
            return Ok(real.iter().chain(rest).collect());
        } else if within.is_some() || place.starts_with(tidy(&source)) {
            let fate =
                real.as_ref().map_or("made none".into(), |real| format!("put its own in {}", real.display()));
            return Err(format!(
                "the input {} would hold the wrong files: {} has other files than job {}'s, which {fate}: \
                 move those away, and submit again",
                source.display(),
                place.display(),
                parent.0
            ));
        }
    }
    Ok(source)
}

/// A link among results must not lead a later job to the user's other files.
fn check_links(source: &Path, results: &BTreeSet<PathBuf>) -> Result<(), String> {
    match source.ancestors().map(tidy).filter(|dir| results.contains(dir)).last() {
        Some(dir) if !tidy(source).starts_with(&dir) => Err(format!(
            "the input {} is a link that leads out of the results in {}: have that job copy the file instead",
            source.display(),
            dir.display()
        )),
        _ => Ok(()),
    }
}

/// One spelling for a path that may not exist yet: what does exist is resolved, and the rest is kept.
pub fn tidy(path: &Path) -> PathBuf {
    if runner::check_mounts(path).is_err() {
        return path.into();
    }
    let resolve = |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).as_deref().unwrap_or(path).components().collect()
}
