//! Gives each task of a script that was written for Slurm the variables and the output files that it expects.

use std::path::PathBuf;

use common::message::Attempt;
use common::{JobSpec, SlurmStyle};
use slurm_dialect::variables::{self, VariableList};
use slurm_dialect::{TaskIdentity, output_pattern};

use crate::Redirect;

/// One attempt of a script with `#SBATCH` lines, at any site, with or without a cluster.
pub struct SlurmScriptTask<'a> {
    pub spec: &'a JobSpec,
    pub style: &'a SlurmStyle,
    pub attempt: Attempt,
    /// The host's name rather than the site's, since scripts connect to it.
    pub node: &'a str,
}

impl SlurmScriptTask<'_> {
    /// The `SLURM_` variables that could not be set when the job was submitted.
    pub fn variables(&self) -> VariableList {
        variables::for_task(&self.identity())
    }

    /// The files that take the task's standard output and standard error.
    pub fn redirect(&self) -> Redirect {
        let (stdout, keep_stdout) = self.output_file(&self.style.output);
        let (stderr, keep_stderr) =
            self.style.error.as_ref().map(|pattern| self.output_file(pattern)).unzip();
        Redirect { stdout, stderr, append: self.style.append, keep: [keep_stdout, keep_stderr == Some(true)] }
    }

    /// Returns the file's name, and whether a file that has this name already must be another job's. That can
    /// happen although the name holds the job's id, since each site numbers its own jobs.
    fn output_file(&self, pattern: &str) -> (PathBuf, bool) {
        let expanded = output_pattern::expand(pattern, &self.identity());
        (expanded.name.into(), expanded.is_unique_to_task && self.attempt.ordinal() == 1)
    }

    fn identity(&self) -> TaskIdentity<'_> {
        TaskIdentity {
            job_number: self.spec.number.0,
            array_index: self.style.is_array.then_some(self.attempt.index.into()),
            restart_count: self.attempt.ordinal().saturating_sub(1).into(),
            job_name: self.spec.env.get(variables::JOB_NAME).map_or("", String::as_str),
            user: &self.spec.user.name,
            node: self.node,
        }
    }
}
