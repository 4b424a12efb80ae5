//! The full sandbox's second wall: Landlock and seccomp rules, which hold even if a way out of the namespaces is found.

use std::io;
use std::os::fd::OwnedFd;

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, make_bitflags,
    path_beneath_rules,
};
use libc::{EAFNOSUPPORT, EPERM, sock_filter};

use super::layout::RootLayout;
use crate::sandbox::seccomp::{ArgumentTest, BpfProgram};
use crate::sandbox::writing;

/// The kinds of socket that a network namespace confines. Others, such as `AF_VSOCK`, lead past it.
const SOCKET_FAMILIES: [i32; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];

/// Landlock's first version refuses every rename from one folder to another, so it is not used.
pub(super) fn has_landlock(abi: ABI) -> bool {
    abi >= ABI::V2
}

/// Makes the rules from which each task makes its domain. Call it inside the finished root.
pub(super) fn landlock_ruleset(abi: ABI, layout: &RootLayout) -> io::Result<Option<OwnedFd>> {
    if !has_landlock(abi) {
        return Ok(None);
    }
    let all = AccessFs::from_all(abi);
    let devices = make_bitflags!(AccessFs::{WriteFile | IoctlDev}) & all;
    // CUDA gives up unless it can name its threads in `/proc`.
    let own_settings = make_bitflags!(AccessFs::{WriteFile | Truncate}) & all;
    let make = || -> Result<_, RulesetError> {
        Ruleset::default()
            .handle_access(all)?
            .create()?
            .add_rules(path_beneath_rules(["/"], AccessFs::from_read(abi)))?
            .add_rules(path_beneath_rules(layout.writable(), writing(abi)))?
            .add_rules(path_beneath_rules(["/dev/shm", "/dev/mqueue"], writing(abi)))?
            .add_rules(path_beneath_rules(["/dev"], devices))?
            .add_rules(path_beneath_rules(["/proc"], own_settings))
    };
    Ok(make().map_err(io::Error::other)?.into())
}

pub(super) fn seccomp_filter(largest_allocation: u64) -> Vec<sock_filter> {
    let mut filter = BpfProgram::for_any_guest();
    filter.limit_allocations(largest_allocation);
    filter.refuse_unless(libc::SYS_socket, 0, &SOCKET_FAMILIES.map(i32::cast_unsigned), EAFNOSUPPORT);
    // The kernel lets any process of init's account change its limits.
    filter.refuse_if(libc::SYS_prlimit64, ArgumentTest::Is(0, 1), EPERM);
    filter.finish()
}
