//! Lets this crate read a user's files with that user's rights, without knowing about accounts.

use std::io;

/// A user whose rights over files the caller can take on.
pub trait FileRights: Sync {
    /// Runs `work` with the rights of `user`, or with the caller's own if there is no user.
    fn act_as<T: Send>(user: Option<&Self>, work: impl FnOnce() -> T + Send) -> io::Result<T>;
}
