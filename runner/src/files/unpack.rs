//! Unpacks a run's files, which come from a site that is not trusted.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{CWD, symlinkat};
use tar::{Archive, Entry, EntryType};

use super::pour::{buffered, pour};
use super::tree::{self, enter};
use crate::disk;

/// The tar crate holds an entry's long names in memory, whatever size they claim.
const HEADER_BYTES: u64 = 128 << 10;
const ENTRIES: usize = 10_000_000;
const WEIGHED_BYTES: u64 = 1 << 20;

/// Fills the empty folder `staging` from a tar stream, which it reads to its end, and puts that on disk.
pub(super) fn fill(staging: &Path, input: impl Read) -> io::Result<()> {
    let root = tree::open_dir(CWD, staging)?;
    let budget = Cell::new(HEADER_BYTES);
    let mut archive = Archive::new(Strict { input, budget: &budget });
    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        if count >= ENTRIES {
            return Err(io::Error::new(ErrorKind::InvalidData, format!("there are over {ENTRIES} files")));
        }
        // A file that cannot fit must not fill the disk first.
        if entry.size() > WEIGHED_BYTES && disk::free_bytes(&root)?.is_some_and(|free| entry.size() > free) {
            let message = format!("{:?} is larger than the free space", entry.path()?);
            return Err(io::Error::new(ErrorKind::StorageFull, message));
        }
        budget.set(entry.size().saturating_add(HEADER_BYTES));
        create(&root, &mut entry)?;
        budget.set(HEADER_BYTES);
    }
    // The transport may report a bad checksum only at its end.
    io::copy(&mut archive.into_inner().input.take(HEADER_BYTES), &mut io::sink())?;
    tree::sync(&root).map(drop)
}

fn create(root: &File, entry: &mut Entry<impl Read>) -> io::Result<()> {
    let path = entry.path()?.into_owned();
    let refuse = |why: &str| io::Error::new(ErrorKind::InvalidData, format!("{path:?} {why}"));
    let mut names = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(name) if names.len() < tree::DEPTH => names.push(name),
            Component::Normal(_) => return Err(refuse("is nested too deeply")),
            Component::CurDir => {}
            _ => return Err(refuse("lies outside the job's directory")),
        }
    }
    let Some(name) = names.pop() else { return Ok(()) };
    let mut dir = root.try_clone()?;
    for name in names {
        dir = enter(&dir, name, 0o777)?;
    }
    let mode = entry.header().mode()? & 0o777;
    match entry.header().entry_type() {
        EntryType::Directory => enter(&dir, name, mode).map(drop),
        EntryType::Symlink => {
            let target = entry.link_name()?.ok_or_else(|| refuse("is a link to nothing"))?;
            Ok(symlinkat(&*target, &dir, name)?)
        }
        EntryType::Regular => {
            let (file, size) = (tree::create(&dir, name, mode)?, entry.size());
            pour(buffered(&mut *entry, size), &file, |_| ())?;
            let modified = UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime().unwrap_or(0)));
            // A time that this file system cannot hold is no reason to lose the file.
            let _ = modified.map(|time| file.set_modified(time));
            Ok(())
        }
        _ => Err(refuse("is not a plain file, a directory or a symbolic link")),
    }
}

/// Fails at the end of its input, which the tar crate would take for the end of the archive.
struct Strict<'a, R> {
    input: R,
    budget: &'a Cell<u64>,
}

impl<R: Read> Read for Strict<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the files were cut short"));
        }
        let left = self.budget.get().checked_sub(count as u64);
        self.budget.set(left.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "a header is too long"))?);
        Ok(count)
    }
}
