//! What users do to jobs, and to the grid's membership.

mod admission;
mod jobs;
mod membership;

pub use self::admission::{SiteScope, SubmitError, UnmetRequirement};
pub use self::membership::{Invitation, JoinDenial, MembershipError, founding_rows, joining_rows};
