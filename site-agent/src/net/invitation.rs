//! The invitation token, encoded as one word that can be pasted into a shell.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use common::{SiteId, WallTime, limits, wire};
use data_encoding::BASE64URL_NOPAD;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

/// The digit is the format's version.
const PREFIX: &str = "gridlb1_";
/// Room for the most and longest addresses that a site may have.
const MAX_TEXT_BYTES: usize = 8 << 10;
const CHECKSUM_BYTES: usize = 4;

/// All that a new site needs in order to find the inviting site and join its grid.
#[derive(Clone, PartialEq, Eq)]
pub struct InvitationToken {
    pub grid: SiteId,
    pub issuer: SiteId,
    pub addresses: Vec<String>,
    pub secret: [u8; 16],
    pub expires: WallTime,
}

/// Why some text is not a usable invitation token.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadInvitation {
    #[error("the token is not an invitation, which starts with {PREFIX}: get one with `gridlb invite`")]
    NotAToken,
    #[error("this is too long for an invitation: copy only the word that starts with {PREFIX}")]
    TooLong,
    #[error("the invitation is cut short or mistyped: copy all of it again")]
    Damaged,
    #[error("the invitation holds something that this version cannot read: ask for a new one")]
    Unreadable,
}

/// The compact form that a token's text encodes.
#[derive(Serialize, Deserialize)]
struct EncodedToken {
    grid: SiteId,
    /// This is left out when the issuer is the grid's founder, whose id is the grid's.
    issuer: Option<SiteId>,
    secret: [u8; 16],
    expires: WallTime,
    addresses: Vec<EncodedAddress>,
}

#[derive(Serialize, Deserialize)]
enum EncodedAddress {
    Numeric(IpAddr, u16),
    Text(String),
}

impl fmt::Display for InvitationToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = wire::encode(&EncodedToken {
            grid: self.grid,
            issuer: (self.issuer != self.grid).then_some(self.issuer),
            secret: self.secret,
            expires: self.expires,
            addresses: self.addresses.iter().map(|address| EncodedAddress::pack(address)).collect(),
        });
        bytes.extend(checksum(&bytes));
        write!(f, "{PREFIX}{}", BASE64URL_NOPAD.encode(&bytes))
    }
}

impl fmt::Debug for InvitationToken {
    /// Keeps the secret out of logs.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Token from {} at {:?}", self.issuer, self.addresses)
    }
}

impl FromStr for InvitationToken {
    type Err = BadInvitation;

    fn from_str(text: &str) -> Result<Self, BadInvitation> {
        let text = text.trim().strip_prefix(PREFIX).ok_or(BadInvitation::NotAToken)?;
        if text.len() > MAX_TEXT_BYTES {
            return Err(BadInvitation::TooLong);
        }
        let bytes = BASE64URL_NOPAD.decode(text.as_bytes()).map_err(|_| BadInvitation::Damaged)?;
        let (body, sum) = bytes.split_last_chunk().ok_or(BadInvitation::Damaged)?;
        if *sum != checksum(body) {
            return Err(BadInvitation::Damaged);
        }
        let EncodedToken { grid, issuer, secret, expires, addresses } =
            wire::decode(body).map_err(|_| BadInvitation::Unreadable)?;
        let addresses: Vec<_> = addresses.into_iter().map(EncodedAddress::unpack).collect();
        // Addresses are shown in errors, so they must be safe in a terminal.
        let is_safe = |text: &String| text.len() <= limits::ADDRESS_BYTES && !text.contains(char::is_control);
        if addresses.len() > limits::ADDRESSES || !addresses.iter().all(is_safe) {
            return Err(BadInvitation::Unreadable);
        }
        Ok(Self { grid, issuer: issuer.unwrap_or(grid), addresses, secret, expires })
    }
}

impl EncodedAddress {
    fn pack(text: &str) -> Self {
        match text.parse::<SocketAddr>() {
            // The numeric form is used only if it reads back the same, which an address with an IPv6 scope would
            // not.
            Ok(address) if SocketAddr::new(address.ip(), address.port()).to_string() == text => {
                Self::Numeric(address.ip(), address.port())
            }
            _ => Self::Text(text.to_owned()),
        }
    }

    fn unpack(self) -> String {
        match self {
            Self::Numeric(ip, port) => SocketAddr::new(ip, port).to_string(),
            Self::Text(text) => text,
        }
    }
}

fn checksum(body: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let hash = digest(&SHA256, body);
    std::array::from_fn(|at| hash.as_ref()[at])
}
