//! Jobs' inputs: fixed at their origin, fetched once by each site that runs them, and swept when unused.

mod fetch;
mod makers;
mod parents;
mod sweep;
mod unfinished;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::{Digest, JobNo, SiteId};
use runner::{InputBaseline, InputSelection, InputSource, StoredInputs};
use scheduler::{Event, InputPath, Job};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

pub use makers::Made;
pub use parents::tidy;
pub use unfinished::{Reader, has_default_results};

use crate::agent::Agent;
use crate::{lock, timed};

/// Between tries to store what a job's parents made. The pause doubles.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Inputs {
    pub stdin: crate::stdin::Stdin,
    shelves: Mutex<HashMap<SiteId, Arc<Shelf>>>,
    ancestors: Mutex<makers::Ancestors>,
}

/// Who is working on one origin's stored inputs.
#[derive(Default)]
struct Shelf {
    /// Shared by all who add to them, and held alone by a sweep.
    access: Arc<RwLock<()>>,
    fetches: fetch::Fetches,
}

/// Inputs that no sweep touches while this lives. Keep it until the scheduler has their job.
pub struct Stored {
    pub manifest: Digest,
    pub bytes: u64,
    _access: OwnedRwLockReadGuard<()>,
}

impl Inputs {
    fn shelf(&self, origin: SiteId) -> Arc<Shelf> {
        lock(&self.shelves).entry(origin).or_default().clone()
    }
}

impl Agent {
    /// Stores files and folders, read as this user, beside those in `base`. Some may be results of `parents`.
    /// A folder goes without the job's own `results`, and without those of any unfinished job.
    pub async fn store_inputs(
        self: &Arc<Self>,
        uid: u32,
        base: Option<StoredInputs>,
        inputs: Vec<InputPath>,
        parents: &[JobNo],
        results: Option<PathBuf>,
    ) -> Result<Stored, String> {
        self.snapshot(uid, base, inputs, parents, results).await.map_err(|error| self.why_not_stored(&error))
    }

    async fn snapshot(
        self: &Arc<Self>,
        uid: u32,
        base: Option<StoredInputs>,
        inputs: Vec<InputPath>,
        parents: &[JobNo],
        results: Option<PathBuf>,
    ) -> io::Result<Stored> {
        let sources = self.sources(inputs, parents).await.map_err(io::Error::other)?;
        let (agent, account) = (self.clone(), self.trust.exact_account(uid).await?);
        let access = self.inputs.shelf(self.id).access.clone().read_owned().await;
        let paths = sources.iter().map(|source| source.path.clone()).collect();
        let stored = timed::long(paths, move || {
            let leaves_out = |dir: &Path| agent.leaves_out(dir, uid, results.as_deref());
            let selection = InputSelection { sources: &sources, leaves_out: &leaves_out };
            let (manifest, bytes) =
                runner::snapshot(&agent.runner, agent.id, account.as_ref(), base, selection)?;
            Ok(Stored { manifest, bytes, _access: access })
        });
        stored.await.flatten()
    }

    fn why_not_stored(&self, error: &io::Error) -> String {
        match error.raw_os_error() {
            Some(_) => format!("cannot store the inputs in {}: {error}", self.dir.root().display()),
            None => error.to_string(),
        }
    }

    /// Stores the inputs that a job's parents have now made, and waits out any shortage here to do so.
    pub async fn fix_inputs(self: Arc<Self>, job: Arc<Job>) {
        let spec = &job.spec;
        let (subject, mut pause) = (format!("inputs of {}", spec.number.0), FIRST_PAUSE);
        let stored = loop {
            let base = spec.inputs.map(|manifest| StoredInputs { manifest, only: None });
            let (inputs, results) = (job.late_inputs.clone(), job.claimed_dir().map(PathBuf::from));
            match self.snapshot(spec.user.uid, base, inputs, &job.after, results).await {
                Err(error)
                    if timed::is_passing(&error)
                        && self.view(|site| site.is_current(spec.number, spec.uuid)) =>
                {
                    let cause = self.why_not_stored(&error);
                    self.notice(
                        &subject,
                        Some(format!("job {} waits to store its inputs: {cause}", spec.number.0)),
                    );
                    tokio::time::sleep(pause).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                }
                other => break other.map_err(|error| self.why_not_stored(&error)),
            }
        };
        self.notice(&subject, None);
        let inputs = stored.as_ref().map(|stored| (stored.manifest, stored.bytes)).map_err(String::clone);
        self.change(|site, now| {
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
    ) -> Vec<String> {
        let Some(manifest) = job.spec.inputs.filter(|_| !inputs.is_empty()) else { return Vec::new() };
        let sources = match self.sources(inputs, &job.after).await {
            Ok(sources) => sources,
            Err(cause) => return vec![cause],
        };
        let (uid, results) = (job.spec.user.uid, job.claimed_dir().map(PathBuf::from));
        let (agent, account) = (self.clone(), self.trust.account(uid).await);
        let baseline = InputBaseline { manifest, since: job.submitted, inline };
        let paths = sources.iter().map(|source| source.path.clone()).collect();
        let compared = timed::long(paths, move || {
            let leaves_out = |dir: &Path| agent.leaves_out(dir, uid, results.as_deref());
            let selection = InputSelection { sources: &sources, leaves_out: &leaves_out };
            runner::changed_inputs(&agent.runner, agent.id, account.as_ref(), &baseline, selection)
        });
        compared.await.flatten().unwrap_or_else(|error| vec![format!("cannot compare the inputs: {error}")])
    }

    async fn sources(&self, inputs: Vec<InputPath>, parents: &[JobNo]) -> Result<Vec<InputSource>, String> {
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
