//! Mounts a guest's root, inside init's own mount namespace, and then lets go of the host's.

use std::ffi::{CStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{chdir, pivot_root, umask};
use uuid::Uuid;

use super::error::{BuildError, Step};
use super::etc_files::EtcFile;
use super::layout::Layer;
use super::mount_flags::{access_time_flags, mounts_within};
use super::protocol::BuildPlan;
use crate::sandbox::DEVICES;
use crate::sys;

/// Where the new root is mounted at first. Every system has this directory, and gets it back by `pivot_root`.
const STAGING: &str = "/dev";
/// Where the host's root is while the guest's is built.
const HOST: &str = "/.host";
/// Where the generated files of `/etc` are kept. No host has this path, so no shared directory covers it.
const GENERATED: &str = "/.gridlb-etc";
const SAFE: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
/// The parts of `/proc` that belong to the whole machine.
const MACHINE_WIDE: [&str; 4] = ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
/// The most links that are followed from a file of `/etc`.
const MAX_LINK_HOPS: usize = 8;

pub(super) fn build(plan: &BuildPlan, has_landlock: bool) -> Result<(), BuildError> {
    let keepers_umask = umask(Mode::from_raw_mode(0o022));
    enter_empty_root().step("make the sandbox's root")?;
    mount_proc().step("mount /proc")?;
    mount_sys()?;
    mount_dev(&plan.gpu_devices).step("mount /dev")?;
    for (path, layer) in plan.layout.layers() {
        mount_layer(path, layer, has_landlock)?;
    }
    for file in &plan.etc_files {
        replace_in_etc(file).step(format_args!("replace /etc/{}", file.name))?;
    }
    for passage in &plan.layout.passages {
        // The layer that it led to may have vanished from the host.
        let _ = fs::set_permissions(passage, Permissions::from_mode(0o111));
    }
    mount::unmount(HOST, UnmountFlags::DETACH).step("leave the host's root")?;
    fs::remove_dir(HOST).step("leave the host's root")?;
    let empty = plan.layout.layers().filter(|(_, layer)| **layer == Layer::Empty).map(|(path, _)| path);
    for path in empty.chain([Path::new("/")]) {
        // This is done to the file system itself, so it holds for the generated files' mounts too.
        let sealed = mount::mount_remount(path, SAFE | MountFlags::RDONLY, "");
        sealed.step(format_args!("make {} read-only", path.display()))?;
    }
    umask(keepers_umask);
    Ok(())
}

/// Makes a mount read-only, with all the mounts in it.
pub(super) fn make_read_only(path: &Path) -> Result<(), BuildError> {
    let result = match sys::make_tree_read_only(path) {
        // The call is from Linux 5.12.
        Err(Errno::NOSYS) => remount_each_read_only(path),
        result => result.map_err(Into::into),
    };
    result.step(format_args!("make {} read-only", path.display()))
}

fn enter_empty_root() -> io::Result<()> {
    mount_new("tmpfs", STAGING, SAFE, c"mode=755")?;
    let host = format!("{STAGING}{HOST}");
    fs::create_dir(&host)?;
    pivot_root(STAGING, host)?;
    Ok(chdir("/")?)
}

fn mount_proc() -> io::Result<()> {
    // This hides init, whose network thread would show the host's sockets. The group that may see it has no members.
    mount_like_host("proc", "/proc", MountFlags::empty(), c"hidepid=2,gid=4294967294")?;
    start_at_a_random_pid();
    // Otherwise the connections that one task has closed would keep the next from listening on their port.
    let _ = fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0");
    for path in MACHINE_WIDE.map(Path::new) {
        if path.exists() {
            mount::mount_bind(path, path)?;
            make_read_only(path)?;
        }
    }
    // It lists the names of the account's keys.
    if Path::new("/proc/keys").exists() {
        mount::mount_bind(on_host("/dev/null".as_ref()), "/proc/keys")?;
    }
    Ok(())
}

/// Otherwise every task would be process 2, and those that name a shared file or seed a generator by their id
/// would all get the same. Some kernels lack the setting.
fn start_at_a_random_pid() {
    let text = fs::read_to_string("/proc/sys/kernel/pid_max").unwrap_or_default();
    if let Ok(count @ 4..) = text.trim().parse::<u64>() {
        let pid = count / 4 + Uuid::new_v4().as_u64_pair().1 % (count / 2);
        let _ = fs::write("/proc/sys/kernel/ns_last_pid", pid.to_string());
    }
}

/// A new `/sys` lists the guest's own network devices. The kernel refuses one where the host's is partly covered.
fn mount_sys() -> Result<(), BuildError> {
    if mount_like_host("sysfs", "/sys", MountFlags::RDONLY, c"").is_ok() {
        return Ok(());
    }
    mount_layer("/sys".as_ref(), &Layer::ReadOnly, false)
}

fn mount_dev(gpu_devices: &[OsString]) -> io::Result<()> {
    let gpu_devices = gpu_devices.iter().map(Path::new);
    for device in DEVICES.into_iter().chain(["/dev/tty"]).map(Path::new).chain(gpu_devices) {
        bind_from_host(device, device)?;
    }
    mount_new("tmpfs", "/dev/shm", SAFE, c"mode=1777")?;
    for (link, text) in DEVICE_LINKS {
        symlink(text, link)?;
    }
    // A kernel may be built without these two.
    let _ = mount_new("devpts", "/dev/pts", MountFlags::NOSUID, c"newinstance,ptmxmode=666,mode=620,max=256");
    let _ = mount_new("mqueue", "/dev/mqueue", SAFE, c"");
    Ok(())
}

fn mount_layer(path: &Path, layer: &Layer, has_landlock: bool) -> Result<(), BuildError> {
    let is_mounted = match layer {
        Layer::ReadOnly | Layer::Writable => bind_from_host(path, path),
        Layer::Private(source) => bind_from_host(source.as_ref(), path),
        Layer::Empty => mount_new("tmpfs", path, SAFE, c"mode=755").map(|()| true),
        Layer::Link(text) => make_parent(path).and_then(|()| symlink(text, path)).map(|()| false),
    };
    if is_mounted.step(format_args!("mount {}", path.display()))? && *layer == Layer::ReadOnly {
        // What the host mounts there later would arrive writable, and only Landlock would stop a guest.
        if !has_landlock {
            let detached =
                mount::mount_change(path, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC);
            detached.step(format_args!("mount {}", path.display()))?;
        }
        make_read_only(path)?;
    }
    Ok(())
}

/// Returns whether the host has such a path.
fn bind_from_host(source: &Path, target: &Path) -> io::Result<bool> {
    let source = on_host(source);
    let found = match source.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        found => found?,
    };
    if found.is_dir() {
        fs::create_dir_all(target)?;
    } else if !target.exists() {
        make_parent(target)?;
        File::create_new(target)?;
    }
    mount::mount_bind_recursive(source, target)?;
    Ok(true)
}

