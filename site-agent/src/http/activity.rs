//! Routes about the grid's recent past: load, the timeline, and tasks that moved.

use std::collections::BTreeSet;

use api::{Activity, ActivityQuery, Flow, Flows, FlowsQuery, Happening, TRACES_LIMIT, Trace};
use axum::Json;
use axum::extract::{Query, State};
use common::WallTime;

use super::ServerState;
use super::caller::Caller;
use super::describe::{name, timestamp};
use super::jobs::QueryParams;
use super::reply::JsonReply;
use crate::activity::{Entry, reach};

/// Each site's load over time, and the elections and failures that this site has seen
#[utoipa::path(get, path = "/activity", params(ActivityQuery), responses((status = OK, body = Activity)))]
pub async fn activity(
    State(server): ServerState,
    _: Caller,
    query: QueryParams<ActivityQuery>,
) -> JsonReply<Activity> {
    let (agent, Query(ActivityQuery { span, site: wanted })) = (&server.agent, query?);
    Ok(Json(agent.recall(|recorder, site, now| {
        let named = site.roster().iter().map(|(id, member)| (&member.name, id));
        let mut sites: Vec<_> = named.filter(|(name, _)| name.as_str().contains(&wanted)).collect();
        sites.sort_unstable();
        // Three places are all that a chart can show, and make the answer a third as long.
        let rounded = |load: f64| ((load * 1_000.0).round() / 1_000.0) as f32;
        let load = sites.into_iter().take(TRACES_LIMIT).map(|(name, id)| Trace {
            site: name.clone(),
            load: recorder.load(id, span, now.time).map(|mean| mean.map(rounded)).into(),
        });
        let happening = |Entry { at, kind, site: id, epoch }| Happening {
            at: timestamp(at),
            kind,
            site: name(site, id),
            epoch,
        };
        Activity {
            thresholds: agent.settings.load,
            start: timestamp(WallTime(now.wall.0.saturating_sub(reach(span, now.time).as_millis() as u64))),
            slot_seconds: span.slot().as_secs_f64(),
            load: load.collect(),
            timeline: recorder.timeline().map(happening).collect(),
        }
    })))
}

/// Count the tasks that moved between any two sites
///
/// The master asks every site, so this takes up to four seconds if one does not answer.
#[utoipa::path(get, path = "/flows", params(FlowsQuery), responses((status = OK, body = Flows)))]
pub async fn flows(
    State(server): ServerState,
    _: Caller,
    query: QueryParams<FlowsQuery>,
) -> JsonReply<Flows> {
    let (agent, Query(FlowsQuery { span })) = (&server.agent, query?);
    let tally = agent.flows(span).await;
    let (largest, heard) = (tally.largest_first(), BTreeSet::from_iter(tally.heard));
    Ok(Json(agent.view(|site| {
        let flows = largest.into_iter().map(|((from, to), count)| Flow {
            from: name(site, from),
            to: name(site, to),
            moved: count.moved,
            present: count.present,
        });
        let silent = site.roster().iter().filter(|(id, _)| !heard.contains(id));
        let mut silent: Vec<_> = silent.map(|(_, member)| member.name.clone()).collect();
        silent.sort();
        Flows { flows: flows.collect(), silent }
    })))
}
