//! The plain sandbox, for systems that refuse namespaces: a Landlock domain and a seccomp filter.
//!
//! Landlock decides what a guest may open, signal and trace. The filter refuses what Landlock does not cover.

mod filter;

use std::error::Error;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use files::is_shortage;
use landlock::{
    ABI, Access, AccessFs, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope, make_bitflags,
};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use self::filter::ExtraRestrictions;
use super::{DEVICES, LANDLOCK, SandboxSpec, writing};
use crate::sys::SandboxHandles;

const SHM: &str = "/dev/shm";

/// A plain sandbox that is ready to enter. Each guest makes a Landlock domain of its own from its rules.
pub(crate) struct PlainSandbox {
    pub handles: SandboxHandles,
}

impl PlainSandbox {
    pub(super) fn new(spec: &SandboxSpec) -> io::Result<Self> {
        let ruleset = ruleset(spec).map_err(io::Error::other)?;
        let ruleset = ruleset.ok_or_else(|| io::Error::other("Landlock is not enforced"))?;
        let filter = filter::compile(ExtraRestrictions {
            unix_sockets: *LANDLOCK < ABI::V9,
            metadata: !spec.has_private_gid,
            truncate: *LANDLOCK < ABI::V3,
            system_v: true,
        });
        Ok(Self { handles: SandboxHandles { ruleset, filter } })
    }

    /// Whether its guest has left nothing behind.
    pub(super) fn is_as_new(&self) -> bool {
        true
    }
}

fn ruleset(spec: &SandboxSpec) -> Result<Option<OwnedFd>, Box<dyn Error + Send + Sync>> {
    let writing = writing(*LANDLOCK);
    let mut ruleset = Ruleset::default().handle_access(AccessFs::from_all(*LANDLOCK))?;
    if *LANDLOCK >= ABI::V6 {
        ruleset = ruleset.scope(Scope::from_all(*LANDLOCK))?;
    }
    let mut grants = vec![(spec.run_dir.to_owned(), writing)];
    grants.extend(spec.allowed_paths.readable().map(|path| (path, AccessFs::from_read(*LANDLOCK))));
    grants.extend(spec.allowed_paths.writable().map(|path| (path, writing)));
    grants.extend(DEVICES.map(|path| (path.into(), make_bitflags!(AccessFs::{ReadFile | WriteFile}))));
    if spec.account.is_some() && !spec.allowed_paths.hides_within(Path::new(SHM)) {
        // Semaphores need the common one. It cannot be listed, so a guest finds only names that it knows.
        grants.push((SHM.into(), writing & !(AccessFs::ReadDir | AccessFs::Execute)));
    }
    let mut ruleset = ruleset.create()?;
    for (path, rights) in grants {
        // These paths are resolved already: a link in one was put there since, perhaps by a guest.
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        match openat2(CWD, &path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).map_err(io::Error::from) {
            // The crate drops the rights that do not apply to a plain file.
            Ok(fd) => ruleset = ruleset.add_rule(PathBeneath::new(fd, rights))?,
            // The guest would run without a path that it should have.
            Err(error) if is_shortage(&error) => return Err(error.into()),
            Err(_) => {}
        }
    }
    Ok(ruleset.into())
}
