//! The API over TCP. It has a thread of its own, so that no flood there can hold up heartbeats.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use api::ProblemKind;
use axum::Router;
use axum::serve::Listener;
use common::limits;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;

use super::Server;
use super::listener::{Peer, Seats};
use super::tls::{Tls, TlsError};
use crate::lock;

/// For a TLS handshake, for a request's head, and between requests.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a new connection has to show a token before a newer one may take its place.
const GRACE: Duration = Duration::from_secs(1);
const LINGER: Duration = Duration::from_secs(5);
/// With the standard library's 128, some of a burst of clients would wait a second to try again.
const BACKLOG: i32 = 1_024;
const HEAD_BYTES: usize = 64 << 10;
/// The first byte of every TLS handshake.
const HANDSHAKE: u8 = 22;

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error(
        "cannot serve HTTP on {0}: {1}: give --http a free HOST:PORT of this machine, as in 127.0.0.1:7412"
    )]
    Bind(String, io::Error),
    #[error("cannot serve HTTP: {0}: check the free space, and the limits on threads and open files")]
    System(#[from] io::Error),
    #[error(transparent)]
    Tls(#[from] TlsError),
}

/// One connection. It is a stranger's until it has a seat.
pub struct Visitor {
    since: Instant,
    seats: Arc<Mutex<Seats>>,
    seat: OnceLock<Peer>,
    evicted: Notify,
}

impl Visitor {
    /// Counts it among a user's connections. Gives their share, if it would be past that.
    pub fn seat(&self, uid: u32) -> Option<usize> {
        if self.seat.get().is_some() {
            return None;
        }
        let mut seats = lock(&self.seats);
        match seats.take(uid).filter(|peer| peer.past.is_none()) {
            Some(peer) => self.seat.set(peer).ok().and(None),
            None => Some(seats.share),
        }
    }
}

impl Server {
    /// Blocks while it opens the listener, unless that is open. With no address it takes a port on loopback.
    pub(super) fn listen(self: &Arc<Self>, address: Option<&str>) -> Result<api::Listener, ListenError> {
        let mut open = lock(&self.listener);
        if let Some(listener) = &*open {
            return Ok(listener.clone());
        }
        let (dir, wanted) =
            (&self.agent.dir, address.map_or(format!("{}:0", Ipv4Addr::LOCALHOST), Into::into));
        let socket =
            bind(&wanted, dir.last_http_port()).map_err(|error| ListenError::Bind(wanted.clone(), error))?;
        let at = socket.local_addr()?;
        let host = match wanted.rsplit_once(':') {
            Some((host, _)) if !at.ip().is_unspecified() => host,
            _ => "localhost",
        };
        let tls = Tls::for_address(&self.agent, host, at.ip())?;
        let listener = api::Listener {
            url: format!("{}://{host}:{}", if tls.is_some() { "https" } else { "http" }, at.port()),
            certificate: tls.as_ref().map(Tls::pem),
            fingerprint: tls.as_ref().map(Tls::fingerprint),
        };
        dir.save_http_port(at.port())?;

        let (router, acceptor) = (super::router(self.clone()), tls.map(|tls| tls.acceptor));
        let (started, outcome) = std::sync::mpsc::channel();
        std::thread::Builder::new().name("http".into()).spawn(move || {
            let serve = async {
                socket.set_nonblocking(true)?;
                SockRef::from(&socket).listen(BACKLOG)?;
                let socket = tokio::net::TcpListener::from_std(socket)?;
                let _ = started.send(Ok(()));
                accept(socket, acceptor, router).await
            };
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let _ = started.send(runtime.and_then(|runtime| runtime.block_on(serve)));
        })?;
        outcome.recv().map_err(io::Error::other)??;
        let proof =
            listener.fingerprint.as_ref().map(|hash| format!(", whose certificate has SHA-256 {hash}"));
        tracing::info!("the API listens on TCP {at}, as {}{}", listener.url, proof.unwrap_or_default());
        Ok(open.insert(listener).clone())
    }
}

/// Keeps the port of the last start where the choice is free, so that open pages find the agent again.
fn bind(address: &str, last_port: Option<u16>) -> io::Result<TcpListener> {
    let wanted: Vec<_> = address.to_socket_addrs()?.collect();
    let last =
        wanted.iter().filter(|at| at.port() == 0).filter_map(|at| Some(SocketAddr::new(at.ip(), last_port?)));
    TcpListener::bind(&*last.chain(wanted.iter().copied()).collect::<Vec<_>>())
}

async fn accept(mut socket: tokio::net::TcpListener, tls: Option<TlsAcceptor>, router: Router) -> ! {
    let eighth = usize::try_from(runner::raise_open_files() / 8).unwrap_or(usize::MAX).max(1);
    let seats = Arc::new(Mutex::new(Seats::new(limits::TCP_CONNECTIONS.min(eighth))));
    let mut strangers = VecDeque::new();
    loop {
        let (stream, _) = Listener::accept(&mut socket).await;
        make_room(&mut strangers, limits::STRANGERS.min(eighth)).await;
        let (seats, seat, evicted) = (seats.clone(), OnceLock::new(), Notify::new());
        let visitor = Arc::new(Visitor { since: Instant::now(), seats, seat, evicted });
        strangers.push_back(Arc::downgrade(&visitor));
        let talk = greet(stream, tls.clone(), router.clone(), visitor.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = visitor.evicted.notified() => {}
                ended = talk => if let Err(error) = ended {
                    tracing::debug!(%error, "an HTTP connection broke");
                },
            }
        });
    }
}

