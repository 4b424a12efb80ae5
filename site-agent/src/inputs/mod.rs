//! Stores jobs' inputs at their origin, fetches them once to each site that runs them, and deletes them when unused.

mod fetch;
mod parent_results;
mod producers;
mod sweep;
mod unfinished_results;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::cause::{InputFault, StartFailure};
use common::{Digest, JobNo, SiteId};
use files::{InputBaseline, InputSelection, InputSource, StoredInputs};
use runner::{GuestDiskMeter, KeeperDirs};
use scheduler::{Event, InputPath, Job};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

pub use fetch::FetchError;
pub use parent_results::resolve_path;
pub use producers::{ProducedInput, ProducerFinder};
pub use unfinished_results::{PlannedReads, has_default_results};

use crate::core::AgentCore;
use crate::disk::{StateDir, fs_timeout};
use crate::lock;
use crate::settings::Settings;
use crate::transfer::TransferClient;
use crate::users::AccountCache;

/// The pause after the first failure to store what a job's parents made. Each later pause is twice as long.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

/// The stored inputs of this site's own jobs and of its guests.
pub struct InputStore {
    core: Arc<AgentCore>,
    settings: Arc<Settings>,
    dir: Arc<StateDir>,
    keeper_dirs: KeeperDirs,
    accounts: Arc<AccountCache>,
    transfers: Arc<TransferClient>,
    guest_disk: Arc<GuestDiskMeter>,
    origins: Mutex<HashMap<SiteId, Arc<OriginInputs>>>,
}

/// A job's inputs could not be read, or could not be written to the state directory.
#[derive(Debug, thiserror::Error)]
pub enum StoreInputsError {
    #[error("cannot store the inputs in {0}: {1}")]
    StateDir(PathBuf, io::Error),
    /// The error's own text names the input and says what is wrong.
    #[error(transparent)]
    Input(io::Error),
}

impl From<StoreInputsError> for StartFailure {
    fn from(error: StoreInputsError) -> Self {
        match &error {
            StoreInputsError::Input(error) if let Some(fault) = input_fault(error) => {
                Self::BadInput(fault.clone())
            }
            _ => Self::InputsNotStored { error: error.to_string() },
        }
    }
}

/// The fault of an input that this error carries, if it is of that kind.
pub fn input_fault(error: &io::Error) -> Option<&InputFault> {
    error.get_ref()?.downcast_ref()
}

/// Coordinates all who are working on one origin's stored inputs.
#[derive(Default)]
struct OriginInputs {
    /// All who add inputs share this lock, and a sweep holds it alone.
    access: Arc<RwLock<()>>,
    fetches: fetch::ActiveFetches,
}

/// Stored inputs that no sweep touches while this lives. Keep it until the scheduler has their job.
pub struct PinnedInputs {
    pub manifest: Digest,
    pub bytes: u64,
    _access: OwnedRwLockReadGuard<()>,
}

impl InputStore {
    pub fn new(
        core: &Arc<AgentCore>,
        settings: &Arc<Settings>,
        dir: &Arc<StateDir>,
        keeper_dirs: &KeeperDirs,
        accounts: &Arc<AccountCache>,
        transfers: &Arc<TransferClient>,
    ) -> Arc<Self> {
        Arc::new(Self {
            core: core.clone(),
            settings: settings.clone(),
            dir: dir.clone(),
            keeper_dirs: keeper_dirs.clone(),
            accounts: accounts.clone(),
            transfers: transfers.clone(),
            guest_disk: GuestDiskMeter::new(keeper_dirs.clone()),
            origins: Mutex::default(),
        })
    }

    fn origin_inputs(&self, origin: SiteId) -> Arc<OriginInputs> {
        lock(&self.origins).entry(origin).or_default().clone()
    }

    /// Stores files and folders, read as this user, beside those in `base`. Some may be results of `parents`.
    /// A folder goes without the job's own `results`, and without those of any unfinished job.
    pub async fn store(
        self: &Arc<Self>,
        uid: u32,
        base: Option<StoredInputs>,
        inputs: Vec<InputPath>,
        parents: &[JobNo],
        results: Option<PathBuf>,
    ) -> Result<PinnedInputs, StoreInputsError> {
        self.snapshot(uid, base, inputs, parents, results).await.map_err(|error| self.explain(error))
    }

