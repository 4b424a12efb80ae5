//! `GET /jobs/{id}/logs`: one attempt's output, from the site that runs it and then from the store.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use api::{LogQuery, ProblemKind};
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use common::{Channel, JobNo, SiteId, Ticket};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use scheduler::{Task, TaskPhase};
use tokio::sync::{Semaphore, watch};

use super::caller::Caller;
use super::jobs::{Asked, Id};
use super::reply::{Failure, bytes, invalid};
use super::{Shared, describe};
use crate::agent::Agent;
use crate::pieces::{Pieces, file_length, read_file};
use crate::store::Printed;
use crate::transfer::Part;

/// Between tries to reach the site of a run that is being followed.
const RETRY: Duration = Duration::from_millis(200);
/// For another site to say how long a log is.
const PATIENCE: Duration = Duration::from_secs(30);

/// Limits the streams that readers hold, since results come home on the same few.
#[derive(Clone)]
pub struct Turns {
    watches: Arc<Semaphore>,
    glances: Arc<Semaphore>,
}

impl Default for Turns {
    fn default() -> Self {
        Self { watches: Semaphore::new(24).into(), glances: Semaphore::new(8).into() }
    }
}

/// Stream a task's output
#[utoipa::path(
    get,
    path = "/jobs/{id}/logs",
    params(("id" = api::JobRef, Path), LogQuery),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn logs(
    State(server): Shared,
    caller: Caller,
    id: Id,
    query: Asked<LogQuery>,
) -> Result<Response, Failure> {
    let (agent, Path(id), Query(LogQuery { channel, offset, tail, follow, attempt })) =
        (server.agent.clone(), id?, query?);
    let changes = agent.watch(id.number);
    let stored = caller.find(&agent, &id).await?;
    let index = id.task.or((!stored.job.is_array).then_some(1));
    let index = index.ok_or_else(|| invalid(format!("{id} is an array: name one task, as in {id}.1")))?;
    let task = agent.store.read(move |db| db.tasks(&stored, index, 1)).await?.pop().map(|(_, task)| task);
    let silent = task.as_ref().filter(|task| !follow && agent.view(|site| site.is_out_of_reach(task)));
    if let Some((at, _)) = silent.and_then(Task::placing) {
        let at = agent.view(|site| describe::name(site, at));
        return Err(ProblemKind::Unavailable
            .because(format!("{id} is at {at}, which is out of reach: add -f to wait"))
            .into());
    }
    let is_named = attempt.is_some();
    let attempt = attempt.or(task.as_ref().map(Task::standing_attempt)).unwrap_or(1).max(1);
    let mut reader = Reader {
        agent,
        turns: server.readers.clone(),
        job: id.number,
        index,
        attempt,
        is_named,
        channel,
        offset,
        follow,
        changes,
        source: Source::Unknown,
    };
    if let Some(tail) = tail {
        let length = reader.length().await.map_err(|error| {
            ProblemKind::Unavailable
                .because(format!("cannot read the output of {id} now: {error}: try again"))
        })?;
        reader.offset = offset.max(length.saturating_sub(tail));
    }
    let skipped = [("gridlb-offset", reader.offset.to_string())];
    let pieces = stream::try_unfold(reader, async |mut reader| {
        io::Result::Ok(reader.next().await?.map(|piece| (piece, reader)))
    });
    Ok((skipped, bytes(Body::from_stream(pieces))).into_response())
}

struct Reader {
    agent: Arc<Agent>,
    turns: Turns,
    job: JobNo,
    index: u32,
    attempt: u32,
    /// Whether the caller named the attempt. If not, they want the output that stands.
    is_named: bool,
    channel: Channel,
    offset: u64,
    follow: bool,
    changes: watch::Receiver<()>,
    source: Source,
}

enum Source {
    Unknown,
    /// The attempt is running under this ticket.
    Live(Ticket, Pieces),
    /// Its site has sent all that there was, or could not be asked.
    Spent(io::Result<()>),
    /// The attempt has ended, and this is all of the rest.
    Final(Pieces),
}

enum Whereabouts {
    NotStarted,
    At(SiteId, Ticket),
    Ended(Option<Printed>),
    /// An earlier attempt, with this number, has succeeded first.
    Outdone(u32),
}