fn replace_in_etc(EtcFile { name, text }: &EtcFile) -> io::Result<()> {
    // Often `resolv.conf` is a link into `/run`, where the guest has nothing yet.
    let mut target = Path::new("/etc").join(name);
    for _ in 0..MAX_LINK_HOPS {
        let Ok(next) = fs::read_link(&target) else { break };
        target.pop();
        target.push(next);
    }
    if !target.exists() {
        return match make_parent(&target).and_then(|()| fs::write(&target, text)) {
            // The host has no such file, and its `/etc` cannot be added to.
            Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => Ok(()),
            written => written,
        };
    }
    let source = Path::new(GENERATED).join(name);
    fs::create_dir_all(GENERATED)?;
    fs::write(&source, text)?;
    Ok(mount::mount_bind(source, target)?)
}

fn remount_each_read_only(top: &Path) -> io::Result<()> {
    for (point, flags) in mounts_within(&fs::read("/proc/self/mounts")?, top) {
        if flags.contains(MountFlags::RDONLY) {
            continue;
        }
        match mount::mount_remount(&point, flags | MountFlags::BIND | MountFlags::RDONLY, "") {
            Ok(()) => {}
            // A guest cannot reach it either. It is closed to the account, or covered by a mount further up.
            Err(Errno::NOENT | Errno::ACCESS | Errno::INVAL) if point != top => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// In a user namespace, the kernel refuses a `/proc` or `/sys` that treats access times otherwise than the host's.
fn mount_like_host(kind: &str, path: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
    let access_times = access_time_flags(&on_host(path.as_ref()));
    mount_new(kind, path, flags | SAFE | MountFlags::NOEXEC | access_times, options)
}

fn mount_new(kind: &str, path: impl AsRef<Path>, flags: MountFlags, options: &CStr) -> io::Result<()> {
    fs::create_dir_all(&path)?;
    Ok(mount::mount(kind, path.as_ref(), kind, flags, options)?)
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn on_host(path: &Path) -> PathBuf {
    Path::new(HOST).join(path.strip_prefix("/").unwrap_or(path))
}
