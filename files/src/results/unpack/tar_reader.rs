//! Reads the tar stream that `pack` writes, from a site that is not trusted.
//!
//! The tar crate parses each header. Its own reader would hold names of any size in memory, take a stream that
//! is cut short for a whole one, and turn each hole of a sparse file into zeros.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header, PaxExtensions};

use crate::results::pack::BLOCK_BYTES;
use crate::tree::mode_and_time::{ModeAndTime, safe_mode};
use crate::tree::sparse::{self, MAX_EXTENTS};

/// The most that a long name, or an entry's further attributes, may take.
const EXTENSION_BYTES: u64 = 128 << 10;

/// One file, folder or link in a tar stream.
pub(super) struct TarEntry {
    pub path: PathBuf,
    pub attributes: ModeAndTime,
    pub kind: TarEntryKind,
}

pub(super) enum TarEntryKind {
    Dir,
    /// The data of its extents follows in the stream, end to end.
    File {
        size: u64,
        extents: Vec<Range<u64>>,
    },
    Symlink(PathBuf),
    /// Another name for the earlier file at this path.
    HardLink(PathBuf),
}

/// Reads a tar stream entry by entry. Reading from it gives the last entry's data, all of which must be read before the
/// next entry.
pub(super) struct TarReader<R> {
    input: R,
    position: u64,
}

impl<R: Read> TarReader<R> {
    pub fn new(input: R) -> Self {
        Self { input, position: 0 }
    }

    /// Returns `None` once the whole stream has been read.
    pub fn next_entry(&mut self) -> io::Result<Option<TarEntry>> {
        let (mut path, mut target, mut pax) = (None, None, None);
        loop {
            let Some(header) = self.header()? else { return Ok(None) };
            let extension = match header.entry_type() {
                EntryType::GNULongName => &mut path,
                EntryType::GNULongLink => &mut target,
                EntryType::XHeader => &mut pax,
                _ => return self.entry(&header, path, target, pax).map(Some),
            };
            let size = header.entry_size()?;
            if size > EXTENSION_BYTES || extension.is_some() {
                return Err(malformed("a header is too long"));
            }
            self.read_exact(extension.insert(vec![0; size as usize]))?;
        }
    }

    fn entry(
        &mut self,
        header: &Header,
        path: Option<Vec<u8>>,
        target: Option<Vec<u8>>,
        pax: Option<Vec<u8>>,
    ) -> io::Result<TarEntry> {
        let path = to_path(&path.unwrap_or_else(|| header.path_bytes().into()));
        let target = to_path(&target.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into()));
        let (stored, entry_type) = (header.entry_size()?, header.entry_type());
        let kind = match entry_type {
            EntryType::Regular => {
                TarEntryKind::File { size: stored, extents: std::iter::once(0..stored).collect() }
            }
            EntryType::GNUSparse => self.sparse_file(header, stored)?,
            EntryType::Directory if stored == 0 => TarEntryKind::Dir,
            EntryType::Symlink if stored == 0 && !target.as_os_str().is_empty() => {
                TarEntryKind::Symlink(target)
            }
            EntryType::Link if stored == 0 => TarEntryKind::HardLink(target),
            _ => return Err(malformed(&format!("{path:?} is not a plain file, a directory or a link"))),
        };
        let seconds = Duration::from_secs(header.mtime().unwrap_or(0));
        let modified = pax.and_then(|pax| exact_time(&pax)).unwrap_or(seconds);
        let attributes = ModeAndTime { mode: safe_mode(header.mode()?, entry_type.is_dir()), modified };
        Ok(TarEntry { path, attributes, kind })
    }

    fn sparse_file(&mut self, header: &Header, stored: u64) -> io::Result<TarEntryKind> {
        let bad_map = || malformed("a sparse file's map is malformed");
        let gnu = header.as_gnu().ok_or_else(bad_map)?;
        let (size, mut extents) = (gnu.real_size()?, Vec::<Range<u64>>::new());
        let mut add = |fields: &[GnuSparseHeader]| {
            for field in fields.iter().filter(|field| !field.is_empty()) {
                let start = field.offset()?;
                let end = start.checked_add(field.length()?).ok_or_else(bad_map)?;
                let is_in_order = extents.last().is_none_or(|last| last.end <= start);
                // The map ends with one more extent, which is empty.
                if !is_in_order || end > size || extents.len() > MAX_EXTENTS {
                    return Err(bad_map());
                }
                extents.push(start..end);
            }
            Ok(())
        };
        add(&gnu.sparse)?;
        let (mut more, mut is_extended) = (GnuExtSparseHeader::new(), gnu.is_extended());
        while is_extended {
            self.read_exact(more.as_mut_bytes())?;
            if more.sparse[0].is_empty() {
                return Err(bad_map());
            }
            add(&more.sparse)?;
            is_extended = more.is_extended();
        }
        if sparse::data_bytes(&extents) != stored || i64::try_from(size).is_err() {
            return Err(bad_map());
        }
        Ok(TarEntryKind::File { size, extents })
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        let mut header = Header::new_old();
        let padding = (self.position.wrapping_neg() % BLOCK_BYTES) as usize;
        self.read_exact(&mut header.as_mut_bytes()[..padding])?;
        self.read_exact(header.as_mut_bytes())?;
        if *header.as_bytes() == [0; BLOCK_BYTES as usize] {
            return self.end().map(|()| None);
        }
        let mut expected = header.clone();
        expected.set_cksum();
        if header.cksum().ok() != expected.cksum().ok() {
            return Err(out_of_step());
        }
        Ok(Some(header))
    }

    /// Just one more block of zeros must follow. The transport may report a bad checksum only at its end.
    fn end(&mut self) -> io::Result<()> {
        let mut rest = Vec::new();
        self.input.by_ref().take(BLOCK_BYTES + 1).read_to_end(&mut rest)?;
        if rest == [0; BLOCK_BYTES as usize] { Ok(()) } else { Err(out_of_step()) }
    }
}

