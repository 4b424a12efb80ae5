//! Reads one attempt's output, from the site that runs it and then from the store.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use api::{JobRef, LogQuery, ProblemKind};
use bytes::Bytes;
use common::{Channel, JobNo, SiteId, Ticket};
use futures_util::Stream;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use scheduler::{Task, TaskPhase};
use tokio::sync::{Semaphore, watch};

use crate::agent::Agent;
use crate::disk::chunks::{ChunkStream, file_length, read_file};
use crate::ops::{Caller, RequestError, describe, invalid};
use crate::store::StoredOutput;
use crate::transfer::RunData;

/// The pause between tries to reach the site of a run that is being followed.
const RECONNECT_DELAY: Duration = Duration::from_millis(200);
/// How long another site may take to say how long a log is.
const LENGTH_TIMEOUT: Duration = Duration::from_secs(30);

/// Limits the streams to other sites that log readers hold, since results come home on the same few.
#[derive(Clone)]
pub struct RemoteLogLimits {
    follows: Arc<Semaphore>,
    one_off_reads: Arc<Semaphore>,
}

impl Default for RemoteLogLimits {
    fn default() -> Self {
        Self { follows: Semaphore::new(24).into(), one_off_reads: Semaphore::new(8).into() }
    }
}

/// Finds the attempt that `query` asks for, and the offset at which to start reading its output.
pub async fn open(
    agent: Arc<Agent>,
    limits: RemoteLogLimits,
    caller: Caller,
    id: JobRef,
    query: LogQuery,
) -> Result<LogReader, RequestError> {
    let LogQuery { channel, offset, tail, follow, attempt } = query;
    let changes = agent.core.job_changes.watch(id.number);
    let stored = caller.find(&agent, &id).await?;
    let index = id.task.or((!stored.job.is_array).then_some(1));
    let index = index.ok_or_else(|| invalid(format!("{id} is an array: name one task, as in {id}.1")))?;
    let task =
        agent.core.store.read(move |db| db.tasks(&stored, index, 1)).await?.pop().map(|(_, task)| task);
    let silent = task.as_ref().filter(|task| !follow && agent.core.view(|site| site.is_out_of_reach(task)));
    if let Some((at, _)) = silent.and_then(Task::placement) {
        let at = agent.core.view(|site| describe::site_name(site, at));
        return Err(ProblemKind::Unavailable
            .because(format!("{id} is at {at}, which is out of reach: add -f to wait"))
            .into());
    }
    let is_named = attempt.is_some();
    let attempt = attempt.or(task.as_ref().map(Task::standing_attempt)).unwrap_or(1).max(1);
    let mut reader = LogReader {
        agent,
        limits,
        job: id.number,
        index,
        attempt,
        is_named,
        channel,
        offset,
        follow,
        changes,
        source: LogSource::Unknown,
    };
    if let Some(tail) = tail {
        let length = reader.length().await.map_err(|error| {
            ProblemKind::Unavailable
                .because(format!("cannot read the output of {id} now: {error}: try again"))
        })?;
        reader.offset = offset.max(length.saturating_sub(tail));
    }
    Ok(reader)
}

/// Reads one attempt's output, and changes source as the attempt starts and ends.
pub struct LogReader {
    agent: Arc<Agent>,
    limits: RemoteLogLimits,
    job: JobNo,
    index: u32,
    attempt: u32,
    /// Whether the caller named the attempt. If not, they want that of the attempt whose result counts.
    is_named: bool,
    channel: Channel,
    offset: u64,
    follow: bool,
    changes: watch::Receiver<()>,
    source: LogSource,
}

/// Where the next bytes of a log come from.
enum LogSource {
    Unknown,
    /// The attempt is running under this ticket.
    Live(Ticket, ChunkStream),
    /// Its site has sent all that there was, or could not be asked.
    Exhausted(io::Result<()>),
    /// The attempt has ended, and this is all of the rest.
    Final(ChunkStream),
}

/// Where the store says that an attempt is.
enum AttemptLocation {
    NotStarted,
    At(SiteId, Ticket),
    Ended(Option<StoredOutput>),
    /// An earlier attempt, with this number, has succeeded first.
    Superseded(u32),
}

