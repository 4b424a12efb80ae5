//! Brings an ended run's long output and created files home, before its task counts as ended.

mod landing;

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufRead, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::{Channel, JobNo, Note, Place, RunId, SiteId, Ticket};
use runner::{Account, KeeperDirs};
use scheduler::{AttemptFiles, CollectResults, Event, FetchedResults, Job, StagedFiles};
use tokio::sync::{Semaphore, watch};

use self::landing::{discard_staged, displaced};
use crate::agent::Agent;
use crate::download::{Download, FIRST_RETRY, Incoming};
use crate::pieces::file_length;
use crate::state_dir::{private_file, sync_parent};
use crate::transfer::Part;
use crate::{blocking, lock, timed};

/// From each site, so that a slow one holds up no other.
const AT_ONCE: usize = 8;
const LAST_RETRY: Duration = Duration::from_secs(5);
/// How long a broken transfer keeps what it has, in the hope of resuming.
const PATIENCE: Duration = Duration::from_secs(3600);
const CHANNELS: [Channel; 2] = [Channel::Stdout, Channel::Stderr];

#[derive(Default)]
pub struct Collector {
    turns: Mutex<HashMap<SiteId, Arc<Semaphore>>>,
    /// Why the last try failed, for each run that is still being tried.
    troubles: Mutex<HashMap<Ticket, String>>,
    /// Tells a transfer to stop. Whatever may still write its files holds a receiver.
    transfers: Mutex<HashMap<Ticket, watch::Sender<bool>>>,
}

enum Fault {
    /// Trying again cannot help.
    Final(io::Error),
    Passing(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Passing(error)
    }
}

impl Collector {
    pub fn trouble(&self, ticket: Ticket) -> Option<String> {
        lock(&self.troubles).get(&ticket).cloned()
    }

    /// Returns once nothing more of this run will be written.
    async fn stop(&self, ticket: Ticket) {
        let Some(transfer) = lock(&self.transfers).get(&ticket).cloned() else { return };
        transfer.send_replace(true);
        transfer.closed().await;
    }
}

impl Agent {
    pub async fn collect(self: Arc<Self>, run: CollectResults) {
        let (site, ticket) = (run.site, run.attempt.ticket);
        let writing = lock(&self.collector.transfers).entry(ticket).or_default().subscribe();
        let mut stop = writing.clone();
        let mut fetched = Err("another attempt stands".into());
        // Only this look closes the gap in which a stop would have found no transfer to tell.
        if self.view(|view| view.awaits(site, ticket)) {
            tokio::select! {
                result = self.fetch_until_done(&run, &writing) => fetched = result,
                _ = stop.wait_for(|&stop| stop) => {}
            }
        }
        if fetched.is_err() {
            self.remove_logs(run.job.spec.number, run.attempt.index, run.attempt.number).await;
        }
        let has_files = fetched.is_ok();
        let is_wanted = self.change(|view, now| {
            let is_wanted = view.awaits(site, ticket);
            view.handle(now, Event::Collected { site, ticket, fetched });
            is_wanted
        });
        if has_files && !is_wanted {
            let CollectResults { job, attempt, .. } = run;
            self.remove_logs(job.spec.number, attempt.index, attempt.number).await;
            let account = self.trust.account(job.spec.user.uid).await;
            let discard = move || discard_staged(&job, attempt.index, &[attempt.number]);
            let _ = blocking(move || Account::act(account.as_ref(), discard)).await;
        }
        lock(&self.collector.troubles).remove(&ticket);
        lock(&self.collector.transfers).remove(&ticket);
    }

    async fn remove_logs(&self, job: JobNo, index: u32, attempt: u32) {
        for channel in CHANNELS {
            let _ = tokio::fs::remove_file(self.dir.log(job, index, attempt, channel)).await;
        }
    }

