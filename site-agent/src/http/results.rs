//! The files that a job made, for a client that cannot see the site's disk. They are read with its user's rights.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use api::{FileQuery, JobRef, ProblemKind};
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::Response;
use common::{JobNo, Place};
use runner::Account;
use scheduler::{Phase, Task};
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;

use super::caller::Caller;
use super::jobs::{Asked, Id, read_tasks};
use super::reply::{Failure, bytes, invalid};
use super::{Server, Shared};
use crate::agent::Agent;
use crate::blocking;
use crate::transfer::written;

/// Tasks read in one turn of the store.
const STEP: usize = 1_000;

enum Folders {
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
pub async fn results(State(server): Shared, caller: Caller, id: Id) -> Result<Response, Failure> {
    let (folders, account) = locate(&server, caller, &id?.0).await?;
    if let Folders::One(Some(dir)) = &folders {
        let (path, account) = (dir.clone(), account.clone());
        let there = blocking(move || Account::act(account.as_ref(), || path.read_dir().map(drop)).flatten());
        there.await.map_err(|error| unreadable(dir, &error))?;
    }
    let (turn, runtime) = (turn(&server)?, Handle::current());
    Ok(bytes(Body::from_stream(written(move |out| {
        let _turn = turn;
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
    State(server): Shared,
    caller: Caller,
    id: Id,
    query: Asked<FileQuery>,
) -> Result<Response, Failure> {
    let (Path(id), Query(FileQuery { path })) = (id?, query?);
    let (dir, account) = match locate(&server, caller, &id).await? {
        (Folders::One(Some(dir)), account) => (dir, account),
        (Folders::One(None), _) => {
            return Err(ProblemKind::NotFound.because(format!("{id} made no files: see its logs")).into());
        }
        (Folders::Each(_), _) => {
            return Err(invalid(format!("{id} is an array: name one task, as in {id}.1")));
        }
    };
    let open = move || {
        let opened = Account::act(account.as_ref(), || open_within(&dir, &path)).flatten();
        opened.map_err(|error| unreadable(&dir.join(path), &error))
    };
    let (mut file, turn) = (blocking(open).await?, turn(&server)?);
    Ok(bytes(Body::from_stream(written(move |out| {
        let _turn = turn;
        io::copy(&mut file, out).map(drop)
    }))))
}

async fn locate(server: &Server, caller: Caller, id: &JobRef) -> Result<(Folders, Option<Account>), Failure> {
    let stored = caller.find(&server.agent, id).await?;
    if let Place::InPlace { dir, .. } = &stored.job.spec.place {
        return Err(invalid(format!(
            "{id} runs in place, so it has no results of its own: look in {}",
            dir.display()
        )));
    }
    let account = server.agent.trust.account(stored.job.spec.user.uid).await;
    let folders = match id.task.or((!stored.job.is_array).then_some(1)) {
        None => stored.progress.ended.map(|_| Folders::Each(id.number)),
        Some(index) => match read_tasks(&server.agent, stored, index, 1).await?.1.pop() {
            Some((_, Task { phase: Phase::Ended(end), .. })) => Some(Folders::One(end.results)),
            _ => None,
        },
    };
    let early = || ProblemKind::Conflict.because(format!("{id} has not ended: wait for it first"));
    Ok((folders.ok_or_else(early)?, account))
}

fn archive(agent: &Agent, runtime: &Handle, folders: Folders, out: impl Write) -> io::Result<()> {
    let mut tar = tar::Builder::new(out);
    tar.follow_symlinks(false);
    tar.sparse(false);
    match folders {
        Folders::One(dir) => dir.map_or(Ok(()), |dir| tar.append_dir_all("", dir))?,
        Folders::Each(job) => {
            let mut next = Some(0);
            while let Some(from) = next {
                let tasks = runtime.block_on(agent.store.read(move |db| db.touched(job, from, STEP)));
                let tasks = tasks.map_err(io::Error::other)?;
                next = tasks.get(STEP - 1).and_then(|(last, _)| last.checked_add(1));
                for (index, task) in tasks {
                    if let Phase::Ended(scheduler::End { results: Some(dir), .. }) = task.phase {
                        tar.append_dir_all(index.to_string(), dir)?;
                    }
                }
            }
        }
    }
    tar.finish()
}

/// Another site made what is there, so a link must not lead to the user's other files.
fn open_within(dir: &std::path::Path, path: &std::path::Path) -> io::Result<File> {
    let (dir, found) = (dir.canonicalize()?, dir.join(path).canonicalize().ok());
    // One answer for all, or it would tell which paths exist outside.
    File::open(found.filter(|found| found.starts_with(&dir) && found.is_file()).ok_or(ErrorKind::NotFound)?)
}

fn unreadable(path: &std::path::Path, error: &io::Error) -> Failure {
    let message = format!(
        "cannot read {path:?} among the job's results: {error}: check its name, and that it is still there"
    );
    ProblemKind::NotFound.because(message).into()
}

/// Each download holds a thread for as long as its reader takes.
fn turn(server: &Server) -> Result<OwnedSemaphorePermit, Failure> {
    let busy = |_| {
        ProblemKind::Unavailable.because("too many downloads are under way: try again when one has ended")
    };
    Ok(server.downloads.clone().try_acquire_owned().map_err(busy)?)
}
