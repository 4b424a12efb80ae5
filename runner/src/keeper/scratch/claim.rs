//! Lets the next keeper bring home the files of a run whose own keeper has died.
//!
//! A claim is not synced. It passes from run to run by a change of name, which the system writes out no
//! later than the names of the next run's files: so not even a power cut gives those to the run before.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use common::{Digest, JobSpec, Place, RunId};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::files::StockId;
use super::root::existing_root;
use super::{Kept, Slot};
use crate::files::{Blobs, Stock};
use crate::{Dirs, Launch};

/// Lies in the spool, where no job can forge it.
#[derive(Serialize, Deserialize)]
struct Record {
    slot: PathBuf,
    owner: Option<(u32, u32)>,
    inputs: Option<Digest>,
    outputs: Vec<String>,
}

/// Stays with a spare slot, where it leads to no files.
pub(super) struct Claim {
    path: PathBuf,
    record: Record,
}

impl Claim {
    /// If not, it must be dropped before anything of that run is put in its slot.
    pub fn suits(&self, spec: &JobSpec) -> bool {
        spec.place == Place::Fresh && spec.inputs == self.record.inputs && spec.outputs == self.record.outputs
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Slot {
    pub fn claim(&mut self, dirs: &Dirs, Launch { run, spec, .. }: &Launch) {
        let path = dirs.claim(*run);
        if let Some(claim) = &mut self.claim
            && renameat_with(CWD, &claim.path, CWD, &path, RenameFlags::NOREPLACE).is_ok()
        {
            claim.path = path;
        } else {
            self.claim = None;
            self.claim = self.new_claim(path, spec);
        }
    }

    fn new_claim(&self, path: PathBuf, spec: &JobSpec) -> Option<Claim> {
        let slot = self.path.file_name().filter(|_| spec.place == Place::Fresh)?.into();
        let record = Record { slot, owner: self.owner, inputs: spec.inputs, outputs: spec.outputs.clone() };
        let mut file = File::create_new(&path).ok()?;
        let claim = Claim { path, record };
        file.write_all(&serde_json::to_vec(&claim.record).ok()?).ok().map(|()| claim)
    }
}

/// Keeps what a run had made when its keeper died. Its processes must be gone.
pub fn salvage(dirs: &Dirs, run: RunId) -> Kept {
    let root = existing_root(dirs);
    let [spooled, elsewhere] = dirs.results(run);
    if spooled.exists() || root.is_some() && elsewhere.exists() {
        return Kept { files: true, notes: Vec::new() };
    }
    let record = fs::read(dirs.claim(run)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let Some((record, root)) = Option::<Record>::zip(record, root) else { return Kept::default() };
    // Without their list, the inputs come home too.
    let stock = record.inputs.and_then(|inputs| {
        let stock = Stock::recall(&Blobs::new(dirs, run.origin), inputs).ok()?;
        Some((StockId(run.origin, Uuid::nil(), inputs), stock))
    });
    let mut slot = Slot { reusable: false, stock, ..Slot::at(root.join(record.slot), record.owner) };
    let kept = slot.keep_files(dirs, run, &record.outputs);
    slot.remove();
    let _ = fs::remove_file(dirs.claim(run));
    kept.unwrap_or_else(|error: io::Error| Kept {
        files: false,
        notes: vec![common::Note::Files(format!("its files could not be kept: {error}"))],
    })
}
