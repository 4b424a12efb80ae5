//! One connection for each pair, through races, restarts and bad paths.

use super::relay::Relay;
use super::*;

fn numbers_heard(site: &Site) -> Vec<u64> {
    let number = |event| match event {
        Event::Message(Message::Greeting(Greeting::Hello { roster })) => Some(roster),
        _ => None,
    };
    site.events().into_iter().filter_map(number).collect()
}

fn relayed(delay: Duration, percent_lost: u8) -> (Site, Site, Relay) {
    let (a, b) = (Site::new(), Site::new());
    let relay = Relay::to(&b, delay, percent_lost);
    a.learn(b.id, &relay.address);
    a.get_through(&b, datagram(0));
    (a, b, relay)
}

#[test]
fn messages_and_bulk_data_go_both_ways() {
    let (a, b) = pair();
    for (from, to) in [(&a, &b), (&b, &a)] {
        (0..10_000).for_each(|number| from.net.send(to.id, ordered(number)));
        from.get_through(to, datagram(1));
        assert_eq!(from.runtime.block_on(from.upload(to.id, 5 << 20)), 5 << 20);
        to.expect(Event::Message(ordered(9_999)));
        assert!(numbers_heard(to).into_iter().eq(0..10_000));
        assert_eq!(to.events()[0], Event::Connected);
    }
}

#[test]
fn simultaneous_dials_settle_on_one_connection() {
    for _ in 0..20 {
        let (a, b) = (Site::new(), Site::new());
        a.dial(&b);
        b.dial(&a);
        until(|| {
            let secrets = [(&a, &b), (&b, &a)].map(|(site, other)| {
                let mut secret = [0; 16];
                let link = site.net.peers.get(other.id)?.link()?;
                link.connection.export_keying_material(&mut secret, b"test", b"").ok().map(|()| secret)
            });
            secrets[0].is_some() && secrets[0] == secrets[1]
        });
        a.get_through(&b, ordered(1));
        b.get_through(&a, ordered(1));
        for site in [&a, &b] {
            assert!(site.count(&Event::Connected) <= 2 && site.count(&Event::Disconnected) == 0);
        }
    }
}

#[test]
fn a_killed_site_that_returns_elsewhere_replaces_its_connection() {
    // The survivor has numbered its connections higher than a fresh process does.
    let (a, b) = pair();
    a.net.disconnect(b.id);
    b.expect(Event::Disconnected);
    a.get_through(&b, ordered(1));
    let identity = b.identity.clone();
    drop(b);
    let b = Site::start(LOOPBACK, identity, GRID);
    b.dial(&a);
    until(|| a.count(&Event::Connected) == 3);
    b.get_through(&a, ordered(2));
    assert_eq!((a.count(&Event::Disconnected), b.count(&Event::Connected)), (1, 1));
}

#[test]
fn a_killed_site_that_returns_in_place_resets_its_connection() {
    // On an address of its own, no other test can take its port while it is down.
    let (a, b) = (Site::new(), Site::start("127.0.0.2:0", Arc::new(Identity::generate()), GRID));
    a.dial(&b);
    a.get_through(&b, ordered(1));
    let old = a.net.peers.entry(b.id).link().unwrap();
    let (identity, address) = (b.identity.clone(), b.address.clone());
    drop(b);
    let b = Site::start(&address, identity, GRID);
    a.net.send(b.id, ordered(2));
    b.expect(Event::Connected);
    assert_eq!(old.connection.close_reason(), Some(quinn::ConnectionError::Reset));
}

#[test]
fn after_a_partition_traffic_flows_before_the_old_connection_times_out() {
    let (a, b, relay) = relayed(Duration::ZERO, 0);
    relay.cut(true);
    let link = a.net.peers.entry(b.id).link().unwrap();
    a.net.send(b.id, Message::Greeting(Greeting::Records(vec![record(); 10_000])));
    until(|| link.is_stalled() && a.net.endpoint.stats().outgoing_handshakes >= 4);
    relay.cut(false);
    a.get_through(&b, datagram(1));
    assert_eq!(a.count(&Event::Disconnected), 0);
}

#[test]
fn a_slow_and_lossy_path_keeps_its_connection() {
    let (a, b, _relay) = relayed(Duration::from_millis(50), 2);
    let upload = a.runtime.spawn(a.upload(b.id, 2_000_000));
    (0..1_000).for_each(|number| a.net.send(b.id, ordered(number)));
    assert_eq!(a.runtime.block_on(upload).unwrap(), 2_000_000);
    b.expect(Event::Message(ordered(999)));
    assert!(numbers_heard(&b).into_iter().eq(0..1_000));
    assert_eq!(a.count(&Event::Connected), 1);
}

#[test]
fn a_queue_that_overflows_ends_the_connection() {
    let (a, b, relay) = relayed(Duration::ZERO, 0);
    relay.cut(true);
    let large =
        RosterRecord::unverified(record().by, record().change().clone(), common::Signature(vec![0; 7 << 20]));
    (0..10).for_each(|_| a.net.send(b.id, Message::Greeting(Greeting::Records(vec![large.clone()]))));
    assert!(a.net.peers.entry(b.id).link().is_none_or(|link| link.is_cut()));
    a.expect(Event::Disconnected);
}

#[test]
fn closing_delivers_what_was_queued() {
    let (a, b) = pair();
    a.net.send(b.id, ordered(1));
    a.runtime.block_on(a.net.close());
    b.expect(Event::Disconnected);
    assert_eq!(numbers_heard(&b), [1]);
}

#[test]
fn a_peer_says_whether_it_can_dial_back() {
    let (a, b) = pair();
    let ask = async |address: &str| Some(a.net.dial_back(b.id, vec![address.to_owned()]).await?.outcome);
    assert_eq!(a.runtime.block_on(ask(&a.address)), Some(Ok(())));
    let wrong = Unreached(vec![(b.address.clone(), Miss::WrongKey)]);
    assert_eq!(a.runtime.block_on(ask(&b.address)), Some(Err(wrong)));
    let silent = std::net::UdpSocket::bind(LOOPBACK).unwrap();
    let silent = silent.local_addr().unwrap().to_string();
    let flood = futures_util::future::join_all((0..=dial_back::AT_ONCE_EACH).map(|_| ask(&silent)));
    assert!(a.runtime.block_on(flood).contains(&None), "one peer had more than its share");
    assert_eq!(a.events(), [Event::Connected]);
}

#[test]
fn a_site_on_all_addresses_is_reached_by_name_and_by_each_family() {
    let start = || Site::start("[::]:0", Arc::new(Identity::generate()), GRID);
    let has_ipv6 = std::net::UdpSocket::bind("[::1]:0").is_ok();
    for host in ["localhost", "127.0.0.1"].into_iter().chain(has_ipv6.then_some("[::1]")) {
        let (a, b) = (start(), start());
        a.learn(b.id, &format!("{host}:{}", b.address.rsplit_once(':').unwrap().1));
        a.get_through(&b, ordered(1));
    }
}

#[test]
fn guessed_addresses_end_with_loopback() {
    runtime().block_on(async {
        let socket = Socket::bind("[::]:0", Arc::new(Identity::generate())).unwrap();
        let guesses = socket.guess_addresses();
        assert!(guesses.len() <= common::limits::ADDRESSES);
        assert_eq!(guesses.last(), Some(&format!("127.0.0.1:{}", socket.local_addr().port())));
    });
}
