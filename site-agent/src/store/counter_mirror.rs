//! A second copy of the commit counter, on the machine's own disk and outside the state directory.
//!
//! A file system that is rolled back to a snapshot takes the store and its counter back together, and so does a
//! backup that is written over both. This copy stays ahead of them. A site runs without it if it cannot be made.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};

use super::commit_counter::COUNTER_BYTES;
use crate::disk::private_file;

/// Opens the copy for the state directory `dir`. The counter takes its first [`COUNTER_BYTES`], and the rest names `dir`.
pub fn open(dir: &Path) -> io::Result<File> {
    let folder = folder()?;
    let file = private_file().open(folder.join(name(dir)))?;
    file.write_all_at(dir.as_os_str().as_bytes(), COUNTER_BYTES as u64)?;
    // This gets its own thread, since another site's directory may be on a mount that hangs.
    let _ = std::thread::Builder::new().spawn(move || remove_orphans(&folder));
    Ok(file)
}

/// Removes the copy for `dir`, so that a new store is not compared with one that was there before.
pub fn remove(dir: &Path) {
    let _ = folder().and_then(|folder| fs::remove_file(folder.join(name(dir))));
}

fn name(dir: &Path) -> String {
    HEXLOWER.encode(&digest(&SHA256, dir.as_os_str().as_bytes()).as_ref()[..16])
}

fn folder() -> io::Result<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let folder = PathBuf::from(format!("/var/tmp/gridlb-counters-{uid}"));
    if let Err(error) = DirBuilder::new().mode(0o700).create(&folder)
        && error.kind() != ErrorKind::AlreadyExists
    {
        return Err(error);
    }
    let found = folder.symlink_metadata()?;
    if !found.is_dir() || found.uid() != uid || found.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!(
            "{} is not a private folder of this account",
            folder.display()
        )));
    }
    Ok(folder)
}

/// Removes the copies whose state directories have been deleted.
fn remove_orphans(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let bytes = fs::read(entry.path()).unwrap_or_default();
        let dir = Path::new(OsStr::from_bytes(bytes.get(COUNTER_BYTES..).unwrap_or_default()));
        if dir.is_absolute() && matches!(dir.try_exists(), Ok(false)) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
