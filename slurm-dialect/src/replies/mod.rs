//! Reads what Slurm's commands print. Each query's arguments stand beside the code that reads its reply.

pub mod errors;
pub mod job_end;
pub mod sbatch;
pub mod scontrol;
pub mod sinfo;
pub mod squeue;

/// Reads a count such as `64` or `64+`. Anything else, such as `UNLIMITED`, gives zero.
fn number(text: &str) -> u64 {
    text.trim().trim_end_matches('+').parse::<u32>().map_or(0, u64::from)
}
