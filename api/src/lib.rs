//! The HTTP API's types and its client. The command line has no other way in.
//!
//! | Route, under `/api/v1` | Takes | Gives |
//! | --- | --- | --- |
//! | `GET /status` | | [`Status`] |
//! | `POST /invitations` | [`NewInvitation`] | [`Invitation`] |
//! | `POST /sites/{name}/{action}` | a [`SiteAction`] in the path | [`Status`] |
//! | `POST /jobs` | [`NewJob`] | [`Submitted`] |
//! | `GET /jobs` | [`JobsQuery`] | [`JobPage`] |
//! | `GET /jobs/{id}` | [`JobQuery`] | [`Job`] |
//! | `GET /jobs/{id}/wait` | [`WaitQuery`] | [`JobSummary`] |
//! | `GET /jobs/{id}/logs` | [`LogQuery`] | bytes, streamed |
//! | `GET /jobs/{id}/outputs` | [`OutputsQuery`] | [`Outputs`] |
//! | `GET /jobs/{id}/overview` | | [`Overview`] |
//! | `GET /jobs/{id}/explain` | | [`Explanation`] |
//! | `PATCH /jobs/{id}` | [`Adjustment`] | [`Changed`] |
//! | `POST /changes` | [`Changes`] | a [`ChangeResult`] for each id |
//! | `POST /prune` | [`Prune`] | [`Pruned`] |
//! | `POST /jobs/{id}/cancel` | | [`Changed`] |
//! | `POST /jobs/{id}/retry` | | [`Changed`] |
//!
//! `{id}` is a [`JobRef`]. Given a task, a route acts as if the job had that task alone. Any status
//! but 200 carries a [`Problem`].

mod bulk;
mod client;
pub mod duration;
mod explain;
mod job_ref;
mod jobs;
mod problem;
mod sites;
pub mod size;

pub use bulk::*;
pub use client::{ByteStream, Client, ClientError};
pub use explain::*;
pub use job_ref::{BadJobRef, JobRef};
pub use jobs::*;
pub use problem::{Problem, ProblemKind};
pub use sites::*;

/// The control socket's name within a site's state directory.
pub const SOCKET: &str = "agent.sock";
