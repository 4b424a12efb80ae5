//! Calls that ride out an agent's restart.

use std::cell::Cell;
use std::time::{Duration, Instant};

use api::{Client, ClientError, Job, JobQuery, JobRef, JobSummary, ProblemKind, WaitQuery};

use crate::output;

const PAUSE: Duration = Duration::from_millis(100);
/// Errors closer together than this are one outage, and get one notice.
const OUTAGE_GAP: Duration = Duration::from_secs(2);

pub struct Link<'a> {
    pub client: &'a Client,
    contact: Cell<Contact>,
    last_error: Cell<Option<Instant>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Contact {
    /// Every error is final.
    Impatient,
    /// No agent has answered yet, so a missing one more likely means a wrong directory than a restart.
    Untried,
    Reached,
}

impl<'a> Link<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self::with(client, Contact::Untried)
    }

    /// For a client that has had an answer already.
    pub fn reached(client: &'a Client) -> Self {
        Self::with(client, Contact::Reached)
    }

    pub fn impatient(client: &'a Client) -> Self {
        Self::with(client, Contact::Impatient)
    }

    fn with(client: &'a Client, contact: Contact) -> Self {
        Self { client, contact: Cell::new(contact), last_error: Cell::new(None) }
    }

    /// Makes the call, which must be safe to repeat, until it gets a real answer.
    pub async fn call<T>(&self, call: impl AsyncFn() -> Result<T, ClientError>) -> Result<T, ClientError> {
        loop {
            match call().await {
                Ok(answer) => {
                    if self.contact.get() != Contact::Impatient {
                        self.contact.set(Contact::Reached);
                    }
                    return Ok(answer);
                }
                Err(error) => self.recover(error).await?,
            }
        }
    }

    /// Pauses if the error may pass, and otherwise returns it.
    pub async fn recover(&self, error: ClientError) -> Result<(), ClientError> {
        let message = match (&error, self.contact.get()) {
            (_, Contact::Impatient) => return Err(error),
            (ClientError::Problem(problem), _) if problem.kind == ProblemKind::Unavailable => {
                format!("{problem} (still trying)")
            }
            // No agent can come back to a state directory that is gone.
            (ClientError::NoAgent(dir), _) if !dir.exists() => return Err(error),
            (ClientError::Lost, _) | (ClientError::NoAgent(_) | ClientError::Denied(_), Contact::Reached) => {
                "lost the agent: running jobs carry on, so waiting for it to come back".into()
            }
            _ => return Err(error),
        };
        if self.last_error.replace(Some(Instant::now())).is_none_or(|last| last.elapsed() > OUTAGE_GAP) {
            output::notice(message);
        }
        tokio::time::sleep(PAUSE).await;
        Ok(())
    }

    /// The job, with up to `limit` of its tasks from index `from`.
    pub async fn job(&self, id: &JobRef, from: u32, limit: usize) -> Result<Job, ClientError> {
        self.call(async || self.client.job(id, &JobQuery { from, limit: Some(limit) }).await).await
    }

    /// The job once it has ended, or as it is after `timeout_ms`.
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
