//! `POST /jobs`: checks a request, and answers once the job is on disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use api::{NewJob, ProblemKind, Submitted};
use axum::Json;
use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use common::{BadJob, Indices, JobNo, JobSpec, Now, Place, Profile, Program, limits};
use runner::Account;
use scheduler::{Job, MemberView, Site, SubmitError};
use uuid::Uuid;

use super::Shared;
use super::caller::Caller;
use super::describe::job_ref;
use super::reply::{Failure, Reply, invalid};
use super::sites::find_site;
use crate::agent::{Agent, DiskFull};
use crate::{blocking, lock};

/// How long a job that fits nowhere waits for a site that has just joined to say what it offers.
const NEWCOMER_PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_ESTIMATE: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

pub async fn submit(
    State(server): Shared,
    caller: Caller,
    body: Result<Json<NewJob>, JsonRejection>,
) -> Reply<Submitted> {
    let Json(request) = body?;
    let uuid = request.uuid.unwrap_or_else(Uuid::new_v4);
    while !lock(&server.submitting).insert(uuid) {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    // In a task of its own, so that a caller who hangs up cannot leave it half done.
    let submitting = tokio::spawn(async move {
        let number = accept(&server.agent, caller, uuid, request).await;
        lock(&server.submitting).remove(&uuid);
        number.map(|number| Submitted { id: server.agent.view(|site| job_ref(site, number)) })
    });
    submitting.await.map_err(|error| ProblemKind::Unavailable.because(error))?.map(Json)
}

async fn accept(agent: &Arc<Agent>, caller: Caller, uuid: Uuid, request: NewJob) -> Result<JobNo, Failure> {
    // If the disk was full before the look or during it, the job may be queued and not yet stored.
    let (was_full, looker) = (agent.is_disk_full(), agent.clone());
    let (known, is_full) =
        agent.store.read(move |db| Ok((db.submitted_as(uuid)?, looker.is_disk_full()))).await?;
    match known {
        Some((number, uid)) if uid == caller.uid => return Ok(number),
        Some(_) => return Err(invalid("another user's job has that UUID: choose a new one")),
        None => {}
    }
    if was_full || is_full || agent.runner.is_short_of_room() {
        return Err(DiskFull.into());
    }
    let (job, default_results) = draft(agent, caller, uuid, request).await?;
    let deadline = Instant::now() + NEWCOMER_PATIENCE;
    let submitted = loop {
        let (submitted, has_newcomer) = agent.change(|site, now| {
            let submitted = queue(site, now, job.clone(), default_results.as_deref());
            let is_new = |view: MemberView| view.member.profile == Profile::default();
            let unfit = matches!(submitted, Err(SubmitError::TooWide { .. } | SubmitError::NoRoute));
            (submitted, unfit && site.members().any(is_new))
        });
        if !has_newcomer || Instant::now() >= deadline {
            break submitted;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    };
    if submitted.is_err() {
        agent.clone().remove_proof(job.spec).await;
    }
    let number = submitted?;
    let late = |full| {
        format!("{full}. This job will then be queued as number {}, unless the agent stops first", number.0)
    };
    agent.durable().await.map_err(|full| ProblemKind::Unavailable.because(late(full)))?;
    Ok(number)
}

fn queue(
    site: &mut Site,
    now: Now,
    mut job: Job,
    default_results: Option<&Path>,
) -> Result<JobNo, SubmitError> {
    let origin = job_ref(site, JobNo(0));
    site.submit(now, |number| {
        let id = api::JobRef { number, ..origin };
        Arc::make_mut(&mut job.spec).number = number;
        let results = job.results.or_else(|| default_results.map(|dir| dir.join(format!("gridlb-{id}"))));
        Job { submitted: now.wall, results, ..job }
    })
}

/// The job without its number, and the directory in which its results go by default.
async fn draft(
    agent: &Agent,
    caller: Caller,
    uuid: Uuid,
    request: NewJob,
) -> Result<(Job, Option<PathBuf>), Failure> {
    let mut words = request.command.into_iter();
    let first = words.next().ok_or_else(|| invalid("the command is empty: name a program or a script"))?;
    let name = request.name.unwrap_or_else(|| first.rsplit('/').next().unwrap_or_default().into());
    if name.len() > limits::JOB_NAME_BYTES {
        return Err(invalid(format!(
            "a job's name has at most {} bytes: shorten it",
            limits::JOB_NAME_BYTES
        )));
    }
    let tasks = request.array.as_deref().map_or(Ok(Indices::one(1)), str::parse)?;
    if tasks.len() > limits::ARRAY_TASKS {
        return Err(invalid(format!(
            "an array has at most {} tasks: split it into several",
            limits::ARRAY_TASKS
        )));
    }
    if request.retries > limits::RETRIES {
        return Err(invalid(format!("a job has at most {} retries: lower --retries", limits::RETRIES)));
    }
    let estimate = request.estimate_seconds.map(|seconds| {
        let estimate = Duration::try_from_secs_f64(seconds)
            .ok()
            .filter(|span| !span.is_zero() && *span <= LONGEST_ESTIMATE);
        estimate
            .ok_or_else(|| invalid("an estimate is more than zero and at most ten years: change --estimate"))
    });
    let estimate = estimate.transpose()?;
    let site = request.site.map(|name| agent.view(|site| find_site(site, &name))).transpose()?;
    let paths = [&request.workdir, &request.results, &request.submit_dir];
    paths.into_iter().flatten().try_for_each(|path| check_path(path))?;

    let account = agent.trust.account(caller.uid).await;
    let place = match (request.workdir, &request.results, &request.submit_dir) {
        (Some(_), Some(_), _) => {
            return Err(invalid("a job that runs in place writes its files there: leave out --results"));
        }
        (Some(dir), ..) => {
            let dir = inspect(account, dir, enter).await.map_err(|(dir, error)| {
                invalid(format!(
                    "cannot run in {}: {error}: give --workdir a directory that you can enter",
                    dir.display()
                ))
            })?;
            Place::InPlace { proof: agent.settings.shares(&dir).then(Uuid::new_v4), dir }
        }
        (None, Some(dir), _) => {
            inspect(account, dir.clone(), is_vacant).await.map_err(|(dir, error)| {
                invalid(format!(
                    "cannot put results in {}: {error}: give --results a new or empty directory",
                    dir.display()
                ))
            })?;
            Place::Fresh
        }
        (None, None, Some(_)) => Place::Fresh,
        (None, None, None) => {
            return Err(invalid("the job's files have nowhere to go: give submit_dir, results or workdir"));
        }
    };
    let default_results = request.submit_dir.filter(|_| place == Place::Fresh);
    let mut spec = JobSpec {
        uuid,
        number: JobNo(0),
        user: agent.trust.user(caller.uid).await,
        program: match request.script {
            Some(text) => Program::Script { name: first, text },
            None => Program::Path(first.into()),
        },
        args: words.collect(),
        env: request.env,
        needs: request.needs,
        place,
        cores: request.cores.unwrap_or(1),
    };
    spec.validate()?;
    // In a directory that its owner cannot write to, the job runs at home.
    if agent.write_proof(&spec).await.is_err()
        && let Place::InPlace { proof, .. } = &mut spec.place
    {
        *proof = None;
    }
    let (is_array, retries, results) = (request.array.is_some(), request.retries, request.results);
    let job = Job {
        spec: spec.into(),
        name,
        tasks,
        is_array,
        estimate,
        site,
        retries,
        submitted: Default::default(),
        results,
    };
    Ok((job, default_results))
}

/// Looks at a path with the caller's rights.
async fn inspect<T: Send + 'static>(
    account: Option<Account>,
    path: PathBuf,
    look: fn(&Path) -> io::Result<T>,
) -> Result<T, (PathBuf, io::Error)> {
    blocking(move || Account::act(account.as_ref(), || look(&path)).flatten().map_err(|error| (path, error)))
        .await
}

fn check_path(path: &Path) -> Result<(), Failure> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.len() > limits::PATH_BYTES {
        Err(invalid(format!(
            "a directory's path has at most {} bytes: use a shorter one",
            limits::PATH_BYTES
        )))
    } else if bytes.contains(&0) {
        Err(BadJob::Nul.into())
    } else if path.is_relative() {
        Err(BadJob::Relative(path.into()).into())
    } else {
        Ok(())
    }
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
