//! The tracker's calls to `sbatch`, `squeue` and `scancel`, and when each is due.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::{Duration, Instant};

use common::Exit;
use common::cause::{CauseText, StartDelay, StartFailure, StartStep};
use slurm_dialect::replies::squeue::{self, SqueueJob};
use slurm_dialect::replies::{job_end, sbatch};

use super::{BatchJobTracker, RunStage, TrackerInput};
use crate::Launch;
use crate::slurm::SlurmError;
use crate::slurm::commands::call;

/// The least time between two submits.
const SUBMIT_INTERVAL: Duration = Duration::from_millis(50);
/// How long a submit waits after the spool could not be written for lack of space or of descriptors.
const SHORTAGE_RETRY_DELAY: Duration = Duration::from_secs(1);
/// Slurm gets this long to look at a new job before it is asked about it.
const FIRST_POLL_DELAY: Duration = Duration::from_secs(1);
const MAX_JOBS_PER_CANCEL: usize = 1_000;

impl BatchJobTracker {
    /// Starts the most urgent call that is due. Returns when the next is due, unless one is under way or none is
    /// needed. `is_watching` says whether any run is with Slurm.
    pub(super) fn call_if_due(&mut self, is_watching: bool) -> Option<Instant> {
        if self.is_calling {
            return None;
        }
        let now = Instant::now();
        let poll = (is_watching || self.may_have_strays || self.is_submit_paused).then_some(self.next_poll);
        let submit = (!self.is_submit_paused && !self.unsent.is_empty()).then_some(self.next_submit);
        if !self.to_cancel.is_empty() {
            self.cancel_jobs();
        } else if poll.is_some_and(|due| due <= now) {
            self.may_have_strays = false;
            let name_tag = self.name_tag();
            self.spawn_call(async move { TrackerInput::Listed(now, list_jobs(&name_tag).await) });
        } else if submit.is_some_and(|due| due <= now) {
            if !is_watching {
                self.next_poll = self.next_poll.max(now + FIRST_POLL_DELAY.min(self.slurm.options.poll));
            }
            self.submit_next();
        }
        if self.is_calling { None } else { poll.into_iter().chain(submit).min() }
    }

    fn cancel_jobs(&mut self) {
        let jobs = std::iter::from_fn(|| self.to_cancel.pop_first()).take(MAX_JOBS_PER_CANCEL);
        let jobs: Vec<_> = jobs.map(|job| job.to_string()).collect();
        self.may_have_strays = true;
        self.spawn_call(async move {
            let _ = call("scancel", jobs).await;
            TrackerInput::Cancelled
        });
    }

    fn submit_next(&mut self) {
        let Some(id) = self.unsent.pop_front() else { return };
        let Some(run) = self.runs.get_mut(&id) else { return };
        let RunStage::Unsent(launch) = &run.stage else { return };
        let launch = launch.clone();
        if let Err(error) = self.spool.write_launch(&launch) {
            let step = StartStep::WriteSpool;
            if !files::is_shortage(&error) {
                let failure = StartFailure::StepFailed { step, error: error.to_string() };
                return self.end_unstarted_run(id, Exit::not_started(failure));
            }
            self.spool.remove(&id.to_string(), None);
            self.unsent.push_front(id);
            self.next_submit = Instant::now() + SHORTAGE_RETRY_DELAY;
            return self.park(id, StartDelay::Shortage { step, error: CauseText::of(error) });
        }
        run.enter(RunStage::Sending(launch.clone()));
        self.next_submit = Instant::now() + SUBMIT_INTERVAL;
        let args = self.sbatch_arguments(&launch);
        self.spawn_call(async move { TrackerInput::Submitted(id, submit(args).await) });
    }

    fn sbatch_arguments(&self, Launch { run, spec, env, .. }: &Launch) -> Vec<OsString> {
        let [job, task] =
            ["GRIDLB_JOB_ID", "GRIDLB_TASK_ID"].map(|name| env.get(name).map_or("", String::as_str));
        let mut args: Vec<OsString> =
            self.slurm.sbatch_options_for(spec).into_iter().map(Into::into).collect();
        args.push(format!("--job-name={job}.{task}{}{run}", self.name_tag()).into());
        args.push(format!("--output={run}.log").into());
        args.extend(["--open-mode=append", "--parsable", "--chdir"].map(Into::into));
        args.push(self.spool.runs.clone().into());
        args.extend(self.batch_command.iter().map(Into::into));
        args.push(run.to_string().into());
        args
    }

    /// The part of a batch job's name that tells this site's jobs from the user's others. The run's name follows it.
    fn name_tag(&self) -> String {
        format!("@gridlb-{}-", self.spool.dirs.fingerprint())
    }

    fn spawn_call(&mut self, call: impl Future<Output = TrackerInput> + Send + 'static) {
        self.is_calling = true;
        let replies = self.replies.clone();
        self.runtime.spawn(async move {
            let _ = replies.send(call.await);
        });
    }
}

async fn submit(args: Vec<OsString>) -> Result<u64, SlurmError> {
    sbatch::job_id(&call("sbatch", args).await?.stdout)
        .ok_or_else(|| SlurmError::OutcomeUnknown("sbatch printed no job id".into()))
}

/// Lists this site's batch jobs by their runs' names. If a run has two, one that may still run is listed.
async fn list_jobs(name_tag: &str) -> Result<BTreeMap<String, SqueueJob>, SlurmError> {
    let user = format!("--user={}", rustix::process::geteuid().as_raw());
    let reply = call("squeue", squeue::JOBS_ARGS.into_iter().chain([user.as_str()])).await?;
    let mut jobs = squeue::jobs(&reply.stdout);
    jobs.sort_by_key(|job| !job_end::is_final(&job.state));
    let mut by_run = BTreeMap::new();
    for job in jobs {
        if let Some((_, run)) = job.name.split_once(name_tag) {
            by_run.insert(run.to_owned(), job);
        }
    }
    Ok(by_run)
}