impl Reader {
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        loop {
            let piece = match &mut self.source {
                Source::Final(pieces) => return pieces.try_next().await,
                Source::Live(_, pieces) => tokio::select! {
                    piece = pieces.try_next() => Some(piece),
                    _ = self.changes.changed(), if self.follow => None,
                },
                Source::Unknown | Source::Spent(_) => None,
            };
            match piece {
                Some(Ok(Some(bytes))) => {
                    self.offset += bytes.len() as u64;
                    return Ok(Some(bytes));
                }
                Some(end) => self.source = Source::Spent(end.map(drop)),
                None => self.choose_source().await?,
            }
        }
    }

    /// Of all that has been written so far.
    async fn length(&mut self) -> io::Result<u64> {
        let mut at = self.locate().await?;
        if let Whereabouts::At(site, ticket) = at {
            let asked = async {
                let _turn = self.turns.glances.acquire().await;
                self.agent.log_length(site, ticket, self.channel).await
            };
            match tokio::time::timeout(PATIENCE, asked).await? {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                length => return length,
            }
            // It has just ended, and that is about to be written.
            let _ = self.agent.durable().await;
            at = self.locate().await?;
        }
        match at {
            Whereabouts::Ended(Some(Printed::Bytes(bytes))) => Ok(bytes.len() as u64),
            Whereabouts::Ended(Some(Printed::InFile)) => {
                file_length(self.agent.dir.log(self.job, self.index, self.attempt, self.channel)).await
            }
            _ => Ok(0),
        }
    }

    async fn choose_source(&mut self) -> io::Result<()> {
        let nothing = || Source::Final(stream::empty().boxed());
        self.source = match (self.locate().await?, std::mem::replace(&mut self.source, Source::Unknown)) {
            (Whereabouts::Ended(None), _) => nothing(),
            (Whereabouts::Outdone(_), _) if self.is_named => nothing(),
            (Whereabouts::Outdone(standing), _) if self.offset == 0 => {
                self.attempt = standing;
                Source::Unknown
            }
            // An answer that ended well would pass for the task's whole output.
            (Whereabouts::Outdone(_), _) => return Err(io::Error::other("an earlier attempt stands")),
            (Whereabouts::Ended(Some(Printed::Bytes(bytes))), _) => {
                let rest = Bytes::copy_from_slice(bytes.get(self.offset as usize..).unwrap_or_default());
                Source::Final(stream::iter([Ok(rest)]).boxed())
            }
            (Whereabouts::Ended(Some(Printed::InFile)), _) => Source::Final(read_file(
                self.agent.dir.log(self.job, self.index, self.attempt, self.channel),
                self.offset,
                || false,
            )),
            (Whereabouts::At(_, ticket), Source::Live(open, pieces)) if open == ticket => {
                Source::Live(open, pieces)
            }
            (Whereabouts::At(..), Source::Spent(end)) if !self.follow => end.map(|()| nothing())?,
            (Whereabouts::At(..), Source::Spent(_)) => {
                let _ = tokio::time::timeout(RETRY, self.changes.changed()).await;
                Source::Unknown
            }
            (Whereabouts::At(site, ticket), _) => Source::Live(ticket, self.open(site, ticket)),
            (Whereabouts::NotStarted, _) if self.follow => {
                self.changes.changed().await.map_or_else(|_| nothing(), |()| Source::Unknown)
            }
            (Whereabouts::NotStarted, _) => nothing(),
        };
        Ok(())
    }

    /// With no turn free to watch a distant log, this takes what is there, and is called again later.
    fn open(&self, site: SiteId, ticket: Ticket) -> Pieces {
        let (agent, turns, channel, offset) =
            (self.agent.clone(), self.turns.clone(), self.channel, self.offset);
        let is_far = site != agent.id;
        let watch = (self.follow && is_far).then(|| turns.watches.clone().try_acquire_owned().ok()).flatten();
        let follow = self.follow && (watch.is_some() || !is_far);
        let opening = async move {
            let turn = if is_far && watch.is_none() {
                turns.glances.clone().acquire_owned().await.ok()
            } else {
                watch
            };
            let pieces = agent.fetch(site, ticket, Part::Log { channel, offset, follow }).await?;
            io::Result::Ok(pieces.inspect(move |_| _ = &turn))
        };
        stream::once(opening).try_flatten().boxed()
    }

    async fn locate(&mut self) -> io::Result<Whereabouts> {
        let (job, index, attempt, channel) = (self.job, self.index, self.attempt, self.channel);
        // A run that is no longer where the store says has ended, and that is about to be written.
        if matches!(self.source, Source::Spent(_)) {
            let _ = self.agent.durable().await;
        }
        let found = self.agent.store.read(move |db| {
            let task = db
                .job(job)?
                .map(|stored| db.tasks(&stored, index, 1))
                .transpose()?
                .and_then(|mut tasks| tasks.pop());
            let Some((_, task)) = task else { return Ok(Whereabouts::Ended(None)) };
            let standing = task.standing_attempt();
            Ok(match *task.phase() {
                _ if standing < attempt && attempt <= task.attempts => Whereabouts::Outdone(standing),
                TaskPhase::Placed { site, ticket, started: Some(_), .. } if attempt == task.attempts => {
                    Whereabouts::At(site, ticket)
                }
                TaskPhase::Offered { .. } | TaskPhase::Placed { .. } if attempt >= task.attempts => {
                    Whereabouts::NotStarted
                }
                TaskPhase::Waiting { .. } | TaskPhase::Undecided(_) | TaskPhase::Landing(_)
                    if attempt > task.attempts =>
                {
                    Whereabouts::NotStarted
                }
                _ => Whereabouts::Ended(db.printed(job, index, attempt, channel)?),
            })
        });
        found.await.map_err(io::Error::other)
    }
}
