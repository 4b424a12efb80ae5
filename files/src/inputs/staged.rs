//! Copies a job's inputs into its directory, and tells afterwards which of them it has changed.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Bound;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use common::Digest;
use rustix::fs::{AtFlags, CWD, StatxFlags, fstatfs, linkat, statx, symlinkat};

use super::blob_store::BlobStore;
use super::manifest::{Manifest, ManifestEntry, ManifestFile, invalid};
use crate::copy::hash;
use crate::disk;
use crate::tree::mode_and_time::{ModeAndTime, set_mode};
use crate::tree::sparse;
use crate::tree::{self, ParentDirCache, TreeNode, set_owner};

/// This much is copied between two checks of whether the run is still wanted.
const COPY_STEP_BYTES: u64 = 16 << 20;
/// The coarsest clock of any file system.
const LONGEST_TICK: Duration = Duration::from_secs(2);

/// A record of the inputs that were copied into one directory, by which changes to them are found.
#[derive(Default)]
pub struct StagedInputs {
    manifest: Manifest,
    stamps: HashMap<OsString, FileStamp>,
    /// On tmpfs, a write through a mapping moves none of a file's times, so its content must be compared too.
    is_in_memory: bool,
}

/// How something in a job's directory compares with the input that was staged there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum InputState {
    Untouched,
    /// An input folder with another mode, or one that was made again. What it holds may be untouched.
    FolderChanged,
    /// It is new, or has been written, touched, linked or given a mode since it was staged, even if its bytes are the
    /// same.
    Changed,
}

/// What identifies an unchanged file. No job can set a file's time of change. A directory's time moves with each entry,
/// and so is left out.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FileStamp {
    inode: u64,
    mode: u32,
    changed: Option<(i64, i64)>,
}

impl FileStamp {
    fn of(found: &Metadata) -> Self {
        let changed = found.is_file().then(|| changed(found));
        Self { inode: found.ino(), mode: found.mode(), changed }
    }
}

impl StagedInputs {
    /// Copies the inputs into the empty directory `work`. It gives up with an error once `stopped` returns true.
    /// A folder whose mode is not known gets `folder_mode`.
    pub fn copy_into(
        blobs: &BlobStore,
        manifest: Digest,
        work: &Path,
        owner: Option<(u32, u32)>,
        folder_mode: u32,
        stopped: &dyn Fn() -> bool,
    ) -> io::Result<Self> {
        let (manifest, root) = (blobs.manifest(manifest)?, tree::open_dir(CWD, work)?);
        if let Some((uid, _)) = owner {
            if root.metadata()?.uid() != uid {
                return Err(io::Error::other("its directory has been replaced"));
            }
            // Until all is there, the account's other processes are kept out.
            fchown(&root, Some(rustix::process::geteuid().as_raw()), None)?;
        }
        let (mut parents, mut stamps) = (ParentDirCache::new(&root), HashMap::<OsString, _>::new());
        // The names that each hard-linked file has been given.
        let mut groups = HashMap::<_, Vec<&Path>>::new();
        for (path, entry) in manifest.entries() {
            let (dir, name) = parents.parent_of(path)?;
            let made = match entry {
                ManifestEntry::Dir(mode) => {
                    let made = tree::enter(dir, name, 0o700)?;
                    set_mode(&made, mode.unwrap_or(folder_mode));
                    made
                }
                ManifestEntry::Link(target) => {
                    symlinkat(target, dir, name)?;
                    tree::pin(dir, name)?
                }
                ManifestEntry::File(content) => {
                    let group = content.link_group.map(|id| groups.entry((id, content.digest)).or_default());
                    match group {
                        Some(names) if !names.is_empty() && link(&root, names[0], dir, name).is_ok() => {
                            names.push(path);
                            tree::pin(dir, name)?
                        }
                        Some(names) if names.is_empty() => {
                            names.push(path);
                            copy(blobs, content, dir, name, stopped)?
                        }
                        _ => copy(blobs, content, dir, name, stopped)?,
                    }
                }
            };
            set_owner(&made, owner)?;
            stamps.insert(path.into(), FileStamp::of(&made.metadata()?));
        }
        drop(parents);
        // Each new name has moved the file's time of change.
        for names in groups.into_values() {
            let last = stamps[names[names.len() - 1].as_os_str()];
            stamps.extend(names.into_iter().map(|name| (name.into(), last)));
        }
        set_owner(&root, owner)?;
        await_tick(&root, stamps.values().filter_map(|stamp| stamp.changed).max())?;
        Ok(Self { manifest, stamps, is_in_memory: fstatfs(&root)?.f_type as u64 == libc::TMPFS_MAGIC as u64 })
    }

    /// Describes inputs that another process staged. Only their content, mode and time can tell them from changed ones.
    pub fn from_manifest(blobs: &BlobStore, manifest: Digest) -> io::Result<Self> {
        Ok(Self { manifest: blobs.manifest(manifest)?, ..Self::default() })
    }

