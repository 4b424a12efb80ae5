//! The API over TCP. It has a thread of its own, so that no flood there can hold up heartbeats.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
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
use tokio_rustls::TlsAcceptor;

use super::Server;
use super::seats::Seats;
use super::tls::{Tls, TlsError};
use super::visitors::{Lobby, Visitor};
use crate::lock;

/// For a TLS handshake, for a request's head, and between requests.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a reader may take nothing of what waits for it.
const STALL: Duration = Duration::from_secs(60);
/// For a last answer to get through.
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
    let wanted = runner::socket_addresses(address)?;
    let last =
        wanted.iter().filter(|at| at.port() == 0).filter_map(|at| Some(SocketAddr::new(at.ip(), last_port?)));
    TcpListener::bind(&*last.chain(wanted.iter().copied()).collect::<Vec<_>>())
}

async fn accept(mut socket: tokio::net::TcpListener, tls: Option<TlsAcceptor>, router: Router) -> ! {
    let eighth = usize::try_from(runner::raise_open_files() / 8).unwrap_or(usize::MAX).max(1);
    let mut lobby =
        Lobby::new(Seats::new(limits::TCP_CONNECTIONS.min(eighth)), limits::STRANGERS.min(eighth));
    loop {
        // Those let in get a turn to show their tokens, and those evicted to close.
        tokio::task::yield_now().await;
        let (stream, from) = Listener::accept(&mut socket).await;
        let visitor = lobby.admit(from.ip(), Instant::now());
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

async fn greet(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    router: Router,
    visitor: Arc<Visitor>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // A long wait sends nothing, and its caller may have vanished.
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(2 * PATIENCE))?;
    // The kernel applies this to a window that stays shut, too.
    SockRef::from(&stream).set_tcp_user_timeout(Some(STALL))?;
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
    let mut talk = Box::pin(http.serve_connection(TokioIo::new(&mut io), service));
    let ended = tokio::select! {
        ended = &mut talk => ended,
        () = visitor.dismissed() => {
            talk.as_mut().graceful_shutdown();
            // A change that has begun is finished and answered. A reader that has stopped is not waited for.
            let overdue = async {
                drop(visitor.acting.lock().await);
                tokio::time::sleep(LINGER).await;
            };
            tokio::select! {
                biased;
                ended = &mut talk => ended,
                () = overdue => return Err(io::ErrorKind::TimedOut.into()),
            }
        }
    };
    drop(talk);
    ended.map_err(io::Error::other)?;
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
