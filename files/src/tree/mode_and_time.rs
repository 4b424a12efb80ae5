//! The mode and the time that a file or folder takes with it.

use std::fs::{File, Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{AtFlags, Timespec, Timestamps, UTIME_OMIT, utimensat};

const SETGID: u32 = 0o2000;

/// The mode and the time of modification of a file or folder.
#[derive(Clone, Copy)]
pub(crate) struct ModeAndTime {
    pub mode: u32,
    /// The time since 1970. An earlier time counts as that moment.
    pub modified: Duration,
}

impl ModeAndTime {
    pub fn of(found: &Metadata) -> Self {
        let modified = found.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Self { mode: safe_mode(found.mode(), found.is_dir()), modified: modified.unwrap_or_default() }
    }

    /// A mode or a time that this file system cannot hold is no reason to lose the file.
    pub fn apply(self, file: &File) {
        set_mode(file, self.mode);
        if let Some(modified) = UNIX_EPOCH.checked_add(self.modified) {
            let _ = file.set_modified(modified);
        }
    }

    /// A folder keeps the setgid bit that it has inherited from the one that holds it.
    pub fn apply_to_folder(self, dir: &File) {
        let inherited = dir.metadata().map_or(0, |found| found.mode() & SETGID);
        Self { mode: self.mode | inherited, ..self }.apply(dir);
    }

    /// A symbolic link has only a time.
    pub fn apply_to_link(self, dir: &File, name: &std::ffi::OsStr) {
        if let Ok(last_modification) = Timespec::try_from(self.modified) {
            let times =
                Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }, last_modification };
            let _ = utimensat(dir, name, &times, AtFlags::SYMLINK_NOFOLLOW);
        }
    }
}

/// A file that came from elsewhere must never run with its new owner's rights, so it loses setuid and setgid.
pub(crate) fn safe_mode(mode: u32, is_dir: bool) -> u32 {
    if is_dir { mode & 0o3777 } else { mode & 0o777 }
}

/// Sets the mode whatever the umask. Errors are ignored, since some file systems have no modes.
pub(crate) fn set_mode(file: &File, mode: u32) {
    let _ = file.set_permissions(Permissions::from_mode(mode));
}
