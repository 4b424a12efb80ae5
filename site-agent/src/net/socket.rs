//! Binds the site's one UDP port, through which it first joins a grid and then serves it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use common::{RosterRecord, SiteId, SiteName, limits};
use quinn::{Connection, Endpoint, EndpointConfig, ServerConfig, TokioRuntime};
use socket2::{Domain, Type};

use super::dial_back::DialBackProber;
use super::peers::PeerTable;
use super::service::NetworkService;
use super::{
    InvitationToken, JoinRequest, Network, NetworkError, NetworkHandler, SiteIdentity, dial, handshake,
    quic_config, tls,
};

/// The socket buffer size to ask for. The kernel may give less. A full buffer drops heartbeats along with bulk
/// data.
const BUFFER_BYTES: usize = 4 << 20;

/// The site's UDP port, bound but not yet serving.
pub struct SiteSocket {
    endpoint: Endpoint,
    address: SocketAddr,
    identity: Arc<SiteIdentity>,
}

impl SiteSocket {
    /// Binds `HOST:PORT`. `[::]:PORT` accepts IPv4 too, and only IPv4 on a machine without IPv6. Call this within a
    /// tokio runtime.
    pub fn bind(listen: &str, identity: Arc<SiteIdentity>) -> Result<Self, NetworkError> {
        let failed = |cause| NetworkError::Listen { address: listen.to_owned(), cause };
        let wanted =
            runner::socket_addresses(listen).map_err(failed)?.into_iter().min_by_key(SocketAddr::is_ipv6);
        let wanted = wanted.ok_or_else(|| failed(io::ErrorKind::NotFound.into()))?;
        let endpoint = endpoint(wanted, quic_config::endpoint(&identity), Some(tls::server(&identity)));
        let endpoint = endpoint.map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => NetworkError::PortTaken(wanted),
            _ => failed(error),
        })?;
        Ok(Self { address: endpoint.local_addr().map_err(failed)?, endpoint, identity })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Guesses the addresses at which others can reach this site, the likeliest first.
    pub fn guess_addresses(&self) -> Vec<String> {
        if !self.address.ip().is_unspecified() {
            return vec![self.address.to_string()];
        }
        let port = self.address.port();
        let mut ips: Vec<IpAddr> = if_addrs::get_if_addrs()
            .unwrap_or_default()
            .iter()
            .filter(|interface| {
                interface.is_oper_up() && !interface.is_loopback() && !interface.is_link_local()
            })
            .map(if_addrs::Interface::ip)
            .filter(|ip| ip.is_ipv4() || self.address.is_ipv6())
            .collect();
        ips.sort_by_key(IpAddr::is_ipv6);
        ips.truncate(limits::ADDRESSES - 2);
        let mut addresses: Vec<_> = ips.into_iter().map(|ip| SocketAddr::new(ip, port).to_string()).collect();
        if let Some(name) = host_name() {
            addresses.push(format!("{name}:{port}"));
        }
        addresses.push(format!("{}:{port}", Ipv4Addr::LOCALHOST));
        addresses
    }

    /// Redeems an invitation. Its secret is sent only once the issuer has proved its key.
    pub async fn join(
        &self,
        token: &InvitationToken,
        name: SiteName,
    ) -> Result<Vec<RosterRecord>, NetworkError> {
        let connection =
            dial::connect(&self.endpoint, &self.identity, token.issuer, || token.addresses.clone()).await?;
        handshake::request_join(&connection, token.grid, JoinRequest { secret: token.secret, name }).await
    }

    /// Serves until [`Network::close`]. The handler may be called before this returns.
    pub fn serve<H: NetworkHandler>(self, grid: SiteId, handler: Arc<H>) -> Network {
        let Self { endpoint, address, identity } = self;
        let (peers, dials) = PeerTable::new();
        let prober = Arc::new(DialBackProber::new(address.ip(), identity.clone()));
        let net =
            Network { endpoint: endpoint.clone(), address, peers: Arc::new(peers), prober: prober.clone() };
        let process_id = uuid::Uuid::new_v4().as_u64_pair().1;
        let service = NetworkService {
            handler,
            grid,
            process_id,
            identity,
            endpoint,
            peers: net.peers.clone(),
            prober,
        };
        tokio::spawn(Arc::new(service).run(dials));
        net
    }
}

/// Returns the address of the other end. A dual-stack socket reports an IPv4 address as IPv6, which this undoes.
pub(super) fn remote(connection: &Connection) -> SocketAddr {
    let address = connection.remote_address();
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

pub(super) fn endpoint(
    address: SocketAddr,
    config: EndpointConfig,
    server: Option<ServerConfig>,
) -> io::Result<Endpoint> {
    let socket = match udp(address) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse && address.ip() == Ipv6Addr::UNSPECIFIED => {
            udp((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        outcome => outcome,
    };
    Endpoint::new(config, server, socket?, Arc::new(TokioRuntime))
}

fn udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    let _ = socket.set_recv_buffer_size(BUFFER_BYTES);
    let _ = socket.set_send_buffer_size(BUFFER_BYTES);
    socket.bind(&address.into())?;
    Ok(socket.into())
}

fn host_name() -> Option<String> {
    let name = rustix::system::uname().nodename().to_str().ok()?.to_owned();
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    (plain && !name.is_empty() && name != "localhost").then_some(name)
}
