//! Writes a job's stdout or stderr, so that a file or a program gets the output of only the attempt that counts.

use std::io::IsTerminal;

use anyhow::{Context, Result, ensure};
use api::{JobRef, LogQuery, PrintedText};
use common::Channel;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::reconnecting_client::ReconnectingClient;

/// Copies one of a job's two output channels to a sink.
pub struct ChannelWriter {
    channel: Channel,
    sink: Box<dyn AsyncWrite + Unpin>,
    mode: StreamingMode,
    /// The output of ended tasks that has not been written yet.
    buffered: String,
    /// What has been written of the task that is being followed.
    written: WrittenOutput,
}

/// How much of a task's output is written before the task has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamingMode {
    /// Each attempt is written as it runs, which suits a person at a terminal.
    EveryAttempt,
    /// The job has no retries, so its first attempt is written as it runs. If another attempt counts after all, its
    /// output must begin with the same bytes.
    FirstAttempt,
    /// Nothing is written until the task has ended.
    AfterTaskEnds,
}

/// How much of one attempt's output has been written, and the hash of those bytes.
#[derive(Default)]
struct WrittenOutput {
    attempt: u32,
    bytes: u64,
    hash: blake3::Hasher,
}

impl StreamingMode {
    /// Chooses the mode for this process's standard output.
    pub fn of_stdout(retries: u32) -> Self {
        match retries {
            _ if std::io::stdout().is_terminal() => Self::EveryAttempt,
            0 => Self::FirstAttempt,
            _ => Self::AfterTaskEnds,
        }
    }
}

impl ChannelWriter {
    pub fn new(channel: Channel, sink: impl AsyncWrite + Unpin + 'static, mode: StreamingMode) -> Self {
        Self {
            channel,
            sink: Box::new(sink),
            mode,
            buffered: String::new(),
            written: WrittenOutput::default(),
        }
    }

    /// Adds an ended task's output to the buffer, and returns whether there is anything to write.
    pub fn buffer(&mut self, printed: &PrintedText) -> bool {
        self.buffered += self.channel_of(printed);
        !self.buffered.is_empty()
    }

    pub async fn flush(&mut self) -> Result<()> {
        let buffered = std::mem::take(&mut self.buffered);
        write(&mut self.sink, buffered.as_bytes()).await
    }

    /// Returns when the attempt has ended or been given up, and writes what the mode allows meanwhile.
    pub async fn watch(&mut self, agent: &ReconnectingClient<'_>, id: &JobRef, attempt: u32) -> Result<()> {
        self.flush().await?;
        let mut query = self.query(attempt, true);
        let is_another = self.written.attempt != attempt && self.written.bytes > 0;
        if self.mode == StreamingMode::AfterTaskEnds || self.mode == StreamingMode::FirstAttempt && is_another
        {
            // This is past the end of any log, so the answer is empty, and only shows when the attempt ends.
            query.offset = u64::MAX;
            return read(agent, id, query, async |_| Ok(())).await;
        }
        if !is_another {
            query.offset = self.written.bytes;
        }
        read(agent, id, query, async |bytes| {
            // The attempt that is watched may never come. Until it prints, the last one's count must be kept,
            // or that one's output would be written again at the end.
            if self.written.attempt != attempt {
                self.written = WrittenOutput { attempt, ..WrittenOutput::default() };
            }
            self.written.bytes += bytes.len() as u64;
            if self.mode == StreamingMode::FirstAttempt {
                self.written.hash.update(bytes);
            }
            write(&mut self.sink, bytes).await
        })
        .await
    }

    /// Writes what is still missing of the attempt that counts. `printed` is all of its output, if that is at hand.
    pub async fn finish(
        &mut self,
        agent: &ReconnectingClient<'_>,
        id: &JobRef,
        attempt: u32,
        printed: Option<&PrintedText>,
    ) -> Result<()> {
        self.flush().await?;
        let written = std::mem::take(&mut self.written);
        let mut query = self.query(attempt, false);
        // This many bytes of another attempt have been written, and the log must begin with the same ones.
        let mut unchecked = 0;
        if written.attempt == attempt {
            query.offset = written.bytes;
        } else if self.mode == StreamingMode::FirstAttempt {
            unchecked = written.bytes;
        }
        let mixed = || {
            format!(
                "stdout has part of an attempt that does not stand: discard it, and use `gridlb logs {id}`"
            )
        };
        let mut hash = blake3::Hasher::new();
        let known = printed.map(|printed| self.channel_of(printed).as_bytes());
        let mut take = async |mut bytes: &[u8]| {
            if unchecked > 0 {
                let (head, rest) = bytes.split_at(unchecked.min(bytes.len() as u64) as usize);
                hash.update(head);
                unchecked -= head.len() as u64;
                bytes = rest;
                ensure!(unchecked > 0 || hash.finalize() == written.hash.finalize(), mixed());
            }
            write(&mut self.sink, bytes).await
        };
        match known {
            Some(all) => take(all.get(query.offset as usize..).unwrap_or_default()).await?,
            None => read(agent, id, query, take).await?,
        }
        ensure!(unchecked == 0, mixed());
        Ok(())
    }

    fn channel_of<'a>(&self, printed: &'a PrintedText) -> &'a str {
        match self.channel {
            Channel::Stdout => &printed.stdout,
            Channel::Stderr => &printed.stderr,
        }
    }

    fn query(&self, attempt: u32, follow: bool) -> LogQuery {
        LogQuery { channel: self.channel, follow, attempt: Some(attempt), ..LogQuery::default() }
    }
}

/// Gives `take` each piece of a log once, however often the connection breaks.
async fn read(
    agent: &ReconnectingClient<'_>,
    id: &JobRef,
    mut query: LogQuery,
    mut take: impl AsyncFnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    loop {
        let mut stream = agent.call(async || agent.client.logs(id, &query).await).await?;
        let broken = loop {
            match stream.next().await {
                Ok(Some(bytes)) => {
                    take(&bytes).await?;
                    query.offset = query.offset.saturating_add(bytes.len() as u64);
                }
                Ok(None) => return Ok(()),
                Err(error) => break error,
            }
        };
        agent.recover(broken).await?;
    }
}

async fn write(sink: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    let write = async {
        sink.write_all(bytes).await?;
        sink.flush().await
    };
    write.await.context("cannot write the job's output")
}
