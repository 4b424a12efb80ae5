//! The `SLURM_` variables: which ones a script is given, and which ones pass from one process to the next.

use std::path::Path;

use common::Indices;

use crate::TaskIdentity;
use crate::size::to_mebibytes;

/// Variables to set, each with its value.
pub type VariableList = Vec<(&'static str, String)>;

pub const JOB_NAME: &str = "SLURM_JOB_NAME";
pub const PARTITION: &str = "SLURM_JOB_PARTITION";
pub const SUBMIT_DIR: &str = "SLURM_SUBMIT_DIR";
pub const TASK_COUNT: &str = "SLURM_NTASKS";
/// In a real batch job, this lists the indices of its GPUs.
pub const GRANTED_GPUS: &str = "SLURM_JOB_GPUS";
/// These make Slurm's commands print times in seconds and arrays' indices in full, as [`crate::replies`] expects.
pub const REPLY_FORMAT: [(&str, &str); 2] = [("SLURM_TIME_FORMAT", "%s"), ("SLURM_BITSTR_LEN", "0")];

/// The variables that name the machine on which a script runs.
const NODE_NAMES: [&str; 3] = ["SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"];
/// In a batch job that gridlb submitted, variables that begin so describe that submit, and not the user's.
const SUBMIT_PREFIXES: [&str; 5] =
    ["SLURM_ARRAY_", "SLURM_BITSTR_LEN", JOB_NAME, "SLURM_SUBMIT_", "SLURM_TIME_FORMAT"];
/// Variables that begin so give default options to Slurm's commands.
const COMMAND_DEFAULT_PREFIXES: [&str; 5] = ["SBATCH_", "SCANCEL_", "SCONTROL_", "SINFO_", "SQUEUE_"];

/// The resources that a script was given. A field is `None` if nothing asked for it, and memory is in bytes.
#[derive(Clone, Copy, Debug)]
pub struct ScriptAllocation {
    pub cores: u32,
    pub gpus: u32,
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    pub cores_per_task: Option<u32>,
    pub memory_per_node: Option<u64>,
    pub memory_per_core: Option<u64>,
    pub memory_per_gpu: Option<u64>,
}

/// The variables that say what was submitted, and from where.
pub fn for_submit(job_name: &str, dir: &Path, host: &str) -> VariableList {
    vec![
        (JOB_NAME, job_name.into()),
        (SUBMIT_DIR, dir.display().to_string()),
        ("SLURM_SUBMIT_HOST", host.into()),
    ]
}

/// The variables that describe an array as a whole. There are none if its indices cannot be read.
pub fn for_array(text: &str) -> VariableList {
    let Ok(indices) = text.parse::<Indices>() else { return Vec::new() };
    let mut all = vec![("SLURM_ARRAY_TASK_COUNT", indices.len().to_string())];
    let ranges = Vec::from(indices);
    if let (Some(first), Some(last)) = (ranges.first(), ranges.last()) {
        all.push(("SLURM_ARRAY_TASK_MIN", first.0.to_string()));
        all.push(("SLURM_ARRAY_TASK_MAX", last.1.to_string()));
    }
    let step = match text.split_once(':') {
        Some((_, step)) if !text.contains(',') => step.trim(),
        _ => "1",
    };
    all.push(("SLURM_ARRAY_TASK_STEP", step.into()));
    all
}

/// The variables that tell a script what resources it got.
pub fn for_allocation(allocation: &ScriptAllocation) -> VariableList {
    // Slurm leaves some of these unset unless asked, and scripts that use them then break.
    let tasks = allocation.tasks.unwrap_or(1);
    let mut counts = vec![
        ("SLURM_CPUS_PER_TASK", allocation.cores_per_task.unwrap_or(1)),
        (TASK_COUNT, tasks),
        ("SLURM_NPROCS", tasks),
        ("SLURM_TASKS_PER_NODE", tasks),
        ("SLURM_CPUS_ON_NODE", allocation.cores),
        ("SLURM_JOB_CPUS_PER_NODE", allocation.cores),
        ("SLURM_JOB_NUM_NODES", 1),
        ("SLURM_NNODES", 1),
        ("SLURM_PROCID", 0),
        ("SLURM_LOCALID", 0),
        ("SLURM_NODEID", 0),
    ];
    if let Some(count) = allocation.tasks_per_node {
        counts.push(("SLURM_NTASKS_PER_NODE", count));
    }
    if allocation.gpus > 0 {
        counts.extend([("SLURM_GPUS", allocation.gpus), ("SLURM_GPUS_ON_NODE", allocation.gpus)]);
    }
    let mut all: VariableList = counts.into_iter().map(|(name, count)| (name, count.to_string())).collect();
    for (name, memory) in [
        ("SLURM_MEM_PER_NODE", allocation.memory_per_node),
        ("SLURM_MEM_PER_CPU", allocation.memory_per_core),
        ("SLURM_MEM_PER_GPU", allocation.memory_per_gpu),
    ] {
        if let Some(bytes) = memory {
            all.push((name, to_mebibytes(bytes).to_string()));
        }
    }
    all
}

/// The variables that are known only when a task starts: its numbers and its node.
pub fn for_task(task: &TaskIdentity) -> VariableList {
    let mut all = Vec::new();
    all.extend(["SLURM_JOB_ID", "SLURM_JOBID"].map(|name| (name, task.job_id().to_string())));
    all.extend(NODE_NAMES.map(|name| (name, task.node.into())));
    if let Some(index) = task.array_index {
        all.push(("SLURM_ARRAY_JOB_ID", task.job_number.to_string()));
        all.push(("SLURM_ARRAY_TASK_ID", index.to_string()));
    }
    if task.restart_count > 0 {
        all.push(("SLURM_RESTART_COUNT", task.restart_count.to_string()));
    }
    all
}

/// Whether the variable describes one job. `SLURM_CONF` does not, since it describes the cluster.
pub fn describes_a_job(name: &str) -> bool {
    (name.starts_with("SLURM_") || name.starts_with("SLURMD_")) && !name.starts_with("SLURM_CONF")
}

/// Whether the variable names the machine on which a script runs.
pub fn names_the_node(name: &str) -> bool {
    NODE_NAMES.contains(&name)
}

/// Whether a variable of a real batch job is one with which `srun` starts steps within that job.
pub fn describes_the_allocation(name: &str) -> bool {
    name.starts_with("SLURM") && !SUBMIT_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether the variable changes what Slurm's commands do or print, other than by saying who pays for a job.
pub fn alters_commands(name: &str) -> bool {
    COMMAND_DEFAULT_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        && !["SBATCH_ACCOUNT", "SBATCH_QOS"].contains(&name)
}
