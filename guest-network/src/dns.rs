//! Passes a guest's UDP queries on to one of the host's name servers.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UdpSocket;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::host::connect_udp;
use crate::limits;

const HEADER_BYTES: usize = 12;
/// The largest query that is passed on whole.
const QUERY_BYTES: usize = 4096;

pub async fn forward_queries(socket: UdpSocket, server: SocketAddr) {
    let socket = Rc::new(socket);
    let queries = Arc::new(Semaphore::new(limits::queries()));
    while let Ok(permit) = queries.clone().acquire_owned().await {
        let mut query = vec![0; QUERY_BYTES];
        let Ok((length @ HEADER_BYTES.., asker)) = socket.recv_from(&mut query).await else { continue };
        query.truncate(length);
        let socket = socket.clone();
        spawn_local(async move {
            // An answer of failure sends the guest to the next server at once, as a closed port would.
            let answer =
                ask(server, &query, limits::QUERY_WAIT).await.unwrap_or_else(|_| server_failure(query));
            let _ = socket.send_to(&answer, asker).await;
            drop(permit);
        });
    }
}

/// Sends `query` from a port of its own, and waits for the answer that has its id.
pub async fn ask(server: SocketAddr, query: &[u8], wait: Duration) -> io::Result<Vec<u8>> {
    let socket = connect_udp(server)?;
    let exchange = async {
        socket.send(query).await?;
        let mut answer = vec![0; limits::DATAGRAM_BYTES];
        loop {
            let length = socket.recv(&mut answer).await?;
            if answer[..length].get(..2) == query.get(..2) {
                answer.truncate(length);
                return Ok(answer);
            }
        }
    };
    timeout(wait, exchange).await?
}

fn server_failure(mut query: Vec<u8>) -> Vec<u8> {
    // These bits say that it is a response, that recursion is available, and SERVFAIL.
    query[2] |= 0x80;
    query[3] = 0x82;
    query
}
