//! The variables and output files of a script that was written for Slurm.

pub use runner::slurm::SlurmScriptTask as Task;
