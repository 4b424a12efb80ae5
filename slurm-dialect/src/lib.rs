//! Slurm's notations, read and written without I/O.
//!
//! gridlb meets Slurm from two sides. It accepts scripts that were written for `sbatch`, and so reads their
//! [`header`], and gives them the [`variables`] and the output files ([`output_pattern`]) that they expect. It also
//! submits jobs to a real cluster, and so reads the [`replies`] of Slurm's commands.

pub mod header;
pub mod output_pattern;
pub mod replies;
pub mod sbatch_options;
pub mod size;
mod task;
pub mod time;
pub mod values;
pub mod variables;

pub use task::TaskIdentity;
