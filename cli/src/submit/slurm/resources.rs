//! Directives that say how much a job needs, and the variables that tell the script what it got.

use super::directives::PendingDirectives;
use super::{ScriptVariables, placement, values};
use crate::submit::JobArgs;

const GPU_OPTIONS: [&str; 4] = ["gpus", "gpus-per-node", "gres", "gpus-per-task"];

pub fn apply(
    directives: &mut PendingDirectives,
    args: &mut JobArgs,
    sites: &[api::SiteStatus],
    env: &mut ScriptVariables,
) {
    directives.take("nodes", |text| match values::count(text.split(['-', ',']).next().unwrap_or(text))? {
        1 => Ok(()),
        _ => {
            Err("a job here has one site, not several nodes: ask for 1, or split the work into an array"
                .into())
        }
    });
    let per_node = directives.take("ntasks-per-node", values::count);
    let tasks = directives.take("ntasks", values::count).or(per_node);

    directives.drop_if(args.gpus.is_some(), &GPU_OPTIONS);
    for name in GPU_OPTIONS {
        let parse = if name == "gres" { values::gres } else { values::gpus };
        let each = directives.take(name, |text| {
            let gpus = parse(text)?;
            if let Some(model) = gpus.model {
                placement::require(args, sites, "gpu", &model)
                    .map_err(|why| format!("{why}, or give --gpus"))?;
            }
            Ok(gpus.count)
        });
        let times = if name == "gpus-per-task" { tasks.unwrap_or(1) } else { 1 };
        args.gpus = args.gpus.max(each.map(|each| each.saturating_mul(times)));
    }
    let gpus = args.gpus.unwrap_or(0);
    let tasks = tasks
        .or(directives.take("ntasks-per-gpu", values::count).map(|each| each.saturating_mul(gpus.max(1))));

    directives.drop_if(args.cores.is_some(), &["exclusive"]);
    directives.take("exclusive", |_| {
        Err::<(), _>("a site is shared by cores: ask for all of one's with --cores".into())
    });
    let per_task = directives.take("cpus-per-task", values::count);
    let for_tasks = tasks.unwrap_or(1).saturating_mul(per_task.unwrap_or(1));
    let for_gpus = directives.take("cpus-per-gpu", values::count).map(|each| each.saturating_mul(gpus));
    let least = directives.take("mincpus", values::count).max(for_gpus).unwrap_or(1);
    let per_task = args.cores.map(|cores| (cores / tasks.unwrap_or(1)).max(1)).or(per_task);
    let cores = *args.cores.get_or_insert(for_tasks.max(least));

    directives.drop_if(args.memory.is_some(), &["mem", "mem-per-cpu", "mem-per-gpu"]);
    args.memory = args.memory.or(directives.take("mem", values::memory));
    let mebibytes = |bytes: u64| bytes.div_ceil(1 << 20);
    env.set_some("SLURM_MEM_PER_NODE", args.memory.map(mebibytes));
    for (name, variable, times) in
        [("mem-per-cpu", "SLURM_MEM_PER_CPU", cores), ("mem-per-gpu", "SLURM_MEM_PER_GPU", gpus)]
    {
        let each = directives.take(name, |text| match args.memory {
            Some(_) => Err("another line gives the memory too: keep one of them".into()),
            None => values::memory(text),
        });
        env.set_some(variable, each.map(mebibytes));
        args.memory = args.memory.or(each.map(|each| each.saturating_mul(times.into())));
    }

    // Slurm leaves some of these unset unless asked, and scripts that use them then break.
    env.set("SLURM_CPUS_PER_TASK", per_task.unwrap_or(1));
    for name in ["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE"] {
        env.set(name, tasks.unwrap_or(1));
    }
    for (name, count) in [
        ("SLURM_CPUS_ON_NODE", cores),
        ("SLURM_JOB_CPUS_PER_NODE", cores),
        ("SLURM_JOB_NUM_NODES", 1),
        ("SLURM_NNODES", 1),
    ] {
        env.set(name, count);
    }
    for name in ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"] {
        env.set(name, 0);
    }
    env.set_some("SLURM_NTASKS_PER_NODE", per_node);
    for name in ["SLURM_GPUS", "SLURM_GPUS_ON_NODE"] {
        env.set_some(name, (gpus > 0).then_some(gpus));
    }
}
