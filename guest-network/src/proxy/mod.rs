//! The guest's way out where there is no tun device: an HTTP proxy that serves one request on each connection.

mod head;
mod lookup;
mod response;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::time::Duration;

use http::StatusCode;
use tokio::time::timeout;

use self::head::Request;
use self::response::ClosingResponse;
use crate::host::Host;
use crate::limits;
use crate::relay::{Socket, Stream, relay};
use crate::uploads::Upload;

/// These lie above the ports that the kernel hands out, and no well-known program wants them.
const PORTS: RangeInclusive<u16> = 61_927..=u16::MAX;
/// How long a refused client may go on sending. To close sooner would reset it before it had read the refusal.
const DRAIN_WAIT: Duration = Duration::from_secs(5);

/// Listens on the first port that the owner has not opened to guests.
pub fn listen() -> io::Result<TcpListener> {
    let listener = PORTS.into_iter().find_map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok());
    listener.ok_or_else(|| io::Error::new(io::ErrorKind::AddrInUse, "no port is free for the proxy"))
}

pub fn variables(address: SocketAddr) -> Vec<(String, String)> {
    let url = format!("http://{address}");
    let system = rustix::system::uname();
    let own_names = format!("localhost,127.0.0.1,::1,0.0.0.0,{}", system.nodename().to_string_lossy());
    let mut variables = Vec::new();
    for (name, value) in [("http_proxy", &url), ("https_proxy", &url), ("no_proxy", &own_names)] {
        variables.push((name.to_owned(), value.clone()));
        variables.push((name.to_uppercase(), value.clone()));
    }
    variables
}

struct Refusal {
    status: StatusCode,
    /// It is one line of ASCII.
    cause: String,
}

impl Refusal {
    fn new(status: StatusCode, cause: impl Into<String>) -> Self {
        Self { status, cause: cause.into() }
    }
}

pub async fn serve(guest: &Socket, host: &Host) -> io::Result<()> {
    let mut received = Vec::new();
    let request = timeout(limits::HEAD_WAIT, read_request(guest, &mut received)).await??;
    let request = match request {
        Ok(request) => request,
        Err(refusal) => return refuse(guest, refusal).await,
    };
    let remote = match connect(host, &request.host, request.port).await {
        Ok(remote) => remote,
        Err(refusal) => return refuse(guest, refusal).await,
    };
    let upload = Upload::begin();
    if let Some(head) = request.head_for_server {
        received.splice(..0, head);
        remote.write_all(&received).await?;
        relay(guest, &ClosingResponse::new(remote), upload).await;
    } else {
        guest.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await?;
        remote.write_all(&received).await?;
        relay(guest, &remote, upload).await;
    }
    Ok(())
}

/// Leaves whatever came after the head in `received`.
async fn read_request(guest: &Socket, received: &mut Vec<u8>) -> io::Result<Result<Request, Refusal>> {
    loop {
        if let Some(request) = head::take_request(received).transpose() {
            return Ok(request);
        }
        head::read_more(guest, received).await?;
    }
}

async fn connect(host: &Host, name: &str, port: u16) -> Result<Socket, Refusal> {
    let failure = |action: &str, error: io::Error| {
        Refusal::new(StatusCode::BAD_GATEWAY, format!("cannot {action} {name}: {error}"))
    };
    let found = lookup::addresses(host, name).await.map_err(|error| failure("look up", error))?;
    let (mut admitted, mut first_error) = (Vec::new(), None);
    for address in found.into_iter().map(|address| SocketAddr::new(address, port)) {
        match host.admit(address) {
            Ok(()) => admitted.push(address),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    match first_error {
        Some(error) if admitted.is_empty() && error.kind() == io::ErrorKind::PermissionDenied => {
            let cause = format!("{name} is closed to guests, who may reach only other machines");
            Err(Refusal::new(StatusCode::FORBIDDEN, cause))
        }
        Some(error) if admitted.is_empty() => Err(failure("connect to", error)),
        _ => host.connect(&admitted).await.map_err(|error| failure("connect to", error)),
    }
}

async fn refuse(guest: &Socket, refusal: Refusal) -> io::Result<()> {
    // Clients show only the status line of a refused CONNECT, so that has the cause too.
    let text = format!("gridlb's proxy: {}", refusal.cause);
    let (status, length) = (refusal.status.as_u16(), text.len() + 1);
    let fields = format!("Content-Type: text/plain\r\nContent-Length: {length}\r\nConnection: close");
    guest.write_all(format!("HTTP/1.1 {status} {text}\r\n{fields}\r\n\r\n{text}\n").as_bytes()).await?;
    guest.shut_down()?;
    let drain = async {
        let mut discarded = vec![0; limits::HEAD_BYTES];
        while guest.read(&mut discarded).await? > 0 {}
        Ok(())
    };
    timeout(DRAIN_WAIT, drain).await?
}
