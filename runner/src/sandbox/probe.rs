//! Finds out which sandbox this machine can give, by building one and starting a process in it.
//!
//! Nothing less would do. Ubuntu 24.04 lets anyone make a user namespace, and then refuses its `uid_map`.

use std::sync::OnceLock;
use std::{env, io};

use common::Sandbox;
use common::cause::{CauseText, NoSandbox};
use landlock::ABI;

use super::{LANDLOCK, NO_NAMESPACES, full, plain, seccomp};

/// The variable by which an agent tells its keeper that the probe has found a full sandbox.
pub(crate) const FULL_VARIABLE: &str = "GRIDLB_KEEPER_HAS_FULL_SANDBOX";

static FOUND: OnceLock<Sandbox> = OnceLock::new();

/// Whether this process has found a full sandbox, or has been told of one. It does not probe.
pub(crate) fn is_known_to_be_full() -> bool {
    FOUND.get() == Some(&Sandbox::Full)
}

/// Takes the agent's word for a full sandbox, so that no guest gets less than the site has announced.
pub(crate) fn accept_agents_probe() {
    if env::var_os(FULL_VARIABLE).is_some() {
        let _ = FOUND.set(Sandbox::Full);
    }
}

/// Finds out which sandbox this machine can give to guests. The first call blocks for a few milliseconds.
pub fn probe_sandbox() -> Sandbox {
    try_probe().unwrap_or_else(|shortage| {
        let no_namespaces = CauseText::of(shortage);
        without_namespaces(no_namespaces.clone()).unwrap_or(Sandbox::Plain { no_namespaces })
    })
}

/// The error is a shortage, which says nothing about the machine. Any other answer is kept.
pub(crate) fn try_probe() -> io::Result<Sandbox> {
    if let Some(found) = FOUND.get() {
        return Ok(found.clone());
    }
    let found = if seccomp::ARCH.is_none() {
        Sandbox::None(NoSandbox::Architecture(env::consts::ARCH.into()))
    } else if env::var_os(NO_NAMESPACES).is_some() {
        without_namespaces(CauseText::of(format_args!("{NO_NAMESPACES} is set")))?
    } else {
        match full::try_out() {
            Ok(()) => Sandbox::Full,
            Err(error) if error.may_pass() => return Err(error.into()),
            Err(error) => without_namespaces(CauseText::of(error))?,
        }
    };
    Ok(FOUND.get_or_init(|| found).clone())
}

fn without_namespaces(no_namespaces: CauseText) -> io::Result<Sandbox> {
    if *LANDLOCK == ABI::Unsupported {
        return Ok(Sandbox::None(NoSandbox::NoLandlock { no_namespaces }));
    }
    match plain::try_out() {
        Ok(()) => Ok(Sandbox::Plain { no_namespaces }),
        Err(error) if files::is_shortage(&error) => Err(error),
        Err(error) => {
            Ok(Sandbox::None(NoSandbox::PlainFailed { no_namespaces, error: CauseText::of(error) }))
        }
    }
}
