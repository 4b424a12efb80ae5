//! Tells how a user's files differ from the inputs that were stored from them.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use common::{Digest, SiteId, WallTime};

use super::blobs::BlobStore;
use super::manifest::{Content, Entry, plain};
use super::pour::hash;
use super::sources::{self, InputSelection, InputSource};
use super::tree::attributes::Attributes;
use super::tree::{self, Node};
use crate::{Account, KeeperDirs};

/// The comparison stops once it has found this many changes.
pub const LISTED_CHANGES: usize = 5;

/// Inputs as they were stored.
pub struct InputBaseline {
    pub manifest: Digest,
    /// They were read no earlier than this.
    pub since: WallTime,
    /// The names of those that have no source to be compared with.
    pub inline: Vec<PathBuf>,
}

/// Blocks, and says in a phrase what has become of each file or link that differs. Folders count only by what they hold.
pub fn changed_inputs(
    dirs: &KeeperDirs,
    site: SiteId,
    account: Option<&Account>,
    baseline: &InputBaseline,
    selection: InputSelection<'_>,
) -> io::Result<Vec<String>> {
    let manifest = BlobStore::new(dirs, site).manifest(baseline.manifest)?;
    let mut seen: BTreeSet<_> = baseline.inline.iter().map(|name| plain(name)).collect();
    let mut changes = Vec::new();
    let mut compare = |source: InputSource, node: Node| {
        let name = plain(&source.name);
        let change = match (node, manifest.entries().get(&name)) {
            (Node::Dir(_) | Node::Other, _) => return Ok(()),
            (Node::File(file), Some(Entry::File(stored))) if is_same(&file, stored, baseline.since)? => None,
            (Node::Link(target), Some(Entry::Link(stored))) if target == stored.as_os_str() => None,
            (_, Some(_)) => Some("was edited"),
            (_, None) => Some("is new"),
        };
        if let Some(change) = change {
            changes.push(format!("the input {name:?} {change}"));
        }
        seen.insert(name);
        if changes.len() < LISTED_CHANGES { Ok(()) } else { Err(ErrorKind::Interrupted.into()) }
    };
    match Account::act(account, || sources::find(selection, dirs.state(), &mut compare))? {
        Ok(()) => {
            let gone = manifest
                .entries()
                .iter()
                .filter(|&(name, entry)| !matches!(entry, Entry::Dir(_)) && !seen.contains(name));
            changes.extend(gone.take(LISTED_CHANGES).map(|(name, _)| format!("the input {name:?} is gone")));
        }
        // The inputs could be read at submit, so this is a change too.
        Err(error) => changes.push(error.to_string()),
    }
    changes.truncate(LISTED_CHANGES);
    Ok(changes)
}

/// Blocks, and reads a plain file under the rules for an input. One of over `limit` bytes is an error.
pub fn read_source(
    dirs: &KeeperDirs,
    account: Option<&Account>,
    path: &Path,
    limit: usize,
) -> io::Result<Vec<u8>> {
    Account::act(account, || {
        let pinned = sources::follow(path, dirs.state())?;
        if !pinned.metadata()?.is_file() {
            return Err(io::Error::other("it is no plain file"));
        }
        let mut bytes = Vec::new();
        File::open(tree::path_of(&pinned))?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > limit { Err(ErrorKind::FileTooLarge.into()) } else { Ok(bytes) }
    })?
}

fn is_same(file: &File, stored: &Content, since: WallTime) -> io::Result<bool> {
    let metadata = file.metadata()?;
    let Attributes { mode, modified } = Attributes::of(&metadata);
    if metadata.len() != stored.size || mode | 0o400 != stored.mode {
        return Ok(false);
    }
    // A program can set the time of modification back, but not that of the last change. Some file
    // systems round both to two seconds.
    let is_untouched = modified.as_nanos() == u128::from(stored.modified)
        && metadata.ctime().saturating_add(2) < (since.0 / 1_000) as i64;
    Ok(is_untouched || Digest(hash(file)?.finalize().into()) == stored.digest)
}
