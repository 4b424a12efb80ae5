//! Recognizes errors that come from a lack of resources, and so may pass by themselves.

use std::error::Error;
use std::io::{self, ErrorKind};

use rustix::io::Errno;

/// Whether the machine lacked disk space, inodes, quota, descriptors, processes or memory.
pub fn is_shortage(error: &io::Error) -> bool {
    let first: &(dyn Error + 'static) = error;
    let chain = std::iter::successors(Some(first), |&error| match error.downcast_ref::<io::Error>() {
        // The source of an `io::Error` is not the error that it wraps, but that one's source.
        Some(error) => error.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    });
    chain.filter_map(|error| error.downcast_ref::<io::Error>()).any(|error| {
        matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::OutOfMemory)
            || matches!(
                Errno::from_io_error(error),
                Some(Errno::MFILE | Errno::NFILE | Errno::AGAIN | Errno::NOBUFS)
            )
    })
}
