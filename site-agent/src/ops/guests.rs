//! What the owner does with other sites' tasks here: lists them, ends them, and deletes their files.

use std::sync::Arc;
use std::time::{Duration, Instant};

use api::{
    CachedInputs, EndGuests, Guest, GuestChange, GuestChoice, GuestState, Guests, JobRef, ProblemKind,
};
use common::{JobNo, RunId, SiteId, SiteName};
use scheduler::{GuestSelection, GuestStage, GuestView, Site};

use crate::agent::Agent;
use crate::blocking;
use crate::ops::describe::{site_name, timestamp};
use crate::ops::sites::no_site;
use crate::ops::{Caller, RequestError, invalid};

/// How long an answer waits for guests to stop. A task that ignores TERM is killed in half this time.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// The most guests that `explain` names.
const MAX_GUESTS_NAMED: usize = 3;

/// Lists the guests, with what they have stored. Like other users' jobs, they are shown only to the owner.
pub async fn list(agent: &Arc<Agent>, caller: Caller) -> Result<Guests, RequestError> {
    caller.require_owner()?;
    let found: Vec<_> = agent.core.view(|site| {
        site.guests(GuestSelection::default()).map(|guest| (guest.run, describe(site, guest))).collect()
    });
    let dirs = agent.keeper_dirs.clone();
    let measure = move |(run, guest): (_, Guest)| {
        let has_ended = guest.state == GuestState::Ended;
        Guest { stored_bytes: runner::stored_bytes(&dirs, run, has_ended), ..guest }
    };
    let mut guests: Vec<_> = blocking(move || found.into_iter().map(measure).collect()).await;
    guests.sort_by_key(|Guest { id, .. }| (id.site.clone(), id.number, id.task));

    let mut cached = Vec::new();
    for origin in agent.inputs.cached_origins().await {
        let bytes = agent.inputs.cached_bytes(origin).await;
        if bytes > 0 {
            cached.push(CachedInputs { site: agent.core.view(|site| site_name(site, origin)), bytes });
        }
    }
    cached.sort_by(|a, b| a.site.cmp(&b.site));
    Ok(Guests { guests, cached })
}

