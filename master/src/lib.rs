//! The master's role: who follows it, which of them is the backup, and who has room for whom. No I/O.
//!
//! The master only advises. All that it knows is rebuilt from one round of reports.

mod followers;
mod lightest_site;

pub use followers::{FollowerStatus, Master, MasterAction};
pub use lightest_site::Introduction;
