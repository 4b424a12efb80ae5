//! Submitting a job: its defaults are filled in, it is checked and admitted, and the scheduler queues it.

mod admission;
mod defaults;
mod dependencies;
mod scheduling;
mod uploads;
mod validation;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use api::{NewJob, ProblemKind, Submitted};
use common::{EnvironmentInterner, JobNo, Now, SiteProfile};
use scheduler::{Job, MemberView, Site, SubmitError};
use uuid::Uuid;

use self::admission::{UnnumberedJob, admit};
use crate::agent::Agent;
use crate::core::DiskFull;
use crate::lock;
use crate::ops::describe::job_ref;
use crate::ops::parent_outcomes::ParentOutcomes;
use crate::ops::{Caller, RequestError, invalid};

/// How long a job that fits nowhere waits for a site that has just joined to say what it offers.
const NEW_SITE_TIMEOUT: Duration = Duration::from_secs(5);

/// What all submits at this site share.
#[derive(Default)]
pub struct SharedSubmitState {
    /// The UUIDs of submits that are under way. A repeat of one must wait until the store can answer for it.
    under_way: Mutex<HashSet<Uuid>>,
    /// Lets jobs with equal environments share one copy.
    environments: Mutex<EnvironmentInterner>,
}

/// A request whose UUID is marked as under way. It must be passed to [`submit`], which clears the mark.
#[must_use]
pub struct Submission {
    request: NewJob,
    uuid: Uuid,
    submissions: Arc<SharedSubmitState>,
}

impl SharedSubmitState {
    /// Waits until no other submit has the request's UUID.
    pub async fn begin(self: &Arc<Self>, request: NewJob) -> Submission {
        let uuid = request.uuid.unwrap_or_else(Uuid::new_v4);
        while !lock(&self.under_way).insert(uuid) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Submission { request, uuid, submissions: self.clone() }
    }
}

/// Checks and queues a job, and returns once it is on disk.
pub async fn submit(
    agent: &Arc<Agent>,
    caller: Caller,
    submission: Submission,
) -> Result<Submitted, RequestError> {
    let Submission { request, uuid, submissions } = submission;
    let has_gpus = agent.core.view(|site| {
        site.roster().get(site.id()).is_some_and(|own| {
            own.profile.capacity.resources.gpus > 0 && !own.profile.capacity.backend.is_share
        })
    });
    let mut notices = Vec::new();
    if has_gpus && request.gpus == 0 {
        notices.push("this site has GPUs, and a job sees none of them without --gpus".into());
    }
    let agent = agent.clone();
    // It runs in a task of its own, so that a caller who hangs up cannot leave it half done.
    let submitting = tokio::spawn(async move {
        let number = accept(&agent, &submissions, caller, uuid, request, &mut notices).await;
        lock(&submissions.under_way).remove(&uuid);
        number.map(|number| Submitted { id: agent.core.view(|site| job_ref(site, number)), notices })
    });
    submitting.await.map_err(|error| ProblemKind::Unavailable.because(error))?
}

async fn accept(
    agent: &Arc<Agent>,
    submissions: &SharedSubmitState,
    caller: Caller,
    uuid: Uuid,
    request: NewJob,
    notices: &mut Vec<String>,
) -> Result<JobNo, RequestError> {
    // If the disk was full before the look or during it, the job may be queued and not yet stored.
    let (was_full, looker) = (agent.core.is_disk_full(), agent.core.clone());
    let (known, is_full) = match request.uuid {
        Some(uuid) => {
            agent.core.store.read(move |db| Ok((db.submitted_as(uuid)?, looker.is_disk_full()))).await?
        }
        // A read would wait for the commit that is under way.
        None => (None, false),
    };
    match known {
        Some((number, uid)) if uid == caller.uid => return Ok(number),
        Some(_) => return Err(invalid("another user's job has that UUID: choose a new one")),
        None => {}
    }
    if was_full || is_full || agent.keeper_dirs.is_short_of_room() {
        return Err(DiskFull.into());
    }
    if request.results.is_some() {
        // Any job may have claimed that folder.
        agent.core.until_backlog_read().await;
    }
    let request = defaults::fill_in(agent, caller, request).await?;
    let mut admitted = admit(agent, caller, uuid, request, notices).await?;
    let env = &mut Arc::make_mut(&mut admitted.job.spec).env;
    *env = lock(&submissions.environments).share(env.clone());
    let number = queue_when_ready(agent, &admitted).await?;
    let late = |full| {
        format!("{full}. This job will then be queued as number {}, unless the agent stops first", number.0)
    };
    agent.core.durable().await.map_err(|full| ProblemKind::Unavailable.because(late(full)))?;
    Ok(number)
}

/// Queues the job once the outcomes of its parents are known, and any site that has just joined has said what it
/// offers.
async fn queue_when_ready(agent: &Arc<Agent>, admitted: &UnnumberedJob) -> Result<JobNo, RequestError> {
    let deadline = Instant::now() + NEW_SITE_TIMEOUT;
    let mut parents = ParentOutcomes::default();
    let submitted = loop {
        parents.catch_up(agent, &admitted.job.after, false).await?;
        if let Some(parent) = parents.first_displaced()
            && !admitted.job.spec.is_fresh()
        {
            agent.proofs.clone().remove(admitted.job.spec.clone()).await;
            return Err(invalid(format!(
                "job {} had to put its results elsewhere, so this one would read other files: move them into \
                 place, and submit without --after",
                parent.0
            )));
        }
        let try_to_queue = |site: &mut Site, now| {
            let submitted = queue(site, now, parents.first_failed(site, &admitted.job.after)?, admitted);
            let is_new = |view: MemberView| view.member.profile == SiteProfile::default();
            let unfit = matches!(
                submitted,
                Err(SubmitError::Impossible { .. }
                    | SubmitError::TimeLimitTooLong { .. }
                    | SubmitError::NoRoute)
            );
            Some((submitted, unfit && site.members().any(is_new)))
        };
        let tried = agent.core.submit(try_to_queue, |tried| match tried {
            Some((Ok(number), _)) => Some(*number),
            _ => None,
        });
        let Some((submitted, has_newcomer)) = tried else { continue };
        if !has_newcomer || Instant::now() >= deadline {
            break submitted;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    };
    if submitted.is_err() {
        agent.proofs.clone().remove(admitted.job.spec.clone()).await;
    }
    Ok(submitted?)
}

fn queue(
    site: &mut Site,
    now: Now,
    failed_parent: Option<JobNo>,
    admitted: &UnnumberedJob,
) -> Result<JobNo, SubmitError> {
    let (origin, mut job) = (job_ref(site, JobNo(0)), admitted.job.clone());
    site.submit(now, failed_parent, |number| {
        let id = api::JobRef { number, ..origin };
        Arc::make_mut(&mut job.spec).number = number;
        let results =
            job.results.or_else(|| admitted.results_in.as_ref().map(|dir| dir.join(format!("gridlb-{id}"))));
        Job { submitted: now.wall, results, ..job }
    })
}
