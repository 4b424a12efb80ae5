//! The shepherd's calls to Slurm, and when each is due.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::{Duration, Instant};

use common::Exit;

use super::{BatchJobTracker, RunStage, TrackerInput};
use crate::slurm::commands::{SlurmError, call};
use crate::slurm::exit_cause;
use crate::{Launch, keeper};

const SUBMIT_INTERVAL: Duration = Duration::from_millis(50);
const SHORTAGE_RETRY_DELAY: Duration = Duration::from_secs(1);
/// Slurm gets this long to look at a new job before it is asked about it.
const FIRST_POLL_DELAY: Duration = Duration::from_secs(1);
/// Jobs in one `scancel`.
const MAX_JOBS_PER_CANCEL: usize = 1_000;

/// One of this site's batch jobs.
#[derive(Default)]
pub(in crate::slurm) struct ListedJob {
    pub job: u64,
    pub state: String,
    pub reason: String,
}

impl BatchJobTracker {
    /// Returns when the next call is due, unless one is under way or none is needed.
    pub(super) fn call_if_due(&mut self, is_watching: bool) -> Option<Instant> {
        let now = Instant::now();
        let poll = (is_watching || self.may_have_strays || self.is_submit_paused).then_some(self.next_poll);
        let submit = (!self.is_submit_paused && !self.unsent.is_empty()).then_some(self.next_submit);
        if self.is_calling {
            return None;
        } else if !self.to_cancel.is_empty() {
            let jobs: Vec<_> = std::iter::from_fn(|| self.to_cancel.pop_first())
                .take(MAX_JOBS_PER_CANCEL)
                .map(|job| job.to_string())
                .collect();
            self.may_have_strays = true;
            self.call(async move {
                let _ = call("scancel", jobs).await;
                TrackerInput::Cancelled
            });
        } else if poll.is_some_and(|due| due <= now) {
            self.may_have_strays = false;
            let name_tag = self.name_tag();
            self.call(async move { TrackerInput::Listed(now, list(&name_tag).await) });
        } else if submit.is_some_and(|due| due <= now) {
            if !is_watching {
                self.next_poll = self.next_poll.max(now + FIRST_POLL_DELAY.min(self.slurm.terms.poll));
            }
            self.submit_next();
        }
        poll.into_iter().chain(submit).min().filter(|_| !self.is_calling)
    }

    fn submit_next(&mut self) {
        let Some((id, run)) = self.unsent.pop_front().and_then(|id| Some((id, self.runs.get_mut(&id)?)))
        else {
            return;
        };
        let RunStage::Unsent(launch) = &run.stage else { return };
        let launch = launch.clone();
        if let Err(error) = self.spool.write_launch(&launch) {
            let cause = format!("cannot write to the site's state directory: {error}");
            if !keeper::is_shortage(&error) {
                return self.end_unstarted_run(id, Exit::NotStarted(cause));
            }
            self.spool.remove(&id.to_string(), None);
            self.unsent.push_front(id);
            self.next_submit = Instant::now() + SHORTAGE_RETRY_DELAY;
            return self.park(id, cause);
        }
        run.enter(RunStage::Sending(launch.clone()));
        self.next_submit = Instant::now() + SUBMIT_INTERVAL;
        let args = self.arguments(&launch);
        self.call(async move {
            let job = call("sbatch", args).await.and_then(|reply| {
                // A cluster's name may follow, and a wrapper's greeting may come first.
                let job =
                    reply.stdout.lines().rev().find_map(|line| line.trim().split(';').next()?.parse().ok());
                job.ok_or_else(|| SlurmError::OutcomeUnknown("sbatch printed no job id".into()))
            });
            TrackerInput::Submitted(id, job)
        });
    }

    fn arguments(&self, Launch { run, spec, env, .. }: &Launch) -> Vec<OsString> {
        let [job, task] =
            ["GRIDLB_JOB_ID", "GRIDLB_TASK_ID"].map(|name| env.get(name).map_or("", String::as_str));
        let mut args: Vec<OsString> = self.slurm.options_for(spec).into_iter().map(Into::into).collect();
        let own = [format!("--job-name={job}.{task}{}{run}", self.name_tag()), format!("--output={run}.log")];
        args.extend(own.map(Into::into));
        args.extend(["--open-mode=append", "--parsable", "--chdir"].map(Into::into));
        args.extend([&self.spool.runs].into_iter().chain(&self.command).map(Into::into));
        args.push(run.to_string().into());
        args
    }

    /// In a batch job's name, it comes before the run's, and tells this site's jobs from the user's others.
    fn name_tag(&self) -> String {
        format!("@gridlb-{}-", self.spool.dirs.fingerprint())
    }

    fn call(&mut self, call: impl Future<Output = TrackerInput> + Send + 'static) {
        self.is_calling = true;
        let replies = self.replies.clone();
        self.runtime.spawn(async move { _ = replies.send(call.await) });
    }
}

/// By the run's name. Of two jobs with one name, one that may still run counts.
async fn list(name_tag: &str) -> Result<BTreeMap<String, ListedJob>, SlurmError> {
    let user = format!("--user={}", rustix::process::geteuid().as_raw());
    let reply =
        call("squeue", ["--noheader", "--all", "--states=all", "--format=%A|%T|%j|%r", &user]).await?;
    let parse = |line: &str| {
        let [job, state, name, reason] = *line.splitn(4, '|').collect::<Vec<_>>() else { return None };
        let listed = ListedJob { job: job.parse().ok()?, state: state.into(), reason: reason.into() };
        Some((name.split_once(name_tag)?.1.to_owned(), listed))
    };
    let mut jobs: Vec<_> = reply.stdout.lines().filter_map(parse).collect();
    jobs.sort_by_key(|(_, listed)| !exit_cause::is_final(&listed.state));
    Ok(jobs.into_iter().collect())
}
