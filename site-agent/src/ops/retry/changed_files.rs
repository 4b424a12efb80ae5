//! Which script, inputs and lines a retry runs with: the stored ones, or those on the disk now.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use api::{JobRef, ProblemKind, RetryFiles};
use common::{JobSpec, Program, limits};
use scheduler::{InputPath, Job, JobSources};
use uuid::Uuid;

use super::RetrySelection;
use crate::agent::Agent;
use crate::blocking;
use crate::disk::fs_timeout;
use crate::inputs::{PinnedInputs, PlannedReads};
use crate::ops::describe::advice::{self, WithAdvice};
use crate::ops::{RequestError, invalid};

/// A job with the files that are on the disk now.
pub struct RevisedJob {
    pub job: Arc<Job>,
    _stored: Option<PinnedInputs>,
}

/// Why a job cannot run with its files as they are now.
#[derive(Debug, thiserror::Error)]
enum RevisionError {
    #[error("cannot read {0:?}: {1}")]
    Unreadable(PathBuf, std::io::Error),
    #[error("{0:?} is no longer text")]
    NotText(PathBuf),
    #[error("{0:?} {1}")]
    Encoding(PathBuf, Box<dyn std::error::Error + Send + Sync>),
    #[error("its #SBATCH lines have changed, and only a submit reads those: submit it again")]
    DirectivesChanged,
    #[error("cannot look for its interpreter: {0}")]
    Interpreter(std::io::Error),
    #[error(
        "it has {tasks} tasks, and its --each-line file now has {lines} lines: submit the new lines as a job of their own"
    )]
    LineCount { tasks: usize, lines: usize },
    #[error(
        "the line of task {0} has changed, and that task is not being retried: put the line back, or submit it again"
    )]
    OtherLineChanged(u32),
    #[error("the line of task {0} is over {most} bytes: shorten it", most = limits::LINE_BYTES)]
    LineTooLong(u32),
    #[error("{0}")]
    Inputs(Box<dyn std::error::Error + Send + Sync>),
    #[error("{}", .0.with_advice())]
    Invalid(#[from] common::BadJob),
}

/// Applies the user's choice of files, or refuses if they have changed and there is no choice. It gives `None` if
/// the job is to run with its stored files.
pub async fn choose(
    agent: &Arc<Agent>,
    id: &JobRef,
    selection: &RetrySelection,
    choice: Option<RetryFiles>,
    notices: &mut Vec<String>,
) -> Result<Option<RevisedJob>, RequestError> {
    let (job, id) = (&selection.job, JobRef { task: None, ..id.clone() });
    let has_files =
        matches!(job.spec.program, Program::Script { .. }) || job.spec.inputs.is_some() || job.has_lines;
    if !has_files || choice == Some(RetryFiles::AsSubmitted) {
        return Ok(None);
    }
    let Some(sources) = job.sources.as_deref() else {
        let cause = format!("an earlier release stored {id}, and did not record where its files came from");
        if choice == Some(RetryFiles::AsNow) {
            return Err(invalid(format!("{cause}: submit it again, or retry with --as-submitted")));
        }
        notices.push(format!("{cause}, so it runs with them as they were submitted"));
        return Ok(None);
    };
    if choice == Some(RetryFiles::AsNow) && !selection.is_unfinished {
        let revision = revise(agent, selection, sources, notices).await;
        return revision
            .map(Some)
            .map_err(|cause| invalid(format!("{id} cannot run with its files as they are now: {cause}")));
    }
    let changes = changes(agent, job, sources).await;
    if changes.is_empty() {
        return Ok(None);
    }
    let more = if changes.len() >= files::LISTED_CHANGES { ", and maybe more" } else { "" };
    let found =
        format!("the files of {id} have changed since they were stored ({}{more})", changes.join("; "));
    // The job's other tasks, and attempts out of reach that may yet succeed, were started or queued with the old files.
    let advice = if selection.is_unfinished {
        format!(
            "retry with --as-submitted to run the stored ones. All of a job's unfinished tasks share its files, so for --as-now, first wait for {id} to end, or cancel it"
        )
    } else {
        "retry with --as-now to run them as they are now, or with --as-submitted to run the stored ones"
            .into()
    };
    Err(ProblemKind::FilesChanged.because(format!("{found}: {advice}")).into())
}

async fn changes(agent: &Arc<Agent>, job: &Job, sources: &JobSources) -> Vec<String> {
    let mut changes = Vec::new();
    if let (Some(path), Program::Script { text, .. }) = (&sources.script, &job.spec.program) {
        match read_text(agent, job, path, limits::SCRIPT_BYTES).await {
            Ok(now) if now == *text => {}
            Ok(_) => changes.push(format!("the script {path:?} was edited")),
            Err(cause) => changes.push(cause.to_string()),
        }
    }
    if let Some(path) = &sources.lines {
        match read_lines(agent, job, path).await {
            Ok(now) if *now == *job.lines => {}
            Ok(_) => changes.push(format!("the --each-line file {path:?} was edited")),
            Err(cause) => changes.push(cause.to_string()),
        }
    }
    let (inputs, inline) = (fixed_inputs(job, sources), sources.inline.clone());
    changes.extend(agent.inputs.changed_inputs(job, inputs, inline, advice::input_error).await);
    changes
}

