//! Writes what a run created as a tar stream.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use common::RunId;
use rustix::fs::CWD;
use tar::{Builder, EntryType, Header};

use super::tree::{self, Node};
use crate::Dirs;

/// Blocks. Directories, plain files and links go in, and devices, pipes and sockets do not.
/// Fails with [`ErrorKind::NotFound`] if the run has no files here.
pub fn pack(dirs: &Dirs, run: RunId, out: impl Write) -> io::Result<()> {
    let [spooled, kept] = dirs.results(run);
    let root = match tree::open_dir(CWD, spooled) {
        Err(error) if error.kind() == ErrorKind::NotFound => tree::open_dir(CWD, kept)?,
        other => other?,
    };
    // A builder that is dropped ends its archive, which would make a part look like the whole.
    let mut archive = Builder::new(Valve(Some(out)));
    let walked = tree::walk(&root, &mut |path, metadata, node| {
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
                // The stream must hold just as many bytes as its header says.
                archive.append_data(&mut header, path, file.chain(io::repeat(0)).take(metadata.len()))
            }
            Node::Link(target) => {
                header.set_entry_type(EntryType::Symlink);
                match header.set_link_name_literal(target.as_bytes()) {
                    Ok(()) => archive.append_data(&mut header, path, io::empty()),
                    Err(_too_long) => archive.append_link(&mut header, path, target),
                }
            }
        }
    });
    walked.inspect_err(|_| archive.get_mut().0 = None)?;
    archive.into_inner()?.flush()
}

/// A writer that can be shut.
struct Valve<W>(Option<W>);

impl<W: Write> Write for Valve<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.as_mut().ok_or(ErrorKind::BrokenPipe)?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.as_mut().ok_or(ErrorKind::BrokenPipe)?.flush()
    }
}
