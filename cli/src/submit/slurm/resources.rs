//! Applies the directives that say how many cores and GPUs, and how much memory, a job needs.

use anyhow::{Result, anyhow, bail, ensure};
use api::SiteStatus;
use slurm_dialect::variables::ScriptAllocation;
use slurm_dialect::{size, values};

use super::directives::PendingDirectives;
use super::placement;
use crate::submit::JobArgs;

const GPU_OPTIONS: [&str; 4] = ["gpus", "gpus-per-node", "gres", "gpus-per-task"];

/// Returns what the script gets, whether its directives or the command line asked for it.
pub fn apply(
    directives: &mut PendingDirectives,
    args: &mut JobArgs,
    sites: &[SiteStatus],
) -> ScriptAllocation {
    directives.take("nodes", |text| {
        ensure!(
            values::min_nodes(text)? == 1,
            "a job here has one site, not several nodes: ask for 1, or split the work into an array"
        );
        Ok(())
    });
    let tasks_per_node = directives.parse("ntasks-per-node", values::count);
    let tasks = directives.parse("ntasks", values::count).or(tasks_per_node);
    let gpus = apply_gpus(directives, args, sites, tasks.unwrap_or(1));
    let tasks_per_gpu = directives.parse("ntasks-per-gpu", values::count);
    let tasks = tasks.or(tasks_per_gpu.map(|each| each.saturating_mul(gpus.max(1))));
    let (cores, cores_per_task) = apply_cores(directives, args, tasks.unwrap_or(1), gpus);

    directives.drop_if(args.memory.is_some(), &["mem", "mem-per-cpu", "mem-per-gpu"]);
    args.memory = args.memory.or(directives.take("mem", parse_memory));
    let memory_per_node = args.memory;
    let memory_per_core = apply_memory_per_unit(directives, args, "mem-per-cpu", cores);
    let memory_per_gpu = apply_memory_per_unit(directives, args, "mem-per-gpu", gpus);
    ScriptAllocation {
        cores,
        gpus,
        tasks,
        tasks_per_node,
        cores_per_task,
        memory_per_node,
        memory_per_core,
        memory_per_gpu,
    }
}

/// Returns the job's GPUs, which are the most that any directive asks for.
fn apply_gpus(
    directives: &mut PendingDirectives,
    args: &mut JobArgs,
    sites: &[SiteStatus],
    tasks: u32,
) -> u32 {
    directives.drop_if(args.gpus.is_some(), &GPU_OPTIONS);
    for name in GPU_OPTIONS {
        let parse = if name == "gres" { values::gres } else { values::gpus };
        let each = directives.take(name, |text| {
            let gpus = parse(text)?;
            if let Some(model) = gpus.model {
                placement::require_label(args, sites, "gpu", &model)
                    .map_err(|why| anyhow!("{why}, or give --gpus"))?;
            }
            Ok(gpus.count)
        });
        let times = if name == "gpus-per-task" { tasks } else { 1 };
        args.gpus = args.gpus.max(each.map(|each| each.saturating_mul(times)));
    }
    args.gpus.unwrap_or(0)
}

/// Returns the job's cores, and the cores for each of Slurm's tasks if anything says how many.
fn apply_cores(
    directives: &mut PendingDirectives,
    args: &mut JobArgs,
    tasks: u32,
    gpus: u32,
) -> (u32, Option<u32>) {
    directives.drop_if(args.cores.is_some(), &["exclusive"]);
    directives
        .take::<()>("exclusive", |_| bail!("a site is shared by cores: ask for all of one's with --cores"));
    let per_task = directives.parse("cpus-per-task", values::count);
    let for_gpus = directives.parse("cpus-per-gpu", values::count).map(|each| each.saturating_mul(gpus));
    let least = directives.parse("mincpus", values::count).max(for_gpus).unwrap_or(1);
    if let Some(cores) = args.cores {
        return (cores, Some((cores / tasks).max(1)));
    }
    let cores = tasks.saturating_mul(per_task.unwrap_or(1)).max(least);
    args.cores = Some(cores);
    (cores, per_task)
}

/// Applies a directive that gives the memory for each of `units` cores or GPUs, and returns its value.
fn apply_memory_per_unit(
    directives: &mut PendingDirectives,
    args: &mut JobArgs,
    name: &str,
    units: u32,
) -> Option<u64> {
    let each = directives.take(name, |text| {
        ensure!(args.memory.is_none(), "another line gives the memory too: keep one of them");
        parse_memory(text)
    })?;
    args.memory = Some(each.saturating_mul(units.into()));
    Some(each)
}

fn parse_memory(text: &str) -> Result<u64> {
    api::size::parse(&size::with_unit(text)).map_err(anyhow::Error::msg)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_slurms_units() {
        assert_eq!(
            ["1000", "5g", "16gb", "8192MB"].map(|text| parse_memory(text).unwrap() >> 20),
            [1000, 5120, 16_384, 8192]
        );
    }
}
