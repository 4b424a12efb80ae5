//! Signatures that cost next to nothing. They hold as long as a test signs only with its own site's seal.

use std::hash::{DefaultHasher, Hash, Hasher};

use common::{Signature, Signer, SiteId};

pub struct FakeSigner(pub SiteId);

impl Signer for FakeSigner {
    fn site(&self) -> SiteId {
        self.0
    }

    fn sign(&self, bytes: &[u8]) -> Signature {
        let mut hasher = DefaultHasher::new();
        (self.0, bytes).hash(&mut hasher);
        Signature(hasher.finish().to_le_bytes().into())
    }

    fn verify(&self, by: SiteId, bytes: &[u8], signature: &Signature) -> bool {
        Self(by).sign(bytes) == *signature
    }
}