/// Closes the oldest stranger rather than refuse the newest, or idle ones could shut every token out.
async fn make_room(strangers: &mut VecDeque<Weak<Visitor>>, most: usize) {
    while strangers.len() >= most {
        strangers.retain(|visitor| visitor.upgrade().is_some_and(|visitor| visitor.seat.get().is_none()));
        match strangers.front().and_then(Weak::upgrade).filter(|_| strangers.len() >= most) {
            Some(oldest) if oldest.since.elapsed() >= GRACE => {
                oldest.evicted.notify_one();
                strangers.pop_front();
            }
            Some(_) => tokio::time::sleep(GRACE / 100).await,
            None => {}
        }
    }
}

async fn greet(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    router: Router,
    visitor: Arc<Visitor>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // A long wait sends nothing, and its caller may have vanished.
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(2 * PATIENCE))?;
    let Some(tls) = tls else { return converse(stream, router, visitor).await };
    let handshake = async {
        let mut first = [0];
        stream.peek(&mut first).await?;
        if first == [HANDSHAKE] { tls.accept(stream).await } else { Err(refuse_clear(stream).await) }
    };
    converse(tokio::time::timeout(PATIENCE, handshake).await??, router, visitor).await
}

async fn refuse_clear(mut stream: TcpStream) -> io::Error {
    let problem = ProblemKind::Invalid
        .because("this port takes only TLS: use https://, and revoke any token just sent");
    let body = serde_json::json!(problem).to_string();
    let head = "HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close";
    let _ =
        stream.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes()).await;
    linger(stream).await;
    io::Error::other(problem)
}

async fn converse(
    mut io: impl AsyncRead + AsyncWrite + Unpin,
    router: Router,
    visitor: Arc<Visitor>,
) -> io::Result<()> {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request| {
        request.extensions_mut().insert(visitor.clone());
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(HEAD_BYTES);
    http.serve_connection(TokioIo::new(&mut io), service).await.map_err(io::Error::other)?;
    linger(io).await;
    Ok(())
}

/// To close while a refused request is still arriving would reset the connection, and lose the answer.
async fn linger(mut io: impl AsyncRead + AsyncWrite + Unpin) {
    let drain = async {
        io.shutdown().await?;
        tokio::io::copy(&mut io, &mut tokio::io::sink()).await
    };
    let _ = tokio::time::timeout(LINGER, drain).await;
}
