//! A grid whose sites are hosts on one bridge, with no route to anything else.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::harness::{Grid, until};
use crate::namespace::Namespace;

pub const PORT: u16 = 7411;

/// One network at a time: on a busy machine, the links would be slower than they claim.
static TURN: Mutex<()> = Mutex::new(());

#[derive(Clone, Copy)]
pub enum Link {
    Local,
    /// Between two such hosts: a round trip of 100 ms give or take 20, and 2% loss each way.
    Wide,
}

/// Site `n` of the grid runs on host `n`.
pub struct Network {
    // Fields drop in this order, so the agents stop before their namespaces go.
    pub grid: Grid,
    pub hosts: Vec<Namespace>,
    routers: Vec<Namespace>,
    hub: Namespace,
    sockets: tempfile::TempDir,
    _turn: MutexGuard<'static, ()>,
}

pub fn ipv4(host: usize) -> String {
    format!("192.0.2.{}", host + 1)
}

pub fn ipv6(host: usize) -> String {
    format!("2001:db8::{}", host + 1)
}

impl Network {
    pub fn empty() -> Self {
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let hub = Namespace::new("hub");
        hub.ip("link add name hub up type bridge");
        let sockets = tempfile::tempdir().unwrap();
        Self { grid: Grid::empty(), hosts: Vec::new(), routers: Vec::new(), hub, sockets, _turn }
    }

    /// Settled sites of two cores each, which find their own IPv4 addresses.
    pub fn of(sites: usize, link: Link) -> Self {
        let mut network = Self::empty();
        for _ in 0..sites {
            let host = network.add_host(link);
            network.hosts[host].ip(&format!("address add {}/24 dev eth0", ipv4(host)));
            network.add_site(&[]);
        }
        network.grid.settle();
        network
    }

    /// Its `eth0` has no address yet.
    pub fn add_host(&mut self, link: Link) -> usize {
        let at = self.hosts.len();
        let host = Namespace::new(&format!("host{at}"));
        self.plug(&host, at, link);
        self.hosts.push(host);
        at
    }

    /// A host with a private address, whose router lets in only answers to what it has sent.
    pub fn add_host_behind_nat(&mut self) -> usize {
        let at = self.hosts.len();
        let [router, host] = ["router", "host"].map(|kind| Namespace::new(&format!("{kind}{at}")));
        self.plug(&router, at, Link::Local);
        router.ip(&format!("address add {}/24 dev eth0", ipv4(at)));
        router.ip(&format!("link add name inside up type veth peer name eth0 netns {}", host.name));
        router.ip("address add 198.51.100.1/24 dev inside");
        router.run(&["sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"]);
        router.nft(
            "table ip nat { chain out { type nat hook postrouting priority srcnat; \
             oifname eth0 masquerade random; }; }",
        );
        host.ip("link set eth0 up");
        host.ip("address add 198.51.100.2/24 dev eth0");
        host.ip("route add default via 198.51.100.1");
        self.routers.push(router);
        self.hosts.push(host);
        at
    }

    /// Starts a site on the first host that has none.
    pub fn add_site(&mut self, options: &[&str]) -> usize {
        let (listen, shared) = (format!("[::]:{PORT}"), self.grid.shared());
        let usual = ["--listen", &listen, "--cores", "2", "--share", shared.to_str().unwrap()];
        let host = &self.hosts[self.grid.sites.len()];
        // The kernel may take a second to say so, and until then an agent does not advertise the address.
        until("the link is up", || host.run(&["ip", "link", "show", "eth0"]).contains("state UP"));
        let mut site = self.grid.prepare(&[&usual, options].concat());
        site.netns = Some(host.name.clone());
        self.grid.enter(site)
    }

    /// Drops, without a word to the sender, all that passes between these hosts and the rest.
    pub fn partition(&self, side: &[usize]) {
        for (at, host) in self.hosts.iter().enumerate() {
            let others = (0..self.hosts.len()).filter(|other| side.contains(other) != side.contains(&at));
            host.nft(&format!(
                "table ip partition {{ chain in {{ type filter hook input priority 0; \
                 ip saddr {{ {} }} drop; }}; }}",
                others.map(ipv4).collect::<Vec<_>>().join(", ")
            ));
        }
    }

    pub fn heal(&self) {
        self.hosts.iter().for_each(|host| host.nft("delete table ip partition"));
    }

    fn plug(&mut self, host: &Namespace, at: usize, link: Link) {
        let (hub, port) = (&mut self.hub, format!("port{at}"));
        hub.ip(&format!("link add name {port} up type veth peer name eth0 netns {}", host.name));
        host.ip("link set eth0 up");
        if let Link::Local = link {
            return hub.ip(&format!("link set {port} master hub"));
        }
        // Not every kernel has netem, so frames go from one tap to another through wirefilter.
        let [bridge, near, far] = ["bridge", "near", "far"].map(|kind| format!("{kind}{at}"));
        hub.ip(&format!("link add name {bridge} up type bridge"));
        for tap in [&near, &far] {
            hub.ip(&format!("tuntap add {tap} mode tap"));
        }
        for (device, master) in [(&port, bridge.as_str()), (&near, &bridge), (&far, "hub")] {
            hub.ip(&format!("link set {device} master {master} up"));
        }
        let socket = self.sockets.path().join(&port).display().to_string();
        hub.start(&["vde_switch", "--hub", "--tap", &near, "--sock", &socket]);
        until("the switch listens", || hub.run(&["ss", "-xl"]).contains(&format!("{socket}/ctl")));
        hub.start(&["wirefilter", "-v", &format!("{socket}:tap://{far}"), "-d", "25+5"]);
        for device in [&near, &far] {
            until("the tap forwards", || {
                hub.run(&["bridge", "link", "show", "dev", device]).contains("state forwarding")
            });
        }
        host.nft(
            "table inet loss { chain in { type filter hook input priority 0; \
             iifname eth0 meta l4proto udp numgen random mod 100 < 2 drop; }; }",
        );
    }
}
