//! Tests that each pair of sites keeps one connection, through races, restarts and bad network paths.

use super::faulty_path::FaultyPath;
use super::*;

fn numbers_heard(site: &TestSite) -> Vec<u64> {
    let number = |event| match event {
        HandlerCall::Message(Message::Greeting(Greeting::Hello { roster })) => Some(roster),
        _ => None,
    };
    site.events().into_iter().filter_map(number).collect()
}

fn pair_on_faulty_path(delay: Duration, percent_lost: u8) -> (TestSite, TestSite, FaultyPath) {
    let (a, b) = (TestSite::new(), TestSite::new());
    let path = FaultyPath::to(&b, delay, percent_lost);
    a.learn(b.id, &path.address);
    a.get_through(&b, datagram(0));
    (a, b, path)
}

#[test]
fn messages_and_bulk_data_go_both_ways() {
    let (a, b) = pair();
    for (from, to) in [(&a, &b), (&b, &a)] {
        for number in 0..10_000 {
            from.net.send(to.id, ordered(number));
        }
        from.get_through(to, datagram(1));
        assert_eq!(from.runtime.block_on(from.upload(to.id, 5 << 20)), 5 << 20);
        to.expect(HandlerCall::Message(ordered(9_999)));
        assert!(numbers_heard(to).into_iter().eq(0..10_000));
        assert_eq!(to.events()[0], HandlerCall::Connected);
    }
}

#[test]
fn simultaneous_dials_settle_on_one_connection() {
    for _ in 0..20 {
        let (a, b) = (TestSite::new(), TestSite::new());
        a.dial(&b);
        b.dial(&a);
        until(|| {
            let secrets = [(&a, &b), (&b, &a)].map(|(site, other)| {
                let mut secret = [0; 16];
                let connection = site.net.peers.get(other.id)?.connection()?;
                connection.quic.export_keying_material(&mut secret, b"test", b"").ok().map(|()| secret)
            });
            secrets[0].is_some() && secrets[0] == secrets[1]
        });
        a.get_through(&b, ordered(1));
        b.get_through(&a, ordered(1));
        for site in [&a, &b] {
            assert!(site.count(&HandlerCall::Connected) <= 2 && site.count(&HandlerCall::Disconnected) == 0);
        }
    }
}

#[test]
fn a_killed_site_that_returns_elsewhere_replaces_its_connection() {
    // The survivor has numbered its connections higher than a fresh process does.
    let (a, b) = pair();
    a.net.disconnect(b.id);
    b.expect(HandlerCall::Disconnected);
    a.get_through(&b, ordered(1));
    let identity = b.identity.clone();
    drop(b);
    let b = TestSite::start(LOOPBACK, identity, GRID);
    b.dial(&a);
    until(|| a.count(&HandlerCall::Connected) == 3);
    b.get_through(&a, ordered(2));
    assert_eq!((a.count(&HandlerCall::Disconnected), b.count(&HandlerCall::Connected)), (1, 1));
}

#[test]
fn a_killed_site_that_returns_in_place_resets_its_connection() {
    // On an address of its own, no other test can take its port while it is down.
    let (a, b) = (TestSite::new(), TestSite::start("127.0.0.2:0", Arc::new(SiteIdentity::generate()), GRID));
    a.dial(&b);
    a.get_through(&b, ordered(1));
    let old = a.net.peers.entry(b.id).connection().unwrap();
    let (identity, address) = (b.identity.clone(), b.address.clone());
    drop(b);
    let b = TestSite::start(&address, identity, GRID);
    a.net.send(b.id, ordered(2));
    b.expect(HandlerCall::Connected);
    assert_eq!(old.quic.close_reason(), Some(quinn::ConnectionError::Reset));
}

#[test]
fn after_a_partition_traffic_flows_before_the_old_connection_times_out() {
    let (a, b, path) = pair_on_faulty_path(Duration::ZERO, 0);
    path.cut(true);
    let connection = a.net.peers.entry(b.id).connection().unwrap();
    a.net.send(b.id, Message::Greeting(Greeting::Records(vec![record(); 10_000])));
    until(|| connection.is_stalled() && a.net.endpoint.stats().outgoing_handshakes >= 4);
    path.cut(false);
    a.get_through(&b, datagram(1));
    assert_eq!(a.count(&HandlerCall::Disconnected), 0);
}

#[test]
fn a_slow_and_lossy_path_keeps_its_connection() {
    let (a, b, _path) = pair_on_faulty_path(Duration::from_millis(50), 2);
    let upload = a.runtime.spawn(a.upload(b.id, 2_000_000));
    for number in 0..1_000 {
        a.net.send(b.id, ordered(number));
    }
    assert_eq!(a.runtime.block_on(upload).unwrap(), 2_000_000);
    b.expect(HandlerCall::Message(ordered(999)));
    assert!(numbers_heard(&b).into_iter().eq(0..1_000));
    assert_eq!(a.count(&HandlerCall::Connected), 1);
}

#[test]
fn a_queue_that_overflows_ends_the_connection() {
    let (a, b, path) = pair_on_faulty_path(Duration::ZERO, 0);
    path.cut(true);
    let large =
        RosterRecord::unverified(record().by, record().change().clone(), common::Signature(vec![0; 7 << 20]));
    for _ in 0..10 {
        a.net.send(b.id, Message::Greeting(Greeting::Records(vec![large.clone()])));
    }
    assert!(a.net.peers.entry(b.id).connection().is_none_or(|connection| connection.is_aborted()));
    a.expect(HandlerCall::Disconnected);
}

#[test]
fn closing_delivers_what_was_queued() {
    let (a, b) = pair();
    a.net.send(b.id, ordered(1));
    a.runtime.block_on(a.net.close());
    b.expect(HandlerCall::Disconnected);
    assert_eq!(numbers_heard(&b), [1]);
}

#[test]
fn a_peer_says_whether_it_can_dial_back() {
    let (a, b) = pair();
    let ask = async |address: &str| Some(a.net.dial_back(b.id, vec![address.to_owned()]).await?.outcome);
    assert_eq!(a.runtime.block_on(ask(&a.address)), Some(Ok(())));
    let wrong = DialError(vec![(b.address.clone(), AddressFailure::WrongKey)]);
    assert_eq!(a.runtime.block_on(ask(&b.address)), Some(Err(wrong)));
    let silent = std::net::UdpSocket::bind(LOOPBACK).unwrap();
    let silent = silent.local_addr().unwrap().to_string();
    let flood = futures_util::future::join_all((0..=dial_back::MAX_PROBES_PER_PEER).map(|_| ask(&silent)));
    assert!(a.runtime.block_on(flood).contains(&None), "one peer had more than its share");
    assert_eq!(a.events(), [HandlerCall::Connected]);
}

#[test]
fn a_site_on_all_addresses_is_reached_by_name_and_by_each_family() {
    let start = || TestSite::start("[::]:0", Arc::new(SiteIdentity::generate()), GRID);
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
        let socket = SiteSocket::bind("[::]:0", Arc::new(SiteIdentity::generate())).unwrap();
        let guesses = socket.guess_addresses();
        assert!(guesses.len() <= common::limits::ADDRESSES);
        assert_eq!(guesses.last(), Some(&format!("127.0.0.1:{}", socket.local_addr().port())));
    });
}
