//! Lets a guest change the modes, owners and times of the files that it may write. Landlock guards none of these.

use std::ffi::c_long;
use std::os::fd::OwnedFd;

use libc::{
    AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, EOPNOTSUPP, EPERM, SYS_fchmod, SYS_fchmodat, SYS_fchown,
    SYS_fchownat, SYS_utimensat,
};
use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, Timespec, Timestamps, Uid, chmod, chownat, fstat, utimensat,
};
use rustix::io::Errno;

use super::Grants;
use super::call::{Answer, Call, DONE, location, path_through};
use super::filter::only_on_x86;
use crate::sandbox::seccomp::{ArgumentTest, BpfProgram};

const CHMOD: c_long = only_on_x86(90);
const CHOWN: c_long = only_on_x86(92);
const LCHOWN: c_long = only_on_x86(94);
const UTIME: c_long = only_on_x86(132);
const UTIMES: c_long = only_on_x86(235);
const FUTIMESAT: c_long = only_on_x86(261);

// Calls too new for libc. They have the same numbers on all machines.
const FCHMODAT2: c_long = 452;
const SETXATTRAT: c_long = 463;
const GETXATTRAT: c_long = 464;
const LISTXATTRAT: c_long = 465;
const REMOVEXATTRAT: c_long = 466;
const FILE_SETATTR: c_long = 469;

/// The requests that change a file through a descriptor that is open only for reading: `FS_IOC_SETFLAGS`,
/// `FS_IOC_FSSETXATTR`, `FS_IOC_SETVERSION` and ext4's own, `FS_IOC_ENABLE_VERITY` and `FS_IOC_SET_ENCRYPTION_POLICY`.
const CHANGING_IOCTLS: [u32; 6] =
    [0x4008_6602, 0x401c_5820, 0x4008_7602, 0x4008_6604, 0x4080_6685, 0x800c_6613];

pub(super) fn add_rules(filter: &mut BpfProgram) {
    filter.supervise(&[CHMOD, SYS_fchmod, SYS_fchmodat, FCHMODAT2]);
    filter.supervise(&[CHOWN, LCHOWN, SYS_fchown, SYS_fchownat]);
    filter.supervise(&[UTIME, UTIMES, FUTIMESAT, SYS_utimensat]);
    // Programs take this for a file system without extended attributes.
    filter.refuse(&[libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr, SETXATTRAT], EOPNOTSUPP);
    filter.refuse(
        &[libc::SYS_removexattr, libc::SYS_lremovexattr, libc::SYS_fremovexattr, REMOVEXATTRAT],
        EOPNOTSUPP,
    );
    // By path, a guest could read those of any file of the account's.
    filter.refuse(&[libc::SYS_getxattr, libc::SYS_lgetxattr, GETXATTRAT], EOPNOTSUPP);
    filter.refuse(&[libc::SYS_listxattr, libc::SYS_llistxattr, LISTXATTRAT], EOPNOTSUPP);
    filter.refuse(&[FILE_SETATTR], EPERM);
    for request in CHANGING_IOCTLS {
        filter.refuse_if(libc::SYS_ioctl, ArgumentTest::Is(1, request), EOPNOTSUPP);
    }
}

pub(super) fn decide(call: &Call, grants: &Grants) -> Result<Answer, Errno> {
    // Each form has the new values right after the arguments that name the file.
    let (file, values) = match call.number() {
        SYS_fchmod | SYS_fchown => (call.locate_fd(call.int(0))?, 1),
        SYS_utimensat | FUTIMESAT if call.is_null(1) => (call.locate_fd(call.int(0))?, 2),
        CHMOD | CHOWN | UTIME | UTIMES => (locate(call, AT_FDCWD, 0, 0)?, 1),
        LCHOWN => (locate(call, AT_FDCWD, 0, AT_SYMLINK_NOFOLLOW)?, 1),
        SYS_fchmodat | FUTIMESAT => (locate(call, call.int(0), 1, 0)?, 2),
        FCHMODAT2 | SYS_utimensat => (locate(call, call.int(0), 1, call.int(3))?, 2),
        SYS_fchownat => (locate(call, call.int(0), 1, call.int(4))?, 2),
        _ => return Err(Errno::NOSYS),
    };
    if !grants.may_change(&location(&file)?) {
        return Err(Errno::PERM);
    }
    match call.number() {
        CHMOD | SYS_fchmod | SYS_fchmodat | FCHMODAT2 => set_mode(&file, call.int(values))?,
        CHOWN | LCHOWN | SYS_fchown | SYS_fchownat => {
            let id = |argument| Some(call.int(argument).cast_unsigned()).filter(|&id| id != u32::MAX);
            let (user, group) = (id(values).map(Uid::from_raw), id(values + 1).map(Gid::from_raw));
            chownat(&file, c"", user, group, AtFlags::EMPTY_PATH)?;
        }
        _ => utimensat(CWD, path_through(&file), &read_times(call, values)?, AtFlags::empty())?,
    }
    Ok(DONE)
}

fn locate(call: &Call, dir: i32, path_argument: usize, flags: i32) -> Result<OwnedFd, Errno> {
    if flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0 {
        return Err(Errno::INVAL);
    }
    let path = call.path(path_argument)?;
    if path.is_empty() && flags & AT_EMPTY_PATH != 0 {
        return call.locate_fd(dir);
    }
    call.locate(dir, &path, flags & AT_SYMLINK_NOFOLLOW == 0)
}

fn set_mode(file: &OwnedFd, mode: i32) -> Result<(), Errno> {
    let mode = Mode::from_raw_mode(mode.cast_unsigned() & 0o7777);
    match FileType::from_raw_mode(fstat(file)?.st_mode) {
        FileType::Symlink => Err(Errno::OPNOTSUPP),
        // Such a program would give the account to whoever ran it.
        FileType::RegularFile if mode.intersects(Mode::SUID | Mode::SGID) => Err(Errno::PERM),
        _ => chmod(path_through(file), mode),
    }
}

fn read_times(call: &Call, argument: usize) -> Result<Timestamps, Errno> {
    let read = |words: &mut [[u8; 8]]| call.read(argument, words.as_flattened_mut());
    let mut words = [[0; 8]; 4];
    let [accessed, modified] = if call.is_null(argument) {
        [(0, libc::UTIME_NOW); 2]
    } else if call.number() == UTIME {
        read(&mut words[..2])?;
        [0, 1].map(|at| (i64::from_ne_bytes(words[at]), 0))
    } else {
        read(&mut words)?;
        let (words, unit) =
            (words.map(i64::from_ne_bytes), if call.number() == SYS_utimensat { 1 } else { 1000 });
        [0, 2].map(|at| (words[at], words[at + 1].saturating_mul(unit)))
    };
    let time = |(tv_sec, tv_nsec)| Timespec { tv_sec, tv_nsec };
    Ok(Timestamps { last_access: time(accessed), last_modification: time(modified) })
}