    async fn fetch_until_done(
        self: &Arc<Self>,
        run: &CollectResults,
        writing: &watch::Receiver<bool>,
    ) -> Result<FetchedResults, String> {
        let mut pause = FIRST_RETRY;
        let turns = lock(&self.collector.turns)
            .entry(run.site)
            .or_insert_with(|| Semaphore::new(AT_ONCE).into())
            .clone();
        loop {
            let turn = turns.acquire().await;
            let mut trying = std::pin::pin!(Try { agent: self, run, writing }.collect());
            let tried = tokio::select! {
                tried = &mut trying => {
                    drop(turn);
                    tried
                }
                // Its thread cannot be called back, but other jobs' results need not wait for it.
                error = until_hung(&run.job) => {
                    drop(turn);
                    lock(&self.collector.troubles).insert(run.attempt.ticket, error.to_string());
                    trying.await
                }
            };
            match tried {
                Ok(fetched) => return Ok(fetched),
                Err(Fault::Passing(error)) if self.keeps_trying(run, &error) => {}
                Err(Fault::Passing(error) | Fault::Final(error)) => return Err(error.to_string()),
            }
            tokio::time::sleep(pause).await;
            pause = LAST_RETRY.min(pause * 2);
        }
    }

    /// A cancelled task's results are worth waiting out a broken link for, but not a full disk.
    fn keeps_trying(&self, run: &CollectResults, error: &io::Error) -> bool {
        let (site, ticket) = (run.site, run.attempt.ticket);
        let is_link = matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::TimedOut);
        lock(&self.collector.troubles).insert(ticket, error.to_string());
        self.view(|view| view.awaits(site, ticket) && (is_link || !view.is_cancelled(site, ticket)))
    }
}

struct Try<'a> {
    agent: &'a Arc<Agent>,
    run: &'a CollectResults,
    writing: &'a watch::Receiver<bool>,
}

