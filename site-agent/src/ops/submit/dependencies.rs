//! A new job's parents, and which of its inputs they have yet to make.

use std::collections::BTreeSet;
use std::sync::Arc;

use api::JobRef;
use common::{JobNo, WorkingDirectory};
use scheduler::InputPath;

use crate::agent::Agent;
use crate::inputs::ProducedInput;
use crate::ops::describe::job_ref;
use crate::ops::{Caller, RequestError, invalid};

/// The jobs that a new job follows, and its inputs divided by whether they exist yet.
pub struct Dependencies {
    /// The parents named, and any earlier job that makes an input.
    pub after: Vec<JobNo>,
    /// The inputs that can be stored now.
    pub inputs: Vec<InputPath>,
    /// The inputs that a parent has yet to make.
    pub late_inputs: Vec<InputPath>,
}

/// Looks the parents up, and finds which of the inputs they produce.
pub async fn resolve(
    agent: &Arc<Agent>,
    caller: Caller,
    parents: &[JobRef],
    inputs: Vec<InputPath>,
    notices: &mut Vec<String>,
) -> Result<Dependencies, RequestError> {
    let (mut after, mut producers) = (BTreeSet::new(), Vec::new());
    for id in parents {
        if id.task.is_some() {
            return Err(invalid(format!(
                "--after takes whole jobs: name {}",
                JobRef { task: None, ..id.clone() }
            )));
        }
        let parent = caller.find(agent, id).await?;
        if !parent.progress.has_succeeded() {
            producers.push(parent.job);
        }
        after.insert(id.number);
    }
    let mut resolved = Dependencies { after: Vec::new(), inputs, late_inputs: Vec::new() };
    if !resolved.inputs.is_empty() && !producers.is_empty() {
        let found = agent.producers.find(std::mem::take(&mut resolved.inputs), producers).await;
        let mut in_place = None;
        for ProducedInput { input, producers } in found {
            // These come before it anyway. They are named so that their results can be traced.
            after.extend(
                producers
                    .iter()
                    .filter(|producer| producer.results.is_some())
                    .map(|producer| producer.spec.number),
            );
            let runs_there = producers.iter().find(|producer| producer.spec.place != WorkingDirectory::Fresh);
            in_place = in_place.or(runs_there.map(|producer| (input.source.clone(), producer.spec.number)));
            if producers.is_empty() {
                resolved.inputs.push(input);
            } else {
                resolved.late_inputs.push(input);
            }
        }
        if let Some((source, producer)) = in_place {
            let (source, producer) = (source.display(), agent.core.view(|site| job_ref(site, producer)));
            notices.push(format!("{producer} runs in place and may write {source}, so inputs there are checked and fixed when it succeeds, not now"));
        }
    }
    Ok(Dependencies { after: after.into_iter().collect(), ..resolved })
}
