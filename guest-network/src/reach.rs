//! Decides which addresses guests may reach.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::netlink::Netlink;

/// Services that speak for the machine, and that are not at a link-local address.
const MACHINE_SERVICES: [IpAddr; 8] = [
    // The metadata of Alibaba Cloud, Azure, Google Cloud, Oracle Cloud, Linode and Scaleway.
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42)),
    // The host's own Tailscale daemon.
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 100)),
    IpAddr::V6(Ipv6Addr::new(0xfd7a, 0x115c, 0xa1e0, 0, 0, 0, 0, 0x53)),
];

/// How the default names begin of the bridges to a host's containers and virtual machines.
const LOCAL_BRIDGES: [&str; 9] =
    ["docker", "podman", "cni-podman", "virbr", "lxcbr", "lxdbr", "incusbr", "vboxnet", "vmnet"];

/// Whether `address` is another machine's, to which the calling thread's network has a route.
///
/// It asks the kernel each time, so it knows an address that the host gained a moment ago. In doubt, it says no.
pub fn is_reachable_for_guests(address: IpAddr) -> bool {
    check(address).is_ok()
}

/// Fails with `PermissionDenied` if guests may not reach `address`, or with the reason why the host cannot.
pub(crate) fn check(address: IpAddr) -> io::Result<()> {
    let address = address.to_canonical();
    if is_always_refused(address) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let netlink = Netlink::open()?;
    if let Some(inner) = embedded_ipv4(address) {
        match leads_to_host(&netlink, inner.into()) {
            Ok(false) => {}
            Ok(true) => return Err(io::ErrorKind::PermissionDenied.into()),
            // A host behind NAT64 may have no IPv4 routes at all.
            Err(error) if error.kind() == io::ErrorKind::NetworkUnreachable => {}
            Err(error) => return Err(error),
        }
    }
    if leads_to_host(&netlink, address)? { Err(io::ErrorKind::PermissionDenied.into()) } else { Ok(()) }
}

/// The routes also know a subnet's broadcast address, and whole ranges that are local, which no list of addresses has.
fn leads_to_host(netlink: &Netlink, address: IpAddr) -> io::Result<bool> {
    let route = netlink.route_to(address)?;
    Ok(route.kind != libc::RTN_UNICAST || route.interface.as_deref().is_some_and(is_local_interface))
}

/// A container whose port is published only on the host's loopback still answers at its address on the bridge.
fn is_local_interface(name: &str) -> bool {
    let is_docker_id = |id: &str| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    name == "lo"
        || name.strip_prefix("br-").is_some_and(is_docker_id)
        || LOCAL_BRIDGES.iter().any(|start| name.starts_with(start))
}

fn is_always_refused(address: IpAddr) -> bool {
    let address = address.to_canonical();
    if MACHINE_SERVICES.contains(&address) || address.is_multicast() {
        return true;
    }
    if let Some(inner) = embedded_ipv4(address) {
        return is_always_refused(inner.into());
    }
    match address {
        // 192.0.0.0/24 holds the guest's own address, and an older metadata service of Oracle's.
        IpAddr::V4(address) => {
            matches!(address.octets(), [0 | 127, ..] | [169, 254, ..] | [192, 0, 0, _] | [255, 255, 255, 255])
        }
        // These are ::/8 with the loopback and the old forms of IPv4, Teredo, Amazon's services, and link-local ones.
        IpAddr::V6(address) => {
            matches!(address.segments(), [0..=0xff, ..] | [0x2001, 0, ..] | [0xfd00, 0xec2, ..])
                || address.is_unicast_link_local()
        }
    }
}

/// The IPv4 address to which a NAT64 or 6to4 gateway would pass a packet on.
fn embedded_ipv4(address: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V6(address) = address else { return None };
    match address.segments() {
        [0x64, 0xff9b, 0 | 1, _, _, _, high, low] | [0x2002, high, low, ..] => {
            Some(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expect(refused: bool, addresses: &str) {
        for address in addresses.split_whitespace() {
            assert_eq!(is_always_refused(address.parse().unwrap()), refused, "{address}");
        }
    }

    #[test]
    fn the_loopback_is_refused_in_every_form() {
        expect(true, "127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3 :: ::1 ::ffff:127.0.0.1 ::ffff:0.0.0.0");
        expect(true, "::127.0.0.1 ::ffff:0:127.0.0.1 64:ff9b::127.0.0.1 64:ff9b:1::127.0.0.1 2002:7f00:1::1");
    }

    #[test]
    fn broadcast_and_multicast_are_refused() {
        expect(true, "255.255.255.255 224.0.0.251 239.1.2.3 ff02::1 ::ffff:224.0.0.1");
    }

    #[test]
    fn link_local_and_metadata_addresses_are_refused() {
        expect(
            true,
            "169.254.169.254 169.254.170.2 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe fe80::a9fe:a9fe",
        );
        expect(true, "fd00:ec2::254 fd00:ec2::23 fd20:ce::254 100.100.100.200 168.63.129.16 192.0.0.192");
    }

    #[test]
    fn other_machines_are_not_refused_by_their_address_alone() {
        expect(false, "10.0.0.1 192.168.1.1 192.0.2.1 100.64.0.1 ::ffff:192.0.2.1 64:ff9b::192.0.2.1");
        expect(false, "2001:db8::1 fd00::1");
    }

    #[test]
    fn a_bridge_to_containers_is_told_from_a_bridge_to_the_lan() {
        assert!(["docker0", "br-0123456789ab", "virbr0", "podman1"].into_iter().all(is_local_interface));
        assert!(!["br0", "br-lan", "vmbr0", "eth0", "wg0", "lowpan0"].into_iter().any(is_local_interface));
    }
}
