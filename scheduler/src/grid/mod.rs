//! Who is in the grid, and who can be reached.

mod member_lookup;
mod peer_links;
mod roster;
mod roster_validity;

pub(crate) use self::peer_links::{PeerLinks, PeerRow};
pub(crate) use self::roster::MAX_CREDENTIALS;
pub use self::roster::{Member, Roster};
