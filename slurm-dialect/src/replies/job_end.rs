//! Whether a batch job has ended and why, from its state in `squeue` and Slurm's messages in its log.
//!
//! Slurm forgets a job within minutes, and a cluster need not have an accounting database. So the log often has
//! the only record, and the state is then empty.

/// In these states a job has ended for good. A state that a later Slurm adds counts as not final.
const FINAL_STATES: [&str; 9] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
];

/// Why Slurm stopped a batch job that was running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlurmStopCause {
    OutOfMemory,
    TimeLimit,
    NodeFailure,
    /// Slurm took the node for another job, and may have put this one back in its queue.
    Preempted,
    Cancelled,
}

pub fn is_final(state: &str) -> bool {
    FINAL_STATES.contains(&state)
}

pub fn is_cancelled(state: &str) -> bool {
    state == "CANCELLED"
}

/// Whether the job ended because its node failed or was taken from it.
pub fn lost_its_node(state: &str) -> bool {
    matches!(state, "BOOT_FAIL" | "NODE_FAIL" | "PREEMPTED")
}

/// Whether Slurm has begun to stop the job. It says so in the log before it sends any signal.
pub fn is_being_stopped(log: &str) -> bool {
    log.contains("CANCELLED AT")
}

/// Returns `None` if nothing shows that Slurm stopped the job.
pub fn stop_cause(state: &str, log: &str) -> Option<SlurmStopCause> {
    let says = |states: &[&str], words: &[&str]| {
        states.contains(&state) || words.iter().any(|words| log.contains(words))
    };
    if says(&["OUT_OF_MEMORY"], &["oom-kill", "oom_kill", "memory limit"]) {
        Some(SlurmStopCause::OutOfMemory)
    } else if says(&["TIMEOUT", "DEADLINE"], &["DUE TO TIME LIMIT"]) {
        Some(SlurmStopCause::TimeLimit)
    } else if says(&["NODE_FAIL"], &["DUE TO NODE FAILURE"]) {
        Some(SlurmStopCause::NodeFailure)
    } else if says(&["PREEMPTED", "PENDING"], &["DUE TO PREEMPTION", "DUE TO JOB REQUEUE"]) {
        Some(SlurmStopCause::Preempted)
    } else if is_cancelled(state) || is_being_stopped(log) {
        Some(SlurmStopCause::Cancelled)
    } else {
        None
    }
}
