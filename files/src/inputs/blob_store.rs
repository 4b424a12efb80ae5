//! Stores the inputs that come from one origin, each file under the hash of its content.
//!
//! `blobs` holds files, and `lists` their manifests. A name with no extension is whole and on disk, and so
//! is all that such a manifest lists. Work begins by making an unfinished list, so that what an interrupted attempt
//! leaves behind is always found.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use common::{Digest, SiteId};

use super::manifest::Manifest;
use crate::disk;
use crate::tree::MAX_FILES_SYNCED_SINGLY;
use crate::tree::usage::DiskAmount;

/// Inputs never take the last of the disk, which the site needs for its store.
const FREE_BYTES_LEFT: u64 = 64 << 20;
/// Most file systems give a file its space in blocks of this size.
const BLOCK_BYTES: u64 = 4096;
const UNFINISHED_EXTENSION: &str = "part";

/// The stored inputs of one origin. Every method blocks.
#[derive(Clone, Debug)]
pub struct BlobStore {
    root: PathBuf,
}

/// A stored manifest, or what is left of one.
pub struct ListedManifest {
    path: PathBuf,
    pub digest: Option<Digest>,
    pub unused_for: Duration,
}

impl BlobStore {
    pub fn new(state_dir: impl AsRef<Path>, origin: SiteId) -> Self {
        Self { root: inputs_dir(state_dir.as_ref()).join(hex(Digest(origin.0))) }
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    /// The sites whose inputs are or were stored here.
    pub fn origins(state_dir: impl AsRef<Path>) -> io::Result<Vec<SiteId>> {
        Ok(children(&inputs_dir(state_dir.as_ref()))?
            .iter()
            .filter_map(|path| named(path))
            .map(|name| SiteId(name.0))
            .collect())
    }

    /// Whether a manifest and all its files are here. Asking counts as a use of the manifest.
    pub fn has_all(&self, manifest: Digest) -> bool {
        let Ok(list) = File::open(self.list(manifest)) else { return false };
        let _ = list.set_modified(SystemTime::now());
        true
    }

    pub fn has(&self, blob: Digest) -> bool {
        self.blob(blob).exists()
    }

    /// Whether less than a tenth of the disk is free.
    pub fn is_cramped(&self) -> bool {
        rustix::fs::statvfs(&self.root).is_ok_and(|disk| disk.f_bavail < disk.f_blocks / 10)
    }

    pub fn listed(&self) -> io::Result<Vec<ListedManifest>> {
        let describe = |path: PathBuf| {
            let used = path.metadata().and_then(|found| found.modified()).ok();
            let unused_for = used.and_then(|used| used.elapsed().ok()).unwrap_or_default();
            ListedManifest { digest: named(&path), unused_for, path }
        };
        Ok(children(&self.root.join("lists"))?.into_iter().map(describe).collect())
    }

    /// Deletes all but these manifests and their files. Nothing may be added meanwhile.
    pub fn retain(&self, keep: impl Fn(&ListedManifest) -> bool) -> io::Result<()> {
        let (mut wanted, mut to_delete) = (HashSet::new(), Vec::new());
        for listed in self.listed()? {
            if keep(&listed) {
                match Manifest::decode(&fs::read(&listed.path)?) {
                    Ok(manifest) => wanted.extend(manifest.files().map(|file| file.digest)),
                    Err(_) if listed.path.extension().is_some() => {}
                    Err(error) => return Err(error),
                }
            } else {
                // The manifest is renamed first, since its name promises that its files are here.
                to_delete.push(draft_in(&self.root.join("lists")));
                fs::rename(&listed.path, &to_delete[to_delete.len() - 1])?;
            }
        }
        File::open(self.root.join("lists"))?.sync_all()?;
        let mut blobs = children(&self.root.join("blobs"))?;
        blobs.retain(|path| !named(path).is_some_and(|digest| wanted.contains(&digest)));
        blobs.iter().chain(&to_delete).try_for_each(fs::remove_file)
    }

    /// The disk space that all of this origin's files take, whole or not.
    pub fn stored_bytes(&self) -> u64 {
        let blobs = children(&self.root.join("blobs")).unwrap_or_default();
        blobs.iter().filter_map(|path| path.metadata().ok()).map(|found| found.blocks() * 512).sum()
    }

    /// The disk space that a copy of a manifest's files takes. For sparse files it is less than their length.
    pub fn copy_size(&self, manifest: Digest) -> io::Result<DiskAmount> {
        let (manifest, mut bytes) = (self.manifest(manifest)?, 0u64);
        for file in manifest.files() {
            let stored = self.blob(file.digest).metadata()?.blocks().saturating_mul(512);
            bytes = bytes.saturating_add(stored.min(file.size.next_multiple_of(BLOCK_BYTES)));
        }
        Ok(DiskAmount { bytes, inodes: manifest.entries().len() as u64 })
    }

    pub(crate) fn manifest(&self, digest: Digest) -> io::Result<Manifest> {
        Manifest::decode(&fs::read(self.list(digest))?)
    }

    pub(crate) fn blob(&self, digest: Digest) -> PathBuf {
        self.root.join("blobs").join(hex(digest))
    }

    pub(crate) fn list(&self, digest: Digest) -> PathBuf {
        self.root.join("lists").join(hex(digest))
    }

    /// A new name for a blob whose digest is not known yet.
    pub(super) fn draft_blob(&self) -> PathBuf {
        draft_in(&self.root.join("blobs"))
    }

    pub(super) fn draft_list(&self) -> PathBuf {
        draft_in(&self.root.join("lists"))
    }

    pub(super) fn prepare(&self) -> io::Result<()> {
        for dir in ["blobs", "lists"].map(|name| self.root.join(name)).iter().filter(|dir| !dir.exists()) {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            dir.ancestors().take(4).try_for_each(|dir| File::open(dir)?.sync_all())?;
        }
        Ok(())
    }

    pub(super) fn check_room(&self, bytes: u64) -> io::Result<()> {
        let free = disk::free_bytes(&File::open(&self.root)?)?.unwrap_or(u64::MAX);
        if bytes <= free.saturating_sub(FREE_BYTES_LEFT) {
            return Ok(());
        }
        let (bytes, free) = (bytes.saturating_add(FREE_BYTES_LEFT) >> 20, free >> 20);
        let whole = disk::size(&self.root).unwrap_or(u64::MAX) >> 20;
        if bytes > whole {
            // This is no shortage, since no waiting would end it.
            let message = format!(
                "the site's state disk needs {bytes} MiB free and the whole disk has {whole}: send less, or use a larger disk"
            );
            return Err(io::Error::new(ErrorKind::FileTooLarge, message));
        }
        let message = format!("the site's state disk needs {bytes} MiB free and has {free}: make room there");
        Err(io::Error::new(ErrorKind::StorageFull, message))
    }
}

/// Syncs drafts, which must share a directory, and then renames each to its final name.
pub(super) fn publish(drafts: &[(PathBuf, PathBuf)]) -> io::Result<()> {
    let Some(dir) = drafts.first().and_then(|(draft, _)| draft.parent()) else { return Ok(()) };
    let dir = File::open(dir)?;
    if drafts.len() > MAX_FILES_SYNCED_SINGLY {
        rustix::fs::syncfs(&dir)?;
    } else {
        drafts.iter().try_for_each(|(draft, _)| File::open(draft)?.sync_all())?;
    }
    drafts.iter().try_for_each(|(draft, name)| fs::rename(draft, name))?;
    dir.sync_all()
}

/// Where a blob or a list grows while it comes from another site.
pub(super) fn unfinished(path: &Path) -> PathBuf {
    path.with_extension(UNFINISHED_EXTENSION)
}

pub(super) fn hex(digest: Digest) -> String {
    blake3::Hash::from_bytes(digest.0).to_string()
}

pub(super) fn from_hex(text: &str) -> Option<Digest> {
    blake3::Hash::from_hex(text).ok().map(|hash| Digest(hash.into()))
}

fn inputs_dir(state_dir: &Path) -> PathBuf {
    state_dir.join("inputs")
}

fn draft_in(dir: &Path) -> PathBuf {
    unfinished(&dir.join(uuid::Uuid::new_v4().to_string()))
}

fn named(path: &Path) -> Option<Digest> {
    from_hex(path.file_stem()?.to_str()?)
}

fn children(dir: &Path) -> io::Result<Vec<PathBuf>> {
    match dir.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_system_that_counts_no_blocks_is_not_taken_for_full() {
        assert!(BlobStore { root: "/proc".into() }.check_room(1 << 20).is_ok());
    }
}