impl Try<'_> {
    async fn collect(self) -> Result<FetchedResults, Fault> {
        let Self { agent, run: CollectResults { job, attempt, files, superseded, .. }, .. } = self;
        let mut notes = if self.link_logs().await? { Vec::new() } else { self.fetch_logs().await? };
        notes.extend(self.missing_output().await?);
        let Some(mut dest) = results_place(job, attempt.index).filter(|_| *files) else {
            return Ok(FetchedResults { files: AttemptFiles::None, notes });
        };
        timed::check([dest.clone()].into()).await?;
        if *superseded {
            let (account, job, attempt) = (self.account().await?, job.clone(), *attempt);
            let place = move || {
                Account::act(account.as_ref(), || superseded_place(&job, attempt.index, attempt.ordinal()))
            };
            dest = blocking(place).await?.unwrap_or(dest);
        }
        let files = match self.save_files(dest.clone()).await {
            // The results matter more than their place.
            Err(Fault::Final(error)) if error.kind() != ErrorKind::NotFound => {
                let name = format!("{}.{}.{}", job.spec.number.0, attempt.index, attempt.number);
                let spare = agent.dir.spare_results(job.spec.user.uid)?.join(name);
                notes.push(displaced(&dest, &spare, error));
                self.save_files(spare).await?
            }
            saved => saved?,
        };
        Ok(FetchedResults { files, notes })
    }

    /// Output that is at this site already needs only a second name. Returns whether it has one.
    async fn link_logs(&self) -> io::Result<bool> {
        let (agent, run) = (self.agent, RunId { origin: self.agent.id, ticket: self.run.attempt.ticket });
        if self.run.site != agent.id || !agent.view(|site| site.hosts(run)) {
            return Ok(false);
        }
        let paths = CHANNELS.map(|channel| (agent.runner.output(run, channel), self.log_path(channel)));
        blocking(move || paths.iter().try_fold(true, |all, (from, to)| Ok(link_log(from, to)? && all))).await
    }

    /// Returns a note for each log that is longer than this site keeps.
    async fn fetch_logs(&self) -> Result<Vec<Note>, Fault> {
        let (limit, mut notes) = (self.agent.settings.output_limit.as_u64(), Vec::new());
        for channel in CHANNELS {
            let (path, log) = (self.log_path(channel), Part::Log { channel, offset: 0, follow: false });
            let dirs = self.agent.runner.clone();
            if self.save(log, move |input| Ok(save_log(input, &path, limit, &dirs)?)).await? == Some(false) {
                notes.push(Note::OutputOverLimit { channel, limit });
            }
        }
        Ok(notes)
    }

    /// Returns a note for each log that is shorter than the task's site had stored it.
    async fn missing_output(&self) -> io::Result<Vec<Note>> {
        let (limit, mut notes) = (self.agent.settings.output_limit.as_u64(), Vec::new());
        for (channel, stored) in CHANNELS.into_iter().zip(self.run.lengths).filter(|(_, stored)| *stored > 0)
        {
            let found = file_length(self.log_path(channel)).await?;
            if found < stored.min(limit) {
                notes.push(Note::OutputMissing { channel, stored, found });
            }
        }
        Ok(notes)
    }

    /// Files must not be written without their owner's groups, so this fails while those are unknown.
    async fn account(&self) -> io::Result<Option<Account>> {
        Ok(self.agent.trust.exact_account(self.run.job.spec.user.uid).await?)
    }

    fn log_path(&self, channel: Channel) -> PathBuf {
        let CollectResults { job, attempt, .. } = self.run;
        self.agent.dir.log(job.spec.number, attempt.index, attempt.number, channel)
    }

    async fn save_files(&self, dest: PathBuf) -> Result<AttemptFiles, Fault> {
        let CollectResults { job, attempt, superseded, .. } = self.run.clone();
        let key = staging_key(&job, attempt.index, attempt.number);
        let account = self.account().await?;
        let unpack = move |input| {
            let stage = || {
                let (path, inode) = runner::stage(input, &dest, &key, job.spec.process.umask)?;
                if superseded {
                    return runner::land_once(&path, inode, &dest).map(AttemptFiles::SetAside);
                }
                Ok(AttemptFiles::Staged(StagedFiles { path, inode, dest }))
            };
            Account::act(account.as_ref(), stage).flatten().map_err(|error| match error.kind() {
                ErrorKind::PermissionDenied
                | ErrorKind::ReadOnlyFilesystem
                | ErrorKind::NotADirectory
                | ErrorKind::AlreadyExists
                | ErrorKind::FileTooLarge
                | ErrorKind::InvalidFilename
                | ErrorKind::InvalidInput
                | ErrorKind::InvalidData => Fault::Final(error),
                _ => Fault::Passing(error),
            })
        };
        let empty = || Fault::Final(io::Error::new(ErrorKind::NotFound, "its site sent no files"));
        self.save(Part::Files, unpack).await?.ok_or_else(empty)
    }

    /// `None` if the part is empty.
    async fn save<T: Send + 'static>(
        &self,
        part: Part,
        write: impl FnOnce(Incoming) -> Result<T, Fault> + Send + 'static,
    ) -> Result<Option<T>, Fault> {
        let resume = &|error: &io::Error, received| received > 0 && self.agent.keeps_trying(self.run, error);
        let (site, ticket) = (self.run.site, self.run.attempt.ticket);
        let writing = self.writing.clone();
        let consume = |mut input: Incoming| {
            let _writing = writing;
            match input.fill_buf() {
                Ok([]) => Ok(None),
                Ok(_) => write(input).map(Some),
                Err(error) if error.kind() == ErrorKind::NotFound => Err(Fault::Final(error)),
                Err(error) => Err(error.into()),
            }
        };
        Download { site, ticket, part, patience: PATIENCE, resume }.run(self.agent, consume).await
    }
}

/// Returns once the mount that takes the job's results does not answer.
async fn until_hung(job: &Job) -> io::Error {
    loop {
        tokio::time::sleep(LAST_RETRY).await;
        if let Err(error) = timed::check(results_dir(job).into_iter().collect()).await {
            return error;
        }
    }
}

