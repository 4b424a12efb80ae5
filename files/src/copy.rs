//! Copies and hashes a file's bytes in constant memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};

use rustix::fs::{Advice, fadvise};

use crate::tree::sparse;

pub(crate) const BUFFER_BYTES: u64 = 256 << 10;
/// Writing to disk starts after this much, so that the final sync is short and holds up nobody else's.
const BACKLOG_BYTES: u64 = 16 << 20;

/// What a copy does with runs of zero bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ZeroRuns {
    Written,
    /// They become holes.
    Skipped,
}

/// Appends all of `input` to `file`, and returns its length. `inspect` sees each piece before it is written.
pub(crate) fn append_stream(
    mut input: impl BufRead,
    mut file: &File,
    zeros: ZeroRuns,
    mut inspect: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<u64> {
    let (mut total, mut backlog) = (0, 0);
    loop {
        let bytes = match input.fill_buf() {
            Ok([]) => return Ok(total),
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            other => other?,
        };
        inspect(bytes)?;
        match zeros {
            ZeroRuns::Written => file.write_all(bytes)?,
            ZeroRuns::Skipped => sparse::append(file, bytes)?,
        }
        let count = bytes.len();
        input.consume(count);
        total += count as u64;
        backlog += count as u64;
        if backlog >= BACKLOG_BYTES {
            // Pages that are still dirty are written, and stay in the cache.
            let start = file.stream_position()?.saturating_sub(backlog);
            let _ = fadvise(file, start, std::mem::take(&mut backlog).try_into().ok(), Advice::DontNeed);
        }
    }
}

/// Wraps `input` in a buffer no larger than `size` calls for.
pub(crate) fn buffered<R: Read>(input: R, size: u64) -> BufReader<R> {
    BufReader::with_capacity(size.clamp(1, BUFFER_BYTES) as usize, input)
}

/// Writes a file's bytes from `start` up to `end`.
pub(crate) fn send(mut file: &File, start: u64, end: u64, out: &mut impl Write) -> io::Result<()> {
    file.seek(SeekFrom::Start(start))?;
    let size = end.saturating_sub(start);
    if io::copy(&mut buffered(file.take(size), size), out)? < size {
        return Err(io::Error::new(ErrorKind::UnexpectedEof, "a file shrank while it was sent"));
    }
    Ok(())
}

/// Hashes the rest of a file.
pub(crate) fn hash(file: &File) -> io::Result<blake3::Hasher> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(file)?;
    Ok(hasher)
}
