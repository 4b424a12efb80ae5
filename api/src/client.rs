//! Calls an agent over its control socket.

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use common::SiteName;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::{Method, Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use rustix::fs::{Mode, OFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;

use crate::{
    Account, Adjustment, ChangeResult, Changes, Checkup, EndGuests, Explanation, Grant, GuestChange,
    GuestChoice, Guests, Invitation, IssuedToken, Job, JobChangeResult, JobPage, JobQuery, JobRef,
    JobSummary, JobsQuery, Ledger, Listener, LogQuery, NewInvitation, NewJob, NewReservation, NewToken,
    Outputs, OutputsQuery, Problem, Prune, Pruned, Reservation, Reservations, Retried, RetryQuery,
    RevokeQuery, SOCKET, SiteAction, Status, StdinQuery, StdinReceipt, Submitted, TasksSummary, Token,
    Tokens, WaitQuery,
};

/// The size of `sun_path`, with its terminator.
const SOCKET_PATH_BYTES: usize = 108;

type Connection = http1::SendRequest<Full<Bytes>>;

/// A client for one agent. It connects on first use. Calls may overlap, and each takes an idle connection if there
/// is one.
#[derive(Debug)]
pub struct Client {
    dir: PathBuf,
    idle: Mutex<Vec<Connection>>,
}

/// Why a call to the agent failed.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(
        "no agent is running in {0}: start one with `gridlb start`, or choose another site's directory \
         with --dir or GRIDLB_DIR"
    )]
    NoAgent(PathBuf),
    #[error("permission denied for the agent in {0}: use its owner's account, or choose your own with --dir")]
    Denied(PathBuf),
    #[error("cannot connect to the agent in {0}: {1}: check --dir or GRIDLB_DIR")]
    Connect(PathBuf, io::Error),
    /// The call may or may not have taken effect.
    #[error("the connection to the agent broke: check that it is running, and try again")]
    Lost,
    #[error("cannot make the request: {0}")]
    Request(String),
    #[error("cannot understand the agent's answer ({0}): check that it runs this version of gridlb")]
    Answer(String),
    #[error(transparent)]
    Problem(#[from] Problem),
}

/// The bytes of one answer, as they arrive.
#[derive(Debug)]
pub struct ByteStream<'a> {
    client: &'a Client,
    body: Incoming,
    /// The connection returns to the client's pool only once the answer has been read to its end.
    connection: Option<Connection>,
}

impl Client {
    pub fn new(state_dir: impl Into<PathBuf>) -> Self {
        Self { dir: state_dir.into(), idle: Mutex::default() }
    }

    /// Asks the kernel for the agent's process id. Returns `None` if that is hidden from this process, as in a
    /// container.
    pub async fn process(&self) -> Result<Option<i32>, ClientError> {
        Ok(self.socket().await?.peer_cred().ok().and_then(|peer| peer.pid()).filter(|&pid| pid > 0))
    }

    pub async fn status(&self) -> Result<Status, ClientError> {
        self.call(Method::GET, "status", None).await
    }

    pub async fn checkup(&self) -> Result<Checkup, ClientError> {
        self.call(Method::POST, "checkup", None).await
    }

    pub async fn invite(&self, invitation: &NewInvitation) -> Result<Invitation, ClientError> {
        self.call(Method::POST, "invitations", Some(json(invitation)?)).await
    }

    pub async fn change_site(&self, name: &SiteName, action: SiteAction) -> Result<Status, ClientError> {
        self.call(Method::POST, &format!("sites/{name}/{action}"), None).await
    }

    /// Drains a site, and ends its guests.
    pub async fn drain_now(&self, name: &SiteName) -> Result<Status, ClientError> {
        self.call(Method::POST, &format!("sites/{name}/drain?now=true"), None).await
    }

    pub async fn guests(&self) -> Result<Guests, ClientError> {
        self.call(Method::GET, "guests", None).await
    }

    pub async fn end_guests(&self, request: &EndGuests) -> Result<GuestChange, ClientError> {
        self.call(Method::POST, "guests/end", Some(json(request)?)).await
    }

    pub async fn clear_guests(&self, choice: &GuestChoice) -> Result<GuestChange, ClientError> {
        self.call(Method::POST, "guests/clear", Some(json(choice)?)).await
    }

