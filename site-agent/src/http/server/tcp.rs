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

use super::tls::{ServerCertificate, TlsError};
use crate::http::ApiServer;
use crate::http::server::connection_limit::ConnectionLimit;
use crate::http::server::tcp_connections::{TcpConnection, TcpConnections};
use crate::lock;

/// How long a client may take over a TLS handshake, over a request's head, and between requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a reader may take nothing of what waits for it.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a closing connection stays open for its last answer to get through.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);
/// With the standard library's 128, some of a burst of clients would wait a second to try again.
const BACKLOG: i32 = 1_024;
const HEAD_BYTES: usize = 64 << 10;
/// The first byte of every TLS handshake.
const TLS_HANDSHAKE_BYTE: u8 = 22;

/// Why the API cannot be served over TCP.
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

impl ApiServer {
    /// Blocks while it opens the listener, unless that is open. With no address it takes a port on loopback.
    pub(in crate::http) fn listen(
        self: &Arc<Self>,
        address: Option<&str>,
    ) -> Result<api::Listener, ListenError> {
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
        let tls = ServerCertificate::for_address(&self.agent, host, at.ip())?;
        let listener = api::Listener {
            url: format!("{}://{host}:{}", if tls.is_some() { "https" } else { "http" }, at.port()),
            certificate: tls.as_ref().map(ServerCertificate::pem),
            fingerprint: tls.as_ref().map(ServerCertificate::fingerprint),
        };
        dir.save_http_port(at.port())?;

        let (router, acceptor) = (crate::http::router(self.clone()), tls.map(|tls| tls.acceptor));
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
    let mut connections = TcpConnections::new(
        ConnectionLimit::new(limits::TCP_CONNECTIONS.min(eighth)),
        limits::UNAUTHENTICATED_CONNECTIONS.min(eighth),
    );
    loop {
        // Those let in get a turn to show their tokens, and those evicted to close.
        tokio::task::yield_now().await;
        let (stream, from) = Listener::accept(&mut socket).await;
        let connection = connections.admit(from.ip(), Instant::now());
        let serving = serve_connection(stream, tls.clone(), router.clone(), connection.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = connection.evicted.notified() => {}
                ended = serving => if let Err(error) = ended {
                    tracing::debug!(%error, "an HTTP connection broke");
                },
            }
        });
    }
}

async fn serve_connection(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    router: Router,
    connection: Arc<TcpConnection>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // A long wait sends nothing, and its caller may have vanished.
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(2 * IDLE_TIMEOUT))?;
    // The kernel applies this to a window that stays shut, too.
    SockRef::from(&stream).set_tcp_user_timeout(Some(STALL_TIMEOUT))?;
    let Some(tls) = tls else { return serve_http(stream, router, connection).await };
    let handshake = async {
        let mut first = [0];
        stream.peek(&mut first).await?;
        if first == [TLS_HANDSHAKE_BYTE] {
            tls.accept(stream).await
        } else {
            Err(refuse_plain_text(stream).await)
        }
    };
    serve_http(tokio::time::timeout(IDLE_TIMEOUT, handshake).await??, router, connection).await
}

async fn refuse_plain_text(mut stream: TcpStream) -> io::Error {
    let problem = ProblemKind::Invalid
        .because("this port takes only TLS: use https://, and revoke any token just sent");
    let body = serde_json::json!(problem).to_string();
    let head = "HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close";
    let _ =
        stream.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes()).await;
    linger(stream).await;
    io::Error::other(problem)
}

async fn serve_http(
    mut io: impl AsyncRead + AsyncWrite + Unpin,
    router: Router,
    connection: Arc<TcpConnection>,
) -> io::Result<()> {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request| {
        request.extensions_mut().insert(connection.clone());
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(HEAD_BYTES);
    let mut serving = Box::pin(http.serve_connection(TokioIo::new(&mut io), service));
    let ended = tokio::select! {
        ended = &mut serving => ended,
        () = connection.token_ended() => {
            serving.as_mut().graceful_shutdown();
            // A change that has begun is finished and answered. A reader that has stopped is not waited for.
            let overdue = async {
                drop(connection.handling.lock().await);
                tokio::time::sleep(LINGER_TIMEOUT).await;
            };
            tokio::select! {
                biased;
                ended = &mut serving => ended,
                () = overdue => return Err(io::ErrorKind::TimedOut.into()),
            }
        }
    };
    drop(serving);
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
    let _ = tokio::time::timeout(LINGER_TIMEOUT, drain).await;
}
