//! Finds the holes in a sparse file, and keeps them when it is written again.

use std::fs::{File, Metadata};
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// The most runs of data that a file is split into. Any holes after those are filled with zeros.
pub(crate) const MAX_EXTENTS: usize = 1 << 20;
/// A tar archive needs each run of data but the last to be a multiple of this.
const SECTOR_BYTES: u64 = 512;
/// The smallest hole that file systems commonly keep.
const PAGE_BYTES: u64 = 4096;

/// Where a file has data, in order, or `None` if it has no holes. It moves the file's position.
pub(crate) fn extents(file: &File, found: &Metadata) -> io::Result<Option<Vec<Range<u64>>>> {
    let size = found.len();
    if found.blocks().saturating_mul(SECTOR_BYTES) >= size {
        return Ok(None);
    }
    let (mut extents, mut at) = (Vec::new(), 0);
    while at < size {
        let start = match seek(file, SeekFrom::Data(at)) {
            Ok(start) if start < size => start,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(Errno::INVAL | Errno::OPNOTSUPP) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        let end = if extents.len() + 1 == MAX_EXTENTS { size } else { seek(file, SeekFrom::Hole(start))? };
        at = end.max(start + 1).next_multiple_of(SECTOR_BYTES).min(size);
        extents.push(start - start % SECTOR_BYTES..at);
    }
    // A compressed file is smaller on the disk too.
    Ok((data_bytes(&extents) < size).then_some(extents))
}

pub(crate) fn data_bytes(extents: &[Range<u64>]) -> u64 {
    extents.iter().map(|extent| extent.end - extent.start).sum()
}

/// Adds `bytes` to the end of `file`, and leaves holes where they are zero.
pub(crate) fn append(mut file: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let end = file.seek(io::SeekFrom::End(0))?;
        let (first, rest) = bytes.split_at(bytes.len().min((PAGE_BYTES - end % PAGE_BYTES) as usize));
        let is_hole = is_zero(first);
        let alike = rest.chunks(PAGE_BYTES as usize).take_while(|page| is_zero(page) == is_hole);
        let length = first.len() + alike.map(<[u8]>::len).sum::<usize>();
        if is_hole {
            file.set_len(end + length as u64)?;
        } else {
            file.write_all(&bytes[..length])?;
        }
        bytes = &bytes[length..];
    }
    Ok(())
}

fn is_zero(page: &[u8]) -> bool {
    *page == [0; PAGE_BYTES as usize][..page.len()]
}
