//! Copies tasks' output, byte for byte, across retries and restarts.

use std::io::{self, ErrorKind};
use std::time::Duration;

use anyhow::{Context, Result};
use api::{JobRef, LogQuery, State, Task};
use common::Channel;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::link::Link;
use crate::output;

/// Tasks fetched at a time. A small page is fresher by the time that its last task is printed.
const PAGE: usize = 256;

/// One of a job's channels, and where it goes.
pub struct Pipe {
    channel: Channel,
    sink: Box<dyn AsyncWrite + Unpin>,
}

/// Prints a job's tasks in index order.
pub struct Printer<'a> {
    pub link: &'a Link<'a>,
    pub first: Pipe,
    pub second: Option<Pipe>,
    /// Whether to wait for each task to end.
    pub follow: bool,
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

impl Printer<'_> {
    /// Shows `seen` each task after its output.
    pub async fn print(&mut self, id: &JobRef, mut seen: impl FnMut(Task)) -> Result<()> {
        let mut next = Some(0);
        while let Some(from) = next {
            let job = self.link.job(id, from, PAGE).await?;
            for task in job.tasks {
                let index = id.task.or(job.summary.array.as_ref().map(|_| task.index));
                let id = JobRef { task: index, ..job.summary.id.clone() };
                if self.follow && !task.state.has_ended() {
                    seen(self.follow_task(&id, task.attempts.max(1)).await?);
                    continue;
                }
                if task.attempts > 0 {
                    self.copy(&id, task.attempts).await?;
                }
                seen(task);
            }
            next = job.next;
        }
        Ok(())
    }

    /// Copies this attempt and each later one, and returns the task as it ended.
    async fn follow_task(&mut self, id: &JobRef, mut attempt: u32) -> Result<Task> {
        loop {
            self.copy(id, attempt).await?;
            let task = self.link.job(id, 0, 1).await?.tasks.pop();
            let task =
                task.with_context(|| format!("the agent no longer lists {id}: check `gridlb jobs`"))?;
            if task.attempts <= attempt && task.state.has_ended() {
                return Ok(task);
            }
            if task.attempts < attempt {
                // It was given back before its start, so its number will be used again.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
            // A task that still shows as running may only be waiting for its files to come home.
            let retried = task.attempts > attempt || task.state == State::Pending;
            attempt = task.attempts.max(attempt.saturating_add(1));
            if retried {
                output::notice(format!("{id} did not succeed: going on to attempt {attempt}"));
            }
        }
    }

    async fn copy(&mut self, id: &JobRef, attempt: u32) -> Result<()> {
        let first = self.first.copy(self.link, id, attempt, self.follow);
        match &mut self.second {
            Some(second) => {
                tokio::try_join!(first, second.copy(self.link, id, attempt, self.follow)).map(drop)
            }
            None => first.await,
        }
    }
}

impl Pipe {
    pub fn new(channel: Channel, sink: impl AsyncWrite + Unpin + 'static) -> Self {
        Self { channel, sink: Box::new(sink) }
    }

    async fn copy(&mut self, link: &Link<'_>, id: &JobRef, attempt: u32, follow: bool) -> Result<()> {
        let mut query = LogQuery { channel: self.channel, offset: 0, follow, attempt: Some(attempt) };
        loop {
            let mut stream = link.call(async || link.client.logs(id, &query).await).await?;
            let broken = loop {
                match stream.next().await {
                    Ok(Some(bytes)) => {
                        self.write(&bytes).await.context("cannot write the job's output")?;
                        query.offset += bytes.len() as u64;
                    }
                    Ok(None) => return Ok(()),
                    Err(error) => break error,
                }
            };
            link.recover(broken).await?;
        }
    }

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.sink.write_all(bytes).await?;
        self.sink.flush().await
    }
}
