//! Turns a request into a job, refusing whatever is malformed, missing or past a limit.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use api::NewJob;
use common::{JobNo, JobSpec, Program, Requirements, Resources, WorkingDirectory};
use runner::Account;
use scheduler::{InputPath, Job, JobSources};
use uuid::Uuid;

use super::dependencies::{self, Dependencies};
use super::scheduling::{self, SchedulingOptions};
use super::uploads::UploadDir;
use super::validation::{check_limits, checked_duration, task_indices};
use crate::agent::Agent;
use crate::disk::fs_timeout;
use crate::inputs::{PinnedInputs, PlannedReads, resolve_path};
use crate::ops::sites::find_site;
use crate::ops::{Caller, RequestError, invalid};

/// A job that has been admitted, and that the scheduler has yet to give a number. It keeps its stored inputs alive.
pub struct UnnumberedJob {
    pub job: Job,
    /// Where its results folder is made, unless the job names one.
    pub results_in: Option<PathBuf>,
    _stored: Option<PinnedInputs>,
}

/// Checks a request, stores its inputs and builds its job. Warnings for the user are added to `notices`.
pub async fn admit(
    agent: &Arc<Agent>,
    caller: Caller,
    uuid: Uuid,
    request: NewJob,
    notices: &mut Vec<String>,
) -> Result<UnnumberedJob, RequestError> {
    check_limits(&request)?;
    caller.check_priority(request.priority)?;
    let tasks = task_indices(&request)?;
    let site = request.site.as_ref().map(|name| agent.core.view(|site| find_site(site, name))).transpose()?;
    let resources =
        Resources { cores: request.cores.unwrap_or(1), memory: request.memory_bytes, gpus: request.gpus };
    let requirements = Requirements::new(resources, request.require.clone());
    let user = agent.accounts.user(caller.uid).await;
    let estimate = checked_duration(request.estimate_seconds, "--estimate")?;
    let (place, real_results) = place(agent, caller, &request).await?;
    let SchedulingOptions { queue, deadline, budget, reservation } =
        scheduling::resolve(agent, (caller, &user), &request, (tasks.len(), &requirements, &place), notices)?;
    let declared = declared_inputs(&request);
    let sources = sources(&request);
    let Dependencies { after, inputs, late_inputs } =
        dependencies::resolve(agent, caller, &request.after, declared.clone(), notices).await?;
    let has_lines = request.lines.is_some();
    let lines = Arc::<[String]>::from(request.lines.unwrap_or_default());
    let reader = PlannedReads {
        uid: caller.uid,
        place: place.clone(),
        here: request.submit_dir.clone(),
        inputs: declared,
        args: request.command.iter().skip(1).cloned().collect(),
        lines: lines.clone(),
        after: after.iter().copied().collect(),
    };
    notices.extend(agent.inputs.check_unfinished_results(reader).await.map_err(invalid)?);

    let mut words = request.command.into_iter();
    let first = words.next().ok_or_else(|| invalid("the command is empty: name a program or a script"))?;
    let name = request.name.unwrap_or_else(|| first.rsplit('/').next().unwrap_or_default().into());
    let results_in = if place == WorkingDirectory::Fresh { request.submit_dir } else { None };
    let mut spec = JobSpec {
        uuid,
        number: JobNo(0),
        user,
        program: match request.script {
            Some(text) => Program::Script { name: first, text },
            None => Program::Path(first.into()),
        },
        args: words.collect(),
        env: request.env.into(),
        readable_paths: request.needs,
        place,
        requirements: requirements.into(),
        time_limit: checked_duration(request.time_limit_seconds, "--time")?,
        inputs: None,
        outputs: request.outputs,
        slurm: request.slurm,
        reservation,
        process: request.process.unwrap_or_default(),
        stdin: request.stdin,
    };
    spec.validate()?;
    files::check_outputs(&spec.outputs)?;
    let stored = store_inputs(agent, caller, inputs, request.files, &after).await?;
    spec.inputs = stored.as_ref().map(|stored| stored.manifest);
    // In a directory that its owner cannot write to, the job runs at home.
    if agent.proofs.write(&spec).await.is_err()
        && let WorkingDirectory::InPlace { proof, .. } = &mut spec.place
    {
        *proof = None;
    }
    let job = Job {
        spec: spec.into(),
        name,
        tasks,
        is_array: request.array.is_some() || has_lines,
        estimate,
        site,
        retries: request.retries,
        submitted: Default::default(),
        // Folders beside it are named by adding to its name, which a last slash would spoil.
        results: request.results.map(|dir| dir.components().collect()),
        real_results,
        at_once: request.at_once,
        priority: request.priority,
        queue,
        budget,
        class: request.class,
        deadline,
        held: request.held,
        after,
        late_inputs,
        input_bytes: stored.as_ref().map_or(0, |stored| stored.bytes),
        has_lines,
        lines,
        sources,
    };
    Ok(UnnumberedJob { job, results_in, _stored: stored })
}

