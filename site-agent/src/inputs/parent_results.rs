//! Finds the inputs that are a parent job's results. Those may have gone elsewhere, or hold links that another site made.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use common::JobNo;
use common::cause::InputFault;
use scheduler::{InputPath, Job, Task};

use super::InputStore;
use crate::blocking;
use crate::results::results_place;
use crate::store::{StoreError, StoredJob};

/// How many jobs or tasks are read in one turn of the store.
const PAGE_SIZE: usize = 2_000;

/// The place for a task's results holds something else. `real` is where the results are, if it made any.
struct MisplacedResults {
    parent: JobNo,
    place: PathBuf,
    real: Option<PathBuf>,
}

impl InputStore {
    /// Points each input that is among a parent's results at where those really are.
    pub(super) async fn follow_results(
        &self,
        inputs: Vec<InputPath>,
        parents: &[JobNo],
    ) -> io::Result<Vec<InputPath>> {
        if parents.is_empty() {
            return Ok(inputs);
        }
        let unread =
            |error: StoreError| io::Error::other(format!("cannot look up the job's parents: {error}"));
        let parents = self.succeeded(parents).await.map_err(unread)?;
        let (inputs, parents) = blocking(move || {
            let parents = parents_overlapping(&inputs, parents);
            (inputs, parents)
        })
        .await;
        let mut misplaced = Vec::new();
        for parent in &parents {
            misplaced.extend(self.misplaced_results(parent).await.map_err(unread)?);
        }
        blocking(move || {
            let dirs = parents.iter().filter_map(|parent| parent.job.results.as_deref());
            let dirs = dirs
                .chain(misplaced.iter().filter_map(|results| results.real.as_deref()))
                .map(resolve_path)
                .collect();
            let follow = |input: InputPath| {
                let source = redirect(input.source, &misplaced)?;
                check_links(&source, &dirs).map(|()| InputPath { source, ..input })
            };
            inputs.into_iter().map(follow).collect::<Result<_, InputFault>>().map_err(io::Error::other)
        })
        .await
    }

    async fn succeeded(&self, jobs: &[JobNo]) -> Result<Vec<StoredJob>, StoreError> {
        let mut found = Vec::new();
        for page in jobs.chunks(PAGE_SIZE).map(<[JobNo]>::to_vec) {
            let read = self.core.store.read(move |db| page.into_iter().map(|job| db.job(job)).collect());
            let page: Vec<_> = read.await?;
            found.extend(
                page.into_iter().flatten().filter(|stored: &StoredJob| stored.progress.has_succeeded()),
            );
        }
        Ok(found)
    }

    async fn misplaced_results(&self, parent: &StoredJob) -> Result<Vec<MisplacedResults>, StoreError> {
        let (mut misplaced, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next {
            let (stored, job) = (parent.clone(), Arc::clone(&parent.job));
            let tasks = self.core.store.read(move |db| db.tasks(&stored, from, PAGE_SIZE)).await?;
            next = tasks.last().and_then(|(index, _)| index.checked_add(1));
            let look =
                move || Vec::from_iter(tasks.into_iter().filter_map(|task| find_misplaced(&job, task)));
            misplaced.extend(blocking(look).await);
        }
        Ok(misplaced)
    }
}

/// The parents whose results hold an input, or lie within one.
fn parents_overlapping(inputs: &[InputPath], mut parents: Vec<StoredJob>) -> Vec<StoredJob> {
    let sources: BTreeSet<_> = inputs.iter().flat_map(|input| input.source.ancestors()).collect();
    let enclosing: BTreeSet<_> = sources.into_iter().map(resolve_path).collect();
    let named: BTreeSet<_> = inputs.iter().map(|input| resolve_path(&input.source)).collect();
    parents.retain(|parent| {
        let dir = parent.job.results.as_deref().map(resolve_path);
        dir.is_some_and(|dir| enclosing.contains(&dir) || dir.ancestors().any(|dir| named.contains(dir)))
    });
    parents
}

fn find_misplaced(job: &Job, (index, task): (u32, Task)) -> Option<MisplacedResults> {
    let (end, place) = (task.end()?, results_place(job, index)?);
    let is_misplaced = match &end.results {
        // If they are gone from there, their owner has put things right.
        Some(real) => *real != place && real.exists(),
        None => place.read_dir().is_ok_and(|mut entries| entries.next().is_some()),
    };
    is_misplaced.then(|| MisplacedResults {
        parent: job.spec.number,
        place: resolve_path(&place),
        real: end.results.clone(),
    })
}

fn redirect(source: PathBuf, misplaced: &[MisplacedResults]) -> Result<PathBuf, InputFault> {
    for MisplacedResults { parent, place, real } in misplaced {
        let within = source.ancestors().filter(|&dir| resolve_path(dir) == *place).last();
        if let Some((real, rest)) = real.as_ref().zip(within.and_then(|dir| source.strip_prefix(dir).ok())) {
            return Ok(real.iter().chain(rest).collect());
        } else if within.is_some() || place.starts_with(resolve_path(&source)) {
            return Err(InputFault::WrongFiles {
                input: source.as_path().into(),
                place: place.as_path().into(),
                parent: *parent,
                actual: real.as_deref().map(Into::into),
            });
        }
    }
    Ok(source)
}

/// A link among results must not lead a later job to the user's other files.
fn check_links(source: &Path, results: &BTreeSet<PathBuf>) -> Result<(), InputFault> {
    match source.ancestors().map(resolve_path).filter(|dir| results.contains(dir)).last() {
        Some(dir) if !resolve_path(source).starts_with(&dir) => {
            Err(InputFault::LinkOutOfResults { input: source.into(), results: dir.as_path().into() })
        }
        _ => Ok(()),
    }
}

/// Gives one spelling to a path that may not exist yet: what does exist is resolved, and the rest is kept.
pub fn resolve_path(path: &Path) -> PathBuf {
    if runner::check_mounts(path).is_err() {
        return path.into();
    }
    let resolve = |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).as_deref().unwrap_or(path).components().collect()
}
