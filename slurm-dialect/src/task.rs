//! How a task of gridlb's is numbered and named in Slurm's terms.

/// Task 7 of array 42 has the job id 42000007.
const IDS_PER_ARRAY: u64 = 1_000_000;

/// What a script's variables and output file names can say about one attempt of a task.
#[derive(Clone, Copy, Debug)]
pub struct TaskIdentity<'a> {
    /// The job's number at the site where it was submitted.
    pub job_number: u64,
    /// The task's index, if the job is an array.
    pub array_index: Option<u64>,
    /// How many attempts came before this one.
    pub restart_count: u64,
    pub job_name: &'a str,
    pub user: &'a str,
    /// The name of the host that runs the task.
    pub node: &'a str,
}

impl TaskIdentity<'_> {
    /// The value of `SLURM_JOB_ID`. As in Slurm, each task of an array has its own.
    pub(crate) fn job_id(&self) -> u64 {
        match self.array_index {
            Some(index) => self.job_number.saturating_mul(IDS_PER_ARRAY).saturating_add(index),
            None => self.job_number,
        }
    }
}