    pub async fn submit(&self, job: &NewJob) -> Result<Submitted, ClientError> {
        self.call(Method::POST, "jobs", Some(json(job)?)).await
    }

    pub async fn jobs(&self, query: &JobsQuery) -> Result<JobPage, ClientError> {
        self.call(Method::GET, &format!("jobs?{}", query_string(query)?), None).await
    }

    pub async fn job(&self, id: &JobRef, query: &JobQuery) -> Result<Job, ClientError> {
        self.call(Method::GET, &format!("jobs/{id}?{}", query_string(query)?), None).await
    }

    pub async fn wait(&self, id: &JobRef, query: &WaitQuery) -> Result<JobSummary, ClientError> {
        self.call(Method::GET, &format!("jobs/{id}/wait?{}", query_string(query)?), None).await
    }

    pub async fn logs(&self, id: &JobRef, query: &LogQuery) -> Result<ByteStream<'_>, ClientError> {
        self.send(Method::GET, &format!("jobs/{id}/logs?{}", query_string(query)?), None).await
    }

    pub async fn send_stdin(
        &self,
        id: &JobRef,
        query: &StdinQuery,
        bytes: &[u8],
    ) -> Result<StdinReceipt, ClientError> {
        let route = format!("jobs/{id}/stdin?{}", query_string(query)?);
        self.call(Method::POST, &route, Some(Bytes::copy_from_slice(bytes))).await
    }

    /// Returns once the job takes no more input. Until then, its input does not count as cut off.
    pub async fn hold_stdin(&self, id: &JobRef) -> Result<(), ClientError> {
        self.send(Method::POST, &format!("jobs/{id}/stdin/hold"), None).await?.collect().await.map(drop)
    }

    pub async fn outputs(&self, id: &JobRef, query: &OutputsQuery) -> Result<Outputs, ClientError> {
        self.call(Method::GET, &format!("jobs/{id}/outputs?{}", query_string(query)?), None).await
    }

    pub async fn overview(&self, id: &JobRef) -> Result<TasksSummary, ClientError> {
        self.call(Method::GET, &format!("jobs/{id}/overview"), None).await
    }

    pub async fn change(&self, changes: &Changes) -> Result<Vec<ChangeResult>, ClientError> {
        self.call(Method::POST, "changes", Some(json(changes)?)).await
    }

    pub async fn cancel(&self, id: &JobRef) -> Result<JobChangeResult, ClientError> {
        self.call(Method::POST, &format!("jobs/{id}/cancel"), None).await
    }

    pub async fn retry(&self, id: &JobRef, query: RetryQuery) -> Result<Retried, ClientError> {
        self.call(Method::POST, &format!("jobs/{id}/retry?{}", query_string(&query)?), None).await
    }

    pub async fn explain(&self, id: &JobRef) -> Result<Explanation, ClientError> {
        self.call(Method::GET, &format!("jobs/{id}/explain"), None).await
    }

    pub async fn adjust(&self, id: &JobRef, adjustment: Adjustment) -> Result<JobChangeResult, ClientError> {
        self.call(Method::PATCH, &format!("jobs/{id}"), Some(json(&adjustment)?)).await
    }

    pub async fn reserve(&self, request: &NewReservation) -> Result<Reservation, ClientError> {
        self.call(Method::POST, "reservations", Some(json(request)?)).await
    }

    pub async fn reservations(&self) -> Result<Reservations, ClientError> {
        self.call(Method::GET, "reservations", None).await
    }

    pub async fn cancel_reservation(&self, id: &JobRef) -> Result<Reservation, ClientError> {
        self.call(Method::DELETE, &format!("reservations/{id}"), None).await
    }

    pub async fn ledger(&self) -> Result<Ledger, ClientError> {
        self.call(Method::GET, "credits", None).await
    }

    pub async fn grant(&self, grant: &Grant) -> Result<Account, ClientError> {
        self.call(Method::POST, "credits", Some(json(grant)?)).await
    }

    pub async fn prune(&self, prune: Prune) -> Result<Pruned, ClientError> {
        self.call(Method::POST, "prune", Some(json(&prune)?)).await
    }

    pub async fn create_token(&self, token: &NewToken) -> Result<IssuedToken, ClientError> {
        self.call(Method::POST, "tokens", Some(json(token)?)).await
    }

    pub async fn tokens(&self) -> Result<Tokens, ClientError> {
        self.call(Method::GET, "tokens", None).await
    }

    pub async fn revoke_token(&self, name: &str, query: &RevokeQuery) -> Result<Token, ClientError> {
        let name: String = name.bytes().map(|byte| format!("%{byte:02X}")).collect();
        self.call(Method::DELETE, &format!("tokens/{name}?{}", query_string(query)?), None).await
    }

    /// Returns where the API is served over TCP. The agent opens a port on loopback if it has none.
    pub async fn listener(&self) -> Result<Listener, ClientError> {
        self.call(Method::POST, "listener", None).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &str,
        body: Option<Bytes>,
    ) -> Result<T, ClientError> {
        let answer = self.send(method, route, body).await?.collect().await?;
        serde_json::from_slice(&answer).map_err(|error| ClientError::Answer(error.to_string()))
    }

    async fn send(
        &self,
        method: Method,
        route: &str,
        body: Option<Bytes>,
    ) -> Result<ByteStream<'_>, ClientError> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("/api/v1/{route}"))
            .header(header::HOST, "localhost");
        if body.is_some() {
            request = request.header(header::CONTENT_TYPE, "application/json");
        }
        let request = request.body(Full::new(body.unwrap_or_default())).map_err(bad_request)?;

        let mut connection = self.connection().await?;
        let response = connection.send_request(request).await.map_err(|_| ClientError::Lost)?;
        let status = response.status();
        let stream = ByteStream { client: self, body: response.into_body(), connection: Some(connection) };
        if status == StatusCode::OK {
            return Ok(stream);
        }
        let problem = serde_json::from_slice(&stream.collect().await?);
        Err(problem.map_or_else(|_| ClientError::Answer(format!("HTTP {status}")), ClientError::Problem))
    }

    async fn connection(&self) -> Result<Connection, ClientError> {
        loop {
            let Some(mut idle) = self.idle().pop() else { break };
            if idle.ready().await.is_ok() {
                return Ok(idle);
            }
        }
        let socket = self.socket().await?;
        let (connection, driver) =
            http1::handshake(TokioIo::new(socket)).await.map_err(|_| ClientError::Lost)?;
        tokio::spawn(driver);
        Ok(connection)
    }

    async fn socket(&self) -> Result<UnixStream, ClientError> {
        connect(&self.dir).await.map_err(|error| match error.kind() {
            // A reset is an agent that died with this connection in its backlog, before anything was sent.
            ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => {
                ClientError::NoAgent(self.dir.clone())
            }
            ErrorKind::PermissionDenied => ClientError::Denied(self.dir.clone()),
            _ => ClientError::Connect(self.dir.clone(), error),
        })
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ByteStream<'_> {
    /// Returns the next bytes, or `None` at the end. An answer that was cut short gives [`ClientError::Lost`].
    pub async fn next(&mut self) -> Result<Option<Bytes>, ClientError> {
        while let Some(frame) = self.body.frame().await {
            if let Ok(bytes) = frame.map_err(|_| ClientError::Lost)?.into_data() {
                return Ok(Some(bytes));
            }
        }
        if let Some(connection) = self.connection.take() {
            self.client.idle().push(connection);
        }
        Ok(None)
    }

    pub async fn collect(mut self) -> Result<Vec<u8>, ClientError> {
        let mut all = Vec::new();
        while let Some(bytes) = self.next().await? {
            all.extend_from_slice(&bytes);
        }
        Ok(all)
    }
}

async fn connect(dir: &Path) -> io::Result<UnixStream> {
    let mut path = dir.join(SOCKET);
    let handle;
    if path.as_os_str().len() >= SOCKET_PATH_BYTES {
        handle = rustix::fs::open(dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        path = format!("/proc/self/fd/{}/{SOCKET}", handle.as_raw_fd()).into();
    }
    loop {
        match UnixStream::connect(&path).await {
            // The agent's backlog is full, as under a burst of submits.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            result => return result,
        }
    }
}

fn json(value: &impl Serialize) -> Result<Bytes, ClientError> {
    serde_json::to_vec(value).map(Bytes::from).map_err(bad_request)
}

fn query_string(query: &impl Serialize) -> Result<String, ClientError> {
    serde_urlencoded::to_string(query).map_err(bad_request)
}

fn bad_request(error: impl ToString) -> ClientError {
    ClientError::Request(error.to_string())
}
