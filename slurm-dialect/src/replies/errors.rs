//! Tells an outage from a refusal, by the error that one of Slurm's commands prints.

/// Words from `slurm_errno.c`, in lower case, for a fault between a command and the controller.
const COMMUNICATION_ERRORS: [&str; 8] = [
    "authentication",
    "communication",
    "contact slurm controller",
    "munge",
    "standby mode",
    "timed out",
    "unexpected message",
    "zero bytes",
];
/// Words from `slurm_errno.c`, in lower case, for a refusal that will pass and is not the job's fault.
const TEMPORARY_REFUSALS: [&str; 8] = [
    "grpsubmit",
    "i/o error",
    "inactive or drain",
    "maxsubmit",
    "queue full",
    "rate limit",
    "submissions disabled",
    "temporarily",
];

/// Why a call to Slurm failed, which decides whether it may be made again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SlurmError {
    /// The request certainly never arrived.
    #[error("Slurm does not answer ({0})")]
    Unreachable(String),
    /// The request may have been carried out.
    #[error("Slurm does not answer ({0})")]
    OutcomeUnknown(String),
    /// Slurm refused the request, but may accept the same one later.
    #[error("Slurm takes no jobs for now ({0})")]
    TemporarilyRefused(String),
    /// The same request would fail again.
    #[error("{0}")]
    Refused(String),
}

/// Reads what a failed command printed.
pub fn classify(message: &str) -> SlurmError {
    let lower = message.to_lowercase();
    let summary = summarize(message);
    if lower.contains("(connect failure)") {
        SlurmError::Unreachable(summary)
    } else if COMMUNICATION_ERRORS.iter().any(|words| lower.contains(words)) {
        SlurmError::OutcomeUnknown(summary)
    } else if TEMPORARY_REFUSALS.iter().any(|words| lower.contains(words)) {
        SlurmError::TemporarilyRefused(summary)
    } else {
        SlurmError::Refused(summary)
    }
}

/// Joins the last lines of a message or a log into one short line.
pub fn summarize(text: &str) -> String {
    let mut lines: Vec<_> =
        text.lines().map(str::trim).filter(|line| !line.is_empty()).rev().take(3).collect();
    lines.reverse();
    lines.dedup();
    lines.join("; ").chars().take(400).collect()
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
