//! Keeps a job from reading the results of another that has not ended, which would be only a part of them.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use common::{JobNo, WorkingDirectory};
use scheduler::{InputPath, Job};

use super::{InputStore, resolve_path};
use crate::core::AgentCore;
use crate::disk::fs_timeout;
use crate::logging::job_ref;

/// The most jobs under one input that are looked at, so that a submit costs the same in any queue.
/// The folders of any others are left out when the input is stored.
const MAX_JOBS_PER_INPUT: usize = 256;

/// All the ways in which a new job names files that it may read.
pub struct PlannedReads {
    pub uid: u32,
    pub place: WorkingDirectory,
    /// The directory that the job was submitted from.
    pub here: Option<PathBuf>,
    pub inputs: Vec<InputPath>,
    pub args: Vec<String>,
    pub lines: Arc<[String]>,
    pub after: HashSet<JobNo>,
}

/// Why a job is refused for what it would read.
#[derive(Debug, thiserror::Error)]
pub enum UnfinishedResultsError {
    /// `subject` says how the job would reach the results, as in "the input x holds".
    #[error(
        "{subject} the results of {id}, which has not ended, so {dir} is not whole yet: add --after {id}, or copy what you need from there"
    )]
    Unfinished { subject: String, id: api::JobRef, dir: String },
    #[error("cannot look at the job's inputs: {0}")]
    Unreadable(#[from] std::io::Error),
}

impl InputStore {
    /// Refuses a job that names unfinished results. Returns a notice if some only happen to lie under an input.
    pub async fn check_unfinished_results(
        &self,
        reader: PlannedReads,
    ) -> Result<Option<String>, UnfinishedResultsError> {
        if let WorkingDirectory::InPlace { dir, .. } = &reader.place {
            // A job that has yet to be read from the store has not started, so it has left no files.
            if self.core.view(|site| site.jobs_with_results_below(dir).next().is_none()) {
                return Ok(None);
            }
        } else if reader.inputs.is_empty() {
            return Ok(None);
        } else {
            self.core.until_backlog_read().await;
        }
        let core = self.core.clone();
        let paths = reader.inputs.iter().map(|input| input.source.clone()).collect();
        fs_timeout::long(paths, move || reader.check(&core)).await?
    }

    /// Whether `dir` is the results folder of an unfinished job. This blocks.
    pub(super) fn is_being_filled(&self, dir: &Path, uid: u32) -> bool {
        self.core.view(|site| site.job_with_results_in(dir).cloned()).is_some_and(|job| may_write(&job, uid))
    }
}

impl PlannedReads {
    fn check(&self, core: &AgentCore) -> Result<Option<String>, UnfinishedResultsError> {
        if let WorkingDirectory::InPlace { dir, .. } = &self.place {
            return self.check_arguments(core, dir, Path::new("")).map(|()| None);
        }
        let mut notice = None;
        for InputPath { source, name } in &self.inputs {
            let (real, subject) = (resolve_path(source), format!("the input {}", source.display()));
            // An API client may have spelled its default folder with links, and so may a job of release 0.1.0.
            let spellings = if real == *source { vec![&real] } else { vec![&real, source] };
            // Past a `..`, a path's ancestors need not hold it.
            for path in spellings.into_iter().filter(|path| !has_parent_dir(path)) {
                if let Some(job) = self.writer(core, path.ancestors()) {
                    return Err(refusal(core, &format!("{subject} is among"), &job));
                }
                let below = self.writers_below(core, path);
                let Some(first) = below.first() else { continue };
                // Whoever sends the folder that they work in does not mean the results that are gathering in it.
                let is_workspace = name.as_os_str().is_empty()
                    || self.here.as_ref().is_some_and(|here| here.starts_with(path));
                if !is_workspace && let Some(job) = below.iter().find(|job| !has_default_results(job)) {
                    return Err(refusal(core, &format!("{subject} holds"), job));
                }
                self.check_arguments(core, path, name)?;
                notice.get_or_insert_with(|| {
                    let (id, dir) = describe(core, first);
                    format!("{subject} goes without the results of jobs that have not ended, such as {id}'s in {dir}: add --after {id} if the job needs those")
                });
            }
        }
        Ok(notice)
    }

    /// Looks for an argument that leads to unfinished results under `source`, which the job sees as `name`.
    fn check_arguments(
        &self,
        core: &AgentCore,
        source: &Path,
        name: &Path,
    ) -> Result<(), UnfinishedResultsError> {
        let texts = self.args.iter().chain(self.lines.iter());
        for word in texts.flat_map(|text| possible_paths(text)) {
            let given: PathBuf =
                Path::new(word).components().filter(|&part| part != Component::CurDir).collect();
            let Ok(rest) = given.strip_prefix(source).or_else(|_| given.strip_prefix(name)) else { continue };
            if rest.is_absolute() || has_parent_dir(rest) {
                continue;
            }
            let path = source.join(rest);
            let Some(job) = self.writer(core, path.ancestors().take(rest.iter().count())) else { continue };
            // A bare word may have the name of a folder by chance.
            if word.contains('/') || path.exists() {
                return Err(refusal(core, &format!("the job names {word:?}, which is among"), &job));
            }
        }
        Ok(())
    }

    /// A job that this one does not follow, and whose results go to one of `dirs`.
    fn writer<'a>(&self, core: &AgentCore, dirs: impl Iterator<Item = &'a Path>) -> Option<Arc<Job>> {
        let jobs: Vec<_> =
            core.view(|site| dirs.filter_map(|dir| site.job_with_results_in(dir).cloned()).collect());
        jobs.into_iter().find(|job| !self.after.contains(&job.spec.number) && may_write(job, self.uid))
    }

    fn writers_below(&self, core: &AgentCore, dir: &Path) -> Vec<Arc<Job>> {
        let mut jobs: Vec<_> = core.view(|site| {
            let others =
                site.jobs_with_results_below(dir).filter(|job| !self.after.contains(&job.spec.number));
            others.take(MAX_JOBS_PER_INPUT).cloned().collect()
        });
        jobs.retain(|job| may_write(job, self.uid));
        jobs
    }
}

/// Whether the job's results go to `gridlb-SITE-NUMBER`, and not to a folder that its user chose.
pub fn has_default_results(job: &Job) -> bool {
    job.default_folder_of() == Some(job.spec.number)
}

/// Anyone can name any path as `--results`. Another user's job counts only once the folder is really theirs.
fn may_write(job: &Job, reader: u32) -> bool {
    let owner = job.spec.user.uid;
    owner == reader
        || job.results.as_ref().is_some_and(|dir| dir.metadata().is_ok_and(|found| found.uid() == owner))
}

/// Returns an argument as a whole, and the words that a shell would find in it.
fn possible_paths(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| c.is_whitespace() || "\"'`;|&<>()=".contains(c));
    std::iter::once(text).chain(words.filter(move |word| word.len() < text.len()))
}

fn has_parent_dir(path: &Path) -> bool {
    path.components().any(|part| part == Component::ParentDir)
}

fn describe(core: &AgentCore, job: &Job) -> (api::JobRef, String) {
    let dir = job.results.clone().unwrap_or_default();
    (core.view(|site| job_ref(site, job.spec.number)), dir.display().to_string())
}

fn refusal(core: &AgentCore, subject: &str, job: &Job) -> UnfinishedResultsError {
    let (id, dir) = describe(core, job);
    UnfinishedResultsError::Unfinished { subject: subject.into(), id, dir }
}
