//! The signed records that say who belongs to the grid, and what each member says of itself.

mod format_1;
mod profile;
mod record;

pub use format_1::Format1Record;
pub use profile::{Reachability, SiteProfile};
pub use record::{RosterChange, RosterRecord, Signature, Signer};
