//! What goes into a slot's working directory before a run, and what is taken out of it afterwards.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use common::{Digest, Note, RunId, SiteId};
use rustix::fs::CWD;
use uuid::Uuid;

use super::gather::{Gathered, not_kept};
use super::slot::{Found, Slot};
use crate::files::{BlobStore, Stock, tree};
use crate::sys::with_private_files;
use crate::{KeeperDirs, Launch};

/// Inputs pass only between the tasks of one job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct StockId(pub SiteId, pub Uuid, pub Digest);

impl StockId {
    pub fn of(launch: &Launch) -> Option<Self> {
        launch.spec.inputs.map(|inputs| Self(launch.run.origin, launch.spec.uuid, inputs))
    }
}

/// What a run leaves for its owner.
#[derive(Default)]
pub struct Kept {
    pub files: bool,
    pub notes: Vec<Note>,
}

impl Slot {
    /// Copies the run's inputs in, unless the last task has left them, and claims the slot for it.
    /// Gives up once `stopped`.
    pub fn lay_inputs(
        &mut self,
        dirs: &KeeperDirs,
        launch: &Launch,
        stopped: &(dyn Fn() -> bool + Sync),
    ) -> io::Result<()> {
        if let (None, Some(id @ StockId(origin, _, inputs))) = (&self.stock, StockId::of(launch)) {
            let (blobs, folder_mode) = (BlobStore::new(dirs, origin), self.tenant.folder_mode());
            let (work, owner) = (self.work(), self.owner);
            let laid = with_private_files(|| Stock::lay(&blobs, inputs, &work, owner, folder_mode, stopped));
            self.reusable &= laid.is_ok();
            self.stock = Some((id, laid?));
        }
        let logs = launch.redirect.iter().flat_map(|files| files.stderr.iter().chain([&files.stdout]));
        self.logs = logs.map(|path| path.strip_prefix(".").unwrap_or(path).into()).collect();
        self.claim(dirs, launch)
    }

    /// If the run has results, moves them out of every job's reach and puts them on disk.
    pub fn keep_files(&mut self, dirs: &KeeperDirs, run: RunId, outputs: &[String]) -> io::Result<Kept> {
        let survey = self.survey()?;
        let is_intact = survey.work == Found::Untouched && survey.elsewhere == Found::Untouched;
        if outputs.is_empty() && survey.is_work_empty && survey.elsewhere < Found::Files {
            self.is_clean = is_intact;
            return Ok(Kept::default());
        }
        let Gathered { results, notes, leaves_stock } =
            self.gather(outputs, survey.elsewhere == Found::Files)?;
        let mut kept = Kept { files: false, notes };
        if let Some(results) = results {
            kept.spool(dirs, run, &results)?;
        }
        self.is_clean = is_intact && leaves_stock;
        Ok(kept)
    }
}

impl Kept {
    fn spool(&mut self, dirs: &KeeperDirs, run: RunId, results: &Path) -> io::Result<()> {
        let walked = tree::sync(&tree::open_dir(CWD, results)?)?;
        if walked.too_deep {
            self.notes.push(Note::FilesTooDeep { depth: tree::DEPTH as u32 });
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
