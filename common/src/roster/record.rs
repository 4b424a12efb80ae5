//! One signed change to the roster.
//!
//! A record is kept for as long as the grid lives, and its author may be long gone, so it can never be signed again.
//! It therefore keeps the bytes that were signed, and its change is read from those.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{SiteProfile, format_1};
use crate::{SiteId, SiteName, WallTime, wire};

/// How much longer than this release would write it a change may be, as when another release has added a field.
const SPARE_BYTES: usize = 1 << 10;

/// A change to the roster, with the signature of the site that made it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RosterRecord {
    pub by: SiteId,
    statement: SignedChange,
    pub signature: Signature,
}

/// An Ed25519 signature. A record's signature also serves as its id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Signature(#[serde(with = "crate::bytes")] pub Vec<u8>);

/// What a record says. It is signed as JSON, so a field with a default can be added, but no name can change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RosterChange {
    /// An admin lets a site in. The founder signs its own join.
    Join { site: SiteId, name: SiteName, admin: bool, at: WallTime },
    /// An admin puts a site out. Of the joins and removals that `site` signed, only those in `keeps` stand.
    Remove { site: SiteId, keeps: Vec<Signature> },
    /// An admin, or the site itself, stops or resumes new work there. The highest version stands.
    Drain {
        site: SiteId,
        draining: bool,
        /// Whether the site must also evict its guests, for as long as this record stands.
        #[serde(default)]
        evicting: bool,
        version: u64,
    },
    /// A site describes itself. The highest version stands.
    Profile { profile: SiteProfile, version: u64 },
}

/// Signs as one site, and checks any site's signature.
pub trait Signer: Send + Sync {
    fn site(&self) -> SiteId;
    fn sign(&self, bytes: &[u8]) -> Signature;
    fn verify(&self, by: SiteId, bytes: &[u8], signature: &Signature) -> bool;
}

/// The bytes that were signed, and the change that they hold. Only the bytes are stored and sent.
#[derive(Clone, Debug)]
pub(super) struct SignedChange(Arc<(Vec<u8>, RosterChange)>);

impl RosterRecord {
    /// `grid` is the founder's id. It is signed too, so that a record counts in no other grid.
    pub fn sign(signer: &dyn Signer, grid: SiteId, change: RosterChange) -> Self {
        let statement = SignedChange::of(change);
        Self { by: signer.site(), signature: signer.sign(&statement.signed_bytes(grid)), statement }
    }

    /// A record with any signature at all, such as an impostor would send.
    pub fn unverified(by: SiteId, change: RosterChange, signature: Signature) -> Self {
        Self::from_parts(by, SignedChange::of(change), signature)
    }

    pub(super) fn from_parts(by: SiteId, statement: SignedChange, signature: Signature) -> Self {
        Self { by, statement, signature }
    }

    pub fn change(&self) -> &RosterChange {
        &self.statement.0.1
    }

    /// Whether its bytes are far longer than its change needs. Limits apply to the change, so they would not stop that.
    pub fn is_padded(&self) -> bool {
        let length = self.statement.bytes().len();
        length > SPARE_BYTES && length > SignedChange::of(self.change().clone()).bytes().len() + SPARE_BYTES
    }

    pub fn is_genuine(&self, signer: &dyn Signer, grid: SiteId) -> bool {
        signer.verify(self.by, &self.statement.signed_bytes(grid), &self.signature)
    }
}

impl PartialEq for RosterRecord {
    fn eq(&self, other: &Self) -> bool {
        self.signature == other.signature
            && self.by == other.by
            && self.statement.bytes() == other.statement.bytes()
    }
}

impl Eq for RosterRecord {}

impl Signature {
    /// Returns eight of the signature's bytes, which nobody without the key can predict.
    pub fn fingerprint(&self) -> u64 {
        self.0.first_chunk().copied().map_or(0, u64::from_le_bytes)
    }
}

impl SignedChange {
    pub(super) fn new(bytes: Vec<u8>, change: RosterChange) -> Self {
        Self(Arc::new((bytes, change)))
    }

    fn of(change: RosterChange) -> Self {
        Self::new(serde_json::to_vec(&change).expect("a change holds only what JSON can encode"), change)
    }

    fn bytes(&self) -> &[u8] {
        &self.0.0
    }

    /// Returns all the bytes that a signature covers, which include the grid's id.
    fn signed_bytes(&self, grid: SiteId) -> Vec<u8> {
        let mut signed = wire::encode(&("gridlb record", grid));
        signed.extend_from_slice(self.bytes());
        signed
    }
}

impl Serialize for SignedChange {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        crate::bytes::serialize(self.bytes(), serializer)
    }
}

impl<'de> Deserialize<'de> for SignedChange {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = crate::bytes::deserialize(deserializer)?;
        // A statement of format 1 begins with the number of its variant, from 0 to 3.
        let change = if bytes.starts_with(b"{") {
            serde_json::from_slice(&bytes).map_err(serde::de::Error::custom)?
        } else {
            format_1::read(&bytes).map_err(serde::de::Error::custom)?
        };
        Ok(Self::new(bytes, change))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Signs by copying, so that a test can see what was signed.
    struct CopyingSigner;

    impl Signer for CopyingSigner {
        fn site(&self) -> SiteId {
            SiteId([1; 32])
        }

        fn sign(&self, bytes: &[u8]) -> Signature {
            Signature(bytes.to_vec())
        }

        fn verify(&self, _: SiteId, bytes: &[u8], signature: &Signature) -> bool {
            signature.0 == bytes
        }
    }

    #[test]
    fn a_record_stays_genuine_when_this_release_would_encode_its_change_otherwise() {
        let (grid, site) = (SiteId([2; 32]), "03".repeat(32));
        let text =
            format!(r#"{{"Drain": {{"version": 7, "draining": true, "site": "{site}", "until": 9}}}}"#);
        let statement: SignedChange = wire::decode(&wire::encode(&text)).unwrap();
        let signature = CopyingSigner.sign(&statement.signed_bytes(grid));
        let record = RosterRecord::from_parts(CopyingSigner.site(), statement, signature);

        let stored: RosterRecord = serde_json::from_str(&serde_json::to_string(&record).unwrap()).unwrap();
        let sent: RosterRecord = wire::decode(&wire::encode(&stored)).unwrap();
        assert_eq!(
            *sent.change(),
            RosterChange::Drain { site: SiteId([3; 32]), draining: true, evicting: false, version: 7 }
        );
        assert!(sent.is_genuine(&CopyingSigner, grid));
        assert!(!sent.is_padded());
        assert!(!sent.is_genuine(&CopyingSigner, CopyingSigner.site()));
    }

    #[test]
    fn spaces_make_a_record_padded_and_a_long_list_does_not() {
        let (site, keeps) = (SiteId([3; 32]), vec![Signature(vec![4; 64]); 100]);
        let record = RosterRecord::sign(&CopyingSigner, site, RosterChange::Remove { site, keeps });
        assert!(!record.is_padded());
        let text = serde_json::to_string(record.change()).unwrap() + &" ".repeat(2_000);
        let statement = wire::decode(&wire::encode(&text)).unwrap();
        assert!(RosterRecord::from_parts(record.by, statement, record.signature).is_padded());
    }
}
