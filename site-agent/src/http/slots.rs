//! A limit on what is open at the whole site, of which no user gets more than a share.

use std::sync::Mutex;

use api::ProblemKind;

use super::caller::Caller;
use super::reply::Failure;
use super::seats::{Peer, Seats};
use crate::lock;

pub struct Slots {
    /// What they are for, in the plural.
    what: &'static str,
    most: usize,
    seats: Mutex<Seats>,
}

/// Frees its slot when it is dropped.
pub struct Slot {
    _seat: Peer,
}

impl Slots {
    pub fn new(what: &'static str, most: usize) -> Self {
        // Only a root agent has several users.
        let share = if crate::trust::is_root() { most / 4 } else { most };
        Self { what, most, seats: Seats::new(share).into() }
    }

    pub fn take(&self, caller: Caller) -> Result<Slot, Failure> {
        let mut seats = lock(&self.seats);
        let (holder, count) = match seats.take(caller.uid).filter(|seat| seat.past.is_none()) {
            Some(seat) if seats.total() <= self.most => return Ok(Slot { _seat: seat }),
            Some(_) => ("this site", self.most),
            None => ("your account", seats.share),
        };
        let message = format!(
            "{holder} has {count} {} open, which is the most: try again when one has ended",
            self.what
        );
        Err(ProblemKind::Unavailable.because(message).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_gets_a_share_and_all_users_the_whole() {
        let slots = Slots { what: "streams", most: 3, seats: Seats::new(2).into() };
        let take = |uid| slots.take(Caller { uid, is_owner: false }).map_err(|failure| failure.0.message);
        let held = [1, 1, 2].map(|uid| take(uid).unwrap());
        assert!(take(1).is_err_and(|why| why.contains("your account has 2")));
        assert!(take(2).is_err_and(|why| why.contains("this site has 3")));
        drop(held);
        assert!(take(1).is_ok());
    }
}
