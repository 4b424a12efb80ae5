//! Builds what the keeper is told about a run: its rights, its variables and its limits.

use std::sync::Arc;

use runner::Launch;
use scheduler::StartRun;

use crate::agent::Agent;
use crate::trust::Rights;
use crate::{machine, slurm};

impl Agent {
    pub async fn launch(
        self: &Arc<Self>,
        StartRun { run, spec, attempt, line, gpus, room, patience }: StartRun,
    ) -> Result<Launch, String> {
        let Rights { account, confinement } = self.rights(run.origin, &spec.user).await?;
        let name = |site| self.name_of(site).map(|name| name.to_string()).unwrap_or_default();
        let origin = name(run.origin);
        let mut env = vec![
            ("GRIDLB_JOB_ID", format!("{origin}-{}", spec.number.0)),
            ("GRIDLB_TASK_ID", attempt.index.to_string()),
            ("GRIDLB_ATTEMPT", attempt.ordinal().to_string()),
            ("GRIDLB_CORES", spec.requirements.resources.cores.to_string()),
            ("GRIDLB_SITE", name(self.id)),
            ("GRIDLB_ORIGIN", origin),
        ];
        env.extend(self.gpus.variables(&gpus, confinement.is_some()));
        let redirect = spec.slurm.as_ref().map(|style| {
            let task = slurm::Task { spec: &spec, style, attempt, node: &machine::host_name() };
            env.extend(task.variables());
            task.redirect()
        });
        let env = env.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        if spec.stdin {
            self.relay_stdin(run);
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
            output_limit: self.settings.output_limit.as_u64(),
        })
    }
}
