//! Who gets in, and what the others are told.

use common::wire;

use super::*;

fn invitation(issuer: &Site) -> Token {
    let addresses = vec![issuer.address.clone()];
    Token { grid: GRID, issuer: issuer.id, addresses, secret: SECRET, expires: WallTime(0) }
}

fn join(token: &Token) -> Result<Vec<RosterRecord>, Error> {
    runtime().block_on(async {
        Socket::bind(LOOPBACK, Arc::new(Identity::generate()))?.join(token, "new".parse().unwrap()).await
    })
}

fn next_version() -> Version {
    Version { protocol: wire::VERSION + 1, release: "9.0.0".into() }
}

/// Past TLS, and before the door.
async fn handshake(from: &Site, to: &Site) -> quinn::Connection {
    dial::reach(&from.net.endpoint, &from.identity, to.id, || vec![to.address.clone()]).await.unwrap()
}

#[test]
fn an_applicant_gets_the_largest_roster_though_one_address_is_dead() {
    let (issuer, silent) = (Site::new(), std::net::UdpSocket::bind(LOOPBACK).unwrap());
    let mut token = invitation(&issuer);
    token.addresses.insert(0, silent.local_addr().unwrap().to_string());
    assert_eq!(join(&token).unwrap().len(), common::limits::SITES);
    assert_eq!(issuer.events(), [Event::Applied]);
}

#[test]
fn an_applicant_learns_why_it_was_refused() {
    let issuer = Site::new();
    for refusal in [
        Refusal::NotInvited,
        Refusal::Removed(vec![record()]),
        Refusal::OtherGrid,
        Refusal::UnknownInvitation,
        Refusal::Expired,
        Refusal::Spent,
        Refusal::NameTaken("new".parse().unwrap()),
        Refusal::IssuerNotAdmin,
        Refusal::GridFull,
        Refusal::Busy,
    ] {
        *lock(&issuer.host.refusal) = Some(refusal.clone());
        assert!(matches!(join(&invitation(&issuer)), Err(Error::Rejected(why)) if why == refusal.into()));
    }
}

#[test]
fn the_secret_is_not_sent_to_the_wrong_key() {
    let other = Site::new();
    let token = Token { issuer: Identity::generate().site(), ..invitation(&other) };
    assert!(matches!(join(&token), Err(Error::Unreached(misses)) if misses.has(Miss::WrongKey)));
    assert_eq!(other.events(), []);
}

#[test]
fn silence_is_reported_with_the_address() {
    let silent = std::net::UdpSocket::bind(LOOPBACK).unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let token = Token { addresses: vec![address.clone()], ..invitation(&Site::new()) };
    assert!(join(&token).unwrap_err().to_string().starts_with(&format!("no answer from {address}")));
}

#[test]
fn either_end_can_refuse_the_other() {
    for dialer_refuses in [false, true] {
        let (a, b) = (Site::new(), Site::new());
        let (strict, stranger) = if dialer_refuses { (&a, &b) } else { (&b, &a) };
        *lock(&strict.host.refusal) = Some(Refusal::NotInvited);
        a.dial(&b);
        stranger.expect(Event::Refused(Refusal::NotInvited.into()));
        assert_eq!(stranger.count(&Event::Connected), 0);
        assert_eq!(strict.events(), []);
    }
}

#[test]
fn a_site_of_another_grid_is_refused() {
    let (a, b) = (Site::new(), Site::start(LOOPBACK, Arc::new(Identity::generate()), SiteId([8; 32])));
    a.dial(&b);
    a.expect(Event::Refused(Refusal::OtherGrid.into()));
    assert_eq!(b.events(), []);
}

#[test]
fn a_stranger_with_a_long_knock_is_dropped_unheard() {
    let (stranger, site) = (Site::new(), Site::new());
    stranger.runtime.block_on(async {
        let connection = handshake(&stranger, &site).await;
        connection.send_datagram(wire::encode(&datagram(1)).into()).unwrap();
        let (mut send, _recv) = connection.open_bi().await.unwrap();
        Version::ours().write(&mut send).await.unwrap();
        send.write_all(&(1u32 << 20).to_be_bytes()).await.unwrap();
        tokio::time::timeout(door::PATIENCE / 2, connection.closed()).await.unwrap();
    });
    assert_eq!(site.events(), []);
}

