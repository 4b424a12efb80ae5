//! Tasks in cgroups. These need root, and cgroup v2 with its memory and pids controllers.
//!
//! Each test makes a cgroup of its own, and a stand-in for `systemd-run` that makes scopes in it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Instant;

use common::{Exit, Requirements};
use gridlb_runner::{CGROUPS_VARIABLE, Launch};
use rustix::process::{DumpableBehavior, Gid, Signal, Uid, kill_process, set_dumpable_behavior};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use crate::guests::{guest, python};
use crate::test_site::{TestSite, is_alive, names, pid, program, script, until, with};
use crate::{Tests, UNPRIVILEGED, tests};

pub const TESTS: Tests = tests![
    each_running_task_has_a_cgroup_to_itself_and_the_next_task_uses_it_again,
    the_kernel_ends_a_task_at_its_memory_limit_while_the_keeper_cannot,
    cached_files_fail_no_task_and_stay_cached,
    what_a_task_leaves_charged_to_its_cgroup_does_not_pass_to_the_next,
    a_guest_has_a_limit_on_processes_and_cannot_change_its_cgroup,
    nothing_keeps_a_dead_keepers_scopes_alive,
    guests_keep_their_limits_when_their_scope_has_lost_its_holder,
    jobs_stay_in_a_unit_that_has_limits,
    jobs_run_where_systemd_refuses_a_scope,
];
pub const BENCHMARKS: Tests = tests![what_a_cgroup_costs_a_tiny_task];

/// When this is set, the test gives its cgroup to an ordinary user, and goes on as that user.
pub const AS_USER: &str = "GRIDLB_TEST_AS_USER";
const MOUNT: &str = "/sys/fs/cgroup";
const MIB: u64 = 1 << 20;
const PRINT_CGROUP: &str = "cut -d: -f3 /proc/self/cgroup";

