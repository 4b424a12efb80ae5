//! Makes a server's response say that the connection ends with it.
//!
//! A client would otherwise send its next request down the same connection, even one that is meant for another server.

use std::cell::Cell;
use std::io;

use super::head;
use crate::relay::{Socket, Stream};

pub struct ClosingResponse {
    server: Socket,
    progress: Cell<Progress>,
}

#[derive(Default)]
struct Progress {
    /// What the server has sent, and is yet to be parsed.
    received: Vec<u8>,
    /// What the guest reads next.
    ready: Vec<u8>,
    is_in_body: bool,
}

impl ClosingResponse {
    pub fn new(server: Socket) -> Self {
        Self { server, progress: Cell::default() }
    }

    async fn read_from(&self, progress: &mut Progress, buffer: &mut [u8]) -> io::Result<usize> {
        while progress.ready.is_empty() {
            if progress.is_in_body {
                return self.server.read(buffer).await;
            }
            match head::take_response(&mut progress.received)? {
                Some(head) => (progress.ready, progress.is_in_body) = head,
                None => head::read_more(&self.server, &mut progress.received).await?,
            }
            if progress.is_in_body {
                progress.ready.append(&mut progress.received);
            }
        }
        let count = buffer.len().min(progress.ready.len());
        buffer[..count].copy_from_slice(progress.ready.drain(..count).as_slice());
        Ok(count)
    }
}

impl Stream for ClosingResponse {
    async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut progress = self.progress.take();
        let result = self.read_from(&mut progress, buffer).await;
        self.progress.set(progress);
        result
    }

    async fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        self.server.write_all(bytes).await
    }

    fn shut_down(&self) -> io::Result<()> {
        self.server.shut_down()
    }

    async fn broken(&self) {
        self.server.broken().await;
    }
}
