//! Unpacks a run's files, which come from a site that is not trusted.

mod free_space;
mod tar_reader;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Component, Path};

use rustix::fs::{AtFlags, CWD, linkat, symlinkat};
use rustix::io::Errno;

use self::free_space::{ENTRY_BYTES, FreeSpaceGuard};
use self::tar_reader::{TarEntry, TarEntryKind, TarReader};
use crate::copy::{ZeroRuns, append_stream, buffered};
use crate::disk;
use crate::inputs::manifest::invalid;
use crate::tree::mode_and_time::ModeAndTime;
use crate::tree::sparse;
use crate::tree::{self, ParentDirCache};

const MAX_ENTRIES: usize = 10_000_000;

/// Fills the empty folder `staging` from a tar stream, which it reads to its end, and puts that on disk.
/// Fails with [`ErrorKind::StorageFull`] before it would leave less than [`crate::RESERVE_BYTES`] free.
pub(super) fn fill(staging: &Path, input: impl Read) -> io::Result<()> {
    let root = tree::open_dir(CWD, staging)?;
    let (mut reader, mut free_space) = (TarReader::new(input), FreeSpaceGuard::new(&root));
    let mut folders = OpenFolders { root: &root, open: Vec::new() };
    let mut count = 0;
    while let Some(entry) = reader.next_entry()? {
        count += 1;
        if count > MAX_ENTRIES {
            return Err(invalid(format!("there are over {MAX_ENTRIES} files")));
        }
        create(&entry, &mut reader, &mut folders, &mut free_space)?;
    }
    folders.close_from(0);
    tree::sync(&root).map(drop)
}

fn create(
    entry: &TarEntry,
    data: &mut impl Read,
    folders: &mut OpenFolders,
    free_space: &mut FreeSpaceGuard,
) -> io::Result<()> {
    let TarEntry { path, attributes, kind } = entry;
    let (names, root) = (plain_names(path)?, folders.root);
    let Some((&name, parents)) = names.split_last() else {
        return if matches!(kind, TarEntryKind::Dir) {
            Ok(())
        } else {
            Err(invalid("a file has no name".into()))
        };
    };
    let dir = folders.open_path(parents, free_space)?;
    free_space.take(ENTRY_BYTES)?;
    match kind {
        TarEntryKind::Dir => {
            let dir = tree::enter(dir, name, attributes.mode)?;
            folders.open.push(OpenFolder { name: name.into(), dir, attributes: Some(*attributes) });
        }
        TarEntryKind::Symlink(target) => {
            symlinkat(target, dir, name)?;
            attributes.apply_to_link(dir, name);
        }
        TarEntryKind::File { size, extents } => {
            let file = tree::create(dir, name, attributes.mode)?;
            write(&file, *size, extents, data, free_space)?;
            disk::check_written(&file)?;
            attributes.apply(&file);
        }
        TarEntryKind::HardLink(target) => {
            let target: std::path::PathBuf = plain_names(target)?.into_iter().collect();
            link(root, &target, dir, name, free_space)?;
        }
    }
    Ok(())
}

fn plain_names(path: &Path) -> io::Result<Vec<&OsStr>> {
    let mut names = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(name) if names.len() < tree::MAX_DEPTH => names.push(name),
            Component::Normal(_) => return Err(invalid(format!("{path:?} is nested too deeply"))),
            Component::CurDir => {}
            _ => return Err(invalid(format!("{path:?} lies outside the job's directory"))),
        }
    }
    Ok(names)
}

fn write(
    mut file: &File,
    size: u64,
    extents: &[Range<u64>],
    data: &mut impl Read,
    free_space: &mut FreeSpaceGuard,
) -> io::Result<()> {
    let stored = sparse::data_bytes(extents);
    // A file that cannot fit must not fill the disk first.
    free_space.check(stored)?;
    for extent in extents {
        let length = extent.end - extent.start;
        if extent.start > 0 {
            free_space.take(ENTRY_BYTES)?;
            file.seek(SeekFrom::Start(extent.start))?;
        }
        let input = buffered(data.by_ref().take(length), length);
        append_stream(input, file, ZeroRuns::Written, |bytes| free_space.take(bytes.len() as u64))?;
    }
    if stored < size {
        file.set_len(size)?;
    }
    Ok(())
}

/// Gives the file at `target` a second name, or copies it where the file system allows none.
fn link(
    root: &File,
    target: &Path,
    dir: &File,
    name: &OsStr,
    free_space: &mut FreeSpaceGuard,
) -> io::Result<()> {
    let no_file = || invalid(format!("a hard link leads to {target:?}, which is no earlier file"));
    let mut parents = ParentDirCache::new(root);
    let (holder, first) = parents.parent_of(target).map_err(|error| match error.kind() {
        ErrorKind::NotFound => no_file(),
        _ => error,
    })?;
    let pinned = tree::pin(holder, first).map_err(|_| no_file())?;
    let found = pinned.metadata()?;
    if !found.is_file() {
        return Err(no_file());
    }
    match linkat(holder, first, dir, name, AtFlags::empty()) {
        Err(Errno::PERM | Errno::OPNOTSUPP | Errno::NOSYS | Errno::MLINK | Errno::XDEV) => {}
        linked => return Ok(linked?),
    }
    let (source, attributes) = (tree::open_file(&pinned, &found)?, ModeAndTime::of(&found));
    let copy = tree::create(dir, name, attributes.mode)?;
    append_stream(buffered(source, found.len()), &copy, ZeroRuns::Skipped, |bytes| {
        free_space.take(bytes.len() as u64)
    })?;
    disk::check_written(&copy)?;
    attributes.apply(&copy);
    Ok(())
}

/// The folders from the root down to the last entry. Each gets its mode and time once it has been filled.
struct OpenFolders<'a> {
    root: &'a File,
    open: Vec<OpenFolder>,
}

struct OpenFolder {
    name: OsString,
    dir: File,
    attributes: Option<ModeAndTime>,
}

impl OpenFolders<'_> {
    /// The folder at this path, which is made if need be.
    fn open_path(&mut self, names: &[&OsStr], free_space: &mut FreeSpaceGuard) -> io::Result<&File> {
        let shared = self.open.iter().zip(names).take_while(|(folder, name)| folder.name == **name).count();
        self.close_from(shared);
        for &name in &names[shared..] {
            free_space.take(ENTRY_BYTES)?;
            let dir = tree::enter(self.innermost(), name, 0o777)?;
            self.open.push(OpenFolder { name: name.into(), dir, attributes: None });
        }
        Ok(self.innermost())
    }

    fn innermost(&self) -> &File {
        self.open.last().map_or(self.root, |folder| &folder.dir)
    }

    fn close_from(&mut self, depth: usize) {
        for OpenFolder { dir, attributes, .. } in self.open.drain(depth..) {
            if let Some(attributes) = attributes {
                attributes.apply_to_folder(&dir);
            }
        }
    }
}
