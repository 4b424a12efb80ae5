//! Fixes a job's inputs: each file is read once, and stored under its hash.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;
use std::time::UNIX_EPOCH;

use common::{Digest, SiteId};

use super::blobs::{Blobs, publish};
use super::manifest::{Content, Entry, Manifest, invalid};
use super::pour::{BUFFER_BYTES, buffered, pour};
use super::sources::{self, Source};
use super::tree::Node;
use crate::{Account, Dirs};

/// Files that are open, and wait to be stored.
const AHEAD: usize = 16;

/// Blocks until the inputs are on disk. Returns the manifest of these and of all in `base`, and the bytes
/// that a site without any of them would fetch.
pub fn snapshot(
    dirs: &Dirs,
    site: SiteId,
    account: Option<&Account>,
    base: Option<Digest>,
    sources: &[Source],
) -> io::Result<(Digest, u64)> {
    let blobs = Blobs::new(dirs, site);
    blobs.prepare()?;
    let mut manifest = base.map(|base| blobs.manifest(base)).transpose()?.unwrap_or_default();
    let list = blobs.draft_list();
    File::create_new(&list)?;
    let mut drafts = Drafts { blobs: &blobs, new: HashMap::new() };
    // The user's rights open the files, and the agent's store them.
    thread::scope(|scope| {
        let (sender, found) = mpsc::sync_channel(AHEAD);
        let finder = thread::Builder::new().spawn_scoped(scope, move || {
            let mut send =
                |source, node| sender.send((source, node)).map_err(|_| ErrorKind::BrokenPipe.into());
            Account::act(account, move || sources::find(sources, dirs.state(), &mut send)).flatten()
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
struct Drafts<'a> {
    blobs: &'a Blobs,
    new: HashMap<Digest, PathBuf>,
}

impl Drafts<'_> {
    fn add(&mut self, manifest: &mut Manifest, source: &Source, node: Node) -> io::Result<()> {
        let failed = |error| invalid(format!("cannot store the input {}: {error}", source.path.display()));
        let entry = match node {
            Node::Dir(_) => Entry::Dir,
            Node::Link(target) => Entry::Link(target.into()),
            Node::File(file) => Entry::File(self.store(&file).map_err(failed)?),
            Node::Other => return Ok(()),
        };
        manifest.add(&source.name, entry)
    }

    fn store(&mut self, file: &File) -> io::Result<Content> {
        let before = file.metadata()?;
        let (draft, mut hasher) = (self.blobs.draft_blob(), blake3::Hasher::new());
        let mut input = file.take(before.len());
        let mut copy = || {
            if before.len() > BUFFER_BYTES {
                self.blobs.check_room(before.len())?;
                let input = buffered(&mut input, before.len());
                return pour(input, &File::create_new(&draft)?, |bytes| _ = hasher.update(bytes)).map(drop);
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
        let modified = modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        Ok(Content {
            digest,
            size: hasher.count(),
            executable: before.mode() & 0o111 != 0,
            modified: modified.try_into().unwrap_or(u64::MAX),
        })
    }

    fn knows(&self, digest: Digest) -> bool {
        self.new.contains_key(&digest) || self.blobs.has(digest)
    }
}

impl Drop for Drafts<'_> {
    fn drop(&mut self) {
        self.new.values().for_each(|draft| _ = fs::remove_file(draft));
    }
}
