//! The rules for guests, seen from the refused side. All that they try is on things that the test made.

pub mod any_sandbox;
pub mod disk_share;
pub mod full_sandbox;
pub mod no_sandbox;
pub mod plain_network;
pub mod plain_sandbox;
pub mod programs;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use common::Sandbox;
use gridlb_runner::{Confinement, Launch, probe_sandbox};

use crate::test_site::{PYTHON, TestSite, script, with};

pub fn guest(launch: Launch, shared: &[&Path]) -> Launch {
    let shared = shared.iter().map(PathBuf::from).collect();
    confined(launch, Confinement { shared, ..Confinement::default() })
}

pub fn confined(launch: Launch, confinement: Confinement) -> Launch {
    Launch { confinement: Some(confinement.into()), ..launch }
}

pub fn python(code: &str) -> Launch {
    script(&format!("#!{PYTHON}\n{code}"))
}

pub fn is_full() -> bool {
    probe_sandbox() == Sandbox::Full
}

/// Has a guest evaluate each line of Python, and fails if any of them works.
#[track_caller]
pub fn assert_refused(site: &mut TestSite, shared: &[&Path], attempts: &str) {
    assert_eq!(site.stdout(&guest(trying(attempts), shared)), "");
}

/// A job that evaluates each line of Python, and prints those that are not refused.
pub fn trying(attempts: &str) -> Launch {
    let code = "import ctypes, errno, os, resource, socket, sys
from socket import AF_UNIX, SOCK_DGRAM
REFUSALS = 'EPERM EACCES EXDEV EROFS EBUSY ENOSYS EAFNOSUPPORT ENOENT ESRCH ECONNREFUSED ENETUNREACH'.split()
REFUSALS += ['EPROTONOSUPPORT', 'ENOPROTOOPT']
def syscall(*args):
    if ctypes.CDLL(None, use_errno=True).syscall(*args) < 0:
        raise OSError(ctypes.get_errno(), 'failed')
for attempt in sys.argv[1:]:
    # In its own PID namespace, the guest may by chance have the id that it is to aim at.
    if str(os.getpid()) in attempt:
        continue
    try:
        eval(attempt)
        print('allowed:', attempt)
    except OSError as error:
        if error.errno not in [errno.EOPNOTSUPP] + [getattr(errno, name) for name in REFUSALS]:
            print(error, attempt)";
    with(python(code), |spec| spec.args = attempts.lines().map(|line| line.trim().into()).collect())
}

pub fn open_to_all(path: &Path) {
    fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
}
