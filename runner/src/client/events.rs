//! The events of all of a site's keepers, as one stream.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{BufReader, Lines};
use tokio::net::unix::OwnedReadHalf;
use tokio::sync::mpsc::WeakUnboundedSender;

use crate::KeeperEvent;
use crate::protocol::KeeperRequest;

pub(super) type EventLines = Lines<BufReader<OwnedReadHalf>>;

/// The receiving half of the connections to a site's keepers.
#[derive(Debug)]
pub struct KeeperEvents {
    pub(super) current: EventLines,
    /// The older keepers, each with its queue of requests. The queue is closed once the agent has no more use for that
    /// keeper.
    pub(super) older: Vec<(EventLines, WeakUnboundedSender<KeeperRequest>)>,
}

impl KeeperEvents {
    /// Whether [`Self::next`] would return without waiting.
    pub fn is_ready(&mut self) -> bool {
        self.current.get_ref().buffer().contains(&b'\n')
    }

    /// Waits for the next event, and is cancel-safe. `None` means that a keeper that is still needed is gone, and the
    /// caller must connect again.
    pub async fn next(&mut self) -> Option<KeeperEvent> {
        let line = std::future::poll_fn(|context| self.poll_line(context)).await?;
        serde_json::from_str(&line).inspect_err(|error| tracing::warn!(%error, "the keeper broke off")).ok()
    }

    /// The older keepers come first: they have little to say, so they cannot starve the current one.
    fn poll_line(&mut self, context: &mut Context) -> Poll<Option<String>> {
        for at in (0..self.older.len()).rev() {
            let (reader, requests) = &mut self.older[at];
            match Pin::new(reader).poll_next_line(context) {
                Poll::Pending => {}
                Poll::Ready(Ok(Some(line))) => return Poll::Ready(Some(line)),
                Poll::Ready(_) if requests.strong_count() > 0 => return Poll::Ready(None),
                Poll::Ready(_) => drop(self.older.swap_remove(at)),
            }
        }
        Pin::new(&mut self.current).poll_next_line(context).map(|line| line.ok().flatten())
    }
}
