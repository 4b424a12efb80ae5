//! A member that returns speaking another version of the protocol. The test plays it, with that member's key.

use std::fs;
use std::sync::Arc;

use common::Notary;
use quinn::crypto::rustls::QuicClientConfig;
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;
use rustls::{DigitallySignedStruct, Error, SignatureScheme};
use site_agent::net::Identity;

use crate::harness::{Grid, Site, until};

/// What precedes an Ed25519 key in its SubjectPublicKeyInfo.
const KEY_PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];

#[test]
fn a_member_of_another_version_is_named_in_the_notices_until_it_is_upgraded() {
    let mut grid = Grid::of(&[1, 1]);
    grid[1].stop();
    let theirs = common::wire::VERSION + 1;
    let address = grid[0].status().sites[0].addresses[0].parse().unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let endpoint = quinn::Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
        let connection = endpoint.connect_with(dial_as(&grid[1]), address, "gridlb").unwrap().await.unwrap();
        let (mut send, mut recv) = connection.open_bi().await.unwrap();
        send.write_all(&theirs.to_be_bytes()).await.unwrap();
        let mut ours = [0; 4];
        recv.read_exact(&mut ours).await.unwrap();
        assert_eq!(u32::from_be_bytes(ours), common::wire::VERSION);
    });
    let words = format!("the other speaks {theirs}: upgrade the older one");
    let noticed = |grid: &Grid| {
        grid[0].status().notices.iter().any(|notice| notice.contains("with b") && notice.contains(&words))
    };
    until("the site says so", || noticed(&grid));
    grid[1].start();
    until("the notice has gone", || !noticed(&grid));
}

#[allow(deprecated, reason = "the agent uses the ring provider too")]
fn dial_as(site: &Site) -> quinn::ClientConfig {
    let secret = fs::read(site.dir.join("key")).unwrap();
    let public = [&KEY_PREFIX[..], &Identity::from_pkcs8(&secret).unwrap().site().0].concat();
    let signer = rustls::crypto::ring::sign::any_eddsa_type(&secret.into()).unwrap();
    let key = Arc::new(CertifiedKey::new(vec![public.into()], signer));
    let mut tls = rustls::ClientConfig::builder()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Credulous))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key)));
    tls.alpn_protocols = vec!["gridlb".into()];
    quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()))
}

#[derive(Debug)]
struct Credulous;

impl ServerCertVerifier for Credulous {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
