//! One try to fetch a run's output and files. The files arrive in a hidden folder beside their place.

use std::io::{self, BufRead, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use common::{Channel, Note, RunId};
use runner::Account;
use scheduler::{AttemptFiles, CollectResults, FetchedResults, StagedFiles};
use tokio::sync::watch;

use super::landing::displaced;
use super::output_files::{link_log, save_log};
use super::paths::{results_place, staging_key, superseded_place};
use super::{CHANNELS, ResultsCollector};
use crate::blocking;
use crate::disk::chunks::file_length;
use crate::disk::fs_timeout;
use crate::transfer::{DownloadReader, ResumableDownload, RunData};

/// How long a broken transfer keeps what it has, in the hope of resuming.
const RESUME_TIMEOUT: Duration = Duration::from_secs(3600);

/// Why a try has failed.
pub(super) enum FetchError {
    /// Trying again cannot help.
    Permanent(io::Error),
    Transient(io::Error),
}

impl From<io::Error> for FetchError {
    fn from(error: io::Error) -> Self {
        Self::Transient(error)
    }
}

/// One try to fetch the results of one run.
pub(super) struct ResultsFetch<'a> {
    pub collector: &'a ResultsCollector,
    pub run: &'a CollectResults,
    /// Whatever may still write the run's files holds a clone of this, so that a stop can wait for it.
    pub writing: &'a watch::Receiver<bool>,
}

impl ResultsFetch<'_> {
    pub async fn fetch(self) -> Result<FetchedResults, FetchError> {
        let Self { collector, run: CollectResults { job, attempt, files, superseded, .. }, .. } = self;
        let mut notes = if self.link_logs().await? { Vec::new() } else { self.fetch_logs().await? };
        notes.extend(self.missing_output().await?);
        let mut dest = match results_place(job, attempt.index) {
            Some(dest) if *files => dest,
            _ => return Ok(FetchedResults { files: AttemptFiles::None, notes }),
        };
        fs_timeout::check_mounts([dest.clone()].into()).await?;
        if *superseded {
            let (account, job, attempt) = (self.account().await?, job.clone(), *attempt);
            let place = move || {
                Account::act(account.as_ref(), || superseded_place(&job, attempt.index, attempt.ordinal()))
            };
            dest = blocking(place).await?.unwrap_or(dest);
        }
        let files = match self.save_files(dest.clone()).await {
            // The results matter more than their place.
            Err(FetchError::Permanent(error)) if error.kind() != ErrorKind::NotFound => {
                let name = format!("{}.{}.{}", job.spec.number.0, attempt.index, attempt.number);
                let spare = collector.dir.spare_results(job.spec.user.uid)?.join(name);
                notes.push(displaced(&dest, &spare, error));
                self.save_files(spare).await?
            }
            saved => saved?,
        };
        Ok(FetchedResults { files, notes })
    }

    /// Output that is at this site already needs only a second name. Returns whether it has one.
    async fn link_logs(&self) -> io::Result<bool> {
        let collector = self.collector;
        let run = RunId { origin: collector.core.id, ticket: self.run.attempt.ticket };
        if self.run.site != collector.core.id || !collector.core.view(|site| site.hosts(run)) {
            return Ok(false);
        }
        let paths =
            CHANNELS.map(|channel| (collector.keeper_dirs.output(run, channel), self.log_path(channel)));
        blocking(move || paths.iter().try_fold(true, |all, (from, to)| Ok(link_log(from, to)? && all))).await
    }

    /// Returns a note for each log that is longer than this site keeps.
    async fn fetch_logs(&self) -> Result<Vec<Note>, FetchError> {
        let limit = self.collector.settings.output_limit.as_u64();
        let mut notes = Vec::new();
        for channel in CHANNELS {
            let (path, log) = (self.log_path(channel), RunData::Log { channel, offset: 0, follow: false });
            let dirs = self.collector.keeper_dirs.clone();
            if self.save(log, move |input| Ok(save_log(input, &path, limit, &dirs)?)).await? == Some(false) {
                notes.push(Note::OutputOverLimit { channel, limit });
            }
        }
        Ok(notes)
    }

    /// Returns a note for each log that is shorter than the task's site had stored it.
    async fn missing_output(&self) -> io::Result<Vec<Note>> {
        let limit = self.collector.settings.output_limit.as_u64();
        let mut notes = Vec::new();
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
        Ok(self.collector.accounts.exact_account(self.run.job.spec.user.uid).await?)
    }

    fn log_path(&self, channel: Channel) -> PathBuf {
        let CollectResults { job, attempt, .. } = self.run;
        self.collector.dir.log(job.spec.number, attempt.index, attempt.number, channel)
    }

    async fn save_files(&self, dest: PathBuf) -> Result<AttemptFiles, FetchError> {
        let CollectResults { job, attempt, superseded, .. } = self.run.clone();
        let key = staging_key(&job, attempt.index, attempt.number);
        let account = self.account().await?;
        let unpack = move |input| {
            let stage = || {
                let (path, inode) = files::stage(input, &dest, &key, job.spec.process.umask)?;
                if superseded {
                    return files::land_once(&path, inode, &dest).map(AttemptFiles::SetAside);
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
                | ErrorKind::InvalidData => FetchError::Permanent(error),
                _ => FetchError::Transient(error),
            })
        };
        let empty = || FetchError::Permanent(io::Error::new(ErrorKind::NotFound, "its site sent no files"));
        self.save(RunData::Files, unpack).await?.ok_or_else(empty)
    }

    /// Downloads some of the run's data into `write`. Returns `None` if there are no bytes.
    async fn save<T: Send + 'static>(
        &self,
        data: RunData,
        write: impl FnOnce(DownloadReader) -> Result<T, FetchError> + Send + 'static,
    ) -> Result<Option<T>, FetchError> {
        let resume =
            &|error: &io::Error, received| received > 0 && self.collector.keeps_trying(self.run, error);
        let (site, ticket) = (self.run.site, self.run.attempt.ticket);
        let writing = self.writing.clone();
        let consume = |mut input: DownloadReader| {
            let _writing = writing;
            match input.fill_buf() {
                Ok([]) => Ok(None),
                Ok(_) => write(input).map(Some),
                Err(error) if error.kind() == ErrorKind::NotFound => Err(FetchError::Permanent(error)),
                Err(error) => Err(error.into()),
            }
        };
        ResumableDownload { site, ticket, data, idle_timeout: RESUME_TIMEOUT, resume }
            .run(&self.collector.transfers, consume)
            .await
    }
}
