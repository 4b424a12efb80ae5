//! Writes what a run created as a tar stream.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use common::RunId;
use rustix::fs::CWD;
use tar::{Builder, EntryType, Header};

use super::pour::send;
use super::tree::{self, Node};
use crate::Dirs;

const BLOCK_BYTES: u64 = 512;

/// Blocks. Directories, plain files and links go in, and devices, pipes and sockets do not.
/// Fails with [`ErrorKind::NotFound`] if the run has no files here.
/// The stream is the same each time, so a broken one resumes by leaving out its first `skip` bytes.
pub fn pack(dirs: &Dirs, run: RunId, skip: u64, out: impl Write) -> io::Result<()> {
    let [spooled, kept] = dirs.results(run);
    let root = match tree::open_dir(CWD, spooled) {
        Err(error) if error.kind() == ErrorKind::NotFound => tree::open_dir(CWD, kept)?,
        other => other?,
    };
    pack_folders([Ok((PathBuf::new(), root))], skip, out)
}

/// As [`pack`], for open folders. What each holds goes under the path that comes with it.
pub fn pack_folders(
    folders: impl IntoIterator<Item = io::Result<(PathBuf, File)>>,
    skip: u64,
    out: impl Write,
) -> io::Result<()> {
    // A builder that is dropped ends its archive, which would make a part look like the whole.
    let mut archive = Builder::new(Valve { out: Some(out), skip });
    let added = folders
        .into_iter()
        .try_for_each(|folder| folder.and_then(|(at, root)| add(&mut archive, &at, &root)));
    added.inspect_err(|_| archive.get_mut().out = None)?;
    archive.into_inner()?.flush()
}

fn add(archive: &mut Builder<Valve<impl Write>>, at: &Path, root: &File) -> io::Result<()> {
    let walked = tree::walk(root, &mut |path, metadata, node| {
        let path = &at.join(path);
        let mut header = Header::new_gnu();
        header.set_mode(metadata.mode() & 0o777);
        header.set_mtime(metadata.mtime().max(0) as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        match node {
            Node::Dir(_) => {
                header.set_entry_type(EntryType::Directory);
                archive.append_data(&mut header, path, io::empty())
            }
            Node::File(file) => {
                header.set_entry_type(EntryType::Regular);
                header.set_size(metadata.len());
                archive.append_data(&mut header, path, io::empty())?;
                // Written here, since the builder would read through all that is skipped.
                let (valve, size) = (archive.get_mut(), metadata.len());
                send(file, valve.pass_over(size), size, valve)?;
                valve.write_all(&[0; BLOCK_BYTES as usize][..(size.wrapping_neg() % BLOCK_BYTES) as usize])
            }
            Node::Other => Ok(()),
            Node::Link(target) => {
                header.set_entry_type(EntryType::Symlink);
                match header.set_link_name_literal(target.as_bytes()) {
                    Ok(()) => archive.append_data(&mut header, path, io::empty()),
                    Err(_too_long) => archive.append_link(&mut header, path, target),
                }
            }
        }
    });
    walked.map(drop)
}

/// A writer that drops its first bytes, and can be shut.
struct Valve<W> {
    out: Option<W>,
    skip: u64,
}

impl<W> Valve<W> {
    /// How many of the next `bytes` are dropped.
    fn pass_over(&mut self, bytes: u64) -> u64 {
        let dropped = self.skip.min(bytes);
        self.skip -= dropped;
        dropped
    }
}

impl<W: Write> Write for Valve<W> {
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
