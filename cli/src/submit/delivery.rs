//! Delivers a job to the agent exactly once.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use api::{Client, ClientError, NewJob, Submitted};

use crate::output;

/// How long a submit whose answer was lost waits for the agent to come back.
const RESUBMIT_TIMEOUT: Duration = Duration::from_secs(30);

/// Submits the job, and repeats the call if its answer is lost. The job's UUID makes that safe.
pub async fn send(client: &Client, job: &NewJob) -> Result<Submitted> {
    match client.submit(job).await {
        Err(ClientError::Lost) => output::notice("lost the agent before its answer: asking again"),
        answer => return Ok(answer?),
    }
    let since = Instant::now();
    while since.elapsed() < RESUBMIT_TIMEOUT {
        match client.submit(job).await {
            Err(ClientError::Lost | ClientError::NoAgent(_) | ClientError::Denied(_)) => {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            answer => return Ok(answer?),
        }
    }
    bail!(
        "the agent went away and may have queued the job: start it, and check `gridlb jobs` before you submit again"
    )
}
