//! Streams of bytes from work that blocks: a file that may still grow, or whatever a function writes.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::mpsc;

use crate::blocking;

/// The size of the largest chunk.
pub const CHUNK_BYTES: usize = 256 << 10;
/// How often a log that is being followed is looked at. Its end is announced, and does not wait for this.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(25);

/// Bytes that come in chunks of at most [`CHUNK_BYTES`].
pub type ChunkStream = BoxStream<'static, io::Result<Bytes>>;

/// Streams a file from `offset`, and then what is added to it while `may_grow`. A missing file counts as
/// empty.
pub fn read_file(path: PathBuf, offset: u64, may_grow: impl Fn() -> bool + Send + 'static) -> ChunkStream {
    let chunks =
        stream::try_unfold((None, path, may_grow), move |(mut file, mut path, may_grow)| async move {
            loop {
                let growing = may_grow();
                let chunk = Vec::with_capacity(CHUNK_BYTES);
                let read;
                (read, file, path) =
                    blocking(move || (read_chunk(&mut file, &path, offset, chunk), file, path)).await;
                let chunk = read?;
                if !chunk.is_empty() {
                    return Ok(Some((chunk.into(), (file, path, may_grow))));
                }
                if !growing {
                    return Ok(None);
                }
                tokio::time::sleep(FOLLOW_INTERVAL).await;
            }
        });
    chunks.boxed()
}

/// Returns a file's length, which is 0 if it is missing.
pub async fn file_length(path: PathBuf) -> io::Result<u64> {
    match tokio::fs::metadata(path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
        file => Ok(file?.len()),
    }
}

/// Opens the file at `offset` as soon as it exists.
fn read_chunk(file: &mut Option<File>, path: &Path, offset: u64, mut chunk: Vec<u8>) -> io::Result<Vec<u8>> {
    if file.is_none() {
        match File::open(path) {
            Ok(opened) => {
                file.insert(opened).seek(SeekFrom::Start(offset.min(1 << 40)))?;
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    if let Some(file) = file {
        rustix::io::retry_on_intr(|| rustix::io::read(&*file, rustix::buffer::spare_capacity(&mut chunk)))?;
    }
    Ok(chunk)
}

/// Streams what a blocking function writes. The function is held up while the chunks are not taken.
pub fn from_writer(
    write: impl FnOnce(&mut BufWriter<ChunkWriter>) -> io::Result<()> + Send + 'static,
) -> ChunkStream {
    let (sender, mut receiver) = mpsc::channel(4);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, ChunkWriter(sender));
        if let Err(error) = write(&mut out).and_then(|()| out.flush()) {
            let _ = out.into_parts().0.0.blocking_send(Err(error));
        }
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
}

/// The writing end of [`from_writer`].
pub struct ChunkWriter(mpsc::Sender<io::Result<Bytes>>);

impl Write for ChunkWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.0.blocking_send(Ok(Bytes::copy_from_slice(chunk))).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
