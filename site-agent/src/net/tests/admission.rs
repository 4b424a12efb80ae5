//! Tests which sites are admitted, and what the refused ones are told.

use common::wire;

use super::*;

fn invitation(issuer: &TestSite) -> InvitationToken {
    let addresses = vec![issuer.address.clone()];
    InvitationToken { grid: GRID, issuer: issuer.id, addresses, secret: SECRET, expires: WallTime(0) }
}

fn join(token: &InvitationToken) -> Result<Vec<RosterRecord>, NetworkError> {
    runtime().block_on(async {
        SiteSocket::bind(LOOPBACK, Arc::new(SiteIdentity::generate()))?
            .join(token, "new".parse().unwrap())
            .await
    })
}

fn next_version() -> AgentVersion {
    AgentVersion { protocol: wire::VERSION + 1, release: "9.0.0".into() }
}

/// Connects with TLS, and stops before the admission handshake.
async fn tls_connection(from: &TestSite, to: &TestSite) -> quinn::Connection {
    dial::connect(&from.net.endpoint, &from.identity, to.id, || vec![to.address.clone()]).await.unwrap()
}

#[test]
fn an_applicant_gets_the_largest_roster_though_one_address_is_dead() {
    let (issuer, silent) = (TestSite::new(), std::net::UdpSocket::bind(LOOPBACK).unwrap());
    let mut token = invitation(&issuer);
    token.addresses.insert(0, silent.local_addr().unwrap().to_string());
    assert_eq!(join(&token).unwrap().len(), common::limits::SITES);
    assert_eq!(issuer.events(), [HandlerCall::Applied]);
}

#[test]
fn an_applicant_learns_why_it_was_refused() {
    let issuer = TestSite::new();
    for refusal in [
        PeerRefusal::NotInvited,
        PeerRefusal::Removed(vec![record()]),
        PeerRefusal::OtherGrid,
        PeerRefusal::UnknownInvitation,
        PeerRefusal::Expired,
        PeerRefusal::Spent,
        PeerRefusal::NameTaken("new".parse().unwrap()),
        PeerRefusal::IssuerNotAdmin,
        PeerRefusal::GridFull,
        PeerRefusal::Busy,
    ] {
        *lock(&issuer.handler.refusal) = Some(refusal.clone());
        assert!(
            matches!(join(&invitation(&issuer)), Err(NetworkError::Rejected(why)) if why == refusal.into())
        );
    }
}

#[test]
fn the_secret_is_not_sent_to_the_wrong_key() {
    let other = TestSite::new();
    let token = InvitationToken { issuer: SiteIdentity::generate().site(), ..invitation(&other) };
    assert!(
        matches!(join(&token), Err(NetworkError::Unreached(failures)) if failures.has(AddressFailure::WrongKey))
    );
    assert_eq!(other.events(), []);
}

#[test]
fn silence_is_reported_with_the_address() {
    let silent = std::net::UdpSocket::bind(LOOPBACK).unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let token = InvitationToken { addresses: vec![address.clone()], ..invitation(&TestSite::new()) };
    assert!(join(&token).unwrap_err().to_string().starts_with(&format!("no answer from {address}")));
}

#[test]
fn either_end_can_refuse_the_other() {
    for dialer_refuses in [false, true] {
        let (a, b) = (TestSite::new(), TestSite::new());
        let (strict, stranger) = if dialer_refuses { (&a, &b) } else { (&b, &a) };
        *lock(&strict.handler.refusal) = Some(PeerRefusal::NotInvited);
        a.dial(&b);
        stranger.expect(HandlerCall::Refused(PeerRefusal::NotInvited.into()));
        assert_eq!(stranger.count(&HandlerCall::Connected), 0);
        assert_eq!(strict.events(), []);
    }
}

#[test]
fn a_site_of_another_grid_is_refused() {
    let (a, b) =
        (TestSite::new(), TestSite::start(LOOPBACK, Arc::new(SiteIdentity::generate()), SiteId([8; 32])));
    a.dial(&b);
    a.expect(HandlerCall::Refused(PeerRefusal::OtherGrid.into()));
    assert_eq!(b.events(), []);
}

#[test]
fn a_stranger_with_an_oversize_request_is_dropped_unheard() {
    let (stranger, site) = (TestSite::new(), TestSite::new());
    stranger.runtime.block_on(async {
        let connection = tls_connection(&stranger, &site).await;
        connection.send_datagram(wire::encode(&datagram(1)).into()).unwrap();
        let (mut send, _recv) = connection.open_bi().await.unwrap();
        AgentVersion::ours().write(&mut send).await.unwrap();
        send.write_all(&(1u32 << 20).to_be_bytes()).await.unwrap();
        tokio::time::timeout(handshake::STEP_TIMEOUT / 2, connection.closed()).await.unwrap();
    });
    assert_eq!(site.events(), []);
}

