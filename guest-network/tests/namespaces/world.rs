//! Builds a stand-in for the host, with files of its own, and joins it to one far machine.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};
use rustix::thread::{UnshareFlags, gettid, unshare_unsafe};

use crate::{Case, Route, play, servers};

pub const HOST: &str = "198.51.100.1";
pub const HOST_IPV6: &str = "2001:db8::1";
pub const FAR: &str = "198.51.100.2";
pub const FAR_IPV6: &str = "2001:db8::2";
/// The far machine also has this address, which the host gains when a test asks.
pub const MOVING: &str = "198.51.100.3";
/// The far machine also plays a container of the host's.
pub const CONTAINER: &str = "172.17.0.2";
/// A file system that only this world sees.
const SCRATCH: &str = "/dev/net";

pub fn can_be_built() -> bool {
    let has_ip = Command::new("ip").arg("-V").output().is_ok();
    let may_isolate = thread::spawn(|| {
        unshare(UnshareFlags::NEWNET | UnshareFlags::NEWNS).is_ok() && File::open("/dev/net/tun").is_ok()
    });
    has_ip && may_isolate.join().unwrap()
}

pub fn run(case: &Case) {
    unshare(UnshareFlags::NEWNET | UnshareFlags::NEWNS).unwrap();
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    mount("tmpfs", SCRATCH, "tmpfs", MountFlags::empty(), None).unwrap();
    mknodat(CWD, "/dev/net/tun", FileType::CharacterDevice, Mode::empty(), makedev(10, 200)).unwrap();
    let mode = if case.route == Route::Tun { 0o666 } else { 0o600 };
    fs::set_permissions("/dev/net/tun", Permissions::from_mode(mode)).unwrap();
    replace_file("/etc/resolv.conf", case.resolv_conf);
    replace_file("/etc/hosts", &format!("127.0.0.1 localhost\n{FAR} listed\n"));
    replace_file("/etc/nsswitch.conf", "hosts: files dns\n");
    connect_machines(case.host_has_ipv6);
    servers::start_on_host();

    if let Err(failure) = play("--guest", case) {
        panic!("{failure}");
    }
    if let Some(expected) = case.last_upload {
        assert_eq!(servers::next_upload(), expected);
    }
}

fn connect_machines(has_ipv6: bool) {
    let host = gettid().as_raw_nonzero();
    let (ready, is_ready) = mpsc::channel();
    thread::spawn(move || {
        unshare(UnshareFlags::NEWNET).unwrap();
        ip(&format!(
            "link add lan type veth peer name lan netns {host}
            link add inner type veth peer name docker0 netns {host}
            address add {FAR}/24 dev lan
            address add {MOVING}/24 dev lan
            address add {FAR_IPV6}/64 dev lan nodad
            address add {CONTAINER}/16 dev inner
            link set lan up
            link set inner up
            link set lo up"
        ));
        servers::start_far();
        ready.send(()).unwrap();
    });
    is_ready.recv().unwrap();
    ip(&format!(
        "link set lo up
        link set lan up
        link set docker0 up
        address add {HOST}/24 dev lan
        address add 172.17.0.1/16 dev docker0
        route add local 198.19.0.0/24 dev lo
        route add unreachable 198.18.0.0/24"
    ));
    if has_ipv6 {
        ip(&format!("address add {HOST_IPV6}/64 dev lan nodad"));
    }
}

/// Runs each line as a command of `ip`, in the calling thread's namespace.
pub fn ip(lines: &str) {
    let mut child = Command::new("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    writeln!(child.stdin.take().unwrap(), "{lines}").unwrap();
    assert!(child.wait().unwrap().success(), "{lines}");
}

pub fn replace_file(path: &str, text: &str) {
    let source = format!("{SCRATCH}/{}", fastrand::u64(..));
    fs::write(&source, text).unwrap();
    fs::set_permissions(&source, Permissions::from_mode(0o644)).unwrap();
    mount_bind(&source, path).unwrap();
}

#[allow(unsafe_code)]
pub fn unshare(flags: UnshareFlags) -> rustix::io::Result<()> {
    assert!(!flags.contains(UnshareFlags::FILES));
    // SAFETY: only unsharing the table of descriptors is unsafe.
    unsafe { unshare_unsafe(flags) }
}
