//! A new job's parents, and which of its inputs they have yet to make.

use std::collections::BTreeSet;
use std::sync::Arc;

use api::JobRef;
use common::{JobNo, Place};
use scheduler::InputPath;

use super::caller::Caller;
use super::describe::job_ref;
use super::reply::{RequestError, invalid};
use crate::agent::Agent;
use crate::inputs::Made;

pub struct Dependencies {
    /// The parents named, and any earlier job that makes an input.
    pub after: Vec<JobNo>,
    pub inputs: Vec<InputPath>,
    pub late_inputs: Vec<InputPath>,
}

pub async fn kin(
    agent: &Arc<Agent>,
    caller: Caller,
    parents: &[JobRef],
    inputs: Vec<InputPath>,
    notices: &mut Vec<String>,
) -> Result<Dependencies, RequestError> {
    let (mut after, mut makers) = (BTreeSet::new(), Vec::new());
    for id in parents {
        if id.task.is_some() {
            return Err(invalid(format!(
                "--after takes whole jobs: name {}",
                JobRef { task: None, ..id.clone() }
            )));
        }
        let parent = caller.find(agent, id).await?;
        makers.extend((!parent.progress.has_succeeded()).then_some(parent.job));
        after.insert(id.number);
    }
    let mut kin = Dependencies { after: Vec::new(), inputs, late_inputs: Vec::new() };
    if !kin.inputs.is_empty() && !makers.is_empty() {
        let found = agent.find_makers(std::mem::take(&mut kin.inputs), makers).await;
        let mut in_place = None;
        for Made { input, makers } in found {
            // These come before it anyway. They are named so that their results can be traced.
            after
                .extend(makers.iter().filter(|maker| maker.results.is_some()).map(|maker| maker.spec.number));
            let runs_there = makers.iter().find(|maker| maker.spec.place != Place::Fresh);
            in_place = in_place.or(runs_there.map(|maker| (input.source.clone(), maker.spec.number)));
            if makers.is_empty() { &mut kin.inputs } else { &mut kin.late_inputs }.push(input);
        }
        notices.extend(in_place.map(|(source, maker)| {
            let (source, maker) = (source.display(), agent.view(|site| job_ref(site, maker)));
            format!("{maker} runs in place and may write {source}, so inputs there are checked and fixed when it succeeds, not now")
        }));
    }
    Ok(Dependencies { after: after.into_iter().collect(), ..kin })
}
