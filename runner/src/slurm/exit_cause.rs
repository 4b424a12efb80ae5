//! What the end of a batch job means for its run.
//!
//! Slurm forgets a job within minutes, and the accounting database may not exist, so its messages in the log count too.

use common::Exit;

use super::commands::summarize;

/// In these, a job has ended for good. A state of a later Slurm is waited out.
const FINAL: [&str; 9] = [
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

pub(super) fn is_final(state: &str) -> bool {
    FINAL.contains(&state)
}

/// What a node records when it is told to stop. It is not told why.
pub(super) fn interrupted() -> Exit {
    Exit::Lost("Slurm stopped it".into())
}

/// Slurm says so in the batch job's log before it sends any signal.
pub(super) fn is_being_stopped(log: &str) -> bool {
    log.contains("CANCELLED AT")
}

/// Whether Slurm may have caused this exit. A shell reports a child's KILL or TERM as a code.
pub(super) fn may_be_slurms_doing(exit: &Exit) -> bool {
    matches!(exit, Exit::Signal(libc::SIGKILL | libc::SIGTERM) | Exit::Code(137 | 143))
        || *exit == interrupted()
}

/// `state` is empty for a job that Slurm has forgotten. `seen` is what the node recorded, if it lived to.
pub(super) fn after_start(state: &str, log: &str, seen: Option<Exit>) -> Exit {
    let says = |states: &[&str], words: &[&str]| {
        states.contains(&state) || words.iter().any(|words| log.contains(words))
    };
    if says(&["OUT_OF_MEMORY"], &["oom-kill", "oom_kill", "memory limit"]) {
        Exit::OutOfMemory
    } else if says(&["TIMEOUT", "DEADLINE"], &["DUE TO TIME LIMIT"]) {
        Exit::OutOfTime
    } else if says(&["NODE_FAIL"], &["DUE TO NODE FAILURE"]) {
        Exit::Lost("its node of the cluster failed while it ran".into())
    } else if says(&["PREEMPTED", "PENDING"], &["DUE TO PREEMPTION", "DUE TO JOB REQUEUE"]) {
        Exit::Lost("Slurm took its node back while it ran".into())
    } else if state == "CANCELLED" || is_being_stopped(log) {
        Exit::Cancelled
    } else {
        let said = [state, &summarize(log)]
            .into_iter()
            .filter(|it| !it.is_empty())
            .map(|it| format!(": {it}"))
            .collect::<String>();
        seen.unwrap_or(Exit::Lost(format!("its Slurm job ended without a result{said}")))
    }
}

/// For a run that no node has taken, and now none can.
pub(super) fn before_start(state: &str, log: &str) -> Exit {
    match state {
        "CANCELLED" => Exit::Cancelled,
        "BOOT_FAIL" | "NODE_FAIL" | "PREEMPTED" => Exit::Returned,
        "" if log.is_empty() => Exit::Returned,
        _ => Exit::NotStarted(format!(
            "its Slurm job ended first ({}): check that the nodes share the site's state directory, and can run programs there",
            summarize(&format!("{state}\n{log}"))
        )),
    }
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
        assert!(matches!(exit("", &stopped(" DUE TO PREEMPTION")), Exit::Lost(why) if why.contains("back")));
        assert_eq!(after_start("FAILED", "", Some(Exit::Signal(9))), Exit::Signal(9));
    }
}
