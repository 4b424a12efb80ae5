//! Jobs' inputs: fixed at their origin, fetched once by each site that runs them, and swept when unused.

mod fetch;
mod makers;
mod parents;
mod sweep;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use common::{Digest, JobNo, SiteId};
use runner::Source;
use scheduler::{Event, Input, Job};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

pub use makers::Made;

use crate::agent::Agent;
use crate::{lock, timed};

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
    pub async fn store_inputs(
        self: &Arc<Self>,
        uid: u32,
        base: Option<Digest>,
        inputs: Vec<Input>,
        parents: &[JobNo],
    ) -> Result<Stored, String> {
        let inputs = self.follow_results(inputs, parents).await?;
        let sources: Vec<_> =
            inputs.into_iter().map(|Input { source, name }| Source { path: source, name }).collect();
        let (agent, account) = (self.clone(), self.trust.account(uid).await);
        let access = self.inputs.shelf(self.id).access.clone().read_owned().await;
        let paths = sources.iter().map(|source| source.path.clone()).collect();
        let stored = timed::long(paths, move || {
            let (manifest, bytes) =
                runner::snapshot(&agent.runner, agent.id, account.as_ref(), base, &sources)?;
            Ok(Stored { manifest, bytes, _access: access })
        });
        stored.await.flatten().map_err(|error: std::io::Error| match error.raw_os_error() {
            Some(_) => format!("cannot store the inputs in {}: {error}", self.dir.root().display()),
            None => error.to_string(),
        })
    }

    /// Stores the inputs that a job's parents have now made.
    pub async fn fix_inputs(self: Arc<Self>, job: Arc<Job>) {
        let spec = &job.spec;
        let stored = self.store_inputs(spec.user.uid, spec.inputs, job.late_inputs.clone(), &job.after).await;
        let inputs = stored.as_ref().map(|stored| (stored.manifest, stored.bytes)).map_err(String::clone);
        self.handle(Event::InputsFixed { job: spec.number, inputs });
    }
}
