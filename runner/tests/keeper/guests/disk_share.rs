//! Guests' share of the disk. Each test has small disks of its own, and a root keeper's jobs are on a second one.

use std::ffi::CString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use ::files::{InputSelection, InputSource, snapshot};
use common::cause::{EvictionCause, StartDelay};
use common::{Channel, Exit, Output, RunId, SiteId};
use gridlb_runner::{Account, Confinement, DiskShare, KeeperEvent, Launch};
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{getegid, geteuid};

use super::{confined, guest, python};
use crate::test_site::{TestSite, is_root, script, until, with};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_guest_that_writes_past_the_share_is_evicted_and_only_its_output_is_kept,
    inodes_have_a_share_too,
    files_count_wherever_a_guest_hides_them,
    deleted_files_count_no_more_once_their_guest_has_ended,
    output_counts,
    one_allocation_cannot_pass_the_share_and_several_are_caught_at_the_end,
    when_the_owner_fills_the_disk_only_a_guest_that_grows_is_evicted,
    the_largest_of_the_growing_guests_goes_first,
    results_that_wait_to_be_fetched_count_but_not_the_sites_own,
    what_a_guest_writes_in_a_shared_path_does_not_count,
];
pub const BENCHMARKS: Tests = tests![how_far_a_fast_writer_overshoots_the_share];

const MIB: u64 = 1 << 20;
const EVICTED: Exit = Exit::Evicted(EvictionCause::DiskShare);
const HOST: SiteId = SiteId([9; 32]);

/// Gives this process a `/tmp` and a `/var/tmp` of this size, and a site there.
#[allow(unsafe_code)]
fn site_on_disks_of(mib: u64) -> TestSite {
    let (uid, gid, was_root) = (geteuid().as_raw(), getegid().as_raw(), is_root());
    let user = if was_root { 0 } else { libc::CLONE_NEWUSER };
    // SAFETY: the call reads no memory, and this process has one thread.
    let status = unsafe { libc::unshare(libc::CLONE_NEWNS | user) };
    assert_eq!(status, 0);
    if !was_root {
        fs::write("/proc/self/setgroups", "deny").unwrap();
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1")).unwrap();
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1")).unwrap();
    }
    mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE).unwrap();
    let options = CString::new(format!("size={mib}m,nr_inodes=2000")).unwrap();
    for dir in ["/tmp", "/var/tmp"] {
        mount("none", dir, "tmpfs", MountFlags::empty(), &*options).unwrap();
    }
    TestSite::new()
}

/// The disk of the jobs' directories.
fn job_disk() -> &'static Path {
    Path::new(if is_root() { "/var/tmp" } else { "/tmp" })
}

fn free_mib() -> u64 {
    let disk = statvfs(job_disk()).unwrap();
    disk.f_bavail * disk.f_frsize / MIB
}

fn fill_but(mib: u64) {
    let filler = File::create(job_disk().join("filler")).unwrap();
    fallocate(filler, FallocateFlags::empty(), 0, (free_mib() - mib) * MIB).unwrap();
}

fn with_share(launch: Launch, percent: u8, shared: Vec<PathBuf>) -> Launch {
    confined(
        launch,
        Confinement { shared, disk: DiskShare { percent, host: Some(HOST) }, ..Default::default() },
    )
}

/// Starts a guest that writes `mib`, and goes on with `then` once the returned file exists.
fn holding(site: &TestSite, mib: u64, then: &str) -> (RunId, PathBuf) {
    let gates = site.open_dir("gates");
    let gate = gates.join(mib.to_string());
    let text = format!(
        "head -c {mib}M /dev/zero > old; echo ready; until [ -e {} ]; do sleep 0.01; done; {then}",
        gate.display()
    );
    let run = site.start(&with_share(script(&text), 50, vec![gates]));
    site.first_line(run);
    (run, gate)
}

