//! What goes into a run directory's working directory before a run, and what is taken out of it afterwards.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use common::{Digest, Note, RunId, SiteId};
use rustix::fs::CWD;
use uuid::Uuid;

use super::gather_results::{GatheredResults, not_kept};
use super::run_dir::{DirContents, RunDir};
use crate::sys::with_private_files;
use crate::{KeeperDirs, Launch};
use files::{BlobStore, StagedInputs, tree};

/// Identifies staged inputs by origin, job and manifest, so that they pass only between the tasks of one job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct InputsKey(pub SiteId, pub Uuid, pub Digest);

impl InputsKey {
    pub fn of(launch: &Launch) -> Option<Self> {
        launch.spec.inputs.map(|inputs| Self(launch.run.origin, launch.spec.uuid, inputs))
    }
}

/// What a run leaves for its owner.
#[derive(Default)]
pub struct KeptResults {
    pub files: bool,
    pub notes: Vec<Note>,
}

impl RunDir {
    /// Copies the run's inputs in, unless the last task has left them, and writes its recovery file.
    /// It gives up once `stopped` returns true.
    pub fn stage_inputs(
        &mut self,
        dirs: &KeeperDirs,
        launch: &Launch,
        stopped: &(dyn Fn() -> bool + Sync),
    ) -> io::Result<()> {
        if let (None, Some(id @ InputsKey(origin, _, inputs))) = (&self.staged, InputsKey::of(launch)) {
            let (blobs, folder_mode) = (BlobStore::new(dirs, origin), self.file_settings.folder_mode());
            let (work, owner) = (self.work(), self.owner);
            let staged_result = with_private_files(|| {
                StagedInputs::copy_into(&blobs, inputs, &work, owner, folder_mode, stopped)
            });
            self.reusable &= staged_result.is_ok();
            self.staged = Some((id, staged_result?));
        }
        let logs = launch.redirect.iter().flat_map(|files| files.stderr.iter().chain([&files.stdout]));
        self.logs = logs.map(|path| path.strip_prefix(".").unwrap_or(path).into()).collect();
        self.recovery_file(dirs, launch)
    }

    pub fn has_inputs(&self) -> bool {
        self.staged.is_some()
    }

    /// Deletes the directory with all that the run has made.
    pub fn discard_files(&mut self) {
        self.reusable = false;
        self.sandbox = None;
        let _ = tree::remove(&self.path);
    }

    /// If the run has results, moves them out of every job's reach and puts them on disk.
    pub fn keep_files(
        &mut self,
        dirs: &KeeperDirs,
        run: RunId,
        outputs: &[String],
    ) -> io::Result<KeptResults> {
        let survey = self.survey()?;
        let is_intact = survey.work == DirContents::Untouched && survey.elsewhere == DirContents::Untouched;
        if outputs.is_empty() && survey.is_work_empty && survey.elsewhere < DirContents::Files {
            self.is_clean = is_intact;
            return Ok(KeptResults::default());
        }
        let GatheredResults { results, notes, leaves_only_inputs } =
            self.gather(outputs, survey.elsewhere == DirContents::Files)?;
        let mut kept = KeptResults { files: false, notes };
        if let Some(results) = results {
            kept.spool(dirs, run, &results)?;
        }
        self.is_clean = is_intact && (leaves_only_inputs || self.renew_work());
        Ok(kept)
    }

    /// Makes a new working directory in place of one that has become the results, so that the sandbox can be reused.
    /// Returns whether it has.
    fn renew_work(&self) -> bool {
        // No process of the guest's is left that could swap the new directory for a link.
        self.reusable && self.sandbox.is_some() && self.staged.is_none() && self.make(&self.work()).is_ok()
    }
}

impl KeptResults {
    fn spool(&mut self, dirs: &KeeperDirs, run: RunId, results: &Path) -> io::Result<()> {
        let walked = tree::sync(&tree::open_dir(CWD, results)?)?;
        if walked.too_deep {
            self.notes.push(Note::FilesTooDeep { depth: tree::MAX_DEPTH as u32 });
        }
        if let Some(path) = walked.unreadable {
            let cause = "it is a device, or another account's and not for all to read";
            self.notes.push(not_kept(&path, &cause));
        }
        let [spooled, elsewhere] = dirs.results(run);
        if fs::rename(results, spooled).is_err() {
            DirBuilder::new().recursive(true).mode(0o700).create(dirs.kept())?;
            fs::rename(results, elsewhere)?;
            let link = dirs.scratch().with_file_name(".");
            [dirs.kept(), dirs.scratch(), link].iter().try_for_each(|dir| File::open(dir)?.sync_all())?;
        }
        self.files = true;
        Ok(())
    }
}