impl<R: Read> Read for TarReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the files were cut short"));
        }
        self.position += count as u64;
        Ok(count)
    }
}

/// A long name ends with a NUL.
fn to_path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes.strip_suffix(b"\0").unwrap_or(bytes)).into()
}

fn exact_time(pax: &[u8]) -> Option<Duration> {
    let field = PaxExtensions::new(pax).flatten().find(|field| field.key() == Ok("mtime"))?;
    let (seconds, fraction) = field.value().ok()?.split_once('.')?;
    let nanoseconds = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Duration::new(seconds.parse().ok()?, nanoseconds))
}

fn malformed(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}

/// A stream that was resumed after its files had changed does not fit together. One from the start will.
fn out_of_step() -> io::Error {
    io::Error::other("the files were damaged on their way")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sparse(size: u64, stored: u64, map: &[(u64, u64)]) -> io::Result<Option<TarEntry>> {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::GNUSparse);
        header.set_mode(0o644);
        header.set_size(stored);
        let gnu = header.as_gnu_mut().unwrap();
        gnu.set_real_size(size);
        for (field, &(offset, length)) in gnu.sparse.iter_mut().zip(map) {
            field.set_offset(offset);
            field.set_length(length);
        }
        header.set_cksum();
        TarReader::new(&header.as_bytes()[..]).next_entry()
    }

    #[test]
    fn a_sparse_files_map_must_be_in_order_and_agree_with_its_sizes() {
        assert!(sparse(4096, 512, &[(1024, 512), (4096, 0)]).is_ok());
        assert!(sparse(4096, 1024, &[(1024, 512), (1024, 512)]).is_err());
        assert!(sparse(4096, 512, &[(4096, 512)]).is_err());
        assert!(sparse(4096, 1024, &[(0, 512)]).is_err());
        assert!(sparse(u64::MAX, 512, &[(u64::MAX - 1, 512)]).is_err());
        assert!(sparse(u64::MAX, 0, &[]).is_err());
    }

    #[test]
    fn zeros_in_the_middle_of_a_stream_are_not_its_end() {
        assert!(TarReader::new(&[0; 1024][..]).next_entry().unwrap().is_none());
        assert!(TarReader::new(&[0; 512][..]).next_entry().is_err());
        assert!(TarReader::new(&[0; 2048][..]).next_entry().is_err());
    }
}
