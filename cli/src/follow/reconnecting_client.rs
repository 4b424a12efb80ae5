//! Repeats calls to the agent while it is restarting.

use std::cell::Cell;
use std::time::{Duration, Instant};

use api::{Client, ClientError, Job, JobQuery, JobRef, JobSummary, ProblemKind, WaitQuery};

use crate::output;

const RETRY_DELAY: Duration = Duration::from_millis(100);
/// Errors closer together than this are one outage, and get one notice.
const OUTAGE_GAP: Duration = Duration::from_secs(2);

/// An API client that waits for a lost agent to come back, and tells the user that it is waiting.
pub struct ReconnectingClient<'a> {
    pub client: &'a Client,
    retry_policy: Cell<RetryPolicy>,
    last_error: Cell<Option<Instant>>,
}

/// Whether to wait for an agent that is missing.
#[derive(Clone, Copy, PartialEq)]
enum RetryPolicy {
    /// Every error is final.
    Never,
    /// No agent has answered yet, so a missing one more likely means a wrong directory than a restart.
    AfterFirstAnswer,
    Always,
}

impl<'a> ReconnectingClient<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self::with(client, RetryPolicy::AfterFirstAnswer)
    }

    /// Wraps a client whose agent has answered already, so that a missing agent is always waited for.
    pub fn already_connected(client: &'a Client) -> Self {
        Self::with(client, RetryPolicy::Always)
    }

    pub fn without_retries(client: &'a Client) -> Self {
        Self::with(client, RetryPolicy::Never)
    }

    fn with(client: &'a Client, retry_policy: RetryPolicy) -> Self {
        Self { client, retry_policy: Cell::new(retry_policy), last_error: Cell::new(None) }
    }

    /// Makes the call, which must be safe to repeat, until it gets a real answer.
    pub async fn call<T>(&self, call: impl AsyncFn() -> Result<T, ClientError>) -> Result<T, ClientError> {
        loop {
            match call().await {
                Ok(answer) => {
                    if self.retry_policy.get() != RetryPolicy::Never {
                        self.retry_policy.set(RetryPolicy::Always);
                    }
                    return Ok(answer);
                }
                Err(error) => self.recover(error).await?,
            }
        }
    }

    /// Pauses if the error may be temporary, and otherwise returns it.
    pub async fn recover(&self, error: ClientError) -> Result<(), ClientError> {
        let message = match (&error, self.retry_policy.get()) {
            (_, RetryPolicy::Never) => return Err(error),
            (ClientError::Problem(problem), _) if problem.kind == ProblemKind::Unavailable => {
                format!("{problem} (still trying)")
            }
            // No agent can come back to a state directory that is gone.
            (ClientError::NoAgent(dir), _) if !dir.exists() => return Err(error),
            (ClientError::Lost, _)
            | (ClientError::NoAgent(_) | ClientError::Denied(_), RetryPolicy::Always) => {
                "lost the agent: running jobs carry on, so waiting for it to come back".into()
            }
            _ => return Err(error),
        };
        if self.last_error.replace(Some(Instant::now())).is_none_or(|last| last.elapsed() > OUTAGE_GAP) {
            output::notice(message);
        }
        tokio::time::sleep(RETRY_DELAY).await;
        Ok(())
    }

    /// Returns the job, with up to `limit` of its tasks from index `from`.
    pub async fn job(&self, id: &JobRef, from: u32, limit: usize) -> Result<Job, ClientError> {
        self.call(async || self.client.job(id, &JobQuery { from, limit: Some(limit) }).await).await
    }

    /// Returns the job once it has ended, or as it is after `timeout_ms`.
    pub async fn wait(&self, id: &JobRef, timeout_ms: u64) -> Result<JobSummary, ClientError> {
        self.call(async || self.client.wait(id, &WaitQuery { timeout_ms: Some(timeout_ms) }).await).await
    }

    pub async fn end_of(&self, id: &JobRef) -> Result<JobSummary, ClientError> {
        loop {
            let job = self.wait(id, 60_000).await?;
            if job.state.has_ended() {
                return Ok(job);
            }
        }
    }
}
