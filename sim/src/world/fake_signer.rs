//! Stands in for real signatures, which would dominate the time that a run takes.

use std::hash::{DefaultHasher, Hash, Hasher};

use common::{Signature, Signer, SiteId};

/// Signs with a plain hash. Anyone could forge that, so a test must sign only as the site that it plays.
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
