//! Confines guests, in one of two ways.
//!
//! A [`full`] sandbox gives a guest a machine of its own, built from namespaces. Where the system refuses those, a
//! [`plain`] one takes rights away on the host's own file system. [`probe_sandbox`] finds out which can be had.

mod allowed_paths;
mod denial;
pub(crate) mod full;
pub(crate) mod plain;
mod probe;
mod reusable;
mod seccomp;

use std::env;
use std::path::Path;
use std::sync::LazyLock;

use landlock::{ABI, Access, AccessFs, BitFlags, make_bitflags};
use rustix::process::geteuid;

use crate::{Account, Confinement, Launch, sys};
pub(crate) use allowed_paths::{AllowedPaths, SYSTEM_PATHS};
pub(crate) use denial::{denial, network_limit};
pub use probe::probe_sandbox;
pub(crate) use probe::{FULL_VARIABLE, accept_agents_probe, is_known_to_be_full, try_probe};
pub(crate) use reusable::{BuiltSandbox, ReusableSandbox};

/// The variable that caps the Landlock ABI, so that the keeper behaves as on an older kernel.
const ABI_CAP: &str = "GRIDLB_LANDLOCK_ABI";
/// When this variable is set, the keeper behaves as on a system that allows no namespaces.
const NO_NAMESPACES: &str = "GRIDLB_NO_NAMESPACES";
/// What a keeper's sandboxes need of the agent's environment. They need `HOME` only to hide it.
pub(crate) const KEEPER_VARIABLES: [&str; 3] = [ABI_CAP, NO_NAMESPACES, "HOME"];

const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

static LANDLOCK: LazyLock<ABI> = LazyLock::new(|| {
    let cap = env::var(ABI_CAP).ok().and_then(|cap| cap.parse().ok());
    // Version 9 is the last that adds anything used here.
    ABI::from(sys::landlock_abi().min(cap.unwrap_or(i32::MAX)).min(9))
});

/// The account to change to, if any. A guest is never root.
pub(crate) fn account_for(account: Option<&Account>, confined: bool) -> Option<Account> {
    let other = account.filter(|account| account.is_other()).cloned();
    other.or_else(|| (confined && geteuid().is_root()).then(Account::guest))
}

/// All that decides how one guest's sandbox is built.
pub(crate) struct SandboxSpec<'a> {
    pub launch: &'a Launch,
    pub confinement: &'a Confinement,
    pub allowed_paths: AllowedPaths,
    /// The directory that holds the guest's own directories.
    pub run_dir: &'a Path,
    pub home: &'a Path,
    /// The guest's `TMPDIR`, which may lead into the run directory through a link.
    pub tmpdir: &'a Path,
    /// A place in the run directory that is free for a directory of the sandbox's own. Nothing in it comes home.
    pub private_dir: &'a Path,
    /// The guest's account, unless that is the keeper's own.
    pub account: Option<&'a Account>,
    /// The most bytes that the guest may take in one `fallocate`.
    pub largest_allocation: u64,
}

/// Landlock's rights on a path that a guest may write. Sockets that the guest itself has made need no right, and no
/// other is its business.
fn writing(abi: ABI) -> BitFlags<AccessFs> {
    AccessFs::from_all(abi) & !make_bitflags!(AccessFs::{MakeChar | MakeBlock | IoctlDev | ResolveUnix})
}
