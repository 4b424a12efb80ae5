//! Takes a snapshot of a job's inputs: each file is read once, and stored under its hash.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;

use common::{Digest, SiteId};

use super::blob_store::{BlobStore, publish};
use super::manifest::{Manifest, ManifestEntry, ManifestFile, invalid, normalized};
use super::sources::{self, InputSelection, InputSource};
use crate::FileRights;
use crate::copy::{BUFFER_BYTES, ZeroRuns, append_stream, buffered};
use crate::tree::TreeNode;
use crate::tree::mode_and_time::ModeAndTime;
use crate::tree::sparse;

/// The most files that may be open while they wait to be stored.
const OPEN_FILES_AHEAD: usize = 16;

/// Inputs that are stored already.
pub struct StoredInputs {
    pub manifest: Digest,
    /// The names of the files to keep. With `None`, all are kept.
    pub only: Option<Vec<PathBuf>>,
}

impl StoredInputs {
    fn read(self, blobs: &BlobStore) -> io::Result<Manifest> {
        let all = blobs.manifest(self.manifest)?;
        let Some(names) = self.only else { return Ok(all) };
        let mut kept = Manifest::default();
        for name in names {
            if let Some(entry) = all.entries().get(&normalized(&name)) {
                kept.add(&name, entry.clone())?;
            }
        }
        Ok(kept)
    }
}

/// Blocks until the inputs are on disk. Returns the manifest of these and of all in `base`, and the bytes
/// that a site without any of them would fetch.
pub fn snapshot(
    state_dir: impl AsRef<Path>,
    site: SiteId,
    account: Option<&impl FileRights>,
    base: Option<StoredInputs>,
    selection: InputSelection<'_>,
) -> io::Result<(Digest, u64)> {
    let state_dir = state_dir.as_ref();
    let blobs = BlobStore::new(state_dir, site);
    blobs.prepare()?;
    let mut manifest = base.map(|base| base.read(&blobs)).transpose()?.unwrap_or_default();
    let list = blobs.draft_list();
    File::create_new(&list)?;
    let mut drafts = NewBlobs { blobs: &blobs, new: HashMap::new(), linked: HashMap::new() };
    // The user's rights open the files, and the agent's store them.
    thread::scope(|scope| {
        let (sender, found) = mpsc::sync_channel(OPEN_FILES_AHEAD);
        let finder = thread::Builder::new().spawn_scoped(scope, move || {
            let mut send =
                |source, node| sender.send((source, node)).map_err(|_| ErrorKind::BrokenPipe.into());
            FileRights::act_as(account, move || sources::find(selection, state_dir, &mut send)).flatten()
        })?;
        found.into_iter().try_for_each(|(source, node)| drafts.add(&mut manifest, &source, node))?;
        finder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    let names = drafts.new.iter().map(|(&digest, draft)| (draft.clone(), blobs.blob(digest)));
    publish(&names.collect::<Vec<_>>())?;
    drafts.new.clear();

    let bytes = manifest.encode();
    let (digest, listed) = (Digest(blake3::hash(&bytes).into()), bytes.len() as u64);
    if blobs.has_all(digest) {
        fs::remove_file(list)?;
    } else {
        fs::write(&list, bytes)?;
        publish(&[(list, blobs.list(digest))])?;
    }
    let sizes: HashMap<_, _> = manifest.files().map(|file| (file.digest, file.size)).collect();
    Ok((digest, sizes.into_values().fold(listed, u64::saturating_add)))
}

/// Content that the store does not have yet. It is deleted if the snapshot fails.
struct NewBlobs<'a> {
    blobs: &'a BlobStore,
    new: HashMap<Digest, PathBuf>,
    /// The files met so far that have several names, by device and inode.
    linked: HashMap<(u64, u64), ManifestFile>,
}

impl NewBlobs<'_> {
    fn add(&mut self, manifest: &mut Manifest, source: &InputSource, node: TreeNode) -> io::Result<()> {
        let failed = |error| {
            if crate::is_shortage(&error) {
                return error;
            }
            invalid(format!("cannot store the input {}: {error}", source.path.display()))
        };
        let entry = match node {
            // The job owns its copy, and must be able to read what its submitter could read as another's.
            TreeNode::Dir(dir) => ManifestEntry::Dir(Some(ModeAndTime::of(&dir.metadata()?).mode | 0o500)),
            TreeNode::Link(target) => ManifestEntry::Link(target.into()),
            TreeNode::File(file) => {
                ManifestEntry::File(self.store_once(&file, &source.name).map_err(failed)?)
            }
            TreeNode::Other => return Ok(()),
        };
        manifest.add(&source.name, entry)
    }

    fn store_once(&mut self, file: &File, name: &Path) -> io::Result<ManifestFile> {
        let found = file.metadata()?;
        if found.nlink() == 1 {
            return self.store(file, &found);
        }
        let inode = (found.dev(), found.ino());
        if let Some(content) = self.linked.get(&inode) {
            return Ok(*content);
        }
        // A number made from the first name differs from those of the inputs that an earlier snapshot fixed.
        let mut group = [0; 8];
        blake3::Hasher::new().update(name.as_os_str().as_encoded_bytes()).finalize_xof().fill(&mut group);
        let content =
            ManifestFile { link_group: Some(u64::from_le_bytes(group)), ..self.store(file, &found)? };
        self.linked.insert(inode, content);
        Ok(content)
    }

    fn store(&mut self, mut file: &File, before: &Metadata) -> io::Result<ManifestFile> {
        let sparse_bytes = sparse::extents(file, before)?.as_deref().map(sparse::data_bytes);
        let zeros = if sparse_bytes.is_some() { ZeroRuns::Skipped } else { ZeroRuns::Written };
        file.rewind()?;
        let (draft, mut hasher) = (self.blobs.draft_blob(), blake3::Hasher::new());
        let mut input = file.take(before.len());
        let mut copy = || {
            if before.len() > BUFFER_BYTES {
                self.blobs.check_room(sparse_bytes.unwrap_or(before.len()))?;
                let input = buffered(&mut input, before.len());
                return append_stream(input, &File::create_new(&draft)?, zeros, |bytes| {
                    hasher.write_all(bytes)
                })
                .map(drop);
            }
            // A small file is not written at all if the store has it.
            let mut bytes = Vec::with_capacity(before.len() as usize);
            input.read_to_end(&mut bytes)?;
            let digest = Digest(hasher.update(&bytes).finalize().into());
            if self.knows(digest) { Ok(()) } else { fs::write(&draft, bytes) }
        };
        let copied = copy();
        let digest = Digest(hasher.finalize().into());
        if copied.is_err() || self.knows(digest) {
            let _ = fs::remove_file(draft);
        } else {
            self.new.insert(digest, draft);
        }
        copied?;
        let (after, modified) = (file.metadata()?, before.modified()?);
        if (after.len(), after.modified()?) != (before.len(), modified) {
            return Err(io::Error::other("it changed while it was read: submit again once it is complete"));
        }
        let ModeAndTime { mode, modified } = ModeAndTime::of(before);
        Ok(ManifestFile {
            digest,
            size: hasher.count(),
            mode: mode | 0o400,
            modified: modified.as_nanos().try_into().unwrap_or(u64::MAX),
            sparse_bytes,
            link_group: None,
        })
    }

    fn knows(&self, digest: Digest) -> bool {
        self.new.contains_key(&digest) || self.blobs.has(digest)
    }
}

impl Drop for NewBlobs<'_> {
    fn drop(&mut self) {
        for draft in self.new.values() {
            let _ = fs::remove_file(draft);
        }
    }
}
