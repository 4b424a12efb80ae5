//! Reads and writes the files of one cgroup.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, openat};

use crate::keeper::processes::field;

/// An open cgroup.
pub(super) struct CgroupDir {
    path: PathBuf,
    dir: File,
}

impl CgroupDir {
    pub fn open(path: PathBuf) -> io::Result<Self> {
        Ok(Self { dir: File::open(&path)?, path })
    }

    pub fn create_child(&self, name: &str) -> io::Result<Self> {
        let path = self.path.join(name);
        fs::create_dir(&path)?;
        Self::open(path.clone()).inspect_err(|_| drop(fs::remove_dir(path)))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }

    pub fn write(&self, name: &str, value: impl Display) -> io::Result<()> {
        self.file(name, OFlags::WRONLY)?.write_all(value.to_string().as_bytes())
    }

    /// Reads a short file.
    pub fn read(&self, name: &str) -> io::Result<String> {
        let mut text = [0; 256];
        let count = self.file(name, OFlags::RDONLY)?.read(&mut text)?;
        Ok(String::from_utf8_lossy(&text[..count]).into_owned())
    }

    /// Reads the number that follows `key` on a line of a file.
    pub fn number(&self, name: &str, key: &str) -> Option<u64> {
        field(&self.read(name).ok()?, key)?.parse().ok()
    }

    pub fn has_children(&self) -> bool {
        !self.dir.metadata().is_ok_and(|found| found.nlink() == 2)
    }

    /// Removes it with any cgroups that a task has made in it. Returns `false` while a process is left.
    pub fn remove(&self) -> bool {
        remove_tree(&self.path);
        !self.path.exists()
    }

    fn file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        Ok(openat(&self.dir, name, flags | OFlags::CLOEXEC, Mode::empty())?.into())
    }
}

fn remove_tree(path: &Path) {
    if fs::remove_dir(path).is_ok() {
        return;
    }
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove_tree(&entry.path());
        }
    }
    let _ = fs::remove_dir(path);
}
