//! Mutual TLS with raw Ed25519 keys (RFC 7250). TLS proves who a peer is, and `handshake` then decides whether to
//! admit it.

use std::sync::Arc;

use common::{Signer, SiteId};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Connection, ConnectionError, TransportErrorCode};
use ring::signature::{ED25519, UnparsedPublicKey};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{AlertDescription, CertificateError, DigitallySignedStruct, DistinguishedName};
use rustls::{Error, PeerIncompatible, SignatureScheme};

use super::{SiteIdentity, quic_config};

/// The ALPN protocol name and the server name. It has no version, so that the admission handshake can report a
/// mismatch.
pub const NAME: &str = "gridlb";
/// What precedes an Ed25519 key in its SubjectPublicKeyInfo (RFC 8410).
const KEY_PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];
const SUPPORTED: &str = "ring supports TLS 1.3 and the ciphers of QUIC";

/// Configures a server that accepts any Ed25519 key.
pub fn server(identity: &SiteIdentity) -> quinn::ServerConfig {
    let mut tls = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect(SUPPORTED)
        .with_client_cert_verifier(Arc::new(AnyKeyVerifier))
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own_key(identity))));
    tls.alpn_protocols = vec![NAME.into()];
    tls.send_tls13_tickets = 0;
    quic_config::server(QuicServerConfig::try_from(tls).expect(SUPPORTED))
}

/// Configures a client that completes a handshake with `peer` and nobody else.
pub fn client(identity: &SiteIdentity, peer: SiteId) -> quinn::ClientConfig {
    let mut tls = rustls::ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect(SUPPORTED)
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinnedKeyVerifier(peer)))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(own_key(identity))));
    tls.alpn_protocols = vec![NAME.into()];
    tls.resumption = Resumption::disabled();
    quic_config::client(QuicClientConfig::try_from(tls).expect(SUPPORTED))
}

/// Returns the site whose key the other end has proved.
pub fn peer(connection: &Connection) -> Option<SiteId> {
    let keys = connection.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?;
    site(keys.first()?).ok()
}

/// Whether a handshake failed because another key than the pinned one answered.
pub fn is_wrong_key(error: &ConnectionError) -> bool {
    let denied = TransportErrorCode::crypto(AlertDescription::AccessDenied.into());
    matches!(error, ConnectionError::TransportError(error) if error.code == denied)
}

/// Returns the one crypto provider that all TLS in the agent uses.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but the alternative is slow to build")]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn own_key(identity: &SiteIdentity) -> Arc<CertifiedKey> {
    let public = [&KEY_PREFIX[..], &identity.site().0].concat();
    Arc::new(CertifiedKey::new(vec![public.into()], identity.tls_key()))
}

fn site(key: &[u8]) -> Result<SiteId, Error> {
    let bytes = key.strip_prefix(&KEY_PREFIX).and_then(|rest| rest.try_into().ok());
    bytes.map(SiteId).ok_or(CertificateError::BadEncoding.into())
}

fn verify(
    message: &[u8],
    key: &[u8],
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let key = UnparsedPublicKey::new(&ED25519, site(key)?.0);
    if signed.scheme == SignatureScheme::ED25519 && key.verify(message, signed.signature()).is_ok() {
        Ok(HandshakeSignatureValid::assertion())
    } else {
        Err(CertificateError::BadSignature.into())
    }
}

/// The methods that both of rustls's verifier traits ask for.
macro_rules! bare_ed25519_keys {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify(message, key, signed)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

#[derive(Debug)]
struct PinnedKeyVerifier(SiteId);

impl ServerCertVerifier for PinnedKeyVerifier {
    bare_ed25519_keys!();

    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if site(key)? == self.0 {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(CertificateError::ApplicationVerificationFailure.into())
        }
    }
}

#[derive(Debug)]
struct AnyKeyVerifier;

impl ClientCertVerifier for AnyKeyVerifier {
    bare_ed25519_keys!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        site(key).map(|_| ClientCertVerified::assertion())
    }
}
