//! Writes what a run created as a tar stream.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::copy::send;
use crate::tree::mode_and_time::ModeAndTime;
use crate::tree::sparse;
use crate::tree::{self, TreeNode};

pub(super) const BLOCK_BYTES: u64 = 512;

type TarBuilder<W> = Builder<SkippingWriter<W>>;

/// Writes open folders as one tar stream. What each holds goes under the path that comes with it.
///
/// Directories, plain files and links go in, and devices, pipes and sockets do not.
/// Holes, hard links and exact times are written as GNU tar writes them.
/// The stream is the same each time, so a broken one resumes by leaving out its first `skip` bytes.
pub fn pack_folders(
    folders: impl IntoIterator<Item = io::Result<(PathBuf, File)>>,
    skip: u64,
    out: impl Write,
) -> io::Result<()> {
    // A builder that is dropped ends its archive, which would make a part look like the whole.
    let mut archive = Builder::new(SkippingWriter { out: Some(out), skip });
    let added = folders
        .into_iter()
        .try_for_each(|folder| folder.and_then(|(at, root)| add(&mut archive, &at, &root)));
    added.inspect_err(|_| archive.get_mut().out = None)?;
    archive.into_inner()?.flush()
}

fn add(archive: &mut TarBuilder<impl Write>, at: &Path, root: &File) -> io::Result<()> {
    // The first name of each file that has several.
    let mut first_names = HashMap::new();
    let walked = tree::walk(root, &mut |path, found, node| {
        let path = at.join(path);
        match node {
            TreeNode::Dir(_) => {
                let mut header = begin(archive, found, EntryType::Directory)?;
                archive.append_data(&mut header, path, io::empty())
            }
            TreeNode::File(file) => {
                if found.nlink() > 1 {
                    let first = first_names.entry((found.dev(), found.ino())).or_insert_with(|| path.clone());
                    if *first != path {
                        return add_link(archive, &path, found, EntryType::Link, first);
                    }
                }
                add_file(archive, &path, found, file)
            }
            TreeNode::Link(target) => add_link(archive, &path, found, EntryType::Symlink, target.as_ref()),
            TreeNode::Other => Ok(()),
        }
    });
    walked.map(drop)
}

/// Writes the entry's exact time, and returns its header, which is yet to be written.
fn begin(archive: &mut TarBuilder<impl Write>, found: &Metadata, kind: EntryType) -> io::Result<Header> {
    let ModeAndTime { mode, modified } = ModeAndTime::of(found);
    if modified.subsec_nanos() != 0 {
        let time = format!("{}.{:09}", modified.as_secs(), modified.subsec_nanos());
        archive.append_pax_extensions([("mtime", time.as_bytes())])?;
    }
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_mtime(modified.as_secs());
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    Ok(header)
}

fn add_link(
    archive: &mut TarBuilder<impl Write>,
    path: &Path,
    found: &Metadata,
    kind: EntryType,
    target: &Path,
) -> io::Result<()> {
    let mut header = begin(archive, found, kind)?;
    match header.set_link_name_literal(target.as_os_str().as_bytes()) {
        Ok(()) => archive.append_data(&mut header, path, io::empty()),
        Err(_too_long) => archive.append_link(&mut header, path, target),
    }
}

fn add_file(
    archive: &mut TarBuilder<impl Write>,
    path: &Path,
    found: &Metadata,
    file: &File,
) -> io::Result<()> {
    let mut header = begin(archive, found, EntryType::Regular)?;
    let (extents, rest_of_map) = match sparse::extents(file, found)? {
        Some(mut extents) => {
            // An empty extent at the end tells a reader how long the last hole is.
            extents.push(found.len()..found.len());
            let rest_of_map = mark_sparse(&mut header, found.len(), &extents);
            (extents, rest_of_map)
        }
        None => (std::iter::once(0..found.len()).collect(), Vec::new()),
    };
    let stored = sparse::data_bytes(&extents);
    header.set_size(stored);
    archive.append_data(&mut header, path, &rest_of_map[..])?;
    // The data is written here, since the builder would read through all that is skipped.
    let writer = archive.get_mut();
    for Range { start, end } in extents {
        send(file, start + writer.pass_over(end - start), end, writer)?;
    }
    writer.write_all(&[0; BLOCK_BYTES as usize][..(stored.wrapping_neg() % BLOCK_BYTES) as usize])
}

/// Puts the first extents in the header, and returns the blocks that follow it with the others.
fn mark_sparse(header: &mut Header, size: u64, mut extents: &[Range<u64>]) -> Vec<u8> {
    let mut fill = |fields: &mut [GnuSparseHeader]| {
        for (field, extent) in fields.iter_mut().zip(extents) {
            field.set_offset(extent.start);
            field.set_length(extent.end - extent.start);
        }
        extents = extents.get(fields.len()..).unwrap_or_default();
        !extents.is_empty()
    };
    header.set_entry_type(EntryType::GNUSparse);
    let gnu = header.as_gnu_mut().expect("`begin` makes GNU headers");
    gnu.set_real_size(size);
    let (mut has_more, mut blocks) = (fill(&mut gnu.sparse), Vec::new());
    gnu.set_is_extended(has_more);
    while has_more {
        let mut block = GnuExtSparseHeader::new();
        has_more = fill(&mut block.sparse);
        block.set_is_extended(has_more);
        blocks.extend(block.as_bytes());
    }
    blocks
}

/// A writer that drops its first bytes, and can be shut.
struct SkippingWriter<W> {
    out: Option<W>,
    skip: u64,
}

impl<W> SkippingWriter<W> {
    /// How many of the next `bytes` are dropped.
    fn pass_over(&mut self, bytes: u64) -> u64 {
        let dropped = self.skip.min(bytes);
        self.skip -= dropped;
        dropped
    }
}

impl<W: Write> Write for SkippingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.pass_over(bytes.len() as u64) {
            0 => self.out.as_mut().ok_or(ErrorKind::BrokenPipe)?.write(bytes),
            dropped => Ok(dropped as usize),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.as_mut().ok_or(ErrorKind::BrokenPipe)?.flush()
    }
}
