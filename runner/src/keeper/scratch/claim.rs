//! Lets the next keeper bring home the files of a run whose own keeper has died.

use std::fs;
use std::io;
use std::path::PathBuf;

use common::{Digest, Place, RunId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::files::StockId;
use super::{Kept, Slot, existing_root};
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

/// Must be dropped before its slot goes to another run.
pub struct Claim(PathBuf);

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Slot {
    /// Not synced: the system writes it out no later than the files that it leads to.
    pub fn claim(&self, dirs: &Dirs, Launch { run, spec, .. }: &Launch) -> Option<Claim> {
        let slot = self.path.file_name().filter(|_| spec.place == Place::Fresh)?.into();
        let record = Record { slot, owner: self.owner, inputs: spec.inputs, outputs: spec.outputs.clone() };
        let claim = Claim(dirs.claim(*run));
        fs::write(&claim.0, serde_json::to_vec(&record).ok()?).ok().map(|()| claim)
    }
}

/// Keeps what a run had made when its keeper died. Its processes must be gone.
pub fn salvage(dirs: &Dirs, run: RunId) -> Kept {
    let (claim, root) = (Claim(dirs.claim(run)), existing_root(dirs));
    let [spooled, elsewhere] = dirs.results(run);
    if spooled.exists() || root.is_some() && elsewhere.exists() {
        return Kept { files: true, notes: Vec::new() };
    }
    let record = fs::read(&claim.0).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let Some((record, root)) = Option::<Record>::zip(record, root) else { return Kept::default() };
    // Without their list, the inputs come home too.
    let stock = record.inputs.and_then(|inputs| {
        let stock = Stock::recall(&Blobs::new(dirs, run.origin), inputs).ok()?;
        Some((StockId(run.origin, Uuid::nil(), inputs), stock))
    });
    let path = root.join(record.slot);
    let mut slot = Slot { path, owner: record.owner, confined: false, key: None, reusable: false, stock };
    slot.keep_files(dirs, run, &record.outputs).unwrap_or_else(|error: io::Error| Kept {
        files: false,
        notes: vec![format!("its files could not be kept: {error}")],
    })
}
