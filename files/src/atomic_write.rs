//! Replaces a small file, so that a crash leaves either all of the old content or all of the new.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Makes `bytes` the content of `path`, durably. Only its owner can read the new file.
///
/// The bytes go first to a draft with the extension `new`, so only one writer at a time may use a path.
/// If the draft cannot be written it is removed, so that it takes no room on a full disk.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    if let Err(error) = file.write_all(bytes).and_then(|()| file.sync_all()) {
        let _ = fs::remove_file(&draft);
        return Err(error);
    }
    drop(file);
    fs::rename(draft, path)?;
    File::open(path.with_file_name("."))?.sync_all()
}
