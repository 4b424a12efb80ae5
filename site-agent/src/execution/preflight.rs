//! Checks that another site's job could run here, before this site accepts any of its tasks.

use std::sync::Arc;

use common::cause::{CauseText, StartDelay, StartStep, UnfitCause};
use common::{JobSpec, SiteId, WorkingDirectory};
use runner::KeeperDirs;
use runner::slurm::SlurmCluster;
use scheduler::Event;

use crate::core::AgentCore;
use crate::disk::fs_timeout;
use crate::settings::Settings;
use crate::users::{RunRights, TrustPolicy};

/// Answers the scheduler's requests to check a job.
pub struct Preflight {
    core: Arc<AgentCore>,
    settings: Arc<Settings>,
    keeper_dirs: KeeperDirs,
    trust: Arc<TrustPolicy>,
    slurm: Option<Arc<SlurmCluster>>,
}

impl Preflight {
    pub fn new(
        core: &Arc<AgentCore>,
        settings: &Arc<Settings>,
        keeper_dirs: &KeeperDirs,
        trust: &Arc<TrustPolicy>,
        slurm: Option<Arc<SlurmCluster>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            core: core.clone(),
            settings: settings.clone(),
            keeper_dirs: keeper_dirs.clone(),
            trust: trust.clone(),
            slurm,
        })
    }

    /// Tells the scheduler whether the job could run here, or that this site cannot find out just now.
    pub async fn check(self: Arc<Self>, origin: SiteId, spec: Arc<JobSpec>) {
        let job = spec.uuid;
        let defer = |cause| self.core.handle(Event::PreflightDeferred { origin, job, cause });
        let rights = self.trust.rights(origin, &spec.user).await;
        if rights.is_err() && !self.trust.knows_rights(origin, &spec.user) {
            return defer(StartDelay::AccountLookupTimeout);
        }
        let this = self.clone();
        let verdict = match fs_timeout::brief(move || this.verdict(&spec, rights?)).await {
            Ok(verdict) => verdict,
            Err(timeout) => return defer(StartDelay::FileSystemTimeout { error: CauseText::of(timeout) }),
        };
        // A check that could not open a file or start a thread says nothing about the job.
        if verdict.is_err()
            && let Err(error) = try_file_and_thread()
            && files::is_shortage(&error)
        {
            return defer(StartDelay::Shortage { step: StartStep::Preflight, error: CauseText::of(error) });
        }
        self.core.handle(Event::PreflightDone { origin, job, verdict });
    }

    /// This blocks, since it looks at the paths that the job names.
    fn verdict(
        &self,
        spec: &JobSpec,
        RunRights { account, confinement }: RunRights,
    ) -> Result<(), UnfitCause> {
        if let WorkingDirectory::InPlace { dir, .. } = &spec.place {
            runner::check_mounts(dir)?;
            if !dir.canonicalize().is_ok_and(|dir| self.settings.shares(&dir)) {
                return Err(UnfitCause::DirNotShared { dir: dir.as_path().into() });
            }
        }
        if let Some(slurm) = &self.slurm {
            slurm.check_job(spec, confinement.is_some())?;
        }
        runner::preflight(&self.keeper_dirs, spec, account.as_ref(), confinement.as_deref())
    }
}

fn try_file_and_thread() -> std::io::Result<()> {
    std::fs::File::open("/dev/null")?;
    std::thread::Builder::new().spawn(|| ()).map(drop)
}
