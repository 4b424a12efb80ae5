//! Lets the next keeper bring home the files of a run whose own keeper has died.
//!
//! A recovery file is not synced. It passes from run to run by a rename, which the system writes out no
//! later than the names of the next run's files: so not even a power cut gives those to the run before.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use common::{Digest, JobSpec, RunId};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::gather_results::{RESULTS_DIR_PREFIX, not_kept};
use super::inputs_and_results::InputsKey;
use super::root_dir::existing_root;
use super::run_dir::{JobFileSettings, PARENT, WORK};
use super::{KeptResults, RunDir};
use crate::{KeeperDirs, Launch};
use files::tree::{self, moving};
use files::{BlobStore, StagedInputs};

/// The content of a recovery file. It lies in the spool, where no job can forge it.
#[derive(Serialize, Deserialize)]
struct RecoveryRecord {
    #[serde(rename = "slot")]
    run_dir: PathBuf,
    owner: Option<(u32, u32)>,
    inputs: Option<Digest>,
    /// The run directory's path as its job's `TMPDIR` spells it.
    #[serde(default)]
    alias: PathBuf,
    /// This is `None` in a file from release 0.1.0, whose run directories were laid out differently.
    #[serde(default, rename = "tenant")]
    file_settings: Option<JobFileSettings>,
}

/// The file that tells the next keeper where a run's files are. It is deleted when this is dropped.
/// It stays with a spare run directory, where it leads to no files.
pub(super) struct RecoveryFile {
    path: PathBuf,
    record: RecoveryRecord,
}

impl RecoveryFile {
    /// Whether the file can serve this job too. If not, it must be dropped before the job's files are put in the
    /// directory.
    pub fn suits(&self, spec: &JobSpec, file_settings: &JobFileSettings) -> bool {
        spec.inputs == self.record.inputs && self.record.file_settings.as_ref() == Some(file_settings)
    }
}

impl Drop for RecoveryFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl RunDir {
    /// Writes the run's recovery file. The run must not start without one, or its keeper's death would lose its files.
    pub(super) fn recovery_file(
        &mut self,
        dirs: &KeeperDirs,
        Launch { run, spec, .. }: &Launch,
    ) -> io::Result<()> {
        let path = dirs.recovery_file(*run);
        // A start that fails may leave a script or an output file behind.
        self.is_clean = false;
        if let Some(recovery_file) = &mut self.recovery_file
            && renameat_with(CWD, &recovery_file.path, CWD, &path, RenameFlags::NOREPLACE).is_ok()
        {
            recovery_file.path = path;
            return Ok(());
        }
        self.recovery_file = None;
        let record = RecoveryRecord {
            run_dir: self.path.file_name().unwrap_or_default().into(),
            owner: self.owner,
            inputs: spec.inputs,
            // A path that is not text only costs the check for links into `TMPDIR`.
            alias: self.alias.to_str().unwrap_or_default().into(),
            file_settings: Some(self.file_settings.clone()),
        };
        let mut file = File::create(&path)?;
        let recovery_file = RecoveryFile { path, record };
        file.write_all(&serde_json::to_vec(&recovery_file.record)?)?;
        self.recovery_file = Some(recovery_file);
        Ok(())
    }

    /// Puts what a dead keeper had begun to gather, or what a keeper of 0.1.0 called `work`, where it is looked for.
    fn restore_layout(&self, is_old: bool) -> io::Result<()> {
        let run_dir = tree::open_dir(CWD, &self.path)?;
        let parent = moving::make_folder(&run_dir, PARENT.as_ref(), 0o700, self.owner)?;
        if is_old {
            tree::remove(&self.path.join("script"))?;
        }
        for name in tree::names(&tree::open_dir(CWD, &self.path)?)? {
            let is_work = is_old && name == "work"
                || name.as_encoded_bytes().starts_with(RESULTS_DIR_PREFIX.as_bytes());
            // What cannot rejoin the working directory comes home from beside it.
            if is_work && moving::merge(&run_dir, &name, &parent, WORK.as_ref(), tree::MAX_DEPTH).is_err() {
                moving::rename(&run_dir, &name, &parent, &name)?;
            }
        }
        Ok(())
    }
}

/// The name of the run directory that `path` leads to, if that is a recovery file.
pub fn recorded_run_dir(path: &Path) -> Option<PathBuf> {
    if path.extension()? != "claim" {
        return None;
    }
    let record: RecoveryRecord = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    Some(record.run_dir)
}

/// Keeps all that a run had made when its keeper died, whatever its patterns. Its processes must be gone.
pub fn salvage(dirs: &KeeperDirs, run: RunId) -> KeptResults {
    let root = existing_root(dirs);
    let [spooled, elsewhere] = dirs.results(run);
    if spooled.exists() || root.is_some() && elsewhere.exists() {
        return KeptResults { files: true, notes: Vec::new() };
    }
    let record = fs::read(dirs.recovery_file(run)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let Some((record, root)) = Option::<RecoveryRecord>::zip(record, root) else {
        return KeptResults::default();
    };
    let mut run_dir = RunDir::at(root.join(record.run_dir), record.owner);
    // Without their list, the inputs come home too.
    run_dir.staged = record.inputs.and_then(|inputs| {
        let staged = StagedInputs::from_manifest(&BlobStore::new(dirs, run.origin), inputs).ok()?;
        Some((InputsKey(run.origin, Uuid::nil(), inputs), staged))
    });
    if record.alias != Path::new("") {
        run_dir.alias = record.alias;
    }
    let is_old = record.file_settings.is_none();
    run_dir.file_settings = record.file_settings.unwrap_or_default();
    let kept = match run_dir.restore_layout(is_old) {
        // The keeper died after it had removed the run directory, or the disk has lost it.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(KeptResults::default()),
        restored => restored.and_then(|()| run_dir.keep_files(dirs, run, &[])),
    };
    run_dir.remove();
    let _ = fs::remove_file(dirs.recovery_file(run));
    kept.unwrap_or_else(|error| KeptResults { files: false, notes: vec![not_kept(".".as_ref(), &error)] })
}
