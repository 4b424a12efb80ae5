//! Writing a small file safely, and asking how much room is left.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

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
