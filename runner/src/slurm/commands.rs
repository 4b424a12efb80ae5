//! Calls Slurm's own commands, and tells an outage from a refusal.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

use crate::SECRET_VARIABLES;

/// `sbatch` itself tries for two minutes while the controller's queue is full.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(150);
/// Defaults that a user has set for these commands would hide our jobs, or change them.
const DEFAULTS: [&str; 5] = ["SBATCH_", "SCANCEL_", "SCONTROL_", "SINFO_", "SQUEUE_"];
/// From `slurm_errno.c`, in lower case: faults on the way, and refusals that pass and say nothing of the job.
const BROKEN: [&str; 8] = [
    "authentication",
    "communication",
    "contact slurm controller",
    "munge",
    "standby mode",
    "timed out",
    "unexpected message",
    "zero bytes",
];
const PASSING: [&str; 8] = [
    "grpsubmit",
    "i/o error",
    "inactive or drain",
    "maxsubmit",
    "queue full",
    "rate limit",
    "submissions disabled",
    "temporarily",
];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SlurmError {
    /// The request certainly never arrived.
    #[error("Slurm does not answer ({0})")]
    Unreachable(String),
    /// It may have been carried out.
    #[error("Slurm does not answer ({0})")]
    OutcomeUnknown(String),
    #[error("Slurm takes no jobs for now ({0})")]
    TemporarilyRefused(String),
    #[error("{0}")]
    Refused(String),
}

pub(super) struct CommandOutput {
    pub stdout: String,
    pub stderr: String,
}

pub(super) async fn call(
    program: &str,
    args: impl IntoIterator<Item = impl AsRef<OsStr>>,
) -> Result<CommandOutput, SlurmError> {
    let is_passed_on = |name: &str| {
        let is_default = DEFAULTS.iter().any(|prefix| name.starts_with(prefix));
        !SECRET_VARIABLES.contains(&name) && (!is_default || ["SBATCH_ACCOUNT", "SBATCH_QOS"].contains(&name))
    };
    let mut command = Command::new(program);
    command.args(args).stdin(Stdio::null()).kill_on_drop(true).env_clear();
    command.envs(std::env::vars_os().filter(|(name, _)| is_passed_on(&name.to_string_lossy())));
    // Times in seconds, and arrays' indices in full.
    command.env("SLURM_TIME_FORMAT", "%s").env("SLURM_BITSTR_LEN", "0");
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

/// The last lines of a complaint, as one.
pub(super) fn summarize(text: &str) -> String {
    let mut lines: Vec<_> =
        text.lines().map(str::trim).filter(|line| !line.is_empty()).rev().take(3).collect();
    lines.reverse();
    lines.dedup();
    lines.join("; ").chars().take(400).collect()
}

fn classify(complaint: &str) -> SlurmError {
    let lower = complaint.to_lowercase();
    if lower.contains("(connect failure)") {
        SlurmError::Unreachable(summarize(complaint))
    } else if BROKEN.iter().any(|words| lower.contains(words)) {
        SlurmError::OutcomeUnknown(summarize(complaint))
    } else if PASSING.iter().any(|words| lower.contains(words)) {
        SlurmError::TemporarilyRefused(summarize(complaint))
    } else {
        SlurmError::Refused(summarize(complaint))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_complaint_about_the_job_is_a_refusal() {
        let kind = |cause| classify(&format!("sbatch: error: Batch job submission failed: {cause}"));
        assert!(matches!(
            kind("Unable to contact slurm controller (connect failure)"),
            SlurmError::Unreachable(_)
        ));
        assert!(matches!(
            kind("Unable to contact slurm controller (receive failure)"),
            SlurmError::OutcomeUnknown(_)
        ));
        assert!(matches!(kind("Socket timed out on send/recv operation"), SlurmError::OutcomeUnknown(_)));
        assert!(matches!(
            kind("Invalid account or account/partition combination specified"),
            SlurmError::Refused(_)
        ));
    }
}
