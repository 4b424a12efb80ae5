//! The files of a site's state directory, apart from those of the store and the keeper.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use common::{Channel, JobNo};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, Pid, fcntl_getlk};

use super::private_file;
use crate::Error;
use crate::net::SiteIdentity;
use crate::store::Db;

const LOCK_FILE: &str = "agent.lock";
/// Uploads lie beside users' results, since nothing else in the state directory may be an input.
const UPLOADS_DIR: &str = "results/uploads";

/// A state directory that this process has locked.
pub struct StateDir {
    root: PathBuf,
    _lock: File,
}

impl StateDir {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let failed = |cause| Error::Directory(path.into(), cause);
        let root = Self::prepare(path)?;
        let lock = private_file().open(root.join(LOCK_FILE)).map_err(failed)?;
        // Unlike an `flock`, this ends with the agent even if that is killed between a fork and its child's exec.
        match fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => {}
            Err(Errno::AGAIN | Errno::ACCESS) => return Err(Error::InUse(root)),
            Err(cause) => return Err(failed(cause.into())),
        }
        Ok(Self { root, _lock: lock })
    }

    /// Makes the directory if need be, checks that it is private and no newer release's, and gives its path
    /// without links.
    pub fn prepare(path: &Path) -> Result<PathBuf, Error> {
        let failed = |cause| Error::Directory(path.into(), cause);
        // Other users must be able to reach a root agent's socket, and nothing else.
        let mode = if crate::users::is_root() { 0o711 } else { 0o700 };
        DirBuilder::new().recursive(true).mode(mode).create(path).map_err(failed)?;
        let root = path.canonicalize().map_err(failed)?;
        // Whoever can rename files there could swap the site's key or its socket.
        let meta = root.metadata().map_err(failed)?;
        if meta.uid() != rustix::process::geteuid().as_raw() || meta.mode() & 0o002 != 0 {
            return Err(Error::NotPrivate(root));
        }
        Db::refuse_newer(&root).map_err(|error| Error::store(&root, error))?;
        runner::check_layout(&root).map_err(|error| Error::layout(&root, error))?;
        Ok(root)
    }

    /// Whether an agent has founded or joined a grid there.
    pub fn has_site(path: &Path) -> bool {
        !Db::is_absent(path)
    }

    /// Whether an agent runs there. The agent itself must not ask: to close the file would end its lock.
    pub fn is_in_use(path: &Path) -> bool {
        Self::lock_holder(path).is_some()
    }

    /// If an agent runs there, its process id, unless it is on another machine or in another container.
    pub fn lock_holder(path: &Path) -> Option<Option<i32>> {
        let lock = File::open(path.join(LOCK_FILE)).ok()?;
        let holder = fcntl_getlk(lock, &Flock::from(FlockType::WriteLock)).ok()??;
        Some(holder.pid.map(Pid::as_raw_pid))
    }

    /// Makes the folders that a site works in, and drops the uploads of requests that an earlier agent left.
    pub fn create_folders(&self) -> Result<runner::KeeperDirs, Error> {
        let logs = DirBuilder::new().recursive(true).mode(0o700).create(self.root.join("logs"));
        logs.map_err(|cause| Error::Directory(self.root.clone(), cause))?;
        let _ = fs::remove_dir_all(self.root.join(UPLOADS_DIR));
        runner::KeeperDirs::new(&self.root).map_err(|error| Error::layout(&self.root, error))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn socket(&self) -> PathBuf {
        self.root.join(api::SOCKET)
    }

    /// The file for an attempt's output, if that is too long for the store.
    pub fn log(&self, job: JobNo, index: u32, attempt: u32, channel: Channel) -> PathBuf {
        self.root.join(format!("logs/{}.{index}.{attempt}.{channel}", job.0))
    }

    /// Makes the folder for a user's results that have no other place, or cannot be written there. No other
    /// user can enter it.
    pub fn spare_results(&self, uid: u32) -> io::Result<PathBuf> {
        self.create_user_dir(self.results_of(uid), uid)
    }

    /// The path of [`Self::spare_results`], which may not exist.
    pub fn results_of(&self, uid: u32) -> PathBuf {
        self.root.join("results").join(uid.to_string())
    }

    /// A new folder for the files that come within one of a user's requests.
    pub fn new_upload(&self, uid: u32) -> io::Result<PathBuf> {
        self.create_user_dir(self.root.join(UPLOADS_DIR).join(uuid::Uuid::new_v4().to_string()), uid)
    }

    fn create_user_dir(&self, dir: PathBuf, uid: u32) -> io::Result<PathBuf> {
        // Each submit may ask, and to set a mode again would be a write to the disk.
        if dir.symlink_metadata().is_ok_and(|found| found.uid() == uid) {
            return Ok(dir);
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        if crate::users::is_root() {
            for parent in dir.ancestors().skip(1).take_while(|&parent| parent != self.root) {
                fs::set_permissions(parent, Permissions::from_mode(0o711))?;
            }
            lchown(&dir, Some(uid), None)?;
        }
        Ok(dir)
    }

    /// The site's key. One is made only for a site that has no store yet.
    pub(crate) fn identity(&self, is_new: bool) -> Result<SiteIdentity, Error> {
        let path = self.root.join("key");
        match fs::read(&path) {
            Ok(bytes) => {
                SiteIdentity::from_pkcs8(&bytes).map_err(|error| Error::Key(path, error.to_string()))
            }
            Err(error) if error.kind() == ErrorKind::NotFound && is_new => {
                let identity = SiteIdentity::generate();
                files::write_atomically(&path, identity.pkcs8())
                    .map_err(|cause| Error::Directory(path, cause))?;
                Ok(identity)
            }
            Err(error) => Err(Error::Key(path, error.to_string())),
        }
    }

    /// Where the agent listened last time.
    pub fn last_listen(&self) -> Option<String> {
        fs::read_to_string(self.root.join("listen")).ok()
    }

    pub fn save_listen(&self, listen: &str) -> io::Result<()> {
        if self.last_listen().as_deref() == Some(listen) {
            return Ok(());
        }
        files::write_atomically(&self.root.join("listen"), listen.as_bytes())
    }

    /// The TCP port that the API had last, if it has ever had one.
    pub fn last_http_port(&self) -> Option<u16> {
        fs::read_to_string(self.root.join("http-port")).ok()?.parse().ok()
    }

    pub fn save_http_port(&self, port: u16) -> io::Result<()> {
        if self.last_http_port() == Some(port) {
            return Ok(());
        }
        files::write_atomically(&self.root.join("http-port"), port.to_string().as_bytes())
    }
}
