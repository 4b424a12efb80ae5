//! Reads what `sbatch` prints: the id of a new job, or the time at which one would start.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Reads the standard output of `sbatch --parsable`. A wrapper's greeting may come before the id, and the
/// cluster's name after it.
pub fn job_id(stdout: &str) -> Option<u64> {
    stdout.lines().rev().find_map(|line| line.trim().split(';').next()?.parse().ok())
}

/// Reads the standard error of `sbatch --test-only`.
pub fn predicted_start(stderr: &str) -> Option<SystemTime> {
    let (_, rest) = stderr.split_once("to start at ")?;
    let seconds: u32 = rest.split([' ', '\n']).next()?.parse().ok()?;
    Some(UNIX_EPOCH + Duration::from_secs(seconds.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_id_is_found_between_a_greeting_and_the_clusters_name() {
        assert_eq!(["Welcome\n17;hpc\n", "17\n", "Welcome\n"].map(job_id), [Some(17), Some(17), None]);
    }
}
