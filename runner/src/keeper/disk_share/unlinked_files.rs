//! Measures the files that a guest has deleted, and that take space for as long as it keeps them open or mapped.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use files::tree::usage::{DiskAmount, DiskUsage};
use rustix::fs::{major, minor, stat};

use super::holdings::recent_since;
use crate::keeper::processes::read;

/// The kernel puts this after the path of a file that has no name left.
const DELETED: &str = " (deleted)";

/// What these processes hold on `device`, outside the `shared` paths.
pub(super) fn measure(pids: &[i32], device: u64, shared: &[PathBuf]) -> DiskUsage {
    let counts = |path: &Path| {
        path.as_os_str().as_encoded_bytes().ends_with(DELETED.as_bytes())
            && !shared.iter().any(|shared| path.starts_with(shared))
    };
    let mut by_inode = HashMap::new();
    for &pid in pids {
        for entry in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
            // The name is looked at first, since a file on a hung mount would not answer.
            if fs::read_link(entry.path()).is_ok_and(|target| counts(&target))
                && let Ok(found) = stat(entry.path())
                && found.st_dev == device
                && found.st_nlink == 0
            {
                by_inode.insert(found.st_ino, DiskUsage::of_file(&found, recent_since()));
            }
        }
        for line in read(pid, "maps").unwrap_or_default().lines() {
            if let Some((inode, bytes, path)) = shared_mapping(line, device)
                && counts(path)
            {
                // Only root may look at the file behind a mapping, so the mapping's length stands in for its size.
                let all = DiskAmount { bytes, inodes: 1 };
                by_inode.entry(inode).or_insert(DiskUsage { all, recent: all, is_partial: false });
            }
        }
    }
    let mut total = DiskUsage::default();
    for usage in by_inode.into_values() {
        total += usage;
    }
    total
}

/// The inode, length and path in a line of `maps`, if that is a shared mapping of a file on `device`.
fn shared_mapping(line: &str, device: u64) -> Option<(u64, u64, &Path)> {
    let [range, rights, _offset, found, inode, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    if !rights.ends_with('s') || found != format!("{:02x}:{:02x}", major(device), minor(device)) {
        return None;
    }
    let (start, end) = range.split_once('-')?;
    let length = u64::from_str_radix(end, 16).ok()?.checked_sub(u64::from_str_radix(start, 16).ok()?)?;
    Some((inode.parse().ok()?, length, Path::new(path.trim_start())))
}
