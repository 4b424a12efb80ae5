//! Puts time limits on file work on users' paths, any of which may be on a mount that hangs.
//!
//! No thread can be called back from the kernel, so work that is given up on runs on, and may still take effect.
//! Such threads are counted, and can take only a part of the runtime's pool of 512.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::blocking;

/// The time limit of work that takes only a few system calls.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(20);
/// How often the mounts of longer work are checked.
const MOUNT_CHECK_INTERVAL: Duration = Duration::from_secs(5);

static BRIEF_THREADS: Semaphore = Semaphore::const_new(96);
static LONG_THREADS: Semaphore = Semaphore::const_new(96);
static CHECK_THREADS: Semaphore = Semaphore::const_new(32);

/// Runs work that takes a few calls, and gives it up after a fixed time.
///
/// The work should call [`runner::check_mounts`] on its paths. It then fails sooner, names the mount, and
/// leaves no thread behind.
pub async fn brief<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    timeout(BRIEF_TIMEOUT, with_thread_permit(&BRIEF_THREADS, work)).await.map_err(|_| {
        let cause = format!("a file system has not answered in {} seconds", BRIEF_TIMEOUT.as_secs());
        io::Error::new(ErrorKind::ResourceBusy, cause)
    })
}

/// Runs work of any length, if and for as long as the mounts of `paths` answer.
pub async fn long<T: Send + 'static>(
    paths: Vec<PathBuf>,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let paths = Arc::from(paths);
    check_mounts(Arc::clone(&paths)).await?;
    let mut work = std::pin::pin!(with_thread_permit(&LONG_THREADS, work));
    loop {
        let next_check = async {
            sleep(MOUNT_CHECK_INTERVAL).await;
            check_mounts(Arc::clone(&paths)).await
        };
        tokio::select! {
            result = &mut work => return Ok(result),
            checked = next_check => checked?,
        }
    }
}

/// Fails as `ResourceBusy`, and names the mount, if a call on one of the paths would hang.
pub async fn check_mounts(paths: Arc<[PathBuf]>) -> io::Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    Ok(with_thread_permit(&CHECK_THREADS, move || {
        paths.iter().try_for_each(|path| runner::check_mounts(path))
    })
    .await?)
}

/// Whether the work may succeed later by itself: the site was short of something, or a server did not answer.
pub fn is_transient(error: &io::Error) -> bool {
    error.kind() == ErrorKind::ResourceBusy || files::is_shortage(error)
}

async fn with_thread_permit<T: Send + 'static>(
    threads: &'static Semaphore,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let permit = threads.acquire().await;
    blocking(move || {
        let _permit = permit;
        work()
    })
    .await
}
