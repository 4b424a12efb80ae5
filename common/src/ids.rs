//! Names and numbers for sites, jobs and runs.

use std::fmt;
use std::str::FromStr;

use data_encoding::HEXLOWER;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::limits;

/// A site's Ed25519 public key. Its name and addresses are only labels on this.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SiteId(pub [u8; 32]);

/// A fast map by site, for what is looked up on every message. It iterates in insertion order, so simulations are
/// repeatable.
pub type SiteMap<V> = indexmap::IndexMap<SiteId, V, rustc_hash::FxBuildHasher>;

impl Ord for SiteId {
    /// Compares the bytes in order. Ids key most maps, and two words compare much faster than a call to `memcmp`.
    #[inline]
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        let word = |id: &Self, half: usize| u128::from_be_bytes(id.0.as_chunks().0[half]);
        (word(self, 0), word(self, 1)).cmp(&(word(other, 0), word(other, 1)))
    }
}

impl PartialOrd for SiteId {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for SiteId {
    /// Shows the first eight bytes, which tell the members of any one grid apart.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&HEXLOWER.encode(&self.0[..8]))
    }
}

impl fmt::Debug for SiteId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&HEXLOWER.encode(&self.0[..2]))
    }
}

impl Serialize for SiteId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_str(&HEXLOWER.encode(&self.0))
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for SiteId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return <[u8; 32]>::deserialize(deserializer).map(Self);
        }
        let hex = String::deserialize(deserializer)?;
        let bytes = HEXLOWER.decode(hex.as_bytes()).map_err(de::Error::custom)?;
        bytes.try_into().map(Self).map_err(|_| de::Error::custom("a site id has 32 bytes"))
    }
}

/// A site's name. It is stored in lower case, and is safe in a path, a URL and a terminal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(try_from = "String")]
#[schema(pattern = "^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$", examples("lab"))]
pub struct SiteName(String);

/// The text is not a valid site name.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a site name: use 1 to {max} letters, digits, '-' and '_', starting with a letter or digit",
    max = limits::SITE_NAME_BYTES
)]
pub struct BadName(String);

impl SiteName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name that a site gets when another joined under the same one first.
    pub fn qualified(&self, site: SiteId) -> Self {
        let suffix = format!("_{site}");
        let keep = self.0.len().min(limits::SITE_NAME_BYTES - suffix.len());
        Self(format!("{}{suffix}", &self.0[..keep]))
    }
}

impl TryFrom<String> for SiteName {
    type Error = BadName;

    fn try_from(name: String) -> Result<Self, BadName> {
        let valid = name.len() <= limits::SITE_NAME_BYTES
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_');
        if valid { Ok(Self(name.to_ascii_lowercase())) } else { Err(BadName(name)) }
    }
}

impl FromStr for SiteName {
    type Err = BadName;

    fn from_str(name: &str) -> Result<Self, BadName> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for SiteName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// A job's number at the site where it was submitted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobNo(pub u64);

/// Numbers one placement of one attempt at one site. An origin never issues a ticket twice, so a late message about
/// an earlier placement cannot be mistaken for news of the current one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Ticket(pub u64);

/// Identifies a run anywhere in the grid, by the site that issued its ticket and that ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId {
    pub origin: SiteId,
    pub ticket: Ticket,
}

impl fmt::Display for RunId {
    /// The text is usable as a file name.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:x}", self.origin, self.ticket.0)
    }
}

/// Orders one site's messages, across its restarts, so that a late one does not undo a newer one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SequenceNumber {
    pub session: u64,
    pub count: u64,
}