impl LogReader {
    /// The position in the log of the next byte to be read.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn into_stream(self) -> impl Stream<Item = io::Result<Bytes>> {
        stream::try_unfold(self, async |mut reader| {
            io::Result::Ok(reader.next().await?.map(|piece| (piece, reader)))
        })
    }

    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        loop {
            let piece = match &mut self.source {
                LogSource::Final(pieces) => return pieces.try_next().await,
                LogSource::Live(_, pieces) => tokio::select! {
                    piece = pieces.try_next() => Some(piece),
                    _ = self.changes.changed(), if self.follow => None,
                },
                LogSource::Unknown | LogSource::Exhausted(_) => None,
            };
            match piece {
                Some(Ok(Some(bytes))) => {
                    self.offset += bytes.len() as u64;
                    return Ok(Some(bytes));
                }
                Some(end) => self.source = LogSource::Exhausted(end.map(drop)),
                None => self.choose_source().await?,
            }
        }
    }

    /// The length of all that has been written so far.
    async fn length(&mut self) -> io::Result<u64> {
        let mut at = self.locate().await?;
        if let AttemptLocation::At(site, ticket) = at {
            let asked = async {
                let _permit = self.limits.one_off_reads.acquire().await;
                self.agent.transfers.log_length(site, ticket, self.channel).await
            };
            match tokio::time::timeout(LENGTH_TIMEOUT, asked).await? {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                length => return length,
            }
            // It has just ended, and that is about to be written.
            let _ = self.agent.core.durable().await;
            at = self.locate().await?;
        }
        match at {
            AttemptLocation::Ended(Some(StoredOutput::Bytes(bytes))) => Ok(bytes.len() as u64),
            AttemptLocation::Ended(Some(StoredOutput::InFile)) => {
                file_length(self.agent.dir.log(self.job, self.index, self.attempt, self.channel)).await
            }
            _ => Ok(0),
        }
    }

    async fn choose_source(&mut self) -> io::Result<()> {
        let nothing = || LogSource::Final(stream::empty().boxed());
        self.source = match (self.locate().await?, std::mem::replace(&mut self.source, LogSource::Unknown)) {
            (AttemptLocation::Ended(None), _) => nothing(),
            (AttemptLocation::Superseded(_), _) if self.is_named => nothing(),
            (AttemptLocation::Superseded(standing), _) if self.offset == 0 => {
                self.attempt = standing;
                LogSource::Unknown
            }
            // An answer that ended well would pass for the task's whole output.
            (AttemptLocation::Superseded(_), _) => return Err(io::Error::other("an earlier attempt stands")),
            (AttemptLocation::Ended(Some(StoredOutput::Bytes(bytes))), _) => {
                let rest = Bytes::copy_from_slice(bytes.get(self.offset as usize..).unwrap_or_default());
                LogSource::Final(stream::iter([Ok(rest)]).boxed())
            }
            (AttemptLocation::Ended(Some(StoredOutput::InFile)), _) => LogSource::Final(read_file(
                self.agent.dir.log(self.job, self.index, self.attempt, self.channel),
                self.offset,
                || false,
            )),
            (AttemptLocation::At(_, ticket), LogSource::Live(open, pieces)) if open == ticket => {
                LogSource::Live(open, pieces)
            }
            (AttemptLocation::At(..), LogSource::Exhausted(end)) if !self.follow => {
                end.map(|()| nothing())?
            }
            (AttemptLocation::At(..), LogSource::Exhausted(_)) => {
                let _ = tokio::time::timeout(RECONNECT_DELAY, self.changes.changed()).await;
                LogSource::Unknown
            }
            (AttemptLocation::At(site, ticket), _) => LogSource::Live(ticket, self.open(site, ticket)),
            (AttemptLocation::NotStarted, _) if self.follow => {
                self.changes.changed().await.map_or_else(|_| nothing(), |()| LogSource::Unknown)
            }
            (AttemptLocation::NotStarted, _) => nothing(),
        };
        Ok(())
    }

    /// With no permit free to follow a remote log, this takes what is there, and is called again later.
    fn open(&self, site: SiteId, ticket: Ticket) -> ChunkStream {
        let (agent, limits, channel, offset) =
            (self.agent.clone(), self.limits.clone(), self.channel, self.offset);
        let is_remote = site != agent.core.id;
        let watch =
            if self.follow && is_remote { limits.follows.clone().try_acquire_owned().ok() } else { None };
        let follow = self.follow && (watch.is_some() || !is_remote);
        let opening = async move {
            let permit = if is_remote && watch.is_none() {
                limits.one_off_reads.clone().acquire_owned().await.ok()
            } else {
                watch
            };
            let pieces =
                agent.transfers.fetch(site, ticket, RunData::Log { channel, offset, follow }).await?;
            // The closure owns the permit, so that it lasts as long as the stream.
            io::Result::Ok(pieces.inspect(move |_| {
                let _held = &permit;
            }))
        };
        stream::once(opening).try_flatten().boxed()
    }

    async fn locate(&mut self) -> io::Result<AttemptLocation> {
        let (job, index, attempt, channel) = (self.job, self.index, self.attempt, self.channel);
        // A run that is no longer where the store says has ended, and that is about to be written.
        if matches!(self.source, LogSource::Exhausted(_)) {
            let _ = self.agent.core.durable().await;
        }
        let found = self.agent.core.store.read(move |db| {
            let task = db
                .job(job)?
                .map(|stored| db.tasks(&stored, index, 1))
                .transpose()?
                .and_then(|mut tasks| tasks.pop());
            let Some((_, task)) = task else { return Ok(AttemptLocation::Ended(None)) };
            let standing = task.standing_attempt();
            Ok(match *task.phase() {
                _ if standing < attempt && attempt <= task.attempts => AttemptLocation::Superseded(standing),
                TaskPhase::Placed { site, ticket, started: Some(_), .. } if attempt == task.attempts => {
                    AttemptLocation::At(site, ticket)
                }
                TaskPhase::Offered { .. } | TaskPhase::Placed { .. } if attempt >= task.attempts => {
                    AttemptLocation::NotStarted
                }
                TaskPhase::Waiting { .. } | TaskPhase::Undecided(_) | TaskPhase::Landing(_)
                    if attempt > task.attempts =>
                {
                    AttemptLocation::NotStarted
                }
                _ => AttemptLocation::Ended(db.printed(job, index, attempt, channel)?),
            })
        });
        found.await.map_err(io::Error::other)
    }
}
