//! A site's Ed25519 key, which signs its records and its handshakes.

use std::sync::Arc;

use common::{Signature, Signer, SiteId};
use ring::rand::SystemRandom;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use ring::{hkdf, hmac};
use rustls::sign::SigningKey;

/// A site's key pair. The public key is the site's id.
pub struct SiteIdentity {
    site: SiteId,
    pair: Ed25519KeyPair,
    tls: Arc<dyn SigningKey>,
    pkcs8: Vec<u8>,
}

/// The stored key cannot be parsed.
#[derive(Debug, thiserror::Error)]
#[error("the site's key is damaged: it is not an Ed25519 key in PKCS #8 form")]
pub struct BadSiteKey;

impl SiteIdentity {
    pub fn generate() -> Self {
        let pkcs8 = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).expect("the system has randomness");
        Self::from_pkcs8(pkcs8.as_ref()).expect("a fresh key is well formed")
    }

    pub fn from_pkcs8(pkcs8: &[u8]) -> Result<Self, BadSiteKey> {
        let pair = Ed25519KeyPair::from_pkcs8(pkcs8).map_err(|_| BadSiteKey)?;
        let site = SiteId(pair.public_key().as_ref().try_into().map_err(|_| BadSiteKey)?);
        let tls = rustls::crypto::ring::sign::any_eddsa_type(&pkcs8.into()).map_err(|_| BadSiteKey)?;
        Ok(Self { site, pair, tls, pkcs8: pkcs8.to_vec() })
    }

    pub fn pkcs8(&self) -> &[u8] {
        &self.pkcs8
    }

    pub(super) fn tls_key(&self) -> Arc<dyn SigningKey> {
        self.tls.clone()
    }

    /// Derives a secret that is the same after a restart, and reveals nothing about the key.
    pub(super) fn derive(&self, purpose: &str) -> hmac::Key {
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, b"gridlb").extract(&self.pkcs8);
        secret.expand(&[purpose.as_bytes()], hmac::HMAC_SHA256).expect("one block is never too long").into()
    }
}

impl Signer for SiteIdentity {
    fn site(&self) -> SiteId {
        self.site
    }

    fn sign(&self, bytes: &[u8]) -> Signature {
        Signature(self.pair.sign(bytes).as_ref().to_vec())
    }

    fn verify(&self, by: SiteId, bytes: &[u8], signature: &Signature) -> bool {
        UnparsedPublicKey::new(&ED25519, by.0).verify(bytes, &signature.0).is_ok()
    }
}
