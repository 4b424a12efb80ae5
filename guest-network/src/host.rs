//! Opens sockets in the host's network on a guest's behalf.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;
use std::{fs, io};

use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::reach;
use crate::relay::Socket;
use crate::resolv_conf::ResolvConf;

/// How long one address may take to answer while another is yet to be tried.
const ATTEMPT_WAIT: Duration = Duration::from_secs(5);

/// What the host's network was like when the sandbox was built.
pub struct Host {
    pub resolv_conf: ResolvConf,
    pub has_ipv6: bool,
}

impl Host {
    pub fn examine() -> Self {
        let addresses = fs::read_to_string("/proc/net/if_inet6").unwrap_or_default();
        // The fourth column is the scope, where zero means global.
        let has_ipv6 = addresses.lines().any(|line| line.split_whitespace().nth(3) == Some("00"));
        Self { resolv_conf: ResolvConf::of_host(), has_ipv6 }
    }

    /// Checks a destination that the guest chose. It fails with `PermissionDenied` if that is closed to guests.
    pub fn admit(&self, destination: SocketAddr) -> io::Result<()> {
        if self.resolv_conf.servers.contains(&destination) { Ok(()) } else { reach::check(destination.ip()) }
    }

    /// Connects to one of the admitted `destinations`. It checks again, since the host may have gained the address
    /// while it was connecting.
    pub async fn connect(&self, destinations: &[SocketAddr]) -> io::Result<Socket> {
        let (socket, destination) = connect_tcp(destinations).await?;
        self.admit(destination)?;
        Ok(socket)
    }
}

/// Connects to the first address that answers, or fails as the first one did.
pub async fn connect_tcp(addresses: &[SocketAddr]) -> io::Result<(Socket, SocketAddr)> {
    let mut first_error = None;
    for (index, address) in addresses.iter().enumerate() {
        let attempt = TcpStream::connect(address);
        let result = if index + 1 < addresses.len() {
            timeout(ATTEMPT_WAIT, attempt).await.unwrap_or_else(|elapsed| Err(elapsed.into()))
        } else {
            attempt.await
        };
        match result {
            Ok(stream) => return Ok((Socket::new(stream)?, *address)),
            Err(error) => first_error.get_or_insert(error),
        };
    }
    Err(first_error.unwrap_or_else(|| io::ErrorKind::NotFound.into()))
}

/// Opens a socket that sends to `address`, and hears from nobody else.
pub fn connect_udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let any: SocketAddr = match address {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    };
    let socket = std::net::UdpSocket::bind(any)?;
    socket.connect(address)?;
    socket.set_nonblocking(true)?;
    UdpSocket::from_std(socket)
}
