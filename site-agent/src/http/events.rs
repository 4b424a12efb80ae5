//! `GET /events`: the site's status and the caller's jobs as they change, as server-sent events.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use api::{JobSummary, ProblemKind, Status};
use axum::extract::State;
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use common::{JobNo, limits};
use futures_util::stream::{self, TryStreamExt};
use tokio::time::{Instant, sleep_until};

use super::caller::Caller;
use super::reply::Failure;
use super::{Shared, describe, sites};
use crate::agent::Agent;
use crate::feed::{News, Subscription};
use crate::store::StoreError;

/// All changes within this time make one event for the status, and one for each job.
const PACE: Duration = Duration::from_millis(250);
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// Follow the site's status and the caller's jobs
///
/// `status` carries a `Status`, at once and then on each change. `job` carries the `JobSummary` of a job that has
/// changed since that first event. `resync` means that too many have changed to list: fetch again those of interest.
#[utoipa::path(get, path = "/events", responses((status = OK, body = String, content_type = "text/event-stream")))]
pub async fn events(State(server): Shared, caller: Caller) -> Result<impl IntoResponse, Failure> {
    let changes = server.agent.feed.subscribe(limits::EVENT_STREAMS).ok_or_else(|| {
        let most = limits::EVENT_STREAMS;
        ProblemKind::Unavailable
            .because(format!("{most} event streams are open, which is the most: close some"))
    })?;
    let follower = Follower { agent: server.agent.clone(), caller, changes, sent: None, due: Instant::now() };
    let rounds = stream::try_unfold(follower, async |mut follower| {
        let events = follower.round().await?;
        Ok::<_, axum::Error>(Some((stream::iter(events), follower)))
    });
    let events = Sse::new(rounds.try_flatten()).keep_alive(KeepAlive::new().interval(KEEP_ALIVE));
    // Or nginx would hold events back until it had a buffer full.
    Ok(([("x-accel-buffering", "no")], events))
}

struct Follower {
    agent: Arc<Agent>,
    caller: Caller,
    changes: Arc<Subscription>,
    /// The last status without its round trips, and when it went.
    sent: Option<(Status, Instant)>,
    due: Instant,
}

impl Follower {
    async fn round(&mut self) -> Result<Vec<Result<Event, axum::Error>>, axum::Error> {
        sleep_until(self.due).await;
        let event = |name| Event::default().event(name);
        let mut events = Vec::from_iter(self.new_status().map(|status| event("status").json_data(status)));
        match self.changes.take() {
            News::Overflow => events.push(Ok(event("resync").data("{}"))),
            News::Changed(jobs) if jobs.is_empty() => {}
            News::Changed(jobs) => {
                let jobs = self.summaries(jobs).await.map_err(axum::Error::new)?;
                events.extend(jobs.iter().map(|job| event("job").json_data(job)));
            }
        }
        self.due = Instant::now() + PACE;
        Ok(events)
    }

    /// Round trips never hold still, so they alone are news only now and then.
    fn new_status(&mut self) -> Option<Status> {
        let status = sites::report(&self.agent);
        let mut steady = status.clone();
        let trips = steady.sites.iter_mut().filter_map(|site| site.round_trip_seconds.take()).count();
        let is_known =
            |(last, at): &(Status, Instant)| *last == steady && (trips == 0 || at.elapsed() < KEEP_ALIVE);
        (!self.sent.as_ref().is_some_and(is_known)).then(|| {
            self.sent = Some((steady, Instant::now()));
            status
        })
    }

    async fn summaries(&self, jobs: BTreeSet<JobNo>) -> Result<Vec<JobSummary>, StoreError> {
        let read = self.agent.store.read(move |db| jobs.into_iter().map(|job| db.job(job)).collect());
        let stored: Vec<_> = read.await?;
        let visible = stored.iter().flatten().filter(|stored| self.caller.may_see(stored.job.spec.user.uid));
        Ok(visible.map(|stored| self.agent.view(|site| describe::summary(site, stored, None))).collect())
    }
}