#[test]
fn the_hello_keeps_its_form_and_a_release_cannot_drive_the_terminal() {
    let mut written = Vec::new();
    runtime().block_on(Version { protocol: 7, release: "1.0\x1b".into() }.write(&mut written)).unwrap();
    assert_eq!(written, b"\0\0\0\x07\x041.0\x1b");
    let read = runtime().block_on(Version::read(&mut &written[..])).unwrap();
    assert_eq!(read, Version { protocol: 7, release: "1.0".into() });
}

#[test]
fn a_stranger_who_knows_the_grid_may_inquire_and_the_host_never_hears_of_it() {
    let (stranger, site) = (Site::new(), Site::new());
    *lock(&site.host.refusal) = Some(Refusal::NotInvited);
    stranger.runtime.block_on(async {
        let (scout, addresses) = (stranger.net.scout().unwrap(), [site.address.clone()]);
        assert_eq!(scout.inquire(GRID, site.id, &addresses).await.unwrap().release, RELEASE);
        let refused = scout.inquire(SiteId([8; 32]), site.id, &addresses).await;
        assert!(matches!(refused, Err(Error::Rejected(why)) if why == Refusal::OtherGrid.into()));
    });
    assert_eq!(site.events(), []);
}

#[test]
fn an_acceptor_reports_another_version_and_states_its_own() {
    let (newer, site) = (Site::new(), Site::new());
    newer.runtime.block_on(async {
        let (mut send, mut recv) = handshake(&newer, &site).await.open_bi().await.unwrap();
        next_version().write(&mut send).await.unwrap();
        assert_eq!(Version::read(&mut recv).await.unwrap(), Version::ours());
    });
    site.expect(Event::Refused(Rejection::Version(next_version())));
}

#[test]
fn a_dialer_reports_another_version() {
    let (site, newer) = (Site::new(), Identity::generate());
    let _held = site.runtime.block_on(async {
        let endpoint = quinn::Endpoint::server(tls::server(&newer), LOOPBACK.parse().unwrap()).unwrap();
        site.learn(newer.site(), &endpoint.local_addr().unwrap().to_string());
        site.net.send(newer.site(), datagram(0));
        let connection = endpoint.accept().await.unwrap().await.unwrap();
        let (mut send, recv) = connection.accept_bi().await.unwrap();
        next_version().write(&mut send).await.unwrap();
        (send, recv)
    });
    site.expect(Event::Refused(Rejection::Version(next_version())));
}

#[test]
fn an_oversize_or_malformed_frame_ends_the_connection() {
    for frame in [&u32::MAX.to_be_bytes()[..], &[0, 0, 0, 1, 200]] {
        let (a, b) = (Site::new(), Site::new());
        a.runtime.block_on(async {
            let door = door::Door { host: &*a.host, grid: GRID, process: 1 };
            let mut admitted = door.enter(handshake(&a, &b).await, b.id, 1).await.unwrap().unwrap();
            admitted.send.write_all(frame).await.unwrap();
            tokio::time::timeout(door::PATIENCE, admitted.connection.closed()).await.unwrap();
        });
        b.expect(Event::Disconnected);
        assert_eq!(b.events(), [Event::Connected, Event::Disconnected]);
    }
}

#[test]
fn a_taken_port_is_named() {
    let site = Site::new();
    let _inside = site.runtime.enter();
    assert!(matches!(Socket::bind(&site.address, site.identity.clone()), Err(Error::PortTaken(_))));
    assert!(matches!(Socket::bind("no port", site.identity.clone()), Err(Error::Listen { .. })));
}

#[test]
fn a_stored_key_is_the_same_site() {
    let identity = Identity::generate();
    let signature = Identity::from_pkcs8(identity.pkcs8()).unwrap().sign(b"this");
    assert!(identity.verify(identity.site(), b"this", &signature));
    assert!(!identity.verify(identity.site(), b"that", &signature));
    assert!(Identity::from_pkcs8(&identity.pkcs8()[1..]).is_err());
}
