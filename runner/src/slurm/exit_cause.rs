//! What the end of a batch job means for its run.
//!
//! Each `state` here is the one that `squeue` shows, and is empty for a job that Slurm has forgotten.

use common::Exit;
use common::cause::{LossCause, StartFailure};
use slurm_dialect::replies::errors::summarize;
use slurm_dialect::replies::job_end::{self, SlurmStopCause};

/// What a node records when it is told to stop. It is not told why.
pub(super) fn interrupted() -> Exit {
    Exit::lost(LossCause::SlurmStopped)
}

/// Whether Slurm may have caused this exit. A shell reports a child's KILL or TERM as a code.
pub(super) fn may_be_slurms_doing(exit: &Exit) -> bool {
    matches!(exit, Exit::Signal(libc::SIGKILL | libc::SIGTERM) | Exit::Code(137 | 143))
        || *exit == interrupted()
}

/// The exit of a run that had started. `recorded` is what the node wrote down, if it lived long enough.
pub(super) fn after_start(state: &str, log: &str, recorded: Option<Exit>) -> Exit {
    match job_end::stop_cause(state, log) {
        Some(SlurmStopCause::OutOfMemory) => Exit::OutOfMemory,
        Some(SlurmStopCause::TimeLimit) => Exit::OutOfTime,
        Some(SlurmStopCause::NodeFailure) => Exit::lost(LossCause::SlurmNodeFailed),
        Some(SlurmStopCause::Preempted) => Exit::lost(LossCause::SlurmPreempted),
        Some(SlurmStopCause::Cancelled) => Exit::Cancelled,
        None => recorded.unwrap_or_else(|| {
            let summary = summarize(log);
            let mut parts = vec![state, &summary];
            parts.retain(|part| !part.is_empty());
            Exit::lost(LossCause::SlurmNoResult { report: parts.join(": ") })
        }),
    }
}

/// The exit of a run whose batch job ended before any node took the run.
pub(super) fn before_start(state: &str, log: &str) -> Exit {
    if job_end::is_cancelled(state) {
        return Exit::Cancelled;
    }
    if job_end::lost_its_node(state) || state.is_empty() && log.is_empty() {
        return Exit::Returned;
    }
    Exit::not_started(StartFailure::SlurmEndedFirst { report: summarize(&format!("{state}\n{log}")) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_state_or_else_the_log_says_why_slurm_stopped_a_job() {
        let stopped =
            |why| format!("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2027-01-01T00:00:00{why} ***");
        let exit = |state, log: &str| after_start(state, log, Some(interrupted()));
        assert_eq!(
            [exit("TIMEOUT", ""), exit("", &stopped(" DUE TO TIME LIMIT"))],
            [Exit::OutOfTime, Exit::OutOfTime]
        );
        assert_eq!(exit("OUT_OF_MEMORY", ""), Exit::OutOfMemory);
        assert_eq!(exit("FAILED", "error: Detected 1 oom_kill event in StepId=7.batch."), Exit::OutOfMemory);
        assert_eq!(exit("", &stopped("")), Exit::Cancelled);
        assert_eq!(exit("", &stopped(" DUE TO PREEMPTION")), Exit::lost(LossCause::SlurmPreempted));
        assert_eq!(after_start("FAILED", "", Some(Exit::Signal(9))), Exit::Signal(9));
    }
}
