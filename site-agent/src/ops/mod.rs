//! What users can ask of a site, apart from how the request arrives. Nothing here names an HTTP type.

pub mod activity;
pub mod arrays;
mod caller;
pub mod credits;
pub mod describe;
mod error;
pub mod explain;
pub mod guests;
pub mod job_control;
pub mod jobs;
pub mod logs;
mod parent_outcomes;
pub mod reservations;
pub mod results;
pub mod retry;
pub mod sites;
pub mod status;
pub mod stdin;
pub mod submit;

use std::time::Duration;

use api::ProblemKind;
pub use caller::Caller;
pub use error::{RequestError, invalid};

/// The longest time limit, estimate, deadline or token life that a request may give: ten years.
pub const LONGEST_SPAN: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

/// Bytes from the system's secure generator, for a secret.
pub fn random<const N: usize>() -> Result<[u8; N], RequestError> {
    let mut bytes = [0; N];
    let filled = ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut bytes);
    filled.map_err(|_| ProblemKind::Unavailable.because("the system gave no random bytes: try again"))?;
    Ok(bytes)
}
