//! Says where the files of each job, task and attempt belong.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use common::WorkingDirectory;
use scheduler::Job;

/// Names the hidden folder in which an attempt's files arrive.
pub(super) fn staging_key(job: &Job, index: u32, attempt: u32) -> String {
    format!("{}-{index}-{attempt}", job.spec.uuid.simple())
}

/// Where a task's files belong.
pub fn results_place(job: &Job, index: u32) -> Option<PathBuf> {
    results_dir(job).map(|dir| place_in(dir, job, index))
}

/// The folder for a job's results. A job that runs in place has one too, for what it writes beside its script
/// or in a guest's `HOME`.
pub(super) fn results_dir(job: &Job) -> Option<PathBuf> {
    match &job.spec.place {
        WorkingDirectory::Fresh => job.results.clone(),
        // Other sites' jobs may run in the same directory, under the same number.
        WorkingDirectory::InPlace { dir, .. } => {
            Some(dir.join(format!("gridlb-{}-{:08x}", job.spec.number.0, job.spec.uuid.as_u128() as u32)))
        }
    }
}

/// Where an attempt's files go if another attempt follows it: beside the results, so that a later job which
/// reads those never finds them. `ordinal` is its `GRIDLB_ATTEMPT`. Blocks, to give that folder the results' mode.
pub fn superseded_place(job: &Job, index: u32, ordinal: u32) -> Option<PathBuf> {
    let results = results_dir(job)?;
    let dir = attempt_dir(&results, ordinal);
    if let Ok(found) = results.metadata() {
        let _ = make_dir(&dir, found.mode() & 0o777);
    }
    Some(place_in(dir, job, index))
}

/// The folder, beside the results, for the files of an attempt that another followed.
pub(super) fn attempt_dir(results: &Path, ordinal: u32) -> PathBuf {
    let mut dir = results.to_owned();
    dir.as_mut_os_string().push(format!(".attempt-{ordinal}"));
    dir
}

/// A task's place in one of its job's folders.
pub(super) fn place_in(dir: PathBuf, job: &Job, index: u32) -> PathBuf {
    if job.is_array { dir.join(index.to_string()) } else { dir }
}

/// Makes a folder with this mode, whatever the agent's umask. One that is there already stays as it is.
pub fn make_dir(dir: &Path, mode: u32) -> io::Result<()> {
    match DirBuilder::new().mode(mode).create(dir) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && dir.is_dir() => return Ok(()),
        other => other?,
    }
    // It keeps a setgid bit that it has inherited. Some file systems have no modes to set.
    let _ = fs::set_permissions(dir, Permissions::from_mode(dir.metadata()?.mode() & 0o7777 | mode));
    Ok(())
}
