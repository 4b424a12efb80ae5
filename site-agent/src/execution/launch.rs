//! Prepares a run for the backend: fetches a guest's inputs, and works out the run's rights, variables and limits.

use std::sync::Arc;

use runner::{Launch, ShareRefusal};
use scheduler::StartRun;

use common::cause::{CauseText, StartDelay, StartFailure, StartStep, UnfitCause};

use super::StdinRelays;
use crate::core::AgentCore;
use crate::inputs::{FetchError, InputStore};
use crate::machine;
use crate::resources::Gpus;
use crate::users::{RunRights, TrustPolicy};

/// Turns the scheduler's [`StartRun`] into the backend's [`Launch`].
pub struct Launcher {
    core: Arc<AgentCore>,
    trust: Arc<TrustPolicy>,
    inputs: Arc<InputStore>,
    stdin_relays: Arc<StdinRelays>,
    gpus: Gpus,
    /// The most bytes that are kept of each of a run's two outputs.
    output_limit: u64,
}

/// Why a run cannot be given to the backend.
pub(super) enum PrepareError {
    Failed(StartFailure),
    /// This site is short of something that a guest's inputs need.
    Shortage(StartDelay),
}

impl Launcher {
    pub fn new(
        core: &Arc<AgentCore>,
        trust: &Arc<TrustPolicy>,
        inputs: &Arc<InputStore>,
        stdin_relays: Arc<StdinRelays>,
        gpus: Gpus,
        output_limit: u64,
    ) -> Arc<Self> {
        Arc::new(Self {
            core: core.clone(),
            trust: trust.clone(),
            inputs: inputs.clone(),
            stdin_relays,
            gpus,
            output_limit,
        })
    }

    /// Goes on supplying the runs that an earlier agent launched. Call it before any run is launched.
    pub(super) async fn resume(&self) {
        self.stdin_relays.resume().await;
    }

    /// Whether the run can be launched without [`Self::prepare`].
    pub(super) fn is_ready(&self, StartRun { run, spec, .. }: &StartRun) -> bool {
        let has_inputs_to_fetch = spec.inputs.is_some() && run.origin != self.core.id;
        !has_inputs_to_fetch && self.trust.knows_rights(run.origin, &spec.user)
    }

    /// Waits until the run's account is known and its inputs are here.
    pub(super) async fn prepare(&self, StartRun { run, spec, .. }: &StartRun) -> Result<(), PrepareError> {
        self.trust
            .await_rights(run.origin, &spec.user)
            .await
            .map_err(|cause| PrepareError::Failed(cause.into()))?;
        let Some(manifest) = spec.inputs.filter(|_| run.origin != self.core.id) else { return Ok(()) };
        let rights = self.trust.rights(run.origin, &spec.user).await;
        let confinement = rights.map_err(|cause| PrepareError::Failed(cause.into()))?.confinement;
        let fetched =
            self.inputs.fetch(*run, manifest, confinement.map(|confinement| confinement.disk)).await;
        let step = StartStep::FetchInputs;
        fetched.map_err(|error| match error {
            FetchError::OverShare(ShareRefusal::ForNow(cause)) => PrepareError::Shortage(cause),
            FetchError::OverShare(ShareRefusal::ForGood(cause)) => PrepareError::Failed(cause),
            FetchError::Io(error) if files::is_shortage(&error) => {
                PrepareError::Shortage(StartDelay::Shortage { step, error: CauseText::of(error) })
            }
            FetchError::Io(error) => {
                PrepareError::Failed(StartFailure::StepFailed { step, error: error.to_string() })
            }
        })
    }

    /// Returns what the backend must be told, and starts to relay the run's standard input if it has any.
    pub(super) async fn launch(
        &self,
        StartRun { run, spec, attempt, line, gpus, room, patience }: StartRun,
    ) -> Result<Launch, UnfitCause> {
        let RunRights { account, confinement } = self.trust.rights(run.origin, &spec.user).await?;
        let name = |site| self.core.name_of(site).map(|name| name.to_string()).unwrap_or_default();
        let origin = name(run.origin);
        let mut env = vec![
            ("GRIDLB_JOB_ID", format!("{origin}-{}", spec.number.0)),
            ("GRIDLB_TASK_ID", attempt.index.to_string()),
            ("GRIDLB_ATTEMPT", attempt.ordinal().to_string()),
            ("GRIDLB_CORES", spec.requirements.resources.cores.to_string()),
            ("GRIDLB_SITE", name(self.core.id)),
            ("GRIDLB_ORIGIN", origin),
        ];
        env.extend(self.gpus.variables(&gpus, confinement.is_some()));
        let redirect = spec.slurm.as_ref().map(|style| {
            let task =
                runner::slurm::SlurmScriptTask { spec: &spec, style, attempt, node: &machine::host_name() };
            env.extend(task.variables());
            task.redirect()
        });
        let env = env.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        if spec.stdin {
            self.stdin_relays.start(run);
        }
        Ok(Launch {
            run,
            spec,
            env,
            line,
            gpus: self.gpus.devices(&gpus),
            redirect,
            room: Some(room),
            patience,
            account,
            confinement,
            output_limit: self.output_limit,
        })
    }
}
