//! The files that a job made, for a client that cannot see the site's disk. They are read with its user's rights.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use api::{JobRef, ProblemKind};
use common::{JobNo, WorkingDirectory};
use runner::Account;
use scheduler::Task;
use tokio::runtime::Handle;

use crate::agent::Agent;
use crate::disk::fs_timeout;
use crate::ops::jobs::read_tasks;
use crate::ops::{Caller, RequestError, invalid};

/// How many tasks are read from the store at a time.
const ROWS_PER_READ: usize = 1_000;

enum ResultFolders {
    /// The folder of one task, if it made any files.
    One(Option<PathBuf>),
    /// The folders of all the tasks of this array.
    Each(JobNo),
}

/// The results of an ended job or task, ready to be written as a tar archive.
pub struct ResultsArchive {
    agent: Arc<Agent>,
    runtime: Handle,
    folders: ResultFolders,
    account: Option<Account>,
}

/// The folder with the files that one ended task made.
pub struct TaskFolder {
    agent: Arc<Agent>,
    dir: PathBuf,
    account: Option<Account>,
}

/// Finds the results of `id`. A single task's folder is checked now, while a failure can still be reported.
pub async fn find_archive(
    agent: &Arc<Agent>,
    caller: Caller,
    id: &JobRef,
) -> Result<ResultsArchive, RequestError> {
    let (folders, account) = locate(agent, caller, id).await?;
    if let ResultFolders::One(Some(dir)) = &folders {
        let (path, account, agent) = (dir.clone(), account.clone(), agent.clone());
        let open = move || open_results(&agent, &path);
        let opened = fs_timeout::brief(move || Account::act(account.as_ref(), open).flatten());
        opened.await.flatten().map_err(|error| unreadable(dir, &error))?;
    }
    Ok(ResultsArchive { agent: agent.clone(), runtime: Handle::current(), folders, account })
}

/// Finds the results folder of the one task that `id` names.
pub async fn find_task_folder(
    agent: &Arc<Agent>,
    caller: Caller,
    id: &JobRef,
) -> Result<TaskFolder, RequestError> {
    match locate(agent, caller, id).await? {
        (ResultFolders::One(Some(dir)), account) => Ok(TaskFolder { agent: agent.clone(), dir, account }),
        (ResultFolders::One(None), _) => {
            Err(ProblemKind::NotFound.because(format!("{id} made no files: see its logs")).into())
        }
        (ResultFolders::Each(_), _) => Err(invalid(format!("{id} is an array: name one task, as in {id}.1"))),
    }
}

impl ResultsArchive {
    /// Blocks until the whole archive is written.
    pub fn write(self, out: impl Write + Send) -> io::Result<()> {
        let Self { agent, runtime, folders, account } = self;
        Account::act(account.as_ref(), || archive(&agent, &runtime, folders, out)).flatten()
    }
}

impl TaskFolder {
    /// Opens the file at `path`, which must be inside the folder.
    pub async fn open_file(self, path: PathBuf) -> Result<std::fs::File, RequestError> {
        let wanted = self.dir.join(&path);
        let open = move || {
            let within = || files::open_result(open_results(&self.agent, &self.dir)?, &path);
            Account::act(self.account.as_ref(), within).flatten()
        };
        fs_timeout::brief(open).await.flatten().map_err(|error| unreadable(&wanted, &error))
    }
}

async fn locate(
    agent: &Arc<Agent>,
    caller: Caller,
    id: &JobRef,
) -> Result<(ResultFolders, Option<Account>), RequestError> {
    let stored = caller.find(agent, id).await?;
    let spec = stored.job.spec.clone();
    let account = agent.accounts.account(stored.job.spec.user.uid).await;
    let folders = match id.task.or((!stored.job.is_array).then_some(1)) {
        None => stored.progress.ended.map(|_| ResultFolders::Each(id.number)),
        Some(index) => {
            let task = read_tasks(agent, stored, index, 1).await?.1.pop();
            task.and_then(|(_, task)| Some(ResultFolders::One(task.end()?.results.clone())))
        }
    };
    if let WorkingDirectory::InPlace { dir, .. } = &spec.place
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
            return files::pack_folders(dir.map(|dir| open(PathBuf::new(), dir)), 0, out);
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
                        .block_on(agent.core.store.read(move |db| db.touched(job, from, ROWS_PER_READ)))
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
    files::pack_folders(each, 0, out)
}

fn open_results(agent: &Agent, dir: &std::path::Path) -> io::Result<std::fs::File> {
    runner::check_mounts(dir)?;
    files::open_results(dir, &agent.settings.share)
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
