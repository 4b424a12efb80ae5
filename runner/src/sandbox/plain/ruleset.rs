//! Makes the plain sandbox's Landlock rules.

use std::error::Error;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::LazyLock;

use files::is_shortage;
use landlock::{
    ABI, Access, AccessFs, AccessNet, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus,
    Scope, make_bitflags,
};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use super::Grants;
use crate::sandbox::{DEVICES, LANDLOCK, writing};

/// Whether Landlock keeps a guest's signals within its domain. RHEL 9.7 reports the version that does, and refuses.
pub(super) static HAS_SCOPES: LazyLock<bool> = LazyLock::new(|| {
    *LANDLOCK >= ABI::V6
        && Ruleset::default().scope(Scope::from_all(ABI::V6)).and_then(Ruleset::create).is_ok()
});

pub(super) fn for_guest(grants: &Grants) -> io::Result<OwnedFd> {
    let ruleset = build(grants).map_err(io::Error::other)?;
    ruleset.ok_or_else(|| io::Error::other("Landlock is not enforced"))
}

fn build(grants: &Grants) -> Result<Option<OwnedFd>, Box<dyn Error + Send + Sync>> {
    let mut ruleset = Ruleset::default().handle_access(AccessFs::from_all(*LANDLOCK))?;
    if *LANDLOCK >= ABI::V4 {
        // No port is granted, since the supervisor binds and connects from outside the domain.
        ruleset = ruleset.handle_access(AccessNet::from_all(ABI::V4))?;
    }
    if *HAS_SCOPES {
        ruleset = ruleset.scope(Scope::from_all(ABI::V6))?;
    }
    // The supervisor takes each socket in the run directory for the guest's own, so no other may get there. Without
    // `MakeSock`, a guest can neither link nor move one. Nor can it move a folder in from a shared path, since Landlock
    // lets no folder gain a right by moving. `MakeBlock` serves as that right, being of no use without privileges.
    let writing = writing(*LANDLOCK) & !AccessFs::MakeSock;
    let mut rules = vec![(grants.run_dir.as_path(), writing | AccessFs::MakeBlock)];
    rules.extend(grants.readable.iter().map(|path| (path.as_path(), AccessFs::from_read(*LANDLOCK))));
    rules.extend(grants.writable.iter().map(|path| (path.as_path(), writing)));
    rules.extend(DEVICES.map(|path| (Path::new(path), make_bitflags!(AccessFs::{ReadFile | WriteFile}))));
    let mut ruleset = ruleset.create()?;
    for (path, rights) in rules {
        match open_resolved(path).map_err(io::Error::from) {
            // The crate drops the rights that do not apply to a plain file.
            Ok(fd) => ruleset = ruleset.add_rule(PathBeneath::new(fd, rights))?,
            // The guest would run without a path that it should have.
            Err(error) if is_shortage(&error) => return Err(error.into()),
            Err(_) => {}
        }
    }
    Ok(ruleset.into())
}

/// From here on, the calling thread can make socket files only below `dir`.
pub(super) fn confine_socket_files(dir: &Path) -> Result<(), Errno> {
    let rule = PathBeneath::new(open_resolved(dir)?, AccessFs::MakeSock);
    let ruleset = Ruleset::default().handle_access(AccessFs::MakeSock).and_then(Ruleset::create);
    match ruleset.and_then(|ruleset| ruleset.add_rule(rule)?.restrict_self()) {
        Ok(status) if status.ruleset == RulesetStatus::FullyEnforced => Ok(()),
        _ => Err(Errno::ACCESS),
    }
}

/// Opens a path that is resolved already. A link in it was put there since, perhaps by a guest.
pub(super) fn open_resolved(path: &Path) -> Result<OwnedFd, Errno> {
    openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}
