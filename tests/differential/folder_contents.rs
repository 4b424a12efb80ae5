//! Reads all that a folder holds.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata, Permissions};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{SeekFrom, seek};

/// By their paths from the folder, which is itself the empty path.
pub type Listing = BTreeMap<PathBuf, Entry>;

#[derive(Clone)]
pub struct Entry {
    pub kind: Kind,
    pub mode: u32,
    pub owner: u32,
    pub inode: u64,
    /// The times of modification and of change, in seconds and nanoseconds.
    pub modified: (i64, i64),
    pub changed: (i64, i64),
}

#[derive(Clone, PartialEq)]
pub enum Kind {
    Folder,
    File {
        bytes: Vec<u8>,
        holes: Vec<Range<u64>>,
    },
    Link(PathBuf),
    /// A named pipe or a socket.
    Special,
}

/// Empty if there is no such folder. What its owner may not read is made readable, once its mode is noted.
pub fn read(root: &Path) -> Listing {
    let mut listing = Listing::new();
    let mut pending = Vec::new();
    if root.exists() {
        pending.push(PathBuf::new());
    }
    while let Some(name) = pending.pop() {
        let path: PathBuf = root.join(&name).components().collect();
        let found = path.symlink_metadata().unwrap();
        let needed = if found.is_dir() { 0o500 } else { 0o400 };
        if found.mode() & needed != needed {
            fs::set_permissions(&path, Permissions::from_mode(found.mode() | needed)).unwrap();
        }
        if found.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|child| name.join(child.unwrap().file_name())));
        }
        let entry = Entry {
            kind: kind(&path, &found),
            mode: found.mode() & 0o7777,
            owner: found.uid(),
            inode: found.ino(),
            modified: (found.mtime(), found.mtime_nsec()),
            changed: (found.ctime(), found.ctime_nsec()),
        };
        listing.insert(name, entry);
    }
    listing
}

fn kind(path: &Path, found: &Metadata) -> Kind {
    if found.is_dir() {
        Kind::Folder
    } else if found.is_symlink() {
        Kind::Link(path.read_link().unwrap())
    } else if found.is_file() {
        Kind::File { holes: holes(&File::open(path).unwrap(), found.len()), bytes: fs::read(path).unwrap() }
    } else {
        Kind::Special
    }
}

fn holes(file: &File, size: u64) -> Vec<Range<u64>> {
    let (mut holes, mut at) = (Vec::new(), 0);
    while at < size {
        let start = seek(file, SeekFrom::Hole(at)).unwrap();
        // This fails if no data follows.
        at = seek(file, SeekFrom::Data(start)).unwrap_or(size);
        if start < at {
            holes.push(start..at);
        }
    }
    holes
}
