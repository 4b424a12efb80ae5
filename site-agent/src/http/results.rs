//! The files that a job made, for a client that cannot see the site's disk. They are read with its user's rights.

use std::io::{self, Write};
use std::path::PathBuf;

use api::{FileQuery, JobRef, ProblemKind};
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::Response;
use common::{JobNo, Place};
use runner::Account;
use scheduler::Task;
use tokio::runtime::Handle;

use super::caller::Caller;
use super::jobs::{JobIdParam, QueryParams, read_tasks};
use super::reply::{RequestError, bytes, invalid};
use super::{ApiServer, ServerState};
use crate::agent::Agent;
use crate::pieces::written;
use crate::timed;

/// Tasks read in one turn of the store.
const ROWS_PER_READ: usize = 1_000;

enum ResultFolders {
    /// One task's, if it made any files.
    One(Option<PathBuf>),
    /// Those of each task of this array.
    Each(JobNo),
}

/// The files that an ended job or task made, as a tar archive
///
/// For a whole array, each task's are in a folder named by its index.
#[utoipa::path(
    get,
    path = "/jobs/{id}/results",
    params(("id" = JobRef, Path)),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn results(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
) -> Result<Response, RequestError> {
    let (folders, account) = locate(&server, caller, &id?.0).await?;
    if let ResultFolders::One(Some(dir)) = &folders {
        let (path, account, agent) = (dir.clone(), account.clone(), server.agent.clone());
        let open = move || open_results(&agent, &path);
        let there = timed::brief(move || Account::act(account.as_ref(), open).flatten());
        there.await.flatten().map_err(|error| unreadable(dir, &error))?;
    }
    let (permit, runtime) = (server.downloads.take(caller)?, Handle::current());
    Ok(bytes(Body::from_stream(written(move |out| {
        let _permit = permit;
        Account::act(account.as_ref(), || archive(&server.agent, &runtime, folders, out)).flatten()
    }))))
}

/// One file that an ended task made
#[utoipa::path(
    get,
    path = "/jobs/{id}/file",
    params(("id" = JobRef, Path), FileQuery),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn file(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
    query: QueryParams<FileQuery>,
) -> Result<Response, RequestError> {
    let (Path(id), Query(FileQuery { path })) = (id?, query?);
    let (dir, account) = match locate(&server, caller, &id).await? {
        (ResultFolders::One(Some(dir)), account) => (dir, account),
        (ResultFolders::One(None), _) => {
            return Err(ProblemKind::NotFound.because(format!("{id} made no files: see its logs")).into());
        }
        (ResultFolders::Each(_), _) => {
            return Err(invalid(format!("{id} is an array: name one task, as in {id}.1")));
        }
    };
    let permit = server.downloads.take(caller)?;
    let wanted = dir.join(&path);
    let open = move || {
        let within = || runner::open_result(open_results(&server.agent, &dir)?, &path);
        Account::act(account.as_ref(), within).flatten()
    };
    let mut file = timed::brief(open).await.flatten().map_err(|error| unreadable(&wanted, &error))?;
    Ok(bytes(Body::from_stream(written(move |out| {
        let _permit = permit;
        io::copy(&mut file, out).map(drop)
    }))))
}

async fn locate(
    server: &ApiServer,
    caller: Caller,
    id: &JobRef,
) -> Result<(ResultFolders, Option<Account>), RequestError> {
    let stored = caller.find(&server.agent, id).await?;
    let spec = stored.job.spec.clone();
    let account = server.agent.trust.account(stored.job.spec.user.uid).await;
    let folders = match id.task.or((!stored.job.is_array).then_some(1)) {
        None => stored.progress.ended.map(|_| ResultFolders::Each(id.number)),
        Some(index) => {
            let task = read_tasks(&server.agent, stored, index, 1).await?.1.pop();
            task.and_then(|(_, task)| Some(ResultFolders::One(task.end()?.results.clone())))
        }
    };
    if let Place::InPlace { dir, .. } = &spec.place
        && !matches!(folders, Some(ResultFolders::One(Some(_))))
    {
        return Err(invalid(format!(
            "{id} runs in place, so it has no results of its own: look in {}",
            dir.display()
        )));
    }
    let early = || ProblemKind::Conflict.because(format!("{id} has not ended: wait for it first"));
    Ok((folders.ok_or_else(early)?, account))
}

fn archive(agent: &Agent, runtime: &Handle, folders: ResultFolders, out: impl Write) -> io::Result<()> {
    let open = |at: PathBuf, dir: PathBuf| Ok((at, open_results(agent, &dir)?));
    let job = match folders {
        ResultFolders::One(dir) => {
            return runner::pack_folders(dir.map(|dir| open(PathBuf::new(), dir)), 0, out);
        }
        ResultFolders::Each(job) => job,
    };
    let (mut next, mut page) = (Some(0), Vec::new().into_iter());
    let each = std::iter::from_fn(|| {
        loop {
            match page.next() {
                Some((index, task)) => {
                    if let Some(dir) = Task::end(&task).and_then(|end| end.results.clone()) {
                        return Some(open(u32::to_string(&index).into(), dir));
                    }
                }
                None => {
                    let from = next.take()?;
                    let tasks = match runtime
                        .block_on(agent.store.read(move |db| db.touched(job, from, ROWS_PER_READ)))
                    {
                        Ok(tasks) => tasks,
                        Err(error) => return Some(Err(io::Error::other(error))),
                    };
                    next = tasks.get(ROWS_PER_READ - 1).and_then(|(last, _)| last.checked_add(1));
                    page = tasks.into_iter();
                }
            }
        }
    });
    runner::pack_folders(each, 0, out)
}

fn open_results(agent: &Agent, dir: &std::path::Path) -> io::Result<std::fs::File> {
    runner::check_mounts(dir)?;
    runner::open_results(dir, &agent.settings.share)
}

fn unreadable(path: &std::path::Path, error: &io::Error) -> RequestError {
    if error.kind() == io::ErrorKind::ResourceBusy {
        let message = format!("cannot read {path:?}: {error}: try again once the mount works");
        return ProblemKind::Unavailable.because(message).into();
    }
    let message = format!(
        "cannot read {path:?} among the job's results: {error}: check its name, and that it is still there and no link"
    );
    ProblemKind::NotFound.because(message).into()
}
