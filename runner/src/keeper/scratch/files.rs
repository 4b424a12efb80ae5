//! What goes into a slot's working directory before a run, and what is taken out of it afterwards.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use common::{Digest, Note, RunId, SiteId};
use rustix::fs::CWD;
use uuid::Uuid;

use super::slot::{Found, Slot};
use crate::files::{Blobs, Stock, choose, move_out, tree};
use crate::{Dirs, Launch};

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
    /// Copies the run's inputs in, unless the last task has left them. Gives up once `stopped`.
    pub fn lay_inputs(&mut self, dirs: &Dirs, launch: &Launch, stopped: &dyn Fn() -> bool) -> io::Result<()> {
        if let (None, Some(id @ StockId(origin, _, inputs))) = (&self.stock, StockId::of(launch)) {
            let laid = Stock::lay(&Blobs::new(dirs, origin), inputs, &self.work(), self.owner, stopped);
            self.reusable &= laid.is_ok();
            self.stock = Some((id, laid?));
        }
        Ok(())
    }

    /// If the run has results, moves them out of every job's reach and puts them on disk.
    pub fn keep_files(&mut self, dirs: &Dirs, run: RunId, outputs: &[String]) -> io::Result<Kept> {
        let (mut kept, mut too_deep) = (Kept::default(), false);
        let results = if self.stock.is_none() && outputs.is_empty() {
            self.all_files()
        } else {
            self.chosen_files(outputs, &mut kept.notes, &mut too_deep)?
        };
        if let Some(results) = results {
            let reusable = std::mem::take(&mut self.reusable);
            too_deep |= tree::sync(&tree::open_dir(CWD, &results)?)?.too_deep;
            let [spooled, elsewhere] = dirs.results(run);
            if fs::rename(&results, spooled).is_err() {
                DirBuilder::new().recursive(true).mode(0o700).create(dirs.kept())?;
                fs::rename(&results, elsewhere)?;
                let link = dirs.scratch().with_file_name(".");
                [dirs.kept(), dirs.scratch(), link].iter().try_for_each(|dir| File::open(dir)?.sync_all())?;
            }
            (self.reusable, kept.files) = (reusable, true);
        }
        if too_deep {
            let depth = tree::DEPTH;
            kept.notes.push(Note::Files(format!(
                "what lies over {depth} folders deep was not kept: write it higher up"
            )));
        }
        Ok(kept)
    }

    fn all_files(&mut self) -> Option<PathBuf> {
        // The job may have removed its directory, or put something else in its place.
        let found = self.inspect(&self.work()).unwrap_or(Found::Changed);
        self.reusable &= found == Found::Untouched;
        (found == Found::Files).then(|| self.work())
    }

    fn chosen_files(
        &mut self,
        outputs: &[String],
        notes: &mut Vec<Note>,
        too_deep: &mut bool,
    ) -> io::Result<Option<PathBuf>> {
        let intact = self.work().symlink_metadata().is_ok_and(|found| found.mode() & 0o7777 == 0o700);
        let reusable = std::mem::take(&mut self.reusable) && intact;
        let Ok(work) = tree::open_dir(CWD, self.work()) else { return Ok(None) };
        let none = Stock::default();
        let choice = choose(&work, self.stock.as_ref().map_or(&none, |(_, stock)| stock), outputs)?;
        let results = (!choice.paths.is_empty()).then(|| self.path.join(Uuid::new_v4().to_string()));
        if let Some(results) = &results {
            self.make(results)?;
            move_out(&choice.paths, &work, &tree::open_dir(CWD, results)?, self.owner)?;
        }
        (*notes, *too_deep) = (choice.notes.into_iter().map(Note::Files).collect(), choice.too_deep);
        self.reusable = reusable && choice.leaves_stock;
        Ok(results)
    }
}