/// Stores the inputs together with the files that came in the request. It gives `None` if there are neither.
async fn store_inputs(
    agent: &Arc<Agent>,
    caller: Caller,
    mut inputs: Vec<InputPath>,
    files: Vec<api::InlineFile>,
    after: &[JobNo],
) -> Result<Option<PinnedInputs>, RequestError> {
    let mut _upload_dir = None;
    if !files.is_empty() {
        let (dir, written) = UploadDir::write(agent, caller, files).await?;
        inputs.extend(written);
        _upload_dir = Some(dir);
    }
    if inputs.is_empty() {
        return Ok(None);
    }
    Ok(Some(agent.inputs.store(caller.uid, None, inputs, after, None).await?))
}

fn declared_inputs(request: &NewJob) -> Vec<InputPath> {
    request.inputs.iter().cloned().map(|api::Input { source, name }| InputPath { source, name }).collect()
}

/// Records where the job's files came from, for a retry. It is `None` for a job that has no files.
fn sources(request: &NewJob) -> Option<Box<JobSources>> {
    let sources = JobSources {
        script: request.script.as_ref().and(request.script_source.clone()),
        lines: request.lines.as_ref().and(request.lines_source.clone()),
        inputs: declared_inputs(request),
        inline: request.files.iter().map(|file| file.name.clone()).collect(),
        submitted_as: None,
    };
    let has_files = request.script.is_some() || request.lines.is_some() || sources != JobSources::default();
    has_files.then(|| sources.into())
}

/// Decides where the job runs. It also returns `results` with its links resolved, if it has any, so that a folder
/// is known by one name however it is spelled.
async fn place(
    agent: &Agent,
    caller: Caller,
    request: &NewJob,
) -> Result<(WorkingDirectory, Option<Box<Path>>), RequestError> {
    let account = agent.accounts.account(caller.uid).await;
    let travels = request.results.is_some()
        || !request.inputs.is_empty()
        || !request.files.is_empty()
        || !request.outputs.is_empty();
    match (&request.workdir, &request.results) {
        (Some(_), _) if travels => Err(invalid(
            "a job that runs in place reads and writes its files there: leave out --results, --input and --output",
        )),
        (Some(dir), _) => {
            let dir = inspect(account, dir.clone(), enter).await.map_err(|(dir, error)| {
                invalid(format!(
                    "cannot run in {}: {error}: give --workdir a directory that you can enter",
                    dir.display()
                ))
            })?;
            Ok((
                WorkingDirectory::InPlace { proof: agent.settings.shares(&dir).then(Uuid::new_v4), dir },
                None,
            ))
        }
        (None, Some(dir)) => {
            let resolved = inspect(account, dir.clone(), |dir| is_vacant(dir).map(|()| resolve_path(dir)));
            let resolved = resolved.await.map_err(|(dir, error)| {
                invalid(format!(
                    "cannot put results in {}: {error}: give --results a new or empty directory",
                    dir.display()
                ))
            })?;
            // The store holds only text, and a link may lead to a name that is not.
            let is_news = resolved.as_os_str() != dir.as_os_str() && resolved.to_str().is_some();
            Ok((WorkingDirectory::Fresh, is_news.then(|| resolved.into())))
        }
        (None, None) => Ok((WorkingDirectory::Fresh, None)),
    }
}

/// Looks at a path with the caller's rights.
async fn inspect<T: Send + 'static>(
    account: Option<Account>,
    path: PathBuf,
    look: fn(&Path) -> io::Result<T>,
) -> Result<T, (PathBuf, io::Error)> {
    let target = path.clone();
    let seen = fs_timeout::brief(move || Account::act(account.as_ref(), || look(&target)).flatten());
    seen.await.flatten().map_err(|error| (path, error))
}

/// Resolving the path alone would not show whether the directory can be entered.
fn enter(dir: &Path) -> io::Result<PathBuf> {
    dir.join(".").metadata()?;
    dir.canonicalize()
}

fn is_vacant(dir: &Path) -> io::Result<()> {
    match dir.read_dir().map(|mut entries| entries.next()) {
        Ok(Some(_)) => Err(io::ErrorKind::DirectoryNotEmpty.into()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}
