//! Takes a job's standard input from its owner.

use std::sync::Arc;

use api::{JobRef, ProblemKind, StdinQuery, StdinReceipt};

use crate::agent::Agent;
use crate::core::DiskFull;
use crate::ops::{Caller, RequestError, invalid};
use crate::stdin::{AppendError, StdinSpool};

/// Adds to a job's standard input. `bytes` is awaited only if the caller may send it, and the input stays open
/// meanwhile.
pub async fn append(
    agent: &Arc<Agent>,
    caller: Caller,
    id: JobRef,
    StdinQuery { offset, end }: StdinQuery,
    bytes: impl Future<Output = Result<Vec<u8>, RequestError>>,
) -> Result<StdinReceipt, RequestError> {
    let Some(spool) = spool(agent, caller, &id).await? else {
        return Ok(StdinReceipt { received: 0, open: false });
    };
    let _sender = spool.attach_sender();
    let bytes = bytes.await?;
    if agent.lacks_room() {
        return Err(DiskFull.into());
    }
    spool.append(offset, bytes, end).await.map_err(|refusal| match refusal {
        AppendError::Gap(length) => {
            let message =
                format!("the site has only {length} bytes of the input of {id}: send it from there");
            ProblemKind::Conflict.because(message).into()
        }
        AppendError::Io(error) => unstored(&error),
    })
}

/// Keeps a job's standard input open for as long as the returned future lives. That completes when the input or the
/// job ends. There is none if the job has ended already.
pub async fn hold_open(
    agent: &Arc<Agent>,
    caller: Caller,
    id: &JobRef,
) -> Result<Option<impl Future<Output = ()> + use<>>, RequestError> {
    let Some(spool) = spool(agent, caller, id).await? else { return Ok(None) };
    let sender = spool.attach_sender();
    Ok(Some(async move {
        let _sender = sender;
        spool.until_input_ends().await;
    }))
}

/// The spool of the job's standard input, or `None` if the job has ended.
async fn spool(
    agent: &Arc<Agent>,
    caller: Caller,
    id: &JobRef,
) -> Result<Option<Arc<StdinSpool>>, RequestError> {
    let spec = caller.find(agent, id).await?.job.spec.clone();
    if spec.user.uid != caller.uid {
        let message = format!("{id} is another user's job: only they may send its standard input");
        return Err(ProblemKind::Forbidden.because(message).into());
    }
    if !spec.stdin {
        return Err(invalid(format!("{id} has no standard input: submit it again, with `stdin` set")));
    }
    agent.stdin.spool(&spec).await.map_err(|error| unstored(&error))
}

fn unstored(error: &std::io::Error) -> RequestError {
    let message = format!("cannot store the job's standard input: {error}: free some space at the site");
    ProblemKind::Unavailable.because(message).into()
}
