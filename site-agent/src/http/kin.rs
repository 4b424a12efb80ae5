//! A new job's parents, and which of its inputs they have yet to make.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use api::JobRef;
use common::{JobNo, Place};
use scheduler::{Input, Job};

use super::caller::Caller;
use super::describe::job_ref;
use super::reply::{Failure, invalid};
use crate::agent::Agent;
use crate::blocking;
use crate::inputs::tidy;

pub struct Kin {
    /// The parents named, and any earlier job that makes an input.
    pub after: Vec<JobNo>,
    pub inputs: Vec<Input>,
    pub late_inputs: Vec<Input>,
}

pub async fn kin(
    agent: &Arc<Agent>,
    caller: Caller,
    parents: &[JobRef],
    inputs: Vec<Input>,
    notices: &mut Vec<String>,
) -> Result<Kin, Failure> {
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
    let mut kin = Kin { after: Vec::new(), inputs, late_inputs: Vec::new() };
    if !kin.inputs.is_empty() && !makers.is_empty() {
        let (inputs, parents) = (std::mem::take(&mut kin.inputs), makers.clone());
        let mut found = blocking(move || with_makers(inputs, parents)).await;
        // A parent's results hold nothing else, so a chain in which each reads the last need not be walked.
        if !found.iter().all(|found| found.is_among_results) {
            makers.extend(agent.view(|site| site.unfinished_ancestors(&makers)));
            found =
                blocking(move || with_makers(found.into_iter().map(|found| found.input).collect(), makers))
                    .await;
        }
        let mut in_place = None;
        for Made { input, makers, .. } in found {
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
    Ok(Kin { after: after.into_iter().collect(), ..kin })
}

struct Made {
    input: Input,
    /// The jobs that write to a directory which it is in or holds.
    makers: Vec<Arc<Job>>,
    /// It is in the results folder of one of them, or is that folder.
    is_among_results: bool,
}

fn with_makers(inputs: Vec<Input>, makers: Vec<Arc<Job>>) -> Vec<Made> {
    let mut by_dir: BTreeMap<PathBuf, Vec<Arc<Job>>> = BTreeMap::new();
    // A long chain's folders mostly lie side by side, so the way to them is resolved once.
    let mut ways = BTreeMap::new();
    let mut resolve = |dir: &PathBuf| match dir.parent().zip(dir.file_name()) {
        Some((way, name)) if !dir.is_symlink() => {
            ways.entry(way.to_owned()).or_insert_with(|| tidy(way)).join(name)
        }
        _ => tidy(dir),
    };
    for maker in makers {
        let dir = if let Place::InPlace { dir, .. } = &maker.spec.place {
            Some(dir)
        } else {
            maker.results.as_ref()
        };
        if let Some(dir) = dir.map(&mut resolve) {
            by_dir.entry(dir).or_default().push(maker);
        }
    }
    let look_up = |input: Input| {
        let source = tidy(&input.source);
        let within = by_dir
            .range(source.clone()..)
            .take_while(|(dir, _)| dir.starts_with(&source))
            .map(|(_, jobs)| jobs);
        let around = source.ancestors().skip(1).filter_map(|dir| by_dir.get(dir));
        let makers = within.chain(around).flatten().cloned().collect();
        let mut holders = source.ancestors().filter_map(|dir| by_dir.get(dir)).flatten();
        Made { input, makers, is_among_results: holders.any(|maker| maker.results.is_some()) }
    };
    inputs.into_iter().map(look_up).collect()
}
