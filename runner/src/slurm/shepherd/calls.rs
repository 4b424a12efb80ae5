//! The shepherd's calls to Slurm, and when each is due.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::{Duration, Instant};

use common::Exit;

use super::{Input, Shepherd, Stage};
use crate::slurm::ending;
use crate::slurm::tools::{Trouble, call};
use crate::{Launch, keeper};

const BETWEEN_SUBMITS: Duration = Duration::from_millis(50);
const AFTER_SHORTAGE: Duration = Duration::from_secs(1);
/// Slurm gets this long to look at a new job before it is asked about it.
const FIRST_LOOK: Duration = Duration::from_secs(1);
/// Jobs in one `scancel`.
const CANCELS: usize = 1_000;

/// One of this site's batch jobs.
#[derive(Default)]
pub(in crate::slurm) struct Listed {
    pub job: u64,
    pub state: String,
    pub reason: String,
}

impl Shepherd {
    /// Returns when the next call is due, unless one is under way or none is needed.
    pub(super) fn call_if_due(&mut self, is_watching: bool) -> Option<Instant> {
        let now = Instant::now();
        let poll = (is_watching || self.may_have_strays || self.is_held_up).then_some(self.next_poll);
        let submit = (!self.is_held_up && !self.unsent.is_empty()).then_some(self.next_submit);
        if self.is_calling {
            return None;
        } else if !self.doomed.is_empty() {
            let jobs: Vec<_> = std::iter::from_fn(|| self.doomed.pop_first())
                .take(CANCELS)
                .map(|job| job.to_string())
                .collect();
            self.may_have_strays = true;
            self.call(async move {
                let _ = call("scancel", jobs).await;
                Input::Cancelled
            });
        } else if poll.is_some_and(|due| due <= now) {
            self.may_have_strays = false;
            let mark = self.mark();
            self.call(async move { Input::Listed(now, list(&mark).await) });
        } else if submit.is_some_and(|due| due <= now) {
            if !is_watching {
                self.next_poll = self.next_poll.max(now + FIRST_LOOK.min(self.slurm.terms.poll));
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
        let Stage::Unsent(launch) = &run.stage else { return };
        let launch = launch.clone();
        if let Err(error) = self.papers.issue(&launch) {
            let cause = format!("cannot write to the site's state directory: {error}");
            if !keeper::is_shortage(&error) {
                return self.give_up(id, Exit::NotStarted(cause));
            }
            self.papers.remove(&id.to_string(), None);
            self.unsent.push_front(id);
            self.next_submit = Instant::now() + AFTER_SHORTAGE;
            return self.park(id, cause);
        }
        run.enter(Stage::Sending(launch.clone()));
        self.next_submit = Instant::now() + BETWEEN_SUBMITS;
        let args = self.arguments(&launch);
        self.call(async move {
            let job = call("sbatch", args).await.and_then(|reply| {
                // A cluster's name may follow, and a wrapper's greeting may come first.
                let job =
                    reply.stdout.lines().rev().find_map(|line| line.trim().split(';').next()?.parse().ok());
                job.ok_or_else(|| Trouble::Unsure("sbatch printed no job id".into()))
            });
            Input::Submitted(id, job)
        });
    }

    fn arguments(&self, Launch { run, spec, env, .. }: &Launch) -> Vec<OsString> {
        let [job, task] =
            ["GRIDLB_JOB_ID", "GRIDLB_TASK_ID"].map(|name| env.get(name).map_or("", String::as_str));
        let mut args: Vec<OsString> = self.slurm.options_for(spec).into_iter().map(Into::into).collect();
        let own = [format!("--job-name={job}.{task}{}{run}", self.mark()), format!("--output={run}.log")];
        args.extend(own.map(Into::into));
        args.extend(["--open-mode=append", "--parsable", "--chdir"].map(Into::into));
        args.extend([&self.papers.runs].into_iter().chain(&self.command).map(Into::into));
        args.push(run.to_string().into());
        args
    }

    /// In a batch job's name, it comes before the run's, and tells this site's jobs from the user's others.
    fn mark(&self) -> String {
        format!("@gridlb-{}-", self.papers.dirs.fingerprint())
    }

    fn call(&mut self, call: impl Future<Output = Input> + Send + 'static) {
        self.is_calling = true;
        let replies = self.replies.clone();
        self.runtime.spawn(async move { _ = replies.send(call.await) });
    }
}

/// By the run's name. Of two jobs with one name, one that may still run counts.
async fn list(mark: &str) -> Result<BTreeMap<String, Listed>, Trouble> {
    let user = format!("--user={}", rustix::process::geteuid().as_raw());
    let reply =
        call("squeue", ["--noheader", "--all", "--states=all", "--format=%A|%T|%j|%r", &user]).await?;
    let parse = |line: &str| {
        let [job, state, name, reason] = *line.splitn(4, '|').collect::<Vec<_>>() else { return None };
        let listed = Listed { job: job.parse().ok()?, state: state.into(), reason: reason.into() };
        Some((name.split_once(mark)?.1.to_owned(), listed))
    };
    let mut jobs: Vec<_> = reply.stdout.lines().filter_map(parse).collect();
    jobs.sort_by_key(|(_, listed)| !ending::is_final(&listed.state));
    Ok(jobs.into_iter().collect())
}
