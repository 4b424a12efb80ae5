//! Makes the namespaces that a guest joins: its own IPC, and mounts that are read-only but for some paths.

use std::ffi::{CStr, CString, c_int};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{CWD, Mode, OFlags, open, openat};
use rustix::io::Errno;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags,
};
use rustix::process::{chroot, fchdir};
use rustix::thread::move_into_link_name_space;

use super::vfork::{ChildStack, vfork};
use super::{check_status, reap, write_file};

const READ: OFlags = OFlags::RDONLY.union(OFlags::CLOEXEC);

/// The mounts to make in a guest's namespace.
pub(crate) struct MountPlan {
    /// The `uid_map` and `gid_map` of the user namespace that an unprivileged keeper needs for them.
    pub id_maps: Option<[String; 2]>,
    /// Each path and whether it is writable. A later one lies on top of an earlier.
    pub layers: Vec<(CString, bool)>,
    /// The Landlock rights on a `/dev/shm` of the guest's own, if it gets one.
    pub shm_rights: Option<u64>,
    /// The Landlock rights on a `/proc` that shows only the guest's own processes, if it gets one.
    pub proc_rights: Option<u64>,
}

/// Handles on a guest's namespaces, which last as long as this value or a process in them.
pub(crate) struct Namespaces {
    /// The user, mount and IPC namespaces, in the order in which they are joined.
    handles: [Option<OwnedFd>; 3],
    root: OwnedFd,
}

/// Descriptors that show from outside all that a guest can leave in its namespaces.
pub(crate) struct IpcHandles {
    pub shm: Option<OwnedFd>,
    /// The directory of POSIX message queues.
    pub queues: OwnedFd,
    /// The tables of System V objects.
    pub tables: [OwnedFd; 3],
}

impl Namespaces {
    /// Makes the namespaces, and adds the new mounts to `ruleset`. Some systems cannot give the IPC handles.
    pub fn create(
        mounts: &MountPlan,
        ruleset: BorrowedFd,
        stack: &mut ChildStack,
    ) -> Result<(Self, Option<IpcHandles>), Errno> {
        let user = if mounts.id_maps.is_some() { libc::CLONE_NEWUSER } else { 0 };
        let flags = libc::CLONE_FILES | libc::CLONE_NEWNS | libc::CLONE_NEWIPC | user;
        let mut trees = Vec::with_capacity(mounts.layers.len());
        // This error remains if the child is killed.
        let mut made = Err(Errno::INTR);
        let mut build = || {
            made = arrange(mounts, &mut trees, ruleset)
                .and_then(|()| Ok((Self::current(mounts)?, IpcHandles::current(mounts).ok())));
        };
        // SAFETY: it makes only system calls, and `trees` has the room that it needs. What it opens is
        // ours, by CLONE_FILES.
        let child = unsafe { vfork(flags, stack, &mut build) }?;
        let _ = reap(child.pid);
        made
    }

    pub(super) fn join(&self) -> Result<(), Errno> {
        self.handles.iter().flatten().try_for_each(|fd| move_into_link_name_space(fd.as_fd(), None))?;
        // Joining leads out of any chroot that the keeper is in.
        fchdir(&self.root).and_then(|()| chroot(c"."))
    }

    fn current(mounts: &MountPlan) -> Result<Self, Errno> {
        let user = mounts.id_maps.as_ref().map(|_| read(c"/proc/self/ns/user")).transpose()?;
        Ok(Self {
            handles: [user, Some(read(c"/proc/self/ns/mnt")?), Some(read(c"/proc/self/ns/ipc")?)],
            root: open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?,
        })
    }
}

impl IpcHandles {
    /// Opens the handles. Each stays with the namespace in which it was opened.
    fn current(mounts: &MountPlan) -> Result<Self, Errno> {
        let mqueue = mount::fsopen(c"mqueue", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_create(&mqueue)?;
        let mqueue = mount::fsmount(&mqueue, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        Ok(Self {
            shm: mounts.shm_rights.map(|_| read(c"/dev/shm")).transpose()?,
            queues: openat(&mqueue, c".", READ, Mode::empty())?,
            tables: [read(c"/proc/sysvipc/shm")?, read(c"/proc/sysvipc/sem")?, read(c"/proc/sysvipc/msg")?],
        })
    }
}

fn arrange(mounts: &MountPlan, trees: &mut Vec<OwnedFd>, ruleset: BorrowedFd) -> Result<(), Errno> {
    if let Some([uid_map, gid_map]) = &mounts.id_maps {
        write_file(c"/proc/self/setgroups", b"deny")?;
        write_file(c"/proc/self/uid_map", uid_map.as_bytes())?;
        write_file(c"/proc/self/gid_map", gid_map.as_bytes())?;
    }
    mount::mount_change(c"/", MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM)?;
    // Copies taken now keep their flags, so nothing becomes writable that was not.
    let copy =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    for (path, _) in &mounts.layers {
        trees.push(mount::open_tree(CWD, path.as_c_str(), copy)?);
    }
    make_read_only(c"/")?;
    for ((path, writable), tree) in mounts.layers.iter().zip(trees) {
        mount::move_mount(&*tree, c"", CWD, path.as_c_str(), MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        if !writable {
            make_read_only(path)?;
        }
    }
    let private = |kind: &CStr, path: &CStr, options: Option<&CStr>, rights| {
        // Listing `/dev/shm` must not count as changing it.
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NODIRATIME;
        mount::mount(kind, path, kind, flags, options)?;
        allow(ruleset, open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?, rights)
    };
    if let Some(rights) = mounts.proc_rights {
        // Some containers refuse it, which must not cost the guest its namespace.
        let _ = private(c"proc", c"/proc", Some(c"hidepid=ptraceable"), rights);
    }
    mounts.shm_rights.map_or(Ok(()), |rights| private(c"tmpfs", c"/dev/shm", None, rights))
}

fn read(path: &CStr) -> Result<OwnedFd, Errno> {
    open(path, READ, Mode::empty())
}

fn make_read_only(path: &CStr) -> Result<(), Errno> {
    const READ_ONLY: u64 = 1;
    // A `mount_attr`: flags to set, flags to clear, propagation and user namespace.
    let change = [READ_ONLY, 0, 0, 0];
    let (call, size) = (libc::SYS_mount_setattr, size_of_val(&change));
    // SAFETY: the path and the change are live, and the size is right.
    check_status(unsafe {
        libc::syscall(call, libc::AT_FDCWD, path.as_ptr(), libc::AT_RECURSIVE, &change, size)
    })
}

fn allow(ruleset: BorrowedFd, dir: OwnedFd, rights: u64) -> Result<(), Errno> {
    const PATH_BENEATH: c_int = 1;
    #[repr(C, packed)]
    struct Rule(u64, c_int);
    let rule = Rule(rights, dir.as_raw_fd());
    // SAFETY: `Rule` is laid out as the kernel's `landlock_path_beneath_attr`.
    check_status(unsafe {
        libc::syscall(libc::SYS_landlock_add_rule, ruleset.as_raw_fd(), PATH_BENEATH, &rule, 0)
    })
}
