//! The grid's recent past: load, the timeline, and tasks that moved.

use std::collections::BTreeSet;
use std::sync::Arc;

use api::{Activity, ActivityQuery, Flow, Flows, FlowsQuery, GridEvent, LoadHistory, TRACES_LIMIT};
use common::WallTime;

use crate::activity::{TimelineEntry, covered_time};
use crate::agent::Agent;
use crate::ops::describe::{site_name, timestamp};

/// The load over time of the sites whose names match, and the elections and failures that this site has seen.
pub fn activity(agent: &Arc<Agent>, ActivityQuery { span, site: wanted }: ActivityQuery) -> Activity {
    agent.core.view_activity(|recorder, site, now| {
        let named = site.roster().iter().map(|(id, member)| (&member.name, id));
        let mut sites: Vec<_> = named.filter(|(name, _)| name.as_str().contains(&wanted)).collect();
        sites.sort_unstable();
        // Three places are all that a chart can show, and make the answer a third as long.
        let rounded = |load: f64| ((load * 1_000.0).round() / 1_000.0) as f32;
        let load = sites.into_iter().take(TRACES_LIMIT).map(|(name, id)| LoadHistory {
            site: name.clone(),
            load: recorder.load(id, span, now.time).map(|mean| mean.map(rounded)).into(),
        });
        let happening = |TimelineEntry { at, kind, site: id, epoch }| GridEvent {
            at: timestamp(at),
            kind,
            site: site_name(site, id),
            epoch,
        };
        Activity {
            thresholds: agent.settings.load,
            start: timestamp(WallTime(
                now.wall.0.saturating_sub(covered_time(span, now.time).as_millis() as u64),
            )),
            slot_seconds: span.slot().as_secs_f64(),
            load: load.collect(),
            timeline: recorder.timeline().map(happening).collect(),
        }
    })
}

/// Counts the tasks that moved between any two sites, and names the sites that did not answer.
pub async fn flows(agent: &Arc<Agent>, FlowsQuery { span }: FlowsQuery) -> Flows {
    let tally = agent.flows.count(span).await;
    let (largest, heard) = (tally.largest_first(), BTreeSet::from_iter(tally.heard));
    agent.core.view(|site| {
        let flows = largest.into_iter().map(|((from, to), count)| Flow {
            from: site_name(site, from),
            to: site_name(site, to),
            moved: count.moved,
            present: count.present,
        });
        let silent = site.roster().iter().filter(|(id, _)| !heard.contains(id));
        let mut silent: Vec<_> = silent.map(|(_, member)| member.name.clone()).collect();
        silent.sort();
        Flows { flows: flows.collect(), silent }
    })
}