/// Evicts the chosen guests, and waits for them to stop.
pub async fn end(
    agent: &Arc<Agent>,
    caller: Caller,
    request: EndGuests,
) -> Result<GuestChange, RequestError> {
    caller.require_owner()?;
    let selection = select(agent, &request.guests).await?;
    let (ended, cleared) = agent.core.change(|site, now| {
        if let Some(id) = request.guests.id.as_ref().filter(|_| site.guests(selection).next().is_none()) {
            let message = format!("{id} is not a guest at this site: see `gridlb guests`");
            return Err(RequestError(ProblemKind::NotFound.because(message)));
        }
        let ended = site.evict_guests(now, selection);
        Ok((ended, if request.clear { site.clear_guests(now, selection) } else { Vec::new() }))
    })?;
    await_write(agent).await?;

    let mut change =
        GuestChange { ended: ended.len() as u64, cleared: 0, cache_bytes: 0, notices: Vec::new() };
    let count_stopping =
        |site: &Site| site.guests(selection).filter(|it| it.stage == GuestStage::Stopping).count();
    let began = Instant::now();
    while let stopping @ 1.. = agent.core.view(count_stopping) {
        if began.elapsed() > STOP_TIMEOUT {
            change.notices.push(format!("{stopping} of them have yet to stop: see `gridlb guests`"));
            break;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    if request.clear {
        finish_clearing(agent, selection, cleared, &mut change).await?;
    }
    Ok(change)
}

/// Deletes the output and files of the chosen guests that have ended, and their sites' unused inputs.
pub async fn clear(
    agent: &Arc<Agent>,
    caller: Caller,
    choice: GuestChoice,
) -> Result<GuestChange, RequestError> {
    caller.require_owner()?;
    let selection = select(agent, &choice).await?;
    let cleared = agent.core.change(|site, now| site.clear_guests(now, selection));
    let mut change = GuestChange { ended: 0, cleared: 0, cache_bytes: 0, notices: Vec::new() };
    finish_clearing(agent, selection, cleared, &mut change).await?;
    let is_unfinished =
        |guest: &GuestView<'_>| !matches!(guest.stage, GuestStage::Ended | GuestStage::Stopping);
    if let left @ 1.. = agent.core.view(|site| site.guests(selection).filter(is_unfinished).count()) {
        change.notices.push(format!(
            "the files of unfinished tasks stay ({left} here): `gridlb guests end` with --clear deletes those too"
        ));
    }
    Ok(change)
}

/// Waits for the latest change to reach the disk. If that is full, evicted guests are stopped all the same, since one
/// of them may be what fills it.
pub async fn await_write(agent: &Agent) -> Result<(), RequestError> {
    let written = agent.core.durable().await;
    if written.is_err() {
        agent.core.change(|site, _| site.hurry_evictions());
    }
    Ok(written?)
}

/// Sentences that name the guests which keep a waiting job from starting here, and how to end them.
pub fn describe_those_in_the_way(site: &Site, job: JobNo) -> Vec<String> {
    let guests = site.guests_in_the_way(job);
    let why = if site.suspends_guests() {
        "which a suspension would not free"
    } else {
        "and this site suspends no guests"
    };
    let mut findings = Vec::new();
    for &(guest, held) in guests.iter().take(MAX_GUESTS_NAMED) {
        let id = id_of(site, guest);
        findings.push(format!(
            "The guest {id} holds {held} here, {why}: the site's owner can end it with `gridlb guests end {id}`."
        ));
    }
    if guests.len() > MAX_GUESTS_NAMED {
        findings.push("More guests hold some too: see `gridlb guests`.".into());
    }
    findings
}

/// Deletes the cached inputs, and waits for the keeper to delete what the `cleared` runs have left.
async fn finish_clearing(
    agent: &Arc<Agent>,
    selection: GuestSelection,
    mut cleared: Vec<RunId>,
    change: &mut GuestChange,
) -> Result<(), RequestError> {
    // The cache goes first, since that needs no write, and may make room for one.
    let mut origins = agent.inputs.cached_origins().await;
    origins.retain(|&origin| selection.origin.is_none_or(|chosen| chosen == origin));
    for origin in origins {
        match agent.inputs.clear_cache(origin).await {
            Ok(bytes) => change.cache_bytes += bytes,
            Err(error) => {
                let name = agent.core.view(|site| site_name(site, origin));
                change.notices.push(format!("cannot delete the cached inputs of {name}: {error}: try again"));
            }
        }
    }
    agent.core.durable().await?;
    change.cleared = cleared.len() as u64;
    let began = Instant::now();
    while !cleared.is_empty() {
        if began.elapsed() > STOP_TIMEOUT {
            change.notices.push("some files have yet to be deleted: see `gridlb guests`".into());
            break;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        let dirs = agent.keeper_dirs.clone();
        cleared = blocking(move || {
            cleared.into_iter().filter(|&run| runner::has_stored_files(&dirs, run)).collect()
        })
        .await;
    }
    Ok(())
}

async fn select(agent: &Agent, choice: &GuestChoice) -> Result<GuestSelection, RequestError> {
    let (name, job, task) = match choice {
        GuestChoice { id: None, site: None, all: true } => return Ok(GuestSelection::default()),
        GuestChoice { id: None, site: Some(name), all: false } => (name, None, None),
        GuestChoice { id: Some(id), site: None, all: false } => {
            let unnamed = || {
                invalid(format!(
                    "{id} does not name a site: give a guest's whole id, as `gridlb guests` shows it"
                ))
            };
            (id.site.as_ref().ok_or_else(unnamed)?, Some(id.number), id.task)
        }
        _ => return Err(invalid("choose the guests in one way: by an id, by --site, or with --all")),
    };
    let origin = find_origin(agent, name).await.ok_or_else(|| no_site(name))?;
    if origin == agent.core.id {
        return Err(invalid(format!("{name} is this site, so its jobs are not guests: use `gridlb cancel`")));
    }
    Ok(GuestSelection { origin: Some(origin), job, task })
}

/// A site that has been removed from the grid may still have inputs cached here.
async fn find_origin(agent: &Agent, name: &SiteName) -> Option<SiteId> {
    let cached = agent.inputs.cached_origins().await;
    agent.core.view(|site| {
        site.roster()
            .find(name)
            .or_else(|| cached.into_iter().find(|&origin| site_name(site, origin) == *name))
    })
}

fn describe(site: &Site, guest: GuestView<'_>) -> Guest {
    let size = guest.spec.requirements.resources;
    Guest {
        id: id_of(site, guest),
        user: guest.spec.user.name.clone(),
        state: match guest.stage {
            GuestStage::Waiting => GuestState::Waiting,
            GuestStage::Running => GuestState::Running,
            GuestStage::Suspended => GuestState::Suspended,
            GuestStage::Stopping => GuestState::Stopping,
            GuestStage::Ended => GuestState::Ended,
        },
        cores: size.cores,
        memory_bytes: (size.memory > 0).then_some(size.memory),
        gpus: size.gpus,
        since: guest.started.map(timestamp),
        stored_bytes: 0,
    }
}

fn id_of(site: &Site, guest: GuestView<'_>) -> JobRef {
    JobRef { site: Some(site_name(site, guest.run.origin)), number: guest.spec.number, task: guest.index }
}
