//! `POST /jobs`: checks a request, and answers once the job is on disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use api::{NewJob, ProblemKind, Submitted};
use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::State;
use common::{JobNo, Now, SiteProfile, limits};
use scheduler::{Job, MemberView, Site, SubmitError};
use uuid::Uuid;

use super::access::PresentedToken;
use super::body::{self, SMALL_BODY_BYTES};
use super::caller::Caller;
use super::describe::job_ref;
use super::draft::{UnnumberedJob, draft};
use super::gate::while_token_valid;
use super::parents::ParentOutcomes;
use super::reply::{JsonReply, RequestError, invalid};
use super::{ApiServer, ServerState, terse};
use crate::agent::DiskFull;
use crate::{blocking, lock};

/// How long a job that fits nowhere waits for a site that has just joined to say what it offers.
const NEW_SITE_TIMEOUT: Duration = Duration::from_secs(5);

/// Queue a job
///
/// The answer comes once the job is on disk.
#[utoipa::path(post, path = "/jobs", request_body = NewJob, responses((status = OK, body = Submitted)))]
pub async fn submit(
    State(server): ServerState,
    caller: Caller,
    presented: PresentedToken,
    body: Body,
) -> JsonReply<Submitted> {
    let arrival = async {
        let request = read(&server, body).await?;
        let uuid = request.uuid.unwrap_or_else(Uuid::new_v4);
        while !lock(&server.submitting).insert(uuid) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok::<_, RequestError>((request, uuid))
    };
    let (request, uuid) = while_token_valid(presented.map(|presented| presented.0), arrival).await??;
    let has_gpus = server.agent.view(|site| {
        site.roster().get(site.id()).is_some_and(|own| {
            own.profile.capacity.resources.gpus > 0 && !own.profile.capacity.backend.is_share
        })
    });
    let gpu_notice = (has_gpus && request.gpus == 0)
        .then(|| "this site has GPUs, and a job sees none of them without --gpus".into());
    // In a task of its own, so that a caller who hangs up cannot leave it half done.
    let submitting = tokio::spawn(async move {
        let mut notices = Vec::from_iter(gpu_notice);
        let number = accept(&server, caller, uuid, request, &mut notices).await;
        lock(&server.submitting).remove(&uuid);
        number.map(|number| Submitted { id: server.agent.view(|site| job_ref(site, number)), notices })
    });
    submitting.await.map_err(|error| ProblemKind::Unavailable.because(error))?.map(Json)
}

async fn read(server: &ApiServer, body: Body) -> Result<NewJob, RequestError> {
    let is_small = body.size_hint().upper().is_some_and(|bytes| bytes <= SMALL_BODY_BYTES as u64);
    let _turn = if is_small { None } else { server.large_bodies.acquire().await.ok() };
    let refusal = || {
        format!("a request has at most {} MiB: keep data in files of their own", limits::REQUEST_BYTES >> 20)
    };
    let bytes = body::read(body, limits::REQUEST_BYTES, refusal).await?;
    let parse = move || body::parse(&bytes);
    if is_small { parse() } else { blocking(parse).await }
}

async fn accept(
    server: &ApiServer,
    caller: Caller,
    uuid: Uuid,
    request: NewJob,
    notices: &mut Vec<String>,
) -> Result<JobNo, RequestError> {
    let agent = &server.agent;
    // If the disk was full before the look or during it, the job may be queued and not yet stored.
    let (was_full, looker) = (agent.is_disk_full(), agent.clone());
    let (known, is_full) = match request.uuid {
        Some(uuid) => agent.store.read(move |db| Ok((db.submitted_as(uuid)?, looker.is_disk_full()))).await?,
        // A read would wait for the commit that is under way.
        None => (None, false),
    };
    match known {
        Some((number, uid)) if uid == caller.uid => return Ok(number),
        Some(_) => return Err(invalid("another user's job has that UUID: choose a new one")),
        None => {}
    }
    if was_full || is_full || agent.runner.is_short_of_room() {
        return Err(DiskFull.into());
    }
    if request.results.is_some() {
        // Any job may have claimed that folder.
        agent.until_all_read().await;
    }
    let request = terse::complete(agent, caller, request).await?;
    let mut draft = draft(agent, caller, uuid, request, notices).await?;
    let env = &mut Arc::make_mut(&mut draft.job.spec).env;
    *env = lock(&server.environments).share(env.clone());
    let deadline = Instant::now() + NEW_SITE_TIMEOUT;
    let mut parents = ParentOutcomes::default();
    let submitted = loop {
        parents.catch_up(agent, &draft.job.after, false).await?;
        if let Some(parent) = parents.first_displaced().filter(|_| !draft.job.spec.is_fresh()) {
            agent.clone().remove_proof(draft.job.spec).await;
            return Err(invalid(format!(
                "job {} had to put its results elsewhere, so this one would read other files: move them into \
                 place, and submit without --after",
                parent.0
            )));
        }
        let tried = agent.change(|site, now| {
            let submitted = queue(site, now, parents.first_failed(site, &draft.job.after)?, &draft);
            let is_new = |view: MemberView| view.member.profile == SiteProfile::default();
            let unfit = matches!(submitted, Err(SubmitError::Impossible { .. } | SubmitError::NoRoute));
            Some((submitted, unfit && site.members().any(is_new)))
        });
        let Some((submitted, has_newcomer)) = tried else { continue };
        if !has_newcomer || Instant::now() >= deadline {
            break submitted;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    };
    if submitted.is_err() {
        agent.clone().remove_proof(draft.job.spec).await;
    }
    let number = submitted?;
    let late = |full| {
        format!("{full}. This job will then be queued as number {}, unless the agent stops first", number.0)
    };
    agent.durable().await.map_err(|full| ProblemKind::Unavailable.because(late(full)))?;
    Ok(number)
}

fn queue(
    site: &mut Site,
    now: Now,
    failed_parent: Option<JobNo>,
    draft: &UnnumberedJob,
) -> Result<JobNo, SubmitError> {
    let (origin, mut job) = (job_ref(site, JobNo(0)), draft.job.clone());
    site.submit(now, failed_parent, |number| {
        let id = api::JobRef { number, ..origin };
        Arc::make_mut(&mut job.spec).number = number;
        let results =
            job.results.or_else(|| draft.results_in.as_ref().map(|dir| dir.join(format!("gridlb-{id}"))));
        Job { submitted: now.wall, results, ..job }
    })
}
