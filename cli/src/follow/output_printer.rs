//! Copies tasks' output, byte for byte, across retries and restarts.

use std::io::{self, ErrorKind};
use std::time::Duration;

use anyhow::{Context, Result};
use api::{JobRef, OUTPUTS_LIMIT, OutputsQuery, PrintedText, State, Task, TaskOutput};

use super::channel_writer::ChannelWriter;
use super::reconnecting_client::ReconnectingClient;
use crate::output;

/// How many tasks are fetched at a time while they end no faster than they are printed.
const SMALLEST_PAGE: usize = 16;

/// Prints the output of a job's tasks, in index order.
pub struct OutputPrinter<'a> {
    pub agent: &'a ReconnectingClient<'a>,
    pub first: ChannelWriter,
    /// The other channel, if both are printed.
    pub second: Option<ChannelWriter>,
    /// Whether to wait for each task to end.
    pub follow: bool,
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

impl OutputPrinter<'_> {
    /// Prints the job or task `id`, and calls `seen` with each task that it has finished with.
    pub async fn print(&mut self, id: &JobRef, mut seen: impl FnMut(Task)) -> Result<()> {
        let mut next = Some(0);
        let mut limit = if self.follow { SMALLEST_PAGE } else { OUTPUTS_LIMIT };
        while let Some(from) = next {
            let query = OutputsQuery { from, limit: Some(limit), touched: !self.follow };
            let page = self.agent.call(async || self.agent.client.outputs(id, &query).await).await?;
            let mut tasks = page.tasks.into_iter();
            let mut taken = 0;
            for TaskOutput { task, printed } in tasks.by_ref() {
                let id = JobRef { task: id.task.or(page.is_array.then_some(task.index)), ..page.id.clone() };
                taken += 1;
                if let Some(printed) = printed {
                    self.buffer(&printed).await?;
                } else if self.follow && !task.state.has_ended() {
                    seen(self.follow_task(&id, task.latest_attempt().max(1)).await?);
                    // The rest of the page is out of date, and may well have ended too.
                    break;
                } else if task.attempt > 0 {
                    self.finish(&id, task.attempt, None).await?;
                }
                seen(task);
            }
            self.first.flush().await?;
            next = tasks.next().map(|rest| rest.task.index).or(page.next);
            limit = (taken * 2).clamp(SMALLEST_PAGE, OUTPUTS_LIMIT);
        }
        Ok(())
    }

    /// Joins many short outputs into one write, unless the other channel comes between them.
    async fn buffer(&mut self, printed: &PrintedText) -> Result<()> {
        self.first.buffer(printed);
        if let Some(second) = &mut self.second
            && second.buffer(printed)
        {
            self.first.flush().await?;
            second.flush().await?;
        }
        Ok(())
    }

    /// Copies this attempt and each later one, and returns the task as it ended.
    async fn follow_task(&mut self, id: &JobRef, mut attempt: u32) -> Result<Task> {
        let mut unstarted = 0;
        loop {
            self.watch(id, attempt).await?;
            let query = OutputsQuery { limit: Some(1), ..OutputsQuery::default() };
            let mut page = self.agent.call(async || self.agent.client.outputs(id, &query).await).await?;
            let TaskOutput { task, printed } = page
                .tasks
                .pop()
                .with_context(|| format!("the agent no longer lists {id}: check `gridlb jobs`"))?;
            if task.state.has_ended() && (task.latest_attempt() <= attempt || task.attempt < attempt) {
                if task.attempt < task.latest_attempt() {
                    output::notice(format!(
                        "an earlier attempt of {id} succeeded first, so its result stands"
                    ));
                }
                self.finish(id, task.attempt.max(1), printed.as_ref()).await?;
                return Ok(task);
            }
            if task.latest_attempt() < attempt {
                // The attempt was given back before it started, so its number will be used again.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
            // A task that still shows as running may only be waiting for its files to come home.
            let was_given_back = std::mem::replace(&mut unstarted, task.unstarted) < task.unstarted;
            let retried =
                !was_given_back && (task.latest_attempt() > attempt || task.state == State::Pending);
            attempt = task.latest_attempt().max(attempt.saturating_add(1));
            if retried {
                output::notice(format!(
                    "{id} did not succeed: going on to attempt {}",
                    attempt.saturating_sub(unstarted)
                ));
            }
        }
    }

    async fn watch(&mut self, id: &JobRef, attempt: u32) -> Result<()> {
        let first = self.first.watch(self.agent, id, attempt);
        match &mut self.second {
            Some(second) => tokio::try_join!(first, second.watch(self.agent, id, attempt)).map(drop),
            None => first.await,
        }
    }

    async fn finish(&mut self, id: &JobRef, attempt: u32, printed: Option<&PrintedText>) -> Result<()> {
        self.first.finish(self.agent, id, attempt, printed).await?;
        match &mut self.second {
            Some(second) => second.finish(self.agent, id, attempt, printed).await,
            None => Ok(()),
        }
    }
}
