//! Finds out how much room a disk has left, and whether a write has failed for want of room.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::IntoRawFd;
use std::path::Path;

use rustix::fs::StatVfs;

/// No job is taken or started while less than this is free, which leaves room to record those that end.
pub const RESERVE_BYTES: u64 = 4 << 20;
/// A start needs several inodes, for the job's directories and its output.
const FEW_FILES: u64 = 16;
/// A disk with less than this free counts as full, since some file systems refuse writes before they reach zero.
const FULL_BYTES: u64 = 256 << 10;

/// The free space on the disk that holds `within`. It is `None` on a file system that reports no blocks at all.
pub fn free_bytes(within: &File) -> io::Result<Option<u64>> {
    let disk = rustix::fs::fstatvfs(within)?;
    Ok((disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize)))
}

/// The whole size of the disk that holds `path`, if it says.
pub fn size(path: &Path) -> Option<u64> {
    let disk = rustix::fs::statvfs(path).ok()?;
    (disk.f_blocks > 0).then(|| disk.f_blocks.saturating_mul(disk.f_frsize))
}

/// Whether the disk would be too full for a job once `bytes` more were on it. Some do not count blocks, or files.
pub fn lacks_room(disk: &StatVfs, bytes: u64) -> bool {
    disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < bytes.saturating_add(RESERVE_BYTES)
        || disk.f_files > 0 && disk.f_favail < FEW_FILES
}

/// Whether a job's writes to the disk that holds `path` are likely to have been failing.
/// `is_own_account` says that the job ran under this process's account.
pub fn is_exhausted(path: &Path, is_own_account: bool) -> bool {
    rustix::fs::statvfs(path).is_ok_and(|disk| {
        // Root may use the blocks that are kept from other accounts.
        let is_root = is_own_account && rustix::process::geteuid().is_root();
        let blocks = if is_root { disk.f_bfree } else { disk.f_bavail };
        disk.f_blocks > 0 && blocks.saturating_mul(disk.f_frsize) < FULL_BYTES
            || disk.f_files > 0 && disk.f_ffree == 0
    })
}

/// Whether a write failed for want of space, inodes or quota.
pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge)
}

/// Closes a copy of the descriptor. NFS reports a full disk or quota only then, and dropping a `File` ignores it.
#[allow(unsafe_code)]
pub(crate) fn check_written(file: &File) -> io::Result<()> {
    let copy = file.try_clone()?.into_raw_fd();
    // SAFETY: nothing else owns this descriptor.
    if unsafe { libc::close(copy) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
