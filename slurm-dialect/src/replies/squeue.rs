//! Reads what `squeue` prints: one user's jobs, and how many cores all users wait for.

use common::Indices;

use super::{job_end, number};

/// The arguments whose reply [`jobs`] reads. The caller adds `--user`.
pub const JOBS_ARGS: [&str; 4] = ["--noheader", "--all", "--states=all", "--format=%A|%T|%j|%r"];

/// One batch job as `squeue` lists it. The default, with an empty state, stands for a job that Slurm has forgotten.
#[derive(Debug, Default)]
pub struct SqueueJob {
    pub id: u64,
    pub name: String,
    pub state: String,
    /// Why the job waits, in Slurm's word.
    pub reason: String,
}

impl SqueueJob {
    pub fn is_pending(&self) -> bool {
        self.state == "PENDING"
    }

    /// Whether the job has ended for good, or Slurm has forgotten it.
    pub fn has_ended(&self) -> bool {
        self.state.is_empty() || job_end::is_final(&self.state)
    }

    /// Whether Slurm says why the job waits. It does not until its scheduler has looked at the job.
    pub fn has_reason(&self) -> bool {
        self.reason != "None"
    }
}

pub fn jobs(reply: &str) -> Vec<SqueueJob> {
    reply.lines().filter_map(parse_job).collect()
}

/// The arguments whose reply [`pending_cores`] reads.
pub fn pending_cores_args(partition: &str) -> [&str; 5] {
    ["--noheader", "--states=PENDING", "--format=%C|%K|%r", "--partition", partition]
}

/// Adds up the cores of the jobs that wait only for their turn.
pub fn pending_cores(reply: &str) -> u64 {
    reply.lines().filter_map(cores_of_job).fold(0, u64::saturating_add)
}

fn parse_job(line: &str) -> Option<SqueueJob> {
    let [id, state, name, reason] = *line.splitn(4, '|').collect::<Vec<_>>() else { return None };
    Some(SqueueJob { id: id.parse().ok()?, name: name.into(), state: state.into(), reason: reason.into() })
}

/// Returns `None` for a job that waits for something other than its turn, such as a release or another job.
fn cores_of_job(line: &str) -> Option<u64> {
    let [cores, indices, "None" | "Priority" | "Resources"] = *line.splitn(3, '|').collect::<Vec<_>>() else {
        return None;
    };
    let (indices, at_once) =
        indices.split_once('%').map_or((indices, u64::MAX), |(indices, most)| (indices, number(most)));
    let tasks = indices.parse::<Indices>().map_or(1, |indices| indices.len().min(at_once));
    Some(number(cores).saturating_mul(tasks))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_counts_as_often_as_it_may_run_and_a_held_job_not_at_all() {
        let lines = ["4|N/A|Priority", "2|7-20|Resources", "2|7-20%3|Resources", "8|N/A|JobHeldUser"];
        assert_eq!(lines.map(cores_of_job), [Some(4), Some(28), Some(6), None]);
    }
}