async fn revise(
    agent: &Arc<Agent>,
    selection: &RetrySelection,
    sources: &JobSources,
    notices: &mut Vec<String>,
) -> Result<RevisedJob, RevisionError> {
    let old = &selection.job;
    // The second half stays, since the job's standard input and the results of one that runs in place go by that.
    let uuid = Uuid::from_u64_pair(Uuid::new_v4().as_u64_pair().0, old.spec.uuid.as_u64_pair().1);
    let (mut job, mut spec) = (Job::clone(old), JobSpec { uuid, ..JobSpec::clone(&old.spec) });
    if let Some(path) = &sources.script {
        let text = read_text(agent, old, path, limits::SCRIPT_BYTES).await?;
        replace_script(agent, &mut spec, text).await?;
    }
    if let Some(path) = &sources.lines {
        let lines = read_lines(agent, old, path).await?;
        check_lines(selection, &lines)?;
        job.lines = lines.into();
    }
    let (inputs, mut stored) = (fixed_inputs(old, sources), None);
    if !inputs.is_empty() {
        let reader = PlannedReads {
            uid: spec.user.uid,
            place: spec.place.clone(),
            here: None,
            inputs: inputs.clone(),
            args: spec.args.clone(),
            lines: job.lines.clone(),
            after: job.after.iter().copied().collect(),
        };
        notices.extend(
            agent
                .inputs
                .check_unfinished_results(reader)
                .await
                .map_err(|error| RevisionError::Inputs(error.into()))?,
        );
        let base =
            spec.inputs.map(|manifest| files::StoredInputs { manifest, only: Some(sources.inline.clone()) });
        let new = stored.insert(
            agent
                .inputs
                .store(spec.user.uid, base, inputs, &job.after, job.claimed_dir().map(Into::into))
                .await
                .map_err(|error| RevisionError::Inputs(error.with_advice().into()))?,
        );
        spec.inputs = Some(new.manifest);
        job.input_bytes = new.bytes;
    }
    spec.validate()?;
    let submitted_as = sources.submitted_as.or(Some(old.spec.uuid));
    job.sources = Some(JobSources { submitted_as, ..sources.clone() }.into());
    job.spec = spec.into();
    Ok(RevisedJob { job: job.into(), _stored: stored })
}

async fn replace_script(agent: &Agent, spec: &mut JobSpec, new: String) -> Result<(), RevisionError> {
    let Program::Script { text, .. } = &mut spec.program else { return Ok(()) };
    let is_directive = |line: &&str| line.starts_with(slurm_dialect::header::DIRECTIVE_PREFIX);
    if !text.lines().filter(is_directive).eq(new.lines().filter(is_directive)) {
        return Err(RevisionError::DirectivesChanged);
    }
    // The interpreter that `#!/usr/bin/env` finds is among what a site must have.
    let scripts = [std::mem::replace(text, new.clone()), new];
    let (env, account) = (spec.env.clone(), agent.accounts.account(spec.user.uid).await);
    let find = move || {
        let of = |script: &str| runner::env_interpreter(Some(script), Path::new(""), &env);
        Ok([of(&scripts[0])?, of(&scripts[1])?])
    };
    let found =
        fs_timeout::brief(move || runner::Account::act(account.as_ref(), find).flatten()).await.flatten();
    let [before, now] = found.map_err(RevisionError::Interpreter)?;
    if before != now {
        spec.readable_paths.retain(|path| Some(path) != before.as_ref());
        spec.readable_paths.extend(now);
    }
    Ok(())
}

/// A task is known by its line's number, so only the lines of those that run again may differ.
fn check_lines(selection: &RetrySelection, lines: &[String]) -> Result<(), RevisionError> {
    let old = &selection.job.lines;
    if lines.len() != old.len() {
        return Err(RevisionError::LineCount { tasks: old.len(), lines: lines.len() });
    }
    for (index, (before, now)) in (1..).zip(old.iter().zip(lines)) {
        if before != now && !selection.includes(index) {
            return Err(RevisionError::OtherLineChanged(index));
        } else if now.len() > limits::LINE_BYTES {
            return Err(RevisionError::LineTooLong(index));
        }
    }
    Ok(())
}

/// The inputs that have been stored. Those that parents have yet to make will be read when they have.
fn fixed_inputs(job: &Job, sources: &JobSources) -> Vec<InputPath> {
    let late: std::collections::HashSet<_> = job.late_inputs.iter().map(|input| &input.name).collect();
    sources.inputs.iter().filter(|input| !late.contains(&input.name)).cloned().collect()
}

async fn read_lines(agent: &Arc<Agent>, job: &Job, path: &Path) -> Result<Vec<String>, RevisionError> {
    let text = read_text(agent, job, path, limits::LINES_BYTES).await?;
    Ok(blocking(move || api::text::task_lines(&text).map(|(_, line)| line.into()).collect()).await)
}

/// Reads a file with the rights of the job's user, and as the command line does at a submit.
async fn read_text(
    agent: &Arc<Agent>,
    job: &Job,
    path: &Path,
    limit: usize,
) -> Result<String, RevisionError> {
    let (agent, account) = (agent.clone(), agent.accounts.account(job.spec.user.uid).await);
    let source = path.to_owned();
    let read = move || files::read_source(&agent.keeper_dirs, account.as_ref(), &source, limit);
    let bytes = fs_timeout::long(vec![path.into()], read).await.flatten();
    let bytes = bytes.map_err(|error| RevisionError::Unreadable(path.into(), error))?;
    if bytes.contains(&0) {
        return Err(RevisionError::NotText(path.into()));
    }
    blocking(move || api::text::decode(bytes))
        .await
        .map_err(|error| RevisionError::Encoding(path.into(), error.into()))
}
