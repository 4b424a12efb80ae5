//! A limit on the streams that are open at the whole site, of which no user gets more than a share.

use std::sync::Mutex;

use api::ProblemKind;

use crate::http::server::connection_limit::{ConnectionLimit, ConnectionPermit};
use crate::lock;
use crate::ops::{Caller, RequestError};

/// Limits one kind of long response, such as downloads, for each user and for the whole site.
pub struct StreamLimit {
    /// What the streams are called in a refusal, in the plural.
    what: &'static str,
    most: usize,
    limit: Mutex<ConnectionLimit>,
}

/// Counts as one open stream until it is dropped.
pub struct StreamPermit {
    _count: ConnectionPermit,
}

impl StreamLimit {
    pub fn new(what: &'static str, most: usize) -> Self {
        // Only a root agent has several users.
        let share = if crate::users::is_root() { most / 4 } else { most };
        Self { what, most, limit: ConnectionLimit::new(share).into() }
    }

    pub fn take(&self, caller: Caller) -> Result<StreamPermit, RequestError> {
        let mut limit = lock(&self.limit);
        let (holder, count) = match limit.take(caller.uid).filter(|permit| permit.exceeded_share.is_none()) {
            Some(permit) if limit.total() <= self.most => return Ok(StreamPermit { _count: permit }),
            Some(_) => ("this site", self.most),
            None => ("your account", limit.share),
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
        let slots = StreamLimit { what: "streams", most: 3, limit: ConnectionLimit::new(2).into() };
        let take = |uid| slots.take(Caller { uid, is_owner: false }).map_err(|error| error.0.message);
        let held = [1, 1, 2].map(|uid| take(uid).unwrap());
        assert!(take(1).is_err_and(|why| why.contains("your account has 2")));
        assert!(take(2).is_err_and(|why| why.contains("this site has 3")));
        drop(held);
        assert!(take(1).is_ok());
    }
}
