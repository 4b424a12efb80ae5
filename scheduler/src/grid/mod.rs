//! Who is in the grid, and who can be reached.

mod authority;
mod members;
mod membership;
mod peers;
mod roster;

pub use self::membership::{Invitation, JoinDenial, MembershipError, founding_rows, joining_rows};
pub(crate) use self::peers::{PeerRow, Peers};
pub use self::roster::{Member, Roster};
