//! Streams of bytes from work that blocks: a file that may still grow, or whatever a function writes.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::mpsc;

use crate::blocking;

pub const PIECE_BYTES: usize = 256 << 10;
/// How often a log that is being followed is looked at. Its end is announced, and does not wait for this.
const TAIL: Duration = Duration::from_millis(25);

pub type Pieces = BoxStream<'static, io::Result<Bytes>>;

/// A file from `offset`, and then what is added to it while `may_grow`. A missing file is an empty one.
pub fn read_file(path: PathBuf, offset: u64, may_grow: impl Fn() -> bool + Send + 'static) -> Pieces {
    let pieces =
        stream::try_unfold((None, path, may_grow), move |(mut file, mut path, may_grow)| async move {
            loop {
                let (growing, piece) = (may_grow(), Vec::with_capacity(PIECE_BYTES));
                let read;
                (read, file, path) =
                    blocking(move || (read_piece(&mut file, &path, offset, piece), file, path)).await;
                let piece = read?;
                if !piece.is_empty() {
                    return Ok(Some((piece.into(), (file, path, may_grow))));
                }
                if !growing {
                    return Ok(None);
                }
                tokio::time::sleep(TAIL).await;
            }
        });
    pieces.boxed()
}

/// A missing file is an empty one.
pub async fn file_length(path: PathBuf) -> io::Result<u64> {
    match tokio::fs::metadata(path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
        file => Ok(file?.len()),
    }
}

/// Opens the file at `offset` as soon as it exists.
fn read_piece(file: &mut Option<File>, path: &Path, offset: u64, mut piece: Vec<u8>) -> io::Result<Vec<u8>> {
    if file.is_none() {
        match File::open(path) {
            Ok(opened) => _ = file.insert(opened).seek(SeekFrom::Start(offset.min(1 << 40)))?,
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    if let Some(file) = file {
        rustix::io::retry_on_intr(|| rustix::io::read(&*file, rustix::buffer::spare_capacity(&mut piece)))?;
    }
    Ok(piece)
}

/// What a function that blocks writes. It is held up while the pieces are not taken.
pub fn written(write: impl FnOnce(&mut BufWriter<PieceWriter>) -> io::Result<()> + Send + 'static) -> Pieces {
    let (sender, mut receiver) = mpsc::channel(4);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(PIECE_BYTES, PieceWriter(sender));
        if let Err(error) = write(&mut out).and_then(|()| out.flush()) {
            let _ = out.into_parts().0.0.blocking_send(Err(error));
        }
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
}

pub struct PieceWriter(mpsc::Sender<io::Result<Bytes>>);

impl Write for PieceWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        self.0.blocking_send(Ok(Bytes::copy_from_slice(piece))).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
