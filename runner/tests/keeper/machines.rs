//! The kinds of machine that the tests imitate, and which tests run on each.

use std::path::Path;
use std::process::Command;

use crate::guests::{
    any_sandbox, disk_share, full_sandbox, no_sandbox, plain_network, plain_sandbox, programs,
};
use crate::test_site::PYTHON;
use crate::{
    Tests, cgroups, executable_inputs, files, helper_processes, old_linux, recovery, running, versions,
};

const NO_NAMESPACES: &str = "GRIDLB_NO_NAMESPACES";
const ABI: &str = "GRIDLB_LANDLOCK_ABI";
/// The last version of Landlock that changes what a sandbox does.
const LAST_ABI: i32 = 9;

const ORDINARY: [Tests; 6] = [
    running::TESTS,
    helper_processes::TESTS,
    executable_inputs::TESTS,
    recovery::TESTS,
    files::TESTS,
    versions::TESTS,
];

/// Some tests, and the machine to run them on.
pub struct Suite {
    /// What the tests' names begin with.
    pub machine: String,
    pub variables: Vec<(&'static str, String)>,
    pub tests: Vec<Tests>,
    /// Whether they run only on request, because they are slow or this machine may lack what they need.
    pub is_ignored: bool,
}

impl Suite {
    fn new(machine: &str, tests: &[Tests]) -> Self {
        Self { machine: machine.into(), variables: Vec::new(), tests: tests.into(), is_ignored: false }
    }

    fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    fn ignored_if(self, is_ignored: bool) -> Self {
        Self { is_ignored, ..self }
    }
}

/// `can_unshare` is whether the account that runs the tests may make namespaces.
pub fn suites(is_root: bool, can_unshare: bool) -> Vec<Suite> {
    let mut suites = vec![Suite::new("", &ORDINARY), Suite::new("", &[running::BENCHMARKS]).ignored_if(true)];
    if !is_root {
        suites.push(Suite::new("", &[helper_processes::SLOW]));
        suites.push(Suite::new("linux_3_10::", &ORDINARY).with(old_linux::VARIABLE, libc::SYS_finit_module));
    }
    if is_root {
        suites.extend(cgroup_suites());
    }
    let has_python = Path::new(PYTHON).exists();
    suites.extend(full_sandbox_suites(has_python && can_unshare));
    suites.extend(plain_sandbox_suites(has_python, is_root, can_unshare));
    suites.extend(disk_share_suites(has_python && can_unshare));
    suites.push(Suite::new("sandbox::none::", &[no_sandbox::TESTS]).with(NO_NAMESPACES, 1).with(ABI, 0));
    suites
}

fn full_sandbox_suites(is_possible: bool) -> Vec<Suite> {
    let tests = [any_sandbox::TESTS, full_sandbox::TESTS, programs::TESTS];
    let oldest = Suite::new("sandbox::full::linux_4_18::", &tests).with(old_linux::VARIABLE, libc::SYS_rseq);
    let mut suites = vec![
        Suite::new("sandbox::full::", &tests).ignored_if(!is_possible),
        Suite::new("sandbox::full::", &[programs::WITH_TOOLS]).ignored_if(true),
        oldest.ignored_if(true),
    ];
    for abi in 0..landlock_abi() {
        suites
            .push(Suite::new(&format!("sandbox::full::abi_{abi}::"), &tests).with(ABI, abi).ignored_if(true));
    }
    suites
}

fn plain_sandbox_suites(has_python: bool, is_root: bool, can_unshare: bool) -> Vec<Suite> {
    // Ubuntu 24.04 has this version, and no namespaces without an AppArmor profile.
    const USUAL_ABI: i32 = 4;
    let (newest, mut suites) = (landlock_abi(), Vec::new());
    let has_ip = Path::new("/usr/sbin/ip").exists();
    for abi in 1..=newest {
        let mut add = |tests: &[Tests], is_default: bool| {
            let suite = Suite::new(&format!("sandbox::plain::abi_{abi}::"), tests);
            suites.push(suite.with(NO_NAMESPACES, 1).with(ABI, abi).ignored_if(!has_python || !is_default));
        };
        let is_usual = abi == USUAL_ABI.min(newest);
        // A root agent has a plain sandbox in a container, which may be on any kernel.
        let is_default = if is_root { abi == newest } else { is_usual };
        add(&[any_sandbox::TESTS, plain_sandbox::TESTS], is_default || is_usual);
        add(&[programs::TESTS], is_default);
        if is_usual {
            add(&[plain_sandbox::ONCE], true);
            add(&[programs::WITH_TOOLS], false);
        }
        if is_root {
            add(&[plain_network::TESTS, plain_sandbox::IN_NAMESPACE], is_usual && can_unshare && has_ip);
        }
    }
    suites
}

/// The tests mount disks of their own, so even those of the plain sandbox need namespaces.
fn disk_share_suites(is_possible: bool) -> [Suite; 3] {
    [
        Suite::new("disk_share::full::", &[disk_share::TESTS]).ignored_if(!is_possible),
        Suite::new("disk_share::plain::", &[disk_share::TESTS])
            .with(NO_NAMESPACES, 1)
            .ignored_if(!is_possible || landlock_abi() == 0),
        Suite::new("disk_share::", &[disk_share::BENCHMARKS]).ignored_if(true),
    ]
}

/// These change the machine's cgroups, so they are meant for a virtual one.
fn cgroup_suites() -> [Suite; 5] {
    let suite = |name| Suite::new(&format!("cgroups::{name}::"), &[cgroups::TESTS]);
    [
        suite("full"),
        suite("full_for_a_user").with(cgroups::AS_USER, 1),
        suite("plain_for_a_user").with(cgroups::AS_USER, 1).with(NO_NAMESPACES, 1),
        suite("without_clone3").with(old_linux::VARIABLE, libc::SYS_rseq),
        Suite::new("", &[cgroups::BENCHMARKS]),
    ]
    .map(|suite| suite.ignored_if(true))
}

/// Asks `unshare`, so that a fault in gridlb's own probe cannot switch its tests off.
pub fn can_unshare(mut as_account: impl FnMut(&mut Command)) -> bool {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount-proc", "--pid", "--fork", "--net", "--ipc", "true"]);
    as_account(&mut command);
    command.output().is_ok_and(|output| output.status.success())
}

#[allow(unsafe_code)]
fn landlock_abi() -> i32 {
    // SAFETY: with this flag the call reads no memory.
    let abi = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, 1) };
    (abi as i32).clamp(0, LAST_ABI)
}
