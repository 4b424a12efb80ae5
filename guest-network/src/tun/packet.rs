//! Parses the guest's packets, and builds those that smoltcp's sockets do not.

use std::io;
use std::net::{IpAddr, SocketAddr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    Icmpv4DstUnreachable, Icmpv4Message, Icmpv4Packet, Icmpv6DstUnreachable, Icmpv6Message, Icmpv6Packet,
    IpAddress, IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet, TcpControl, TcpPacket, TcpRepr, UDP_HEADER_LEN,
    UdpPacket, UdpRepr,
};

use super::{GUEST_IPV4, GUEST_IPV6, MTU, ROUTER_IPV4, ROUTER_IPV6};

const HOP_LIMIT: u8 = 64;
const ICMP_HEADER_BYTES: usize = 8;
/// An ICMP error quotes this much of a packet, which covers its headers.
const QUOTED_BYTES: usize = 128;

/// The two ends of a connection or a flow. Their addresses are of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ends {
    pub guest: SocketAddr,
    pub remote: SocketAddr,
}

pub struct Packet<'a> {
    pub bytes: &'a [u8],
    pub ends: Ends,
    pub content: Content<'a>,
}

pub enum Content<'a> {
    Tcp(TcpRepr<'a>),
    Udp(&'a [u8]),
}

impl<'a> Packet<'a> {
    /// Returns `None` for all but whole TCP and UDP packets from the guest's address. Checksums are not checked, since
    /// the packet has crossed no wire.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (source, destination, protocol, payload) = parse_ip(bytes)?;
        if source != GUEST_IPV4 && source != GUEST_IPV6 {
            return None;
        }
        let (source_port, destination_port, content) = match protocol {
            IpProtocol::Tcp => {
                let (packet, checksums) =
                    (TcpPacket::new_checked(payload).ok()?, ChecksumCapabilities::ignored());
                let segment =
                    TcpRepr::parse(&packet, &source.into(), &destination.into(), &checksums).ok()?;
                (segment.src_port, segment.dst_port, Content::Tcp(segment))
            }
            IpProtocol::Udp => {
                let packet = UdpPacket::new_checked(payload).ok()?;
                (packet.src_port(), packet.dst_port(), Content::Udp(packet.payload()))
            }
            _ => return None,
        };
        let ends =
            Ends { guest: (source, source_port).into(), remote: (destination, destination_port).into() };
        Some(Self { bytes, ends, content })
    }

    /// The part of it that an ICMP error quotes.
    pub fn quote(&self) -> &'a [u8] {
        &self.bytes[..self.bytes.len().min(QUOTED_BYTES)]
    }
}

fn parse_ip(bytes: &[u8]) -> Option<(IpAddr, IpAddr, IpProtocol, &[u8])> {
    match bytes.first()? >> 4 {
        4 => {
            let packet = Ipv4Packet::new_checked(bytes).ok()?;
            if packet.more_frags() || packet.frag_offset() != 0 {
                return None;
            }
            Some((packet.src_addr().into(), packet.dst_addr().into(), packet.next_header(), packet.payload()))
        }
        6 => {
            let packet = Ipv6Packet::new_checked(bytes).ok()?;
            Some((packet.src_addr().into(), packet.dst_addr().into(), packet.next_header(), packet.payload()))
        }
        _ => None,
    }
}

/// A datagram from the remote end, unless it is too large for one packet.
pub fn datagram(ends: Ends, payload: &[u8]) -> Option<Vec<u8>> {
    let header = UdpRepr { src_port: ends.remote.port(), dst_port: ends.guest.port() };
    let (from, to) = (ends.remote.ip().into(), ends.guest.ip().into());
    build(from, to, IpProtocol::Udp, UDP_HEADER_LEN + payload.len(), |bytes| {
        let fill = |room: &mut [u8]| room.copy_from_slice(payload);
        header.emit(
            &mut UdpPacket::new_unchecked(bytes),
            &from,
            &to,
            payload.len(),
            fill,
            &Default::default(),
        );
    })
}

/// The answer to a segment for which there is no connection. A reset gets none.
pub fn reset(ends: Ends, segment: &TcpRepr) -> Option<Vec<u8>> {
    if segment.control == TcpControl::Rst {
        return None;
    }
    let answer = TcpRepr {
        control: TcpControl::Rst,
        seq_number: segment.ack_number.unwrap_or_default(),
        ack_number: Some(segment.seq_number + segment.segment_len()),
        ..empty_segment(ends.remote, ends.guest)
    };
    tcp(ends.remote, ends.guest, &answer)
}

pub fn empty_segment(from: SocketAddr, to: SocketAddr) -> TcpRepr<'static> {
    TcpRepr {
        src_port: from.port(),
        dst_port: to.port(),
        control: TcpControl::None,
        seq_number: Default::default(),
        ack_number: None,
        window_len: 0,
        window_scale: None,
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload: &[],
    }
}