    pub fn is_empty(&self) -> bool {
        self.manifest.entries().is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.stamps.len()
    }

    /// Whether `path`, which is `name` in `dir`, is a file just as it was staged. It takes one system call.
    pub(crate) fn is_untouched_file(&self, dir: &File, name: &OsStr, path: &Path) -> bool {
        let wanted = StatxFlags::INO | StatxFlags::TYPE | StatxFlags::MODE | StatxFlags::CTIME;
        !self.is_in_memory
            && self.stamps.get(path.as_os_str()).is_some_and(|staged_stamp| {
                statx(dir, name, AtFlags::SYMLINK_NOFOLLOW, wanted).is_ok_and(|found| {
                    let changed = Some((found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec.into()));
                    *staged_stamp == FileStamp { inode: found.stx_ino, mode: found.stx_mode.into(), changed }
                })
            })
    }

    /// Whether `path` is an input folder that was not empty.
    pub(crate) fn has_entries_in(&self, path: &Path) -> bool {
        let mut from_here =
            self.manifest.entries().range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        from_here.next().is_some_and(|(first, _)| first == path)
            && from_here.next().is_some_and(|(second, _)| second.starts_with(path))
    }

    pub(crate) fn state(&self, path: &Path, found: &Metadata, node: &TreeNode) -> io::Result<InputState> {
        let is_as_staged =
            self.stamps.get(path.as_os_str()).map(|staged_stamp| *staged_stamp == FileStamp::of(found));
        let now = ModeAndTime::of(found);
        let is_untouched = match (self.manifest.entries().get(path), node) {
            (Some(ManifestEntry::Dir(mode)), TreeNode::Dir(_)) => {
                let is_same = is_as_staged.unwrap_or(mode.is_none_or(|mode| mode == now.mode));
                return Ok(if is_same { InputState::Untouched } else { InputState::FolderChanged });
            }
            (Some(ManifestEntry::Link(target)), TreeNode::Link(text)) => {
                target.as_os_str() == text && is_as_staged != Some(false)
            }
            (Some(ManifestEntry::File(content)), TreeNode::File(file)) => match is_as_staged {
                Some(true) if self.is_in_memory => hash(file)?.finalize() == content.digest.0,
                Some(is_as_staged) => is_as_staged,
                None => {
                    (found.len(), now.mode) == (content.size, content.mode)
                        && now.modified == Duration::from_nanos(content.modified)
                        && hash(file)?.finalize() == content.digest.0
                }
            },
            _ => false,
        };
        Ok(if is_untouched { InputState::Untouched } else { InputState::Changed })
    }
}

fn link(root: &File, first: &Path, dir: &File, name: &OsStr) -> io::Result<()> {
    let mut parents = ParentDirCache::new(root);
    let (holder, first) = parents.parent_of(first)?;
    Ok(linkat(holder, first, dir, name, AtFlags::empty())?)
}

/// Between files, `io::copy` stays in the kernel, which shares the blocks where it can.
fn copy(
    blobs: &BlobStore,
    content: &ManifestFile,
    dir: &File,
    name: &OsStr,
    stopped: &dyn Fn() -> bool,
) -> io::Result<File> {
    let (mut blob, mut file) = (File::open(blobs.blob(content.digest))?, tree::create(dir, name, 0o600)?);
    let found = blob.metadata()?;
    if found.len() != content.size {
        return Err(invalid("a stored file has the wrong size".into()));
    }
    let mut extents = std::iter::once(0..content.size).collect();
    if content.sparse_bytes.is_some() {
        extents = sparse::extents(&blob, &found)?.unwrap_or(extents);
        blob.rewind()?;
        file.set_len(content.size)?;
    }
    for extent in extents {
        if extent.start > 0 {
            blob.seek(SeekFrom::Start(extent.start))?;
            file.seek(SeekFrom::Start(extent.start))?;
        }
        for start in extent.clone().step_by(COPY_STEP_BYTES as usize) {
            if stopped() {
                return Err(ErrorKind::Interrupted.into());
            }
            io::copy(&mut (&blob).take(COPY_STEP_BYTES.min(extent.end - start)), &mut file)?;
        }
    }
    disk::check_written(&file)?;
    ModeAndTime { mode: content.mode, modified: Duration::from_nanos(content.modified) }.apply(&file);
    Ok(file)
}

/// Waits until the file system's clock has passed `latest`, so that any write shows in a file's time.
fn await_tick(root: &File, latest: Option<(i64, i64)>) -> io::Result<()> {
    let start = Instant::now();
    loop {
        root.set_modified(SystemTime::now())?;
        if Some(changed(&root.metadata()?)) > latest || start.elapsed() > LONGEST_TICK {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn changed(found: &Metadata) -> (i64, i64) {
    (found.ctime(), found.ctime_nsec())
}
