//! Runs one of Slurm's commands, such as `sbatch` or `squeue`.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::process::Stdio;
use std::time::Duration;

use slurm_dialect::replies::errors::{SlurmError, classify};
use slurm_dialect::variables;
use tokio::process::Command;

use crate::SECRET_VARIABLES;

/// `sbatch` itself tries for two minutes while the controller's queue is full, so this is longer.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(150);

/// What a command printed that succeeded.
pub(super) struct CommandOutput {
    pub stdout: String,
    pub stderr: String,
}

pub(super) async fn call(
    program: &str,
    args: impl IntoIterator<Item = impl AsRef<OsStr>>,
) -> Result<CommandOutput, SlurmError> {
    // Defaults that a user has set for these commands would hide this site's jobs, or change them.
    let is_passed_on = |name: &str| !SECRET_VARIABLES.contains(&name) && !variables::alters_commands(name);
    let mut command = Command::new(program);
    command.args(args).stdin(Stdio::null()).kill_on_drop(true).env_clear();
    command.envs(std::env::vars_os().filter(|(name, _)| is_passed_on(&name.to_string_lossy())));
    command.envs(variables::REPLY_FORMAT);
    // Ctrl-C on the agent must not cut a submit short.
    let output = match tokio::time::timeout(COMMAND_TIMEOUT, command.process_group(0).output()).await {
        Ok(Ok(output)) => output,
        Ok(Err(error)) if error.kind() == ErrorKind::NotFound => {
            return Err(SlurmError::Refused(format!("{program} is not on the agent's PATH")));
        }
        Ok(Err(error)) => return Err(SlurmError::Unreachable(format!("cannot run {program}: {error}"))),
        Err(_) => return Err(SlurmError::OutcomeUnknown(format!("{program} hangs"))),
    };
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    match output.status.code() {
        Some(0) => Ok(CommandOutput { stdout, stderr }),
        Some(_) if !(stderr.trim().is_empty() && stdout.trim().is_empty()) => {
            Err(classify(&format!("{stderr}\n{stdout}")))
        }
        _ => Err(SlurmError::OutcomeUnknown(format!("{program} ended with {}", output.status))),
    }
}
