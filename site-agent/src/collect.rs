//! Brings an ended run's long output and created files home, before its task counts as ended.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::{Channel, RunId, SiteId, Ticket};
use runner::Account;
use scheduler::{Collect, Event, Job};
use tokio::sync::Semaphore;

use crate::agent::Agent;
use crate::download::{Download, FIRST_RETRY, Incoming};
use crate::state_dir::{private_file, sync_parent};
use crate::transfer::Part;
use crate::{blocking, lock};

/// From each site, so that a slow one holds up no other.
const AT_ONCE: usize = 8;
const LAST_RETRY: Duration = Duration::from_secs(5);
/// How long a broken transfer keeps what it has, in the hope of resuming.
const PATIENCE: Duration = Duration::from_secs(3600);
/// Room for the notice that the other site adds when it cuts output short.
const NOTICE_BYTES: u64 = 512;
const CHANNELS: [Channel; 2] = [Channel::Stdout, Channel::Stderr];

#[derive(Default)]
pub struct Collector {
    turns: Mutex<HashMap<SiteId, Arc<Semaphore>>>,
    /// Why the last try failed, for each run that is still being tried.
    troubles: Mutex<HashMap<Ticket, String>>,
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
}

impl Agent {
    pub async fn collect(self: Arc<Self>, run: Collect) {
        let (site, ticket) = (run.site, run.attempt.ticket);
        let mut pause = FIRST_RETRY;
        let turns =
            lock(&self.collector.turns).entry(site).or_insert_with(|| Semaphore::new(AT_ONCE).into()).clone();
        let results = loop {
            let turn = turns.acquire().await;
            let tried = Try { agent: &self, run: &run }.collect().await;
            drop(turn);
            match tried {
                Ok(results) => break Ok(results),
                Err(Fault::Passing(error)) if self.keeps_trying(&run, &error) => {}
                Err(Fault::Passing(error) | Fault::Final(error)) => break Err(error.to_string()),
            }
            tokio::time::sleep(pause).await;
            pause = LAST_RETRY.min(pause * 2);
        };
        lock(&self.collector.troubles).remove(&ticket);
        self.handle(Event::Collected { site, ticket, results });
    }

    /// A cancelled task's results are worth waiting out a broken link for, but not a full disk.
    fn keeps_trying(&self, run: &Collect, error: &io::Error) -> bool {
        let (site, ticket) = (run.site, run.attempt.ticket);
        let is_link = matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::TimedOut);
        lock(&self.collector.troubles).insert(ticket, error.to_string());
        self.view(|view| view.awaits(site, ticket) && (is_link || !view.is_cancelled(site, ticket)))
    }
}

struct Try<'a> {
    agent: &'a Arc<Agent>,
    run: &'a Collect,
}

impl Try<'_> {
    async fn collect(self) -> Result<Option<PathBuf>, Fault> {
        let Self { agent, run: Collect { job, attempt, files, superseded, .. }, .. } = self;
        if !self.link_logs().await? {
            self.fetch_logs().await?;
        }
        let Some(mut dest) = results_place(job, attempt.index).filter(|_| *files) else { return Ok(None) };
        if *superseded {
            let (account, job, attempt) =
                (agent.trust.account(job.spec.user.uid).await, job.clone(), *attempt);
            let place = move || {
                Account::act(account.as_ref(), || superseded_place(&job, attempt.index, attempt.number))
            };
            dest = blocking(place).await?.unwrap_or(dest);
        }
        match self.save_files(dest).await {
            // The results matter more than their place, and `show` says where they are.
            Err(Fault::Final(error)) if error.kind() != ErrorKind::NotFound => {
                let name = format!("{}.{}.{}", job.spec.number.0, attempt.index, attempt.number);
                self.save_files(agent.dir.spare_results(job.spec.user.uid)?.join(name)).await
            }
            saved => saved,
        }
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

    async fn fetch_logs(&self) -> Result<(), Fault> {
        let limit = self.agent.settings.output_limit.as_u64().saturating_add(NOTICE_BYTES);
        for channel in CHANNELS {
            let (path, log) = (self.log_path(channel), Part::Log { channel, offset: 0, follow: false });
            self.save(log, move |input| Ok(save_log(input, &path, limit)?)).await?;
        }
        Ok(())
    }

    fn log_path(&self, channel: Channel) -> PathBuf {
        let Collect { job, attempt, .. } = self.run;
        self.agent.dir.log(job.spec.number, attempt.index, attempt.number, channel)
    }

    async fn save_files(&self, dest: PathBuf) -> Result<Option<PathBuf>, Fault> {
        let spec = &self.run.job.spec;
        let key = format!("{}-{}", spec.uuid.simple(), self.run.attempt.ticket.0);
        let account = self.agent.trust.account(spec.user.uid).await;
        let unpack = move |input| {
            runner::unpack(input, &dest, &key, account.as_ref()).map_err(|error| match error.kind() {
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
        self.save(Part::Files, unpack).await
    }

    /// `None` if the part is empty.
    async fn save<T: Send + 'static>(
        &self,
        part: Part,
        write: impl FnOnce(Incoming) -> Result<T, Fault> + Send + 'static,
    ) -> Result<Option<T>, Fault> {
        let resume = &|error: &io::Error, received| received > 0 && self.agent.keeps_trying(self.run, error);
        let (site, ticket) = (self.run.site, self.run.attempt.ticket);
        let consume = |mut input: Incoming| match input.fill_buf() {
            Ok([]) => Ok(None),
            Ok(_) => write(input).map(Some),
            Err(error) if error.kind() == ErrorKind::NotFound => Err(Fault::Final(error)),
            Err(error) => Err(error.into()),
        };
        Download { site, ticket, part, patience: PATIENCE, resume }.run(self.agent, consume).await
    }
}

/// Where a task's files belong.
pub fn results_place(job: &Job, index: u32) -> Option<PathBuf> {
    job.results.as_ref().map(|dir| if job.is_array { dir.join(index.to_string()) } else { dir.clone() })
}

/// Where an attempt's files go if another attempt follows it: beside the results, so that a later job which
/// reads those never finds them. Blocks, to make that folder no more open than the results' own.
pub fn superseded_place(job: &Job, index: u32, attempt: u32) -> Option<PathBuf> {
    let results = job.results.as_ref()?;
    let mut dir = results.clone();
    dir.as_mut_os_string().push(format!(".attempt-{attempt}"));
    if let Ok(found) = results.metadata() {
        let _ = DirBuilder::new().mode(found.mode() & 0o777).create(&dir);
    }
    Some(if job.is_array { dir.join(index.to_string()) } else { dir })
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

fn save_log(mut input: impl Read, path: &Path, limit: u64) -> io::Result<()> {
    remove_old(path)?;
    let mut file = io::BufWriter::with_capacity(256 << 10, private_file().truncate(true).open(path)?);
    if io::copy(&mut input.by_ref().take(limit), &mut file)? == limit && input.read(&mut [0])? > 0 {
        file.write_all(b"\ngridlb: output past this site's output_limit was dropped\n")?;
    }
    file.into_inner()?.sync_all()?;
    sync_parent(path)
}
