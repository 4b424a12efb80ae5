//! Which site is master. Start with `takeover.rs`, which lists the election's states.

mod heartbeats;
mod master_duties;
mod role;
mod takeover;

pub(crate) use self::role::ElectionRole;