fn a_guest_that_writes_past_the_share_is_evicted_and_only_its_output_is_kept() {
    let mut site = site_on_disks_of(64);
    site.stdout(&guest(script("head -c 20M /dev/zero > $TMPDIR/fits"), &[]));
    until("the space is free again", || free_mib() > 50);
    let launch =
        guest(script("trap 'echo grace' TERM; echo begun; head -c 40M /dev/zero > big; sleep 99"), &[]);
    let outcome = site.run(&launch);
    assert_eq!(outcome.exit, EVICTED);
    assert_eq!(outcome.output, Output::Inline { stdout: "begun\n".into(), stderr: Vec::new() });
    assert!(free_mib() > 50);
    assert_eq!(site.stdout(&guest(script("echo next"), &[])), "next\n");
}

fn inodes_have_a_share_too() {
    let mut site = site_on_disks_of(64);
    let launch = guest(script("for i in $(seq 1200); do : > $i; done; sleep 99"), &[]);
    assert_eq!(site.run(&launch).exit, EVICTED);
    assert!(statvfs(job_disk()).unwrap().f_favail > 1900);
}

fn files_count_wherever_a_guest_hides_them() {
    let mut site = site_on_disks_of(64);
    let mapped = "f = open('f', 'w+b'); os.unlink('f'); f.truncate(40 << 20)
c = ctypes.CDLL(None); c.mmap.restype = ctypes.c_void_p
at = c.mmap(None, 40 << 20, 3, 1, f.fileno(), 0); f.close(); ctypes.memset(at, 1, 40 << 20); time.sleep(99)";
    for place in [
        "f = open(os.environ['HOME'] + '/f', 'wb')",
        "f = tempfile.TemporaryFile(dir='/tmp' if os.getppid() == 1 else None)",
        "os.mkdir('d', 0o300); f = open('d/f', 'wb')",
        "[(os.mkdir('d'), os.chdir('d')) for _ in range(150)]; f = open('f', 'wb')",
        mapped,
    ] {
        let write = "for _ in range(40): f.write(bytes(1 << 20))\ntime.sleep(99)";
        let launch = guest(python(&format!("import ctypes, os, tempfile, time\n{place}\n{write}")), &[]);
        let outcome = site.run(&launch);
        assert_eq!(outcome.exit, EVICTED, "{place}: {}", site.printed(launch.run, Channel::Stderr));
        until("the space is free again", || free_mib() > 50);
    }
}

fn deleted_files_count_no_more_once_their_guest_has_ended() {
    let mut site = site_on_disks_of(192);
    let text = "exec 3> f; rm f; head -c 42M /dev/zero >&3; echo ready; exec sleep 99";
    let holder = site.start(&guest(script(text), &[]));
    site.first_line(holder);
    // This eviction shows that the deleted file has been measured.
    assert_eq!(site.run(&guest(script("head -c 84M /dev/zero > big; sleep 99"), &[])).exit, EVICTED);

    // These inputs fit in the share, but not beside that file. Their source is not on the disk of the jobs.
    let (path, mib) = if is_root() { ("/tmp/data", 56) } else { ("/var/tmp/data", 36) };
    fs::write(path, vec![1; mib << 20]).unwrap();
    let sources = [InputSource { path: path.into(), name: "data".into() }];
    let selection = InputSelection { sources: &sources, leaves_out: &|_| false };
    let reader = guest(script("test -s data"), &[]);
    let (inputs, _) = snapshot(&site.dirs, reader.run.origin, None::<&Account>, None, selection).unwrap();
    let reader = site.start(&with(reader, |spec| spec.inputs = Some(inputs)));
    until("the inputs wait", || {
        matches!(site.event(), Some(KeeperEvent::Short(_, StartDelay::NoShareForInputs { .. })))
    });
    site.keeper().cancel(holder);
    assert_eq!(site.outcome(reader).exit, Exit::Code(0));
}

fn output_counts() {
    let mut site = site_on_disks_of(64);
    let launch = Launch { output_limit: 40 * MIB, ..guest(script("head -c 40M /dev/zero; sleep 99"), &[]) };
    assert_eq!(site.run(&launch).exit, EVICTED);
}