/// Moves this process into the cgroup `agent`, below a new one that stands for systemd's tree. Returns that.
#[allow(unsafe_code)]
fn delegate() -> PathBuf {
    let name = format!("gridlb-test-{}", std::process::id());
    let (tree, bin) = (Path::new(MOUNT).join(&name), Path::new("/tmp").join(&name));
    fs::create_dir_all(tree.join("agent")).unwrap();
    for dir in [Path::new(MOUNT), &tree] {
        fs::write(dir.join("cgroup.subtree_control"), "+memory +pids").unwrap();
    }
    fs::write(tree.join("agent/cgroup.procs"), "0").unwrap();
    let stand_in = format!(
        r#"#!/bin/sh -e
        while [ "$1" != -- ]; do case $1 in --unit=*) scope={}/${{1#*=}};; esac; shift; done
        mkdir $scope; echo 0 > $scope/cgroup.procs; shift; exec "$@""#,
        tree.display()
    );
    fs::create_dir(&bin).unwrap();
    fs::write(bin.join("systemd-run"), stand_in).unwrap();
    fs::set_permissions(bin.join("systemd-run"), Permissions::from_mode(0o755)).unwrap();
    // SAFETY: this process has one thread.
    unsafe {
        std::env::set_var("PATH", format!("{}:/usr/bin:/bin", bin.display()));
        std::env::set_var(CGROUPS_VARIABLE, "1");
    }
    if std::env::var_os(AS_USER).is_some() {
        for name in ["", "cgroup.procs", "cgroup.max.descendants", "agent/memory.max"] {
            chown(tree.join(name), Some(UNPRIVILEGED), Some(UNPRIVILEGED)).unwrap();
        }
        let (uid, gid) = (Uid::from_raw(UNPRIVILEGED), Gid::from_raw(UNPRIVILEGED));
        set_thread_res_gid(gid, gid, gid).and_then(|()| set_thread_res_uid(uid, uid, uid)).unwrap();
        set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    }
    tree
}

fn scope(tree: &Path, kind: &str) -> PathBuf {
    tree.join(names(tree).iter().find(|name| name.starts_with(&format!("gridlb-{kind}-"))).unwrap())
}

fn cgroup_at(printed: &str) -> PathBuf {
    Path::new(MOUNT).join(printed.trim().trim_start_matches('/'))
}

fn value(cgroup: &Path, name: &str) -> String {
    fs::read_to_string(cgroup.join(name)).unwrap().trim().into()
}

fn with_memory(launch: Launch, mib: u64) -> Launch {
    let mut requirements = Requirements::cores(1);
    requirements.resources.memory = mib * MIB;
    with(launch, |spec| spec.requirements = requirements.into())
}

/// A local task and a guest, each with the kind of scope that it belongs in.
fn both_kinds(launch: impl Fn() -> Launch) -> [(&'static str, Launch); 2] {
    [("tasks", launch()), ("guests", guest(launch(), &[]))]
}

fn each_running_task_has_a_cgroup_to_itself_and_the_next_task_uses_it_again() {
    let (tree, mut site) = (delegate(), TestSite::new());
    let sleepers = both_kinds(|| script(&format!("{PRINT_CGROUP}; exec sleep 999")));
    let [first, second] = [(); 2].map(|()| both_kinds(|| script(PRINT_CGROUP)));
    for (((kind, sleeper), (_, first)), (_, second)) in sleepers.into_iter().zip(first).zip(second) {
        let taken = cgroup_at(&site.first_line(site.start(&sleeper))[0]);
        assert_eq!(taken.parent().unwrap(), scope(&tree, kind));
        until("it holds only the task", || value(&taken, "cgroup.procs").lines().count() == 1);
        assert_eq!(value(&taken, "memory.oom.group"), "1");
        let other = site.stdout(&first);
        assert_ne!(cgroup_at(&other), taken);
        assert_eq!(site.stdout(&second), other);
    }
    assert_eq!(value(&tree.join("agent"), "cgroup.procs"), std::process::id().to_string());
}

fn the_kernel_ends_a_task_at_its_memory_limit_while_the_keeper_cannot() {
    let (_tree, mut site) = (delegate(), TestSite::new());
    let (keeper, gates) = (site.keeper_pid(), site.open_dir("gates"));
    let gate = gates.join("go");
    let text = format!(
        "{PRINT_CGROUP}; until [ -e {} ]; do sleep 0.1; done; dd if=/dev/zero of=/dev/null bs=300M count=1; true",
        gate.display()
    );
    let hog = || with_memory(script(&text), 16);
    for launch in [hog(), guest(hog(), &[&gates])] {
        let cgroup = cgroup_at(&site.first_line(site.start(&launch))[0]);
        assert_eq!(value(&cgroup, "memory.swap.max"), "0");
        kill_process(keeper, Signal::STOP).unwrap();
        fs::write(&gate, "").unwrap();
        until("the kernel has killed it", || value(&cgroup, "cgroup.procs").is_empty());
        kill_process(keeper, Signal::CONT).unwrap();
        assert_eq!(site.outcome(launch.run).exit, Exit::OutOfMemory);
        assert!(!cgroup.exists());
        fs::remove_file(&gate).unwrap();
    }
    site.stdout(&with_memory(script("true"), 16));
}

fn cached_files_fail_no_task_and_stay_cached() {
    let (_tree, mut site) = (delegate(), TestSite::new());
    let read = "cat /usr/lib/*/*.so.* 2> /dev/null | head -c 120M | wc -c";
    assert_eq!(site.stdout(&with_memory(script(read), 16)).trim(), (120 * MIB).to_string());
    // A page is charged to whoever read it first, so the task drops the file from the cache before it reads it.
    let again = format!(
        "{PRINT_CGROUP}; file=$(ls -S /usr/lib/*/*.so.* | head -1)
         while :; do dd if=$file iflag=nocache count=0 status=none; head -c 60M $file > /dev/null; sleep 1; done"
    );
    let cgroup = cgroup_at(&site.first_line(site.start(&with_memory(script(&again), 16)))[0]);
    until("its limit has made room for the cache", || {
        value(&cgroup, "memory.max").parse::<u64>().unwrap() > 160 * MIB
    });
}

fn what_a_task_leaves_charged_to_its_cgroup_does_not_pass_to_the_next() {
    let (_tree, mut site) = (delegate(), TestSite::new());
    let file = format!("/dev/shm/gridlb-test-{}", std::process::id());
    let first =
        site.stdout(&with_memory(script(&format!("head -c 30M /dev/zero > {file}; {PRINT_CGROUP}")), 64));
    assert_ne!(site.stdout(&with_memory(script(PRINT_CGROUP), 64)), first);
    assert!(!cgroup_at(&first).exists());
    fs::remove_file(file).unwrap();
}

fn a_guest_has_a_limit_on_processes_and_cannot_change_its_cgroup() {
    let (_tree, mut site) = (delegate(), TestSite::new());
    let text = format!(
        "own={MOUNT}$({PRINT_CGROUP}); echo max > $own/pids.max || echo 0 > $own/../holder/cgroup.procs || echo $own"
    );
    let own = site.stdout(&guest(script(&text), &[]));
    assert_eq!(value(own.trim().as_ref(), "pids.max"), "4096");
    // Without the keeper's key, `clone3` stays refused.
    let clone3 = "import ctypes; ctypes.CDLL(None, use_errno=True).syscall(435, 0, 0, 0, 0); print(ctypes.get_errno())";
    assert_eq!(site.stdout(&guest(python(clone3), &[])).trim(), libc::ENOSYS.to_string());
}

/// systemd removes a scope, with all cgroups in it, as soon as it holds no process.
fn nothing_keeps_a_dead_keepers_scopes_alive() {
    let (tree, mut site) = (delegate(), TestSite::new());
    let (keeper, scopes) = (site.keeper_pid(), ["tasks", "guests"].map(|kind| scope(&tree, kind)));
    for (_, launch) in both_kinds(|| script("echo begun; exec sleep 999")) {
        site.first_line(site.start(&launch));
    }
    site.signal_keeper(keeper, Signal::KILL);
    site.connect();
    for scope in scopes {
        until("the scope is empty", || value(&scope, "cgroup.events").contains("populated 0"));
    }
    assert!(site.stdout(&script(PRINT_CGROUP)).contains("/task-"));
}

fn guests_keep_their_limits_when_their_scope_has_lost_its_holder() {
    let (tree, mut site) = (delegate(), TestSite::new());
    let holder = value(&scope(&tree, "guests").join("holder"), "cgroup.procs");
    site.stdout(&script("(true &)"));
    assert!(is_alive(&holder));
    kill_process(pid(&holder), Signal::KILL).unwrap();
    until("guests run beside the site's own tasks", || {
        let cgroup = cgroup_at(&site.stdout(&guest(script(PRINT_CGROUP), &[])));
        cgroup.starts_with(scope(&tree, "tasks")) && value(&cgroup, "pids.max") == "4096"
    });
}

fn jobs_stay_in_a_unit_that_has_limits() {
    let tree = delegate();
    fs::write(tree.join("agent/memory.max"), "1G").unwrap();
    assert_eq!(cgroup_at(&TestSite::new().stdout(&script(PRINT_CGROUP))), tree.join("agent"));
}

fn jobs_run_where_systemd_refuses_a_scope() {
    let tree = delegate();
    fs::write(tree.join("cgroup.max.descendants"), "1").unwrap();
    assert_eq!(cgroup_at(&TestSite::new().stdout(&script(PRINT_CGROUP))), tree.join("agent"));
}

fn what_a_cgroup_costs_a_tiny_task() {
    const TASKS: u32 = 200;
    let tree = delegate();
    for (label, most_cgroups) in [("with", "max"), ("without", "1"), ("with", "max"), ("without", "1")] {
        fs::write(tree.join("cgroup.max.descendants"), most_cgroups).unwrap();
        let mut site = TestSite::new();
        for at in 0..2 {
            let began = Instant::now();
            for _ in 0..TASKS {
                site.stdout(&both_kinds(|| program("/bin/true"))[at].1);
            }
            println!("{} {label} cgroups: {:.2?} each", ["local", "guest"][at], began.elapsed() / TASKS);
        }
    }
}