#[test]
fn the_version_keeps_its_form_and_a_release_cannot_drive_the_terminal() {
    let mut written = Vec::new();
    runtime().block_on(AgentVersion { protocol: 7, release: "1.0\x1b".into() }.write(&mut written)).unwrap();
    assert_eq!(written, b"\0\0\0\x07\x041.0\x1b");
    let read = runtime().block_on(AgentVersion::read(&mut &written[..])).unwrap();
    assert_eq!(read, AgentVersion { protocol: 7, release: "1.0".into() });
}

#[test]
fn a_stranger_who_knows_the_grid_may_inquire_and_the_handler_never_hears_of_it() {
    let (stranger, site) = (TestSite::new(), TestSite::new());
    *lock(&site.handler.refusal) = Some(PeerRefusal::NotInvited);
    stranger.runtime.block_on(async {
        let (scout, addresses) = (stranger.net.scout().unwrap(), [site.address.clone()]);
        assert_eq!(scout.inquire(GRID, site.id, &addresses).await.unwrap().release, RELEASE);
        let refused = scout.inquire(SiteId([8; 32]), site.id, &addresses).await;
        assert!(matches!(refused, Err(NetworkError::Rejected(why)) if why == PeerRefusal::OtherGrid.into()));
    });
    assert_eq!(site.events(), []);
}

#[test]
fn an_acceptor_reports_another_version_and_states_its_own() {
    let (newer, site) = (TestSite::new(), TestSite::new());
    newer.runtime.block_on(async {
        let (mut send, mut recv) = tls_connection(&newer, &site).await.open_bi().await.unwrap();
        next_version().write(&mut send).await.unwrap();
        assert_eq!(AgentVersion::read(&mut recv).await.unwrap(), AgentVersion::ours());
    });
    site.expect(HandlerCall::Refused(HandshakeRejection::Version(next_version())));
}

#[test]
fn a_dialer_reports_another_version() {
    let (site, newer) = (TestSite::new(), SiteIdentity::generate());
    let _held = site.runtime.block_on(async {
        let endpoint = quinn::Endpoint::server(tls::server(&newer), LOOPBACK.parse().unwrap()).unwrap();
        site.learn(newer.site(), &endpoint.local_addr().unwrap().to_string());
        site.net.send(newer.site(), datagram(0));
        let connection = endpoint.accept().await.unwrap().await.unwrap();
        let (mut send, recv) = connection.accept_bi().await.unwrap();
        next_version().write(&mut send).await.unwrap();
        (send, recv)
    });
    site.expect(HandlerCall::Refused(HandshakeRejection::Version(next_version())));
}

#[test]
fn an_oversize_or_malformed_frame_ends_the_connection() {
    for frame in [&u32::MAX.to_be_bytes()[..], &[0, 0, 0, 1, 200]] {
        let (a, b) = (TestSite::new(), TestSite::new());
        a.runtime.block_on(async {
            let handshake = handshake::Handshake { handler: &*a.handler, grid: GRID, process_id: 1 };
            let mut admitted =
                handshake.initiate(tls_connection(&a, &b).await, b.id, 1).await.unwrap().unwrap();
            admitted.send.write_all(frame).await.unwrap();
            tokio::time::timeout(handshake::STEP_TIMEOUT, admitted.connection.closed()).await.unwrap();
        });
        b.expect(HandlerCall::Disconnected);
        assert_eq!(b.events(), [HandlerCall::Connected, HandlerCall::Disconnected]);
    }
}

#[test]
fn a_taken_port_is_named() {
    let site = TestSite::new();
    let _inside = site.runtime.enter();
    assert!(matches!(
        SiteSocket::bind(&site.address, site.identity.clone()),
        Err(NetworkError::PortTaken(_))
    ));
    assert!(matches!(SiteSocket::bind("no port", site.identity.clone()), Err(NetworkError::Listen { .. })));
}

#[test]
fn a_stored_key_is_the_same_site() {
    let identity = SiteIdentity::generate();
    let signature = SiteIdentity::from_pkcs8(identity.pkcs8()).unwrap().sign(b"this");
    assert!(identity.verify(identity.site(), b"this", &signature));
    assert!(!identity.verify(identity.site(), b"that", &signature));
    assert!(SiteIdentity::from_pkcs8(&identity.pkcs8()[1..]).is_err());
}
