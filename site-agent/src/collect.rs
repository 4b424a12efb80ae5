//! Brings an ended run's long output and created files home, before its task counts as ended.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::{Channel, Ticket};
use futures_util::{StreamExt, TryStreamExt, stream};
use scheduler::{Collect, Event};
use tokio::sync::Semaphore;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::agent::Agent;
use crate::state_dir::{private_file, sync_parent};
use crate::transfer::Part;
use crate::{blocking, lock};

const AT_ONCE: usize = 16;
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(5);
/// Room for the notice that the other site adds when it cuts output short.
const NOTICE_BYTES: u64 = 512;

pub struct Collector {
    turns: Semaphore,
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
    pub fn new() -> Self {
        Self { turns: Semaphore::new(AT_ONCE), troubles: Mutex::default() }
    }

    pub fn trouble(&self, ticket: Ticket) -> Option<String> {
        lock(&self.troubles).get(&ticket).cloned()
    }
}

impl Agent {
    pub async fn collect(self: Arc<Self>, run: Collect) {
        let (site, ticket) = (run.site, run.attempt.ticket);
        let mut pause = FIRST_RETRY;
        let results = loop {
            let turn = self.collector.turns.acquire().await;
            match self.try_collect(&run).await {
                Ok(results) => break Ok(results),
                Err(Fault::Passing(error)) if self.view(|view| view.awaits(site, ticket)) => {
                    lock(&self.collector.troubles).insert(ticket, error.to_string());
                }
                Err(Fault::Passing(error) | Fault::Final(error)) => break Err(error.to_string()),
            }
            drop(turn);
            tokio::time::sleep(pause).await;
            pause = LAST_RETRY.min(pause * 2);
        };
        lock(&self.collector.troubles).remove(&ticket);
        self.handle(Event::Collected { site, ticket, results });
    }

    async fn try_collect(self: &Arc<Self>, run: &Collect) -> Result<Option<PathBuf>, Fault> {
        for channel in [Channel::Stdout, Channel::Stderr] {
            if let Some(input) = self.open_part(run, Part::Log { channel, offset: 0, follow: false }).await? {
                let path = self.dir.log(run.job.spec.number, run.attempt.index, run.attempt.number, channel);
                let limit = self.settings.output_limit.as_u64().saturating_add(NOTICE_BYTES);
                blocking(move || save_log(input, &path, limit)).await?;
            }
        }
        let Some(mut dest) = run.job.results.clone().filter(|_| run.files) else { return Ok(None) };
        if run.job.is_array {
            dest.push(run.attempt.index.to_string());
        }
        if run.superseded {
            dest = superseded_name(dest, run.attempt.number);
        }
        match self.save_files(run, dest).await {
            // The results matter more than their place, and `show` says where they are.
            Err(Fault::Final(error)) if error.kind() != ErrorKind::NotFound => {
                let name = format!("{}.{}.{}", run.job.spec.number.0, run.attempt.index, run.attempt.number);
                self.save_files(run, self.dir.spare_results(run.job.spec.user.uid)?.join(name)).await
            }
            saved => saved,
        }
    }

    async fn save_files(self: &Arc<Self>, run: &Collect, dest: PathBuf) -> Result<Option<PathBuf>, Fault> {
        let Some(input) = self.open_part(run, Part::Files).await? else { return Ok(None) };
        let account = self.trust.account(run.job.spec.user.uid).await;
        let saved = blocking(move || runner::unpack(input, &dest, account.as_ref())).await;
        saved.map(Some).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied
            | ErrorKind::ReadOnlyFilesystem
            | ErrorKind::NotADirectory
            | ErrorKind::AlreadyExists
            | ErrorKind::InvalidFilename
            | ErrorKind::InvalidInput
            | ErrorKind::InvalidData => Fault::Final(error),
            _ => Fault::Passing(error),
        })
    }

    /// `None` if the part is empty. The reader blocks.
    async fn open_part(
        self: &Arc<Self>,
        run: &Collect,
        part: Part,
    ) -> Result<Option<impl Read + Send + use<>>, Fault> {
        let opened =
            async {
                let mut pieces = self.fetch(run.site, run.attempt.ticket, part).await?;
                let first = pieces.try_next().await?;
                io::Result::Ok(first.map(|first| {
                    SyncIoBridge::new(StreamReader::new(stream::iter([Ok(first)]).chain(pieces)))
                }))
            };
        opened.await.map_err(|error| {
            if error.kind() == ErrorKind::NotFound { Fault::Final(error) } else { error.into() }
        })
    }
}

/// Where an attempt's files go if another attempt follows it.
pub fn superseded_name(mut dir: PathBuf, attempt: u32) -> PathBuf {
    dir.as_mut_os_string().push(format!(".attempt-{attempt}"));
    dir
}

fn save_log(mut input: impl Read, path: &Path, limit: u64) -> io::Result<()> {
    let mut file = io::BufWriter::with_capacity(256 << 10, private_file().truncate(true).open(path)?);
    if io::copy(&mut input.by_ref().take(limit), &mut file)? == limit && input.read(&mut [0])? > 0 {
        file.write_all(b"\ngridlb: output past this site's output_limit was dropped\n")?;
    }
    file.into_inner()?.sync_all()?;
    sync_parent(path)
}
