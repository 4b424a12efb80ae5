//! `GET /events`: the site's status and the caller's jobs as they change, as server-sent events.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use api::Status;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::stream::{self, TryStreamExt};
use tokio::time::{Instant, sleep_until};

use crate::agent::Agent;
use crate::core::{ChangedJobs, JobSubscription};
use crate::http::server::stream_limit::StreamPermit;
use crate::http::{ApiServer, ServerState};
use crate::lock;
use crate::ops::{self, Caller, RequestError};

/// All changes within this time make one event for the status, and one for each job.
const EVENT_INTERVAL: Duration = Duration::from_millis(250);
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// Follow the site's status and the caller's jobs
///
/// `status` carries a `Status`, at once and then on each change. `job` carries the `JobSummary` of a job that has
/// changed since that first event. `resync` means that too many have changed to list: fetch again those of interest.
#[utoipa::path(get, path = "/events", responses((status = OK, body = String, content_type = "text/event-stream")))]
pub async fn events(State(server): ServerState, caller: Caller) -> Result<impl IntoResponse, RequestError> {
    let (_permit, changes) = (server.streams.take(caller)?, server.agent.core.job_changes.subscribe());
    let source = EventStream { server, caller, changes, sent: None, due: Instant::now(), _permit };
    let batches = stream::try_unfold(source, async |mut source| {
        let events = source.next_events().await?;
        Ok::<_, axum::Error>(Some((stream::iter(events), source)))
    });
    let events = Sse::new(batches.try_flatten()).keep_alive(KeepAlive::new().interval(KEEP_ALIVE));
    // Without this header, nginx would hold events back until it had a buffer full.
    Ok(([("x-accel-buffering", "no")], events))
}

/// The status as it was last built, which all streams share.
#[derive(Default)]
pub struct StatusCache(Mutex<Option<Arc<StatusSnapshot>>>);

struct StatusSnapshot {
    at: Instant,
    event: Event,
    /// The status without its round trips.
    steady: Status,
    has_trips: bool,
}

impl StatusCache {
    fn younger_than(&self, age: Duration, agent: &Agent) -> Result<Arc<StatusSnapshot>, axum::Error> {
        let mut latest = lock(&self.0);
        if let Some(snapshot) = latest.as_ref().filter(|snapshot| snapshot.at.elapsed() < age) {
            return Ok(snapshot.clone());
        }
        let (at, mut steady) = (Instant::now(), ops::status::report(agent));
        let event = Event::default().event("status").json_data(&steady)?;
        let trips = steady.sites.iter_mut().filter_map(|site| site.round_trip_seconds.take()).count();
        Ok(latest.insert(StatusSnapshot { at, event, steady, has_trips: trips > 0 }.into()).clone())
    }
}

/// One caller's stream of events, and what it has been sent so far.
struct EventStream {
    server: Arc<ApiServer>,
    caller: Caller,
    changes: Arc<JobSubscription>,
    sent: Option<Arc<StatusSnapshot>>,
    due: Instant,
    _permit: StreamPermit,
}

impl EventStream {
    async fn next_events(&mut self) -> Result<Vec<Result<Event, axum::Error>>, axum::Error> {
        sleep_until(self.due).await;
        let event = |name| Event::default().event(name);
        let mut events = Vec::from_iter(self.new_status()?.map(Ok));
        match self.changes.take() {
            ChangedJobs::Overflow => events.push(Ok(event("resync").data("{}"))),
            ChangedJobs::Listed(jobs) if jobs.is_empty() => {}
            ChangedJobs::Listed(jobs) => {
                let jobs = ops::jobs::visible_summaries(&self.server.agent, self.caller, jobs)
                    .await
                    .map_err(axum::Error::new)?;
                events.extend(jobs.iter().map(|job| event("job").json_data(job)));
            }
        }
        self.due = Instant::now() + EVENT_INTERVAL;
        Ok(events)
    }

    /// The status, if it has changed. Round trips never hold still, so a change in them alone is sent only now and
    /// then.
    fn new_status(&mut self) -> Result<Option<Event>, axum::Error> {
        // The first must not be older than what the caller has fetched already.
        let age = if self.sent.is_some() { EVENT_INTERVAL } else { Duration::ZERO };
        let new = self.server.status.younger_than(age, &self.server.agent)?;
        let is_known = |last: &Arc<StatusSnapshot>| {
            last.steady == new.steady && (!new.has_trips || last.at.elapsed() < KEEP_ALIVE)
        };
        if self.sent.as_ref().is_some_and(is_known) {
            return Ok(None);
        }
        Ok(Some(self.sent.insert(new).event.clone()))
    }
}
