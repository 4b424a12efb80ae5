//! The HTTP API's types and its client. The command line has no other way in.
//!
//! `docs/reference/routes.md` lists the routes, and an agent describes them at `/api/v1/openapi.json`. Given a task's id, a
//! route acts as if the job had that task alone. Any status but 200 carries a [`Problem`].

mod access;
mod activity;
mod bulk;
mod checkup;
mod client;
mod credits;
pub mod duration;
mod enum_display;
mod explain;
mod guests;
mod job_ref;
mod jobs;
mod problem;
mod queues;
mod reservations;
mod retry;
mod sites;
pub mod size;
mod stdin;
mod strict_json;
mod submit;
pub mod text;

pub use access::*;
pub use activity::*;
pub use bulk::*;
pub use checkup::*;
pub use client::{ByteStream, Client, ClientError};
pub use credits::*;
pub use explain::*;
pub use guests::*;
pub use job_ref::{BadJobRef, JobRef};
pub use jobs::*;
pub use problem::{Problem, ProblemKind};
pub use queues::*;
pub use reservations::*;
pub use retry::*;
pub use sites::*;
pub use stdin::*;
pub use strict_json::Object;
pub use submit::*;

/// The control socket's name within a site's state directory.
pub const SOCKET: &str = "agent.sock";
