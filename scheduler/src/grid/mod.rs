//! Who is in the grid, who can be reached, and who leads.

mod authority;
mod election;
mod members;
mod membership;
mod peers;
mod roster;

pub(crate) use election::Role;
pub use membership::{Invitation, JoinDenial, MembershipError, founding_rows, joining_rows};
pub use peers::PeerRow;
pub(crate) use peers::Peers;
pub use roster::{Member, Roster};
