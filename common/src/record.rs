//! Signed statements about who belongs to the grid.

use serde::{Deserialize, Serialize};

use crate::{Kit, SiteId, SiteName, WallTime, wire};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RosterRecord {
    pub by: SiteId,
    pub fact: RosterChange,
    pub signature: Signature,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Signature(#[serde(with = "crate::bytes")] pub Vec<u8>);

impl Signature {
    /// Eight of its bytes, which nobody without the key can foresee.
    pub fn fingerprint(&self) -> u64 {
        self.0.first_chunk().copied().map_or(0, u64::from_le_bytes)
    }
}

/// Signatures cover the wire encoding, so a variant's place and fields can never change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RosterChange {
    /// By an admin, or by the founder of itself.
    Join { site: SiteId, name: SiteName, admin: bool, at: WallTime },
    /// By an admin. Of the joins and removals that `site` signed, only those in `keeps` stand.
    Remove { site: SiteId, keeps: Vec<Signature> },
    /// By an admin, or by the site itself. The highest version stands.
    Drain { site: SiteId, draining: bool, version: u64 },
    /// By the site itself. The highest version stands.
    Profile { profile: SiteProfile, version: u64 },
}

/// What a site says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteProfile {
    pub kit: Kit,
    /// Each as `HOST:PORT`.
    pub addresses: Vec<String>,
    /// False for a site that can only dial out. Such a site holds no role.
    pub dialable: bool,
}

/// Signs as one site, and checks any site's signature.
pub trait Signer: Send + Sync {
    fn site(&self) -> SiteId;
    fn sign(&self, bytes: &[u8]) -> Signature;
    fn verify(&self, by: SiteId, bytes: &[u8], signature: &Signature) -> bool;
}

impl RosterRecord {
    /// `grid` is the founder's id. Signing it keeps a record from counting in any other grid.
    pub fn sign(signer: &dyn Signer, grid: SiteId, fact: RosterChange) -> Self {
        Self { by: signer.site(), signature: signer.sign(&signed_bytes(grid, &fact)), fact }
    }

    pub fn is_genuine(&self, signer: &dyn Signer, grid: SiteId) -> bool {
        signer.verify(self.by, &signed_bytes(grid, &self.fact), &self.signature)
    }
}

fn signed_bytes(grid: SiteId, fact: &RosterChange) -> Vec<u8> {
    wire::encode(&("gridlb record", grid, fact))
}
