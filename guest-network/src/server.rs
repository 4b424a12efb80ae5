//! The thread that stays in the host's network namespace, and serves the guest's.

use std::future::poll_fn;
use std::net::{self, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{DumpableBehavior, set_dumpable_behavior, setpriority_process};
use rustix::thread::{CapabilitySet, CapabilitySets, gettid, set_capabilities};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::task::{LocalSet, spawn_local};

use crate::host::{Host, connect_tcp};
use crate::relay::{Socket, relay};
use crate::uploads::{BacklogWatch, Upload};
use crate::{dns, limits, proxy, tun};

/// The pause after a listener has failed, as it does while descriptors or memory are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The descriptors in the guest's namespace at which its traffic arrives.
#[derive(Default)]
pub struct Entrances {
    pub tun: Option<OwnedFd>,
    pub listeners: Vec<(net::TcpListener, Service)>,
    /// Each socket, with the host's name server that it stands for.
    pub name_servers: Vec<(net::UdpSocket, SocketAddr)>,
    pub backlog_watches: Vec<BacklogWatch>,
}

impl Entrances {
    /// Passes the connections to an opened port on to the first of these addresses that answers.
    pub fn forward(&mut self, listener: net::TcpListener, addresses: Vec<SocketAddr>) -> io::Result<()> {
        self.backlog_watches.push(BacklogWatch::new(&listener)?);
        self.listeners.push((listener, Service::Forward(addresses)));
        Ok(())
    }
}

/// What a listener does with a connection.
pub enum Service {
    /// Passes it on to the first of these addresses that answers.
    Forward(Vec<SocketAddr>),
    Proxy,
}

/// A thread that waits to be told what to serve. It ends if this is dropped instead.
pub struct Server(mpsc::SyncSender<(Host, Entrances)>);

impl Server {
    pub fn spawn() -> io::Result<Self> {
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let (sender, receiver) = mpsc::sync_channel(1);
        // If the thread fails, its entrances close, and so the guest's connections fail at once.
        thread::Builder::new().name("network".into()).spawn(move || {
            let (host, entrances) = receiver.recv().map_err(io::Error::other)?;
            give_up_privileges()?;
            wait_for_first_use(&entrances)?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            LocalSet::new().block_on(&runtime, serve(host, entrances))
        })?;
        Ok(Self(sender))
    }

    pub fn start(self, host: Host, entrances: Entrances) -> io::Result<()> {
        self.0.send((host, entrances)).map_err(|_| io::Error::other("the network's thread has ended"))
    }
}

/// Both calls change only the calling thread.
fn give_up_privileges() -> io::Result<()> {
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(setpriority_process(Some(gettid()), 19)?)
}

/// Most tasks never use the network, so nothing is allocated for it until one does.
fn wait_for_first_use(entrances: &Entrances) -> io::Result<()> {
    let listeners = entrances.listeners.iter().map(|(listener, _)| listener.as_fd());
    let name_servers = entrances.name_servers.iter().map(|(socket, _)| socket.as_fd());
    let all = listeners.chain(name_servers).chain(entrances.tun.as_ref().map(AsFd::as_fd));
    let mut all: Vec<_> = all.map(|entrance| PollFd::from_borrowed_fd(entrance, PollFlags::IN)).collect();
    retry_on_intr(|| poll(&mut all, None))?;
    Ok(())
}

async fn serve(host: Host, entrances: Entrances) -> io::Result<()> {
    let _backlog_watches = entrances.backlog_watches;
    let host = Rc::new(host);
    let connections = Arc::new(Semaphore::new(limits::connections()));
    for (listener, service) in entrances.listeners {
        listener.set_nonblocking(true)?;
        spawn_local(accept(TcpListener::from_std(listener)?, service, host.clone(), connections.clone()));
    }
    for (socket, server) in entrances.name_servers {
        socket.set_nonblocking(true)?;
        spawn_local(dns::forward_queries(UdpSocket::from_std(socket)?, server));
    }
    match entrances.tun {
        Some(device) => tun::serve(device, host, connections).await,
        None => std::future::pending().await,
    }
}

async fn accept(listener: TcpListener, service: Service, host: Rc<Host>, connections: Arc<Semaphore>) {
    let service = Rc::new(service);
    loop {
        let accepted = poll_fn(|context| {
            let upload = Upload::begin();
            listener.poll_accept(context).map_ok(|(guest, _)| (guest, upload))
        });
        let Ok((guest, upload)) = accepted.await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Ok(permit) = connections.clone().acquire_owned().await else { return };
        let (service, host) = (service.clone(), host.clone());
        spawn_local(async move {
            // A failure resets the connection, which tells the guest.
            let _ = serve_connection(guest, upload, &service, &host).await;
            drop(permit);
        });
    }
}

async fn serve_connection(
    guest: TcpStream,
    upload: Upload,
    service: &Service,
    host: &Host,
) -> io::Result<()> {
    let guest = Socket::new(guest)?;
    match service {
        Service::Forward(addresses) => relay(&guest, &connect_tcp(addresses).await?.0, upload).await,
        Service::Proxy => {
            // A client that has given up on a slow server must not hold up the end of its task.
            drop(upload);
            proxy::serve(&guest, host).await?;
        }
    }
    Ok(())
}
