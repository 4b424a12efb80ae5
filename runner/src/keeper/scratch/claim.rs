//! Lets the next keeper bring home the files of a run whose own keeper has died.
//!
//! A claim is not synced. It passes from run to run by a change of name, which the system writes out no
//! later than the names of the next run's files: so not even a power cut gives those to the run before.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use common::{Digest, JobSpec, RunId};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::files::StockId;
use super::gather::{GATHERED, not_kept};
use super::root::existing_root;
use super::slot::{PARENT, Tenant, WORK};
use super::{Kept, Slot};
use crate::files::tree::{self, moving};
use crate::files::{BlobStore, Stock};
use crate::{KeeperDirs, Launch};

/// Lies in the spool, where no job can forge it.
#[derive(Serialize, Deserialize)]
struct Record {
    slot: PathBuf,
    owner: Option<(u32, u32)>,
    inputs: Option<Digest>,
    /// The slot's path as its job's `TMPDIR` spells it.
    #[serde(default)]
    alias: PathBuf,
    /// `None` from release 0.1.0, whose slots were laid out differently.
    #[serde(default)]
    tenant: Option<Tenant>,
}

/// Stays with a spare slot, where it leads to no files.
pub(super) struct Claim {
    path: PathBuf,
    record: Record,
}

impl Claim {
    /// If not, it must be dropped before anything of that run is put in its slot.
    pub fn suits(&self, spec: &JobSpec, tenant: &Tenant) -> bool {
        spec.inputs == self.record.inputs && self.record.tenant.as_ref() == Some(tenant)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Slot {
    /// A run must not start without its claim, or its keeper's death would cost its files.
    pub(super) fn claim(&mut self, dirs: &KeeperDirs, Launch { run, spec, .. }: &Launch) -> io::Result<()> {
        let path = dirs.claim(*run);
        // A start that fails may leave a script or an output file behind.
        self.is_clean = false;
        if let Some(claim) = &mut self.claim
            && renameat_with(CWD, &claim.path, CWD, &path, RenameFlags::NOREPLACE).is_ok()
        {
            claim.path = path;
            return Ok(());
        }
        self.claim = None;
        let record = Record {
            slot: self.path.file_name().unwrap_or_default().into(),
            owner: self.owner,
            inputs: spec.inputs,
            // A path that is not text only costs the check for links into `TMPDIR`.
            alias: self.alias.to_str().unwrap_or_default().into(),
            tenant: Some(self.tenant.clone()),
        };
        let mut file = File::create(&path)?;
        let claim = Claim { path, record };
        file.write_all(&serde_json::to_vec(&claim.record)?)?;
        self.claim = Some(claim);
        Ok(())
    }

    /// Puts what a dead keeper had begun to gather, or what a keeper of 0.1.0 called `work`, where it is looked for.
    fn restore_layout(&self, is_old: bool) -> io::Result<()> {
        let slot = tree::open_dir(CWD, &self.path)?;
        let parent = moving::make_folder(&slot, PARENT.as_ref(), 0o700, self.owner)?;
        if is_old {
            tree::remove(&self.path.join("script"))?;
        }
        for name in tree::names(&tree::open_dir(CWD, &self.path)?)? {
            let is_work =
                is_old && name == "work" || name.as_encoded_bytes().starts_with(GATHERED.as_bytes());
            // What cannot rejoin the working directory comes home from beside it.
            if is_work && moving::merge(&slot, &name, &parent, WORK.as_ref(), tree::DEPTH).is_err() {
                moving::rename(&slot, &name, &parent, &name)?;
            }
        }
        Ok(())
    }
}

/// Keeps all that a run had made when its keeper died, whatever its patterns. Its processes must be gone.
pub fn salvage(dirs: &KeeperDirs, run: RunId) -> Kept {
    let root = existing_root(dirs);
    let [spooled, elsewhere] = dirs.results(run);
    if spooled.exists() || root.is_some() && elsewhere.exists() {
        return Kept { files: true, notes: Vec::new() };
    }
    let record = fs::read(dirs.claim(run)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let Some((record, root)) = Option::<Record>::zip(record, root) else { return Kept::default() };
    let mut slot = Slot::at(root.join(record.slot), record.owner);
    // Without their list, the inputs come home too.
    slot.stock = record.inputs.and_then(|inputs| {
        let stock = Stock::recall(&BlobStore::new(dirs, run.origin), inputs).ok()?;
        Some((StockId(run.origin, Uuid::nil(), inputs), stock))
    });
    if record.alias != Path::new("") {
        slot.alias = record.alias;
    }
    let is_old = record.tenant.is_none();
    slot.tenant = record.tenant.unwrap_or_default();
    let kept = match slot.restore_layout(is_old) {
        // The keeper died after it had removed the slot, or the disk has lost it.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Kept::default()),
        restored => restored.and_then(|()| slot.keep_files(dirs, run, &[])),
    };
    slot.remove();
    let _ = fs::remove_file(dirs.claim(run));
    kept.unwrap_or_else(|error| Kept { files: false, notes: vec![not_kept(".".as_ref(), &error)] })
}
