//! The directory that holds all run directories: where it is made, and how it is cleared of what no run needs.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use common::{Channel, RunId};
use rustix::process::geteuid;
use uuid::Uuid;

use super::{run_dir, short_tmp_path};
use crate::KeeperDirs;
use files::tree;

/// Where a root keeper puts its scratch directory, since other accounts cannot enter the state directory.
/// The first outlives a reboot, and the last exists even in an empty container.
const PUBLIC_BASES: [&str; 4] = ["/var/tmp", "/tmp", "/dev/shm", "/"];
const PREFIX: &str = "gridlb-jobs-";

/// Removes a run's output and files.
pub(crate) fn discard(dirs: &KeeperDirs, run: RunId) {
    let output = [Channel::Stdout, Channel::Stderr].map(|channel| dirs.output(run, channel));
    let [spooled, kept] = dirs.results(run);
    let kept = existing_root(dirs).map(|_| kept);
    for path in output.iter().chain([&spooled]).chain(&kept) {
        let _ = tree::remove(path);
    }
}

/// Removes all but the results of these runs. No job may be running.
pub(crate) fn tidy<'a>(dirs: &KeeperDirs, runs: impl Iterator<Item = &'a RunId>) {
    let wanted: BTreeSet<_> = runs.map(RunId::to_string).collect();
    let prune = |dir: &Path| {
        for path in children(dir) {
            let stem = path.file_stem().and_then(|stem| stem.to_str());
            if !stem.is_some_and(|stem| wanted.contains(stem)) || path.extension() == Some("claim".as_ref()) {
                let _ = tree::remove(&path);
            }
        }
    };
    prune(&dirs.spool());
    if let Some(root) = existing_root(dirs) {
        prune(&dirs.kept());
        let _ = fs::remove_dir(dirs.kept());
        // Anything else was written there by a job of our own account, and is not ours to delete.
        for path in children(&root) {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            if name.starts_with(short_tmp_path::RECORD.as_bytes()) {
                short_tmp_path::remove(&path);
            } else if name.len() == run_dir::NAME_BYTES && name.iter().all(u8::is_ascii_hexdigit) {
                let _ = tree::remove(&path);
            }
        }
        let _ = fs::remove_dir(root);
    }
    if existing_root(dirs).is_none() {
        let _ = fs::remove_file(dirs.scratch());
    }
}

fn children(dir: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The directory under which a site's jobs have their own, or would get them. Nothing is made.
pub fn jobs_dir(state_dir: &Path) -> PathBuf {
    let scratch = KeeperDirs::scratch_in(state_dir);
    if geteuid().is_root() && !scratch.exists() { public_bases().next().unwrap_or(scratch) } else { scratch }
}

fn public_bases() -> impl Iterator<Item = PathBuf> {
    PUBLIC_BASES.iter().flat_map(fs::canonicalize).filter(|base| is_public(base))
}

pub(super) fn existing_root(dirs: &KeeperDirs) -> Option<PathBuf> {
    let Ok(target) = fs::read_link(dirs.scratch()) else {
        return Some(dirs.scratch()).filter(|path| is_ours(path));
    };
    // A copy of a state directory must not take the original's run directories for its own, and delete them.
    let claimed = target.file_name()?.to_str()?.starts_with(&format!("{PREFIX}{}-", dirs.fingerprint()));
    (claimed && is_ours(&target)).then_some(target)
}

/// After a reboot has cleared `/tmp`, anyone could have planted something under the old name.
pub(super) fn is_ours(path: &Path) -> bool {
    let private = |found: fs::Metadata| {
        found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o066 == 0
    };
    path.symlink_metadata().is_ok_and(private)
}

pub(super) fn create_root(dirs: &KeeperDirs) -> io::Result<PathBuf> {
    let link = dirs.scratch();
    if !geteuid().is_root() {
        // A cluster's nodes race for it.
        return make_dir(&link, 0o700).map(|()| link).or_else(|error| existing_root(dirs).ok_or(error));
    }
    let name = format!("{PREFIX}{}-{:012x}", dirs.fingerprint(), Uuid::new_v4().as_u128() as u64 >> 16);
    let mut failure = io::Error::from(ErrorKind::NotFound);
    for base in public_bases() {
        let path = base.join(&name);
        // The link comes first, so that a crash leaves nothing that the next keeper cannot find.
        let _ = fs::remove_file(&link);
        match symlink(&path, &link).and_then(|()| make_dir(&path, 0o711)) {
            Ok(()) => return Ok(path),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Whether everyone can pass through `base`, and nobody but root can replace what root makes there.
pub(super) fn is_public(base: &Path) -> bool {
    base.ancestors().all(|dir| {
        dir.metadata().is_ok_and(|found| {
            found.uid() == 0
                && found.mode() & 0o001 != 0
                && (found.mode() & 0o022 == 0 || found.mode() & 0o1000 != 0)
        })
    })
}

/// Makes a directory with exactly this mode, whatever the umask and the parent's setgid bit.
pub(super) fn make_dir(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}
