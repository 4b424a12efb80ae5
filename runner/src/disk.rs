//! Writing a small file safely, and asking how much room is left.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::StatVfs;

use crate::{Account, RESERVE_BYTES};

/// A start needs several inodes, for the job's directories and its output.
const FEW_FILES: u64 = 16;
/// A disk with less than this free counts as full, since some file systems refuse writes before they reach zero.
const FULL_BYTES: u64 = 256 << 10;

/// Durably, and all or nothing.
pub(crate) fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(bytes).and_then(|()| file.sync_all()).inspect_err(|_| drop(fs::remove_file(&draft)))?;
    drop(file);
    fs::rename(draft, path)?;
    File::open(path.with_file_name("."))?.sync_all()
}

/// `None` on a file system that does not keep count, and so reports no blocks at all.
pub(crate) fn free_bytes(within: &File) -> io::Result<Option<u64>> {
    let disk = rustix::fs::fstatvfs(within)?;
    Ok((disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize)))
}

/// The whole size of the disk that holds `path`, if it says.
pub(crate) fn size(path: &Path) -> Option<u64> {
    let disk = rustix::fs::statvfs(path).ok()?;
    (disk.f_blocks > 0).then(|| disk.f_blocks.saturating_mul(disk.f_frsize))
}

/// Whether the disk would be too full for a job once `bytes` more were on it. Some do not count blocks, or files.
pub(crate) fn lacks_room(disk: &StatVfs, bytes: u64) -> bool {
    disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < bytes.saturating_add(RESERVE_BYTES)
        || disk.f_files > 0 && disk.f_favail < FEW_FILES
}

/// Whether this account's writes to the disk that holds `path` are likely to have been failing.
pub(crate) fn is_exhausted(path: &Path, account: Option<&Account>) -> bool {
    rustix::fs::statvfs(path).is_ok_and(|disk| {
        // Root may use the blocks that are kept from other accounts.
        let is_root = account.is_none() && rustix::process::geteuid().is_root();
        let blocks = if is_root { disk.f_bfree } else { disk.f_bavail };
        disk.f_blocks > 0 && blocks.saturating_mul(disk.f_frsize) < FULL_BYTES
            || disk.f_files > 0 && disk.f_ffree == 0
    })
}

/// Whether a write failed for want of space, inodes or quota.
pub(crate) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge)
}
