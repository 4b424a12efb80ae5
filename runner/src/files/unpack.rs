//! Unpacks a run's files, which come from a site that is not trusted.

mod room;
mod tar_reader;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Component, Path};

use rustix::fs::{AtFlags, CWD, linkat, symlinkat};
use rustix::io::Errno;

use self::room::{ENTRY_BYTES, Room};
use self::tar_reader::{Entry, Kind, Reader};
use super::manifest::invalid;
use super::pour::{Zeros, buffered, pour};
use super::tree::attributes::Attributes;
use super::tree::holes;
use super::tree::{self, Trail};
use crate::sys;

const ENTRIES: usize = 10_000_000;

/// Fills the empty folder `staging` from a tar stream, which it reads to its end, and puts that on disk.
/// Fails with [`ErrorKind::StorageFull`] before it would leave less than [`crate::RESERVE_BYTES`] free.
pub(super) fn fill(staging: &Path, input: impl Read) -> io::Result<()> {
    let root = tree::open_dir(CWD, staging)?;
    let (mut reader, mut room) = (Reader::new(input), Room::new(&root));
    let mut folders = Folders { root: &root, open: Vec::new() };
    let mut count = 0;
    while let Some(entry) = reader.next_entry()? {
        count += 1;
        if count > ENTRIES {
            return Err(invalid(format!("there are over {ENTRIES} files")));
        }
        create(&entry, &mut reader, &mut folders, &mut room)?;
    }
    folders.close_from(0);
    tree::sync(&root).map(drop)
}

fn create(entry: &Entry, data: &mut impl Read, folders: &mut Folders, room: &mut Room) -> io::Result<()> {
    let Entry { path, attributes, kind } = entry;
    let (names, root) = (plain_names(path)?, folders.root);
    let Some((&name, parents)) = names.split_last() else {
        return if matches!(kind, Kind::Dir) { Ok(()) } else { Err(invalid("a file has no name".into())) };
    };
    let dir = folders.reach(parents, room)?;
    room.take(ENTRY_BYTES)?;
    match kind {
        Kind::Dir => {
            let dir = tree::enter(dir, name, attributes.mode)?;
            folders.open.push(Folder { name: name.into(), dir, attributes: Some(*attributes) });
        }
        Kind::Symlink(target) => {
            symlinkat(target, dir, name)?;
            attributes.apply_to_link(dir, name);
        }
        Kind::File { size, extents } => {
            let file = tree::create(dir, name, attributes.mode)?;
            write(&file, *size, extents, data, room)?;
            sys::check_written(&file)?;
            attributes.apply(&file);
        }
        Kind::HardLink(target) => {
            let target: std::path::PathBuf = plain_names(target)?.into_iter().collect();
            link(root, &target, dir, name, room)?;
        }
    }
    Ok(())
}

fn plain_names(path: &Path) -> io::Result<Vec<&OsStr>> {
    let mut names = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(name) if names.len() < tree::DEPTH => names.push(name),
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
    room: &mut Room,
) -> io::Result<()> {
    let stored = holes::data_bytes(extents);
    // A file that cannot fit must not fill the disk first.
    room.check(stored)?;
    for extent in extents {
        let length = extent.end - extent.start;
        if extent.start > 0 {
            room.take(ENTRY_BYTES)?;
            file.seek(SeekFrom::Start(extent.start))?;
        }
        let input = buffered(data.by_ref().take(length), length);
        pour(input, file, Zeros::Written, |bytes| room.take(bytes.len() as u64))?;
    }
    if stored < size {
        file.set_len(size)?;
    }
    Ok(())
}

/// Gives the file at `target` a second name, or copies it where the file system allows none.
fn link(root: &File, target: &Path, dir: &File, name: &OsStr, room: &mut Room) -> io::Result<()> {
    let no_file = || invalid(format!("a hard link leads to {target:?}, which is no earlier file"));
    let mut trail = Trail::new(root);
    let (holder, first) = trail.parent_of(target).map_err(|error| match error.kind() {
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
    let (source, attributes) = (tree::open_file(&pinned, &found)?, Attributes::of(&found));
    let copy = tree::create(dir, name, attributes.mode)?;
    pour(buffered(source, found.len()), &copy, Zeros::Skipped, |bytes| room.take(bytes.len() as u64))?;
    sys::check_written(&copy)?;
    attributes.apply(&copy);
    Ok(())
}

/// The folders from the root down to the last entry. Each gets its mode and time once it has been filled.
struct Folders<'a> {
    root: &'a File,
    open: Vec<Folder>,
}

struct Folder {
    name: OsString,
    dir: File,
    attributes: Option<Attributes>,
}

impl Folders<'_> {
    /// The folder at this path, which is made if need be.
    fn reach(&mut self, names: &[&OsStr], room: &mut Room) -> io::Result<&File> {
        let shared = self.open.iter().zip(names).take_while(|(folder, name)| folder.name == **name).count();
        self.close_from(shared);
        for &name in &names[shared..] {
            room.take(ENTRY_BYTES)?;
            let dir = tree::enter(self.innermost(), name, 0o777)?;
            self.open.push(Folder { name: name.into(), dir, attributes: None });
        }
        Ok(self.innermost())
    }

    fn innermost(&self) -> &File {
        self.open.last().map_or(self.root, |folder| &folder.dir)
    }

    fn close_from(&mut self, depth: usize) {
        for Folder { dir, attributes, .. } in self.open.drain(depth..) {
            if let Some(attributes) = attributes {
                attributes.apply_to_folder(&dir);
            }
        }
    }
}
