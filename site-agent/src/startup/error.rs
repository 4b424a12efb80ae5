//! The errors with which an agent exits.

use std::io;
use std::path::{Path, PathBuf};

use common::SiteName;
use runner::LayoutError;

use crate::http;
use crate::net::{self, BadInvitation};
use crate::settings::BadSettings;
use crate::store::{Db, StoreError};

/// Why an agent does not start, or gives up. Each message names the next step.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Settings(#[from] BadSettings),
    #[error(
        "cannot use {0}: {1}: check that it is a directory of yours with free space, or choose another with --dir"
    )]
    Directory(PathBuf, io::Error),
    #[error("{0}{next}", next = after_bad_layout(.0))]
    Layout(LayoutError),
    #[error("{0} is another user's, or anyone may write to it: choose a directory of your own with --dir")]
    NotPrivate(PathBuf),
    #[error("another agent is running in {0}: stop it, or give this one its own --dir")]
    InUse(PathBuf),
    #[error(
        "cannot read the site's key in {0}: {1}: restore it from a backup, or join afresh from a new --dir"
    )]
    Key(PathBuf, String),
    #[error("cannot use the store {0}: {1}. It is left as it is: {next}", next = next_step(.1))]
    Store(PathBuf, StoreError),
    #[error(
        "the site in this directory is named {0}, and a name cannot change: leave out --name, or use a new --dir"
    )]
    Renamed(SiteName),
    #[error(
        "the site in {0} belongs to another grid than the token: to join that one, move that \
         directory away, or use a new --dir"
    )]
    OtherGrid(PathBuf),
    #[error("the host's name does not make a site name: give one with --name")]
    Nameless,
    #[error(transparent)]
    Token(#[from] BadInvitation),
    #[error(transparent)]
    Tokens(#[from] http::TokenError),
    #[error("cannot join: {0}{next}", next = after_failed_join(.0))]
    Join(net::NetworkError),
    #[error(
        "cannot join: the inviting site's answer does not make this site a member: ask for a new invitation"
    )]
    BadWelcome,
    #[error(transparent)]
    Network(#[from] net::NetworkError),
    #[error("cannot start: {0}: check this account's limits on threads and open files")]
    System(io::Error),
}

impl Error {
    /// Wraps an error about the runner's files in the state directory `root`.
    pub(crate) fn layout(root: &Path, error: LayoutError) -> Self {
        match error {
            LayoutError::Io(cause) => Self::Directory(root.into(), cause),
            refusal => Self::Layout(refusal),
        }
    }

    /// Wraps an error about the store in the state directory `root`.
    pub(crate) fn store(root: &Path, error: StoreError) -> Self {
        Self::Store(Db::path(root), error)
    }
}

fn after_bad_layout(error: &LayoutError) -> &'static str {
    match error {
        LayoutError::Newer(..) => ": upgrade gridlb, or choose another --dir",
        LayoutError::Garbled(_) | LayoutError::Io(_) => "",
    }
}

fn after_failed_join(error: &net::NetworkError) -> &'static str {
    match error {
        net::NetworkError::Rejected(_) => "",
        _ => {
            ": check that the inviting site runs and that UDP gets through; `gridlb doctor --join TOKEN` says how"
        }
    }
}

fn next_step(error: &StoreError) -> &'static str {
    match error {
        StoreError::Newer(_) => "run the newer gridlb",
        error if error.is_out_of_space() => "free some space",
        _ => "restore the directory from a backup, or remove the site and join afresh from a new --dir",
    }
}
