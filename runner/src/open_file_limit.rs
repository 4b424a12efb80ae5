//! The limit on open files: high for the agent and the keeper, and for jobs as the agent found it.
//!
//! A program that calls `select` breaks on a descriptor above 1023, which is why the usual limit is low.

use std::sync::LazyLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The variable that tells a keeper what the limit was before its agent raised it.
const VARIABLE: &str = "GRIDLB_JOB_OPEN_FILES";

static ORIGINAL: LazyLock<Rlimit> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile);
    let told = std::env::var(VARIABLE).ok().and_then(|text| text.parse().ok());
    Rlimit { current: told.or(limit.current), ..limit }
});

/// Raises this process's limit as far as it may go, and returns it.
pub fn raise_open_files() -> u64 {
    let _ = setrlimit(Resource::Nofile, Rlimit { current: ORIGINAL.maximum, ..*ORIGINAL });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

pub(crate) fn for_jobs() -> Rlimit {
    *ORIGINAL
}

pub(crate) fn for_keeper() -> Option<(&'static str, String)> {
    ORIGINAL.current.map(|limit| (VARIABLE, limit.to_string()))
}
