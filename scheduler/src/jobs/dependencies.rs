//! Jobs that follow others, and the inputs that those make for them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use common::cause::StartFailure;
use common::{Digest, Exit, JobNo, JobSpec};

use super::job_table::JobTable;
use super::{Job, JobProgress, TaskEnd};
use crate::outbox::{Outbox, When};
use crate::{Effect, Row, Site};

impl JobTable {
    /// Has the job wait for those of its parents that are unfinished.
    pub fn follow_parents(&mut self, number: JobNo) {
        let after = self.jobs[&number].job.after.iter().copied();
        let parents: BTreeSet<_> =
            after.filter(|parent| *parent < number && self.jobs.contains_key(parent)).collect();
        self.children.extend(parents.iter().map(|&parent| (parent, number)));
        if parents.is_empty() {
            self.freed.insert(number);
        }
        self.live(number).parents = parents;
        self.requeue(number);
    }

    /// The parent has ended. Unless it succeeded, so do the jobs that follow it.
    pub(super) fn release_children(&mut self, out: &mut Outbox, parent: JobNo, progress: &JobProgress) {
        let children = self.children.extract_if((parent, JobNo(0))..=(parent, JobNo(u64::MAX)), |_| true);
        for (_, child) in children.collect::<Vec<_>>() {
            let Some(live) = self.jobs.get_mut(&child) else { continue };
            live.parents.remove(&parent);
            if !progress.has_succeeded() {
                self.end_waiting(out, child, TaskEnd::new(Exit::DependencyFailed(parent)));
            } else if progress.displaced > 0 && !live.job.spec.is_fresh() {
                // Declared inputs are pointed at where the results went, but a job in place reads by name.
                let cause = StartFailure::ParentResultsDisplaced { parent };
                self.end_waiting(out, child, TaskEnd::new(Exit::not_started(cause)));
            } else if live.parents.is_empty() {
                self.freed.insert(child);
                self.requeue(child);
            }
        }
    }

    pub(super) fn ask_for_late_inputs(&mut self, out: &mut Outbox) {
        for live in std::mem::take(&mut self.freed).iter().filter_map(|number| self.jobs.get(number)) {
            if !live.job.late_inputs.is_empty() {
                out.emit(Effect::FixInputs(live.job.clone()), When::Durable);
            }
        }
    }
}

impl Site {
    /// The unfinished jobs that these follow, directly or through others, nearest first. The search does not go
    /// to or through a job that `enters` refuses.
    pub fn unfinished_ancestors(
        &self,
        jobs: &[Arc<Job>],
        enters: impl Fn(JobNo) -> bool,
    ) -> impl Iterator<Item = &Arc<Job>> {
        let mut open: VecDeque<_> = jobs.iter().flat_map(|job| &job.after).copied().collect();
        let mut seen = BTreeSet::new();
        std::iter::from_fn(move || {
            loop {
                let number = open.pop_front()?;
                if let Some(live) = self.job_table.get(number)
                    && enters(number)
                    && seen.insert(number)
                {
                    open.extend(&live.parents);
                    return Some(&live.job);
                }
            }
        })
    }

    /// The jobs whose results others have yet to take as inputs. A submit names any ancestor that makes one as a parent.
    pub fn awaited_producers(&self) -> BTreeSet<JobNo> {
        let waiting = self.job_table.jobs.values().filter(|live| !live.job.late_inputs.is_empty());
        waiting.flat_map(|live| &live.job.after).copied().collect()
    }

    /// The agent has stored the inputs that a job's parents made, or has failed to.
    pub(crate) fn inputs_fixed(&mut self, number: JobNo, inputs: Result<(Digest, u64), StartFailure>) {
        let Some(live) = self
            .job_table
            .get(number)
            .filter(|live| live.parents.is_empty() && !live.job.late_inputs.is_empty())
        else {
            return;
        };
        match inputs {
            Ok((inputs, input_bytes)) => {
                let spec = Arc::new(JobSpec { inputs: Some(inputs), ..JobSpec::clone(&live.job.spec) });
                let job =
                    Arc::new(Job { spec, input_bytes, late_inputs: Vec::new(), ..Job::clone(&live.job) });
                self.out.put(Row::Job(job.clone()));
                self.job_table.edit(&mut self.out, number, |live| live.job = job);
            }
            Err(cause) => {
                self.job_table.end_waiting(&mut self.out, number, TaskEnd::new(Exit::not_started(cause)));
            }
        }
    }
}