pub fn tcp(from: SocketAddr, to: SocketAddr, segment: &TcpRepr) -> Option<Vec<u8>> {
    let (from, to) = (from.ip().into(), to.ip().into());
    build(from, to, IpProtocol::Tcp, segment.buffer_len(), |bytes| {
        segment.emit(&mut TcpPacket::new_unchecked(bytes), &from, &to, &Default::default());
    })
}

/// The ICMP message that gives the sender of the quoted packet the error that is nearest to `error`.
pub fn unreachable(ends: Ends, quote: &[u8], error: &io::Error) -> Option<Vec<u8>> {
    use {Icmpv4DstUnreachable as V4, Icmpv6DstUnreachable as V6};
    let (ipv4_code, ipv6_code) = match error.kind() {
        io::ErrorKind::ConnectionRefused => (V4::PortUnreachable, V6::PortUnreachable),
        io::ErrorKind::PermissionDenied => (V4::CommProhibited, V6::AdminProhibit),
        io::ErrorKind::NetworkUnreachable => (V4::NetUnreachable, V6::NoRoute),
        _ => (V4::HostUnreachable, V6::AddrUnreachable),
    };
    let length = ICMP_HEADER_BYTES + quote.len();
    match ends.guest.ip() {
        IpAddr::V4(guest) => build(ROUTER_IPV4.into(), guest.into(), IpProtocol::Icmp, length, |bytes| {
            bytes[ICMP_HEADER_BYTES..].copy_from_slice(quote);
            let mut message = Icmpv4Packet::new_unchecked(bytes);
            message.set_msg_type(Icmpv4Message::DstUnreachable);
            message.set_msg_code(ipv4_code.into());
            message.fill_checksum();
        }),
        IpAddr::V6(guest) => build(ROUTER_IPV6.into(), guest.into(), IpProtocol::Icmpv6, length, |bytes| {
            bytes[ICMP_HEADER_BYTES..].copy_from_slice(quote);
            let mut message = Icmpv6Packet::new_unchecked(bytes);
            message.set_msg_type(Icmpv6Message::DstUnreachable);
            message.set_msg_code(ipv6_code.into());
            message.fill_checksum(&ROUTER_IPV6, &guest);
        }),
    }
}

fn build(
    from: IpAddress,
    to: IpAddress,
    protocol: IpProtocol,
    length: usize,
    fill: impl FnOnce(&mut [u8]),
) -> Option<Vec<u8>> {
    let header = IpRepr::new(from, to, protocol, length, HOP_LIMIT);
    if header.buffer_len() > MTU.into() {
        return None;
    }
    let mut bytes = vec![0; header.buffer_len()];
    header.emit(&mut bytes[..], &ChecksumCapabilities::default());
    fill(&mut bytes[header.header_len()..]);
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With these ends, the builders make packets that come from the guest.
    fn reversed_ends() -> [Ends; 2] {
        [
            Ends { guest: "192.0.2.1:7".parse().unwrap(), remote: (GUEST_IPV4, 4000).into() },
            Ends { guest: "[2001:db8::1]:7".parse().unwrap(), remote: (GUEST_IPV6, 4000).into() },
        ]
    }

    #[test]
    fn a_datagram_that_fits_no_packet_is_dropped() {
        let [ipv4, ipv6] = reversed_ends();
        assert!(datagram(ipv4, &[0; 65_507]).is_some());
        assert!(datagram(ipv6, &[0; 65_507]).is_none());
    }

    #[test]
    fn a_damaged_packet_is_dropped_or_answered_without_a_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut segments, mut datagrams) = (0, 0);
        for ends in reversed_ends().into_iter().cycle().take(20_000) {
            let payload: Vec<u8> = (0..60).map(|_| random.u8(..) & random.u8(..)).collect();
            let mut bytes = datagram(ends, &payload).unwrap();
            if random.bool() {
                bytes[if ends.guest.is_ipv4() { 9 } else { 6 }] = IpProtocol::Tcp.into();
            }
            let place = random.usize(..bytes.len());
            bytes[place] = random.u8(..);
            bytes.truncate(random.usize(..8 * bytes.len()));
            let Some(packet) = Packet::parse(&bytes) else { continue };
            assert!(unreachable(packet.ends, packet.quote(), &io::ErrorKind::TimedOut.into()).is_some());
            match &packet.content {
                Content::Tcp(segment) => segments += usize::from(reset(packet.ends, segment).is_some()),
                Content::Udp(payload) => datagrams += usize::from(datagram(packet.ends, payload).is_some()),
            }
        }
        assert!(segments > 100 && datagrams > 100, "{segments} {datagrams}");
    }
}