fn one_allocation_cannot_pass_the_share_and_several_are_caught_at_the_end() {
    let mut site = site_on_disks_of(64);
    let text = "fallocate -l 50M a || fallocate -n -l 50M a || fallocate -l 5G a || echo refused
        fallocate -l 20M a && fallocate -p -l 5G a && rm a";
    assert_eq!(site.stdout(&guest(script(text), &[])), "refused\n");
    assert_eq!(site.run(&guest(script("fallocate -l 20M a; fallocate -l 20M b"), &[])).exit, EVICTED);
}

fn when_the_owner_fills_the_disk_only_a_guest_that_grows_is_evicted() {
    let mut site = site_on_disks_of(64);
    let (still, still_gate) = holding(&site, 20, "echo more >> old");
    let (growing, growing_gate) = holding(&site, 1, "head -c 2M /dev/zero > new; sleep 99");
    // Files count as new for two seconds, by a clock of whole seconds.
    let written = std::time::Instant::now();
    until("the files are old", || written.elapsed().as_secs() >= 3);
    fill_but(10);
    fs::write(growing_gate, "").unwrap();
    assert_eq!(site.outcome(growing).exit, EVICTED);

    let late = site.start(&guest(script("true"), &[]));
    until("a new guest waits", || {
        matches!(site.event(), Some(KeeperEvent::Short(_, StartDelay::GuestsOverShare)))
    });
    fs::write(still_gate, "").unwrap();
    assert_eq!(site.outcome(still).exit, Exit::Code(0));
    site.keeper().forget(still);
    assert_eq!(site.outcome(late).exit, Exit::Code(0));
}

fn the_largest_of_the_growing_guests_goes_first() {
    let mut site = site_on_disks_of(64);
    let (small, gate) = holding(&site, 8, "true");
    let large = with_share(script("head -c 28M /dev/zero > big; sleep 99"), 50, Vec::new());
    assert_eq!(site.run(&large).exit, EVICTED);
    fs::write(gate, "").unwrap();
    assert_eq!(site.outcome(small).exit, Exit::Code(0));
}

fn results_that_wait_to_be_fetched_count_but_not_the_sites_own() {
    let mut site = site_on_disks_of(128);
    let write = || script("head -c 24M /dev/zero > result");
    let mut local = write();
    local.run.origin = HOST;
    site.stdout(&local);
    let first = with_share(write(), 40, Vec::new());
    site.stdout(&first);
    assert_eq!(site.run(&with_share(write(), 40, Vec::new())).exit, EVICTED);
    site.keeper().forget(first.run);
    until("its results are deleted", || free_mib() > 85);
    site.stdout(&with_share(write(), 40, Vec::new()));
}

fn what_a_guest_writes_in_a_shared_path_does_not_count() {
    let mut site = site_on_disks_of(64);
    let shared = job_disk().join("lab");
    fs::create_dir(&shared).unwrap();
    super::open_to_all(&shared);
    let text = format!("head -c 40M /dev/zero > {}/big; head -c 2M /dev/zero > own", shared.display());
    site.stdout(&guest(script(&text), &[&shared]));
}

fn how_far_a_fast_writer_overshoots_the_share() {
    let mut site = site_on_disks_of(1024);
    for _ in 0..5 {
        let before = free_mib();
        let run = site.start(&guest(script("exec dd if=/dev/zero of=big bs=1M"), &[]));
        let (began, mut least) = (std::time::Instant::now(), before);
        until("its space is free again", || {
            least = least.min(free_mib());
            least < before / 2 && free_mib() > least + 100
        });
        let rate = (before - least) as f64 / began.elapsed().as_secs_f64();
        println!("{} MiB past a share of {} MiB, at {rate:.0} MiB/s", before / 2 - least, before / 2);
        assert_eq!(site.outcome(run).exit, EVICTED);
    }
}
