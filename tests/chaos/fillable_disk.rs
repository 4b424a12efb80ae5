//! Disks that can be filled. Each is a tmpfs in the test's own mount namespace, so it outlives any agent.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};

use crate::harness::is_root;

/// Set for a test that runs in a mount namespace of its own.
const INSIDE: &str = "GRIDLB_CHAOS_NAMESPACE";
/// A tmpfs takes memory only for what it holds.
const SIZE: u64 = 4 << 30;
/// A disk shrinks to this much free space before it is filled. That is cheap to fill, and large enough for any job.
const FILLED: u64 = 128 << 20;
const PAGE: u64 = 4096;

/// Runs the calling test again in a mount namespace of its own, and there calls `test` with `true`.
/// On a system that allows no such namespace, calls it here with `false`.
pub fn in_a_mount_namespace(test: impl FnOnce(bool)) {
    if std::env::var_os(INSIDE).is_some() {
        // This thread may mount, and the programs that it starts get no more rights than they would have outside.
        rustix::thread::clear_ambient_capability_set().unwrap();
        return test(true);
    }
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(if is_root() { &["-m"][..] } else { &["-cm", "--keep-caps"] });
        command
    };
    let probe = unshare().args(["mount", "-t", "tmpfs", "none"]).arg(std::env::temp_dir()).output();
    if !probe.is_ok_and(|probe| probe.status.success()) {
        println!("no disk fills: this system allows no mount namespace");
        return test(false);
    }
    let mut again = unshare();
    again.arg(std::env::current_exe().unwrap()).env(INSIDE, "1");
    again.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    let output = again.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    print!("{stdout}{stderr}");
    assert!(
        output.status.success() && stdout.contains("1 passed"),
        "it failed in its namespace, as shown above"
    );
}

pub struct Disk(PathBuf);

impl Disk {
    /// Covers a directory with a private one of the same owner.
    pub fn mount(dir: &Path) -> Self {
        let found = dir.metadata().unwrap();
        let options = format!("size={SIZE},mode=700,uid={},gid={}", found.uid(), found.gid());
        mount("none", dir, "tmpfs", MountFlags::empty(), &*CString::new(options).unwrap()).unwrap();
        Self(dir.into())
    }

    pub fn is_full(&self) -> bool {
        self.filler().exists()
    }

    /// Leaves `spare` bytes free, so that writes may fail halfway.
    pub fn fill(&self, spare: u64) {
        let disk = statvfs(&self.0).unwrap();
        self.resize((disk.f_blocks - disk.f_bfree) * disk.f_frsize + FILLED);
        let (filler, mut length) = (File::create(self.filler()).unwrap(), 0);
        // Others write meanwhile, so a step may not fit, and the next is then worked out anew.
        loop {
            let disk = statvfs(&self.0).unwrap();
            let excess = (disk.f_bavail * disk.f_frsize).saturating_sub(spare);
            if excess < PAGE {
                return;
            }
            let step = (excess / 2).next_multiple_of(PAGE);
            match fallocate(&filler, FallocateFlags::empty(), length, step) {
                Ok(()) => length += step,
                Err(error) => assert_eq!(error, rustix::io::Errno::NOSPC),
            }
        }
    }

    pub fn free(&self) {
        fs::remove_file(self.filler()).unwrap();
        self.resize(SIZE);
    }

    fn resize(&self, bytes: u64) {
        mount_remount(&self.0, MountFlags::empty(), format!("size={bytes}")).unwrap();
    }

    fn filler(&self) -> PathBuf {
        self.0.join("filler")
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}
