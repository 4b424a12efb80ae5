//! Tells how a user's files differ from the inputs that were stored from them.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use common::{Digest, SiteId, WallTime};

use super::blob_store::BlobStore;
use super::manifest::{ManifestEntry, ManifestFile, normalized};
use super::sources::{self, InputSelection, InputSource};
use crate::FileRights;
use crate::copy::hash;
use crate::tree::mode_and_time::ModeAndTime;
use crate::tree::{self, TreeNode};

/// The comparison stops once it has found this many changes.
pub const LISTED_CHANGES: usize = 5;

/// The stored inputs that a user's files are compared with.
pub struct InputBaseline {
    pub manifest: Digest,
    /// The inputs were read no earlier than this.
    pub since: WallTime,
    /// The names of the inputs that were sent inline, and so have no source to be compared with.
    pub inline: Vec<PathBuf>,
}

/// Blocks, and says in a phrase what has become of each file or link that differs. Folders count only by what they
/// hold. `describe_error` words an input that can no longer be read.
pub fn changed_inputs(
    state_dir: impl AsRef<Path>,
    site: SiteId,
    account: Option<&impl FileRights>,
    baseline: &InputBaseline,
    selection: InputSelection<'_>,
    describe_error: fn(&io::Error) -> String,
) -> io::Result<Vec<String>> {
    let state_dir = state_dir.as_ref();
    let manifest = BlobStore::new(state_dir, site).manifest(baseline.manifest)?;
    let mut seen: BTreeSet<_> = baseline.inline.iter().map(|name| normalized(name)).collect();
    let mut changes = Vec::new();
    let mut compare = |source: InputSource, node: TreeNode| {
        let name = normalized(&source.name);
        let change = match (node, manifest.entries().get(&name)) {
            (TreeNode::Dir(_) | TreeNode::Other, _) => return Ok(()),
            (TreeNode::File(file), Some(ManifestEntry::File(stored)))
                if is_same(&file, stored, baseline.since)? =>
            {
                None
            }
            (TreeNode::Link(target), Some(ManifestEntry::Link(stored))) if target == stored.as_os_str() => {
                None
            }
            (_, Some(_)) => Some("was edited"),
            (_, None) => Some("is new"),
        };
        if let Some(change) = change {
            changes.push(format!("the input {name:?} {change}"));
        }
        seen.insert(name);
        if changes.len() < LISTED_CHANGES { Ok(()) } else { Err(ErrorKind::Interrupted.into()) }
    };
    match FileRights::act_as(account, || sources::find(selection, state_dir, &mut compare))? {
        Ok(()) => {
            let gone = manifest
                .entries()
                .iter()
                .filter(|&(name, entry)| !matches!(entry, ManifestEntry::Dir(_)) && !seen.contains(name));
            changes.extend(gone.take(LISTED_CHANGES).map(|(name, _)| format!("the input {name:?} is gone")));
        }
        // The inputs could be read at submit, so this is a change too.
        Err(error) => changes.push(describe_error(&error)),
    }
    changes.truncate(LISTED_CHANGES);
    Ok(changes)
}

/// Blocks, and reads a plain file under the rules for an input. One of over `limit` bytes is an error.
pub fn read_source(
    state_dir: impl AsRef<Path>,
    account: Option<&impl FileRights>,
    path: &Path,
    limit: usize,
) -> io::Result<Vec<u8>> {
    let state_dir = state_dir.as_ref();
    FileRights::act_as(account, || {
        let pinned = sources::follow(path, state_dir)?;
        if !pinned.metadata()?.is_file() {
            return Err(io::Error::other("it is no plain file"));
        }
        let mut bytes = Vec::new();
        File::open(tree::path_of(&pinned))?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > limit { Err(ErrorKind::FileTooLarge.into()) } else { Ok(bytes) }
    })?
}

fn is_same(file: &File, stored: &ManifestFile, since: WallTime) -> io::Result<bool> {
    let metadata = file.metadata()?;
    let ModeAndTime { mode, modified } = ModeAndTime::of(&metadata);
    if metadata.len() != stored.size || mode | 0o400 != stored.mode {
        return Ok(false);
    }
    // A program can set the time of modification back, but not that of the last change. Some file
    // systems round both to two seconds.
    let is_untouched = modified.as_nanos() == u128::from(stored.modified)
        && metadata.ctime().saturating_add(2) < (since.0 / 1_000) as i64;
    Ok(is_untouched || Digest(hash(file)?.finalize().into()) == stored.digest)
}
