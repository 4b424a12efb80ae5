//! Writes log lines on a thread of their own, so that a full pipe or a slow disk never holds up the scheduler.

use std::io;

use api::JobRef;
use common::SiteName;
use tokio::sync::mpsc;

use super::jobs::{JobLine, LineLevel};

/// The most lines that wait to be written. Further ones are dropped, and counted.
const MAX_QUEUED_LINES: usize = 16_384;

/// The way to the thread that writes the lines, in the order in which they were queued.
pub struct LogQueue {
    sender: mpsc::Sender<QueuedLine>,
    /// How many lines have found the queue full since the last one that did not.
    dropped: u64,
}

enum QueuedLine {
    Text(String),
    Job { origin: SiteName, peer: Option<SiteName>, line: JobLine },
    Dropped(u64),
}

impl LogQueue {
    /// Starts the thread, which ends when the queue is dropped.
    pub fn start() -> io::Result<Self> {
        let (sender, mut receiver) = mpsc::channel(MAX_QUEUED_LINES);
        std::thread::Builder::new().name("log".into()).spawn(move || {
            while let Some(line) = receiver.blocking_recv() {
                write(line);
            }
        })?;
        Ok(Self { sender, dropped: 0 })
    }

    pub(super) fn push_text(&mut self, text: String) {
        self.push(QueuedLine::Text(text));
    }

    pub(super) fn push_job_line(&mut self, origin: SiteName, peer: Option<SiteName>, line: JobLine) {
        self.push(QueuedLine::Job { origin, peer, line });
    }

    fn push(&mut self, line: QueuedLine) {
        if self.sender.try_send(line).is_err() {
            self.dropped += 1;
        } else if self.dropped > 0 && self.sender.try_send(QueuedLine::Dropped(self.dropped)).is_ok() {
            self.dropped = 0;
        }
    }
}

fn write(line: QueuedLine) {
    match line {
        QueuedLine::Text(text) => tracing::info!("{text}"),
        QueuedLine::Job { origin, peer, line } => write_job_line(origin, peer, line),
        QueuedLine::Dropped(count) => tracing::warn!("the log could not keep up, and has lost {count} lines"),
    }
}

/// The texts go out as fields, which are quoted, so that another site's words cannot start a line of their own.
fn write_job_line(origin: SiteName, peer: Option<SiteName>, line: JobLine) {
    let job = JobRef { site: Some(origin), number: line.job, task: None }.to_string();
    let task = line.attempt.map(|attempt| attempt.index);
    let attempt = line.attempt.map(|attempt| attempt.ordinal());
    let peer = peer.map(|name| name.to_string());
    let JobLine { message, detail, .. } = line;
    match line.level {
        LineLevel::Info => tracing::info!(job, task, attempt, peer, detail, "{message}"),
        LineLevel::Debug => tracing::debug!(job, task, attempt, peer, detail, "{message}"),
    }
}