    async fn snapshot(
        self: &Arc<Self>,
        uid: u32,
        base: Option<StoredInputs>,
        inputs: Vec<InputPath>,
        parents: &[JobNo],
        results: Option<PathBuf>,
    ) -> io::Result<PinnedInputs> {
        let sources = self.sources(inputs, parents).await?;
        let account = self.accounts.exact_account(uid).await?;
        let this = self.clone();
        let access = self.origin_inputs(self.core.id).access.clone().read_owned().await;
        let paths = sources.iter().map(|source| source.path.clone()).collect();
        let stored = fs_timeout::long(paths, move || {
            let leaves_out = |dir: &Path| this.leaves_out(dir, uid, results.as_deref());
            let selection = InputSelection { sources: &sources, leaves_out: &leaves_out };
            let (manifest, bytes) =
                files::snapshot(&this.keeper_dirs, this.core.id, account.as_ref(), base, selection)?;
            Ok(PinnedInputs { manifest, bytes, _access: access })
        });
        stored.await.flatten()
    }

    fn explain(&self, error: io::Error) -> StoreInputsError {
        match error.raw_os_error() {
            Some(_) => StoreInputsError::StateDir(self.dir.root().into(), error),
            None => StoreInputsError::Input(error),
        }
    }

    /// Stores the inputs that a job's parents have now made, and waits out any shortage here to do so.
    pub async fn store_late_inputs(self: Arc<Self>, job: Arc<Job>) {
        let spec = &job.spec;
        let subject = format!("inputs of {}", spec.number.0);
        let mut pause = FIRST_RETRY_DELAY;
        let stored = loop {
            let base = spec.inputs.map(|manifest| StoredInputs { manifest, only: None });
            let (inputs, results) = (job.late_inputs.clone(), job.claimed_dir().map(PathBuf::from));
            match self.snapshot(spec.user.uid, base, inputs, &job.after, results).await {
                Err(error)
                    if fs_timeout::is_transient(&error)
                        && self.core.view(|site| site.is_current(spec.number, spec.uuid)) =>
                {
                    let cause = self.explain(error);
                    self.core
                        .notices
                        .set(&subject, format!("job {} waits to store its inputs: {cause}", spec.number.0));
                    tokio::time::sleep(pause).await;
                    pause = MAX_RETRY_DELAY.min(pause * 2);
                }
                other => break other.map_err(|error| StartFailure::from(self.explain(error))),
            }
        };
        self.core.notices.clear(&subject);
        let inputs =
            stored.as_ref().map(|stored| (stored.manifest, stored.bytes)).map_err(StartFailure::clone);
        self.core.change(|site, now| {
            // A retry that has replaced the job's other files has asked for these again.
            if site.is_current(spec.number, spec.uuid) {
                site.handle(now, Event::InputsFixed { job: spec.number, inputs });
            }
        });
    }

    /// How `inputs` now differ from what the job has stored, a phrase for each. `inline` names the rest of what it has.
    pub async fn changed_inputs(
        self: &Arc<Self>,
        job: &Job,
        inputs: Vec<InputPath>,
        inline: Vec<PathBuf>,
        describe_error: fn(&io::Error) -> String,
    ) -> Vec<String> {
        let Some(manifest) = job.spec.inputs else { return Vec::new() };
        if inputs.is_empty() {
            return Vec::new();
        }
        let sources = match self.sources(inputs, &job.after).await {
            Ok(sources) => sources,
            Err(error) => return vec![describe_error(&error)],
        };
        let (uid, results) = (job.spec.user.uid, job.claimed_dir().map(PathBuf::from));
        let account = self.accounts.account(uid).await;
        let this = self.clone();
        let baseline = InputBaseline { manifest, since: job.submitted, inline };
        let paths = sources.iter().map(|source| source.path.clone()).collect();
        let compared = fs_timeout::long(paths, move || {
            let leaves_out = |dir: &Path| this.leaves_out(dir, uid, results.as_deref());
            let selection = InputSelection { sources: &sources, leaves_out: &leaves_out };
            files::changed_inputs(
                &this.keeper_dirs,
                this.core.id,
                account.as_ref(),
                &baseline,
                selection,
                describe_error,
            )
        });
        compared.await.flatten().unwrap_or_else(|error| vec![format!("cannot compare the inputs: {error}")])
    }

    async fn sources(&self, inputs: Vec<InputPath>, parents: &[JobNo]) -> io::Result<Vec<InputSource>> {
        let inputs = self.follow_results(inputs, parents).await?;
        Ok(inputs.into_iter().map(|InputPath { source, name }| InputSource { path: source, name }).collect())
    }

    /// Whether a folder within an input stays at home. `results` is the folder of the job whose input it is.
    fn leaves_out(&self, dir: &Path, uid: u32, results: Option<&Path>) -> bool {
        let rest = results.and_then(|own| dir.to_str()?.strip_prefix(own.to_str()?));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(".attempt-"))
            || self.is_being_filled(dir, uid)
    }
}
