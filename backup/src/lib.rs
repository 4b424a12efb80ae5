//! Watching the master and taking over from it. No I/O.
//!
//! Every site but the master is a [`Standby`]. The one that the master names is the backup: it beats
//! fast and stands for master at once. The others beat slowly and stand in rank order, so an election
//! is a takeover that starts later. Before either, the candidate voices its doubt, and any site that
//! then gets an answer from the master vetoes it.
//!
//! `scheduler/src/election/takeover.rs` lists the states, and carries out what a standby decides.

mod standby;

pub use standby::{Standby, StandbyAction, TakeoverContext};