/// Names the hidden folder in which an attempt's files arrive.
fn staging_key(job: &Job, index: u32, attempt: u32) -> String {
    format!("{}-{index}-{attempt}", job.spec.uuid.simple())
}

/// Where a task's files belong.
pub fn results_place(job: &Job, index: u32) -> Option<PathBuf> {
    results_dir(job).map(|dir| place_in(dir, job, index))
}

/// A job that runs in place has results too, if it writes beside its script or in a guest's `HOME`.
fn results_dir(job: &Job) -> Option<PathBuf> {
    match &job.spec.place {
        Place::Fresh => job.results.clone(),
        // Other sites' jobs may run in the same directory, under the same number.
        Place::InPlace { dir, .. } => {
            Some(dir.join(format!("gridlb-{}-{:08x}", job.spec.number.0, job.spec.uuid.as_u128() as u32)))
        }
    }
}

/// Where an attempt's files go if another attempt follows it: beside the results, so that a later job which
/// reads those never finds them. `ordinal` is its `GRIDLB_ATTEMPT`. Blocks, to give that folder the results' mode.
pub fn superseded_place(job: &Job, index: u32, ordinal: u32) -> Option<PathBuf> {
    let results = results_dir(job)?;
    let dir = attempt_dir(&results, ordinal);
    if let Ok(found) = results.metadata() {
        let _ = make_dir(&dir, found.mode() & 0o777);
    }
    Some(place_in(dir, job, index))
}

fn attempt_dir(results: &Path, ordinal: u32) -> PathBuf {
    let mut dir = results.to_owned();
    dir.as_mut_os_string().push(format!(".attempt-{ordinal}"));
    dir
}

/// A task's place in one of its job's folders.
fn place_in(dir: PathBuf, job: &Job, index: u32) -> PathBuf {
    if job.is_array { dir.join(index.to_string()) } else { dir }
}

/// Makes a folder with this mode, whatever the agent's umask. One that is there already stays as it is.
pub fn make_dir(dir: &Path, mode: u32) -> io::Result<()> {
    match DirBuilder::new().mode(mode).create(dir) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && dir.is_dir() => return Ok(()),
        other => other?,
    }
    // It keeps a setgid bit that it has inherited. Some file systems have no modes to set.
    let _ = fs::set_permissions(dir, Permissions::from_mode(dir.metadata()?.mode() & 0o7777 | mode));
    Ok(())
}

/// `false` if the file system will not link them. A missing file is an empty one.
fn link_log(from: &Path, to: &Path) -> io::Result<bool> {
    remove_old(to)?;
    if !from.try_exists()? {
        return Ok(true);
    }
    if fs::hard_link(from, to).is_err() {
        return Ok(false);
    }
    File::open(to)?.sync_all()?;
    sync_parent(to).map(|()| true)
}

/// What an earlier try left may be a link to the original, which must not be written through.
fn remove_old(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Returns whether the log was within `limit`. A failure leaves nothing behind.
fn save_log(mut input: impl BufRead, path: &Path, limit: u64, dirs: &KeeperDirs) -> io::Result<bool> {
    remove_old(path)?;
    let mut file = private_file().truncate(true).open(path)?;
    let mut left = usize::try_from(limit).unwrap_or(usize::MAX);
    let mut copy = || loop {
        let piece = input.fill_buf()?;
        if piece.is_empty() || left == 0 {
            file.sync_all()?;
            return sync_parent(path).map(|()| piece.is_empty());
        }
        // The store needs the last of the disk, or not even a cancel could be recorded.
        if dirs.is_short_of_room() {
            return Err(io::Error::new(
                ErrorKind::StorageFull,
                "this site's state disk has no room for its output",
            ));
        }
        let count = piece.len().min(left);
        file.write_all(&piece[..count])?;
        input.consume(count);
        left -= count;
    };
    copy().inspect_err(|_| _ = fs::remove_file(path))
}
