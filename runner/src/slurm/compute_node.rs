//! The batch job: takes its run on the compute node, under the same sandbox and limits as anywhere.

use std::path::Path;
use std::{env, io};

use common::{Exit, Outcome};

use super::exit_cause;
use super::spool::RunSpool;
use crate::keeper::{is_shortage, run_alone};
use crate::{KeeperDirs, Launch, gpu_devices, preflight, sys};

const CUDA_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
/// The variables that name a script's machine.
pub const NODE_NAMES: [&str; 3] = ["SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"];
/// A script sees these as it asked for them, and not as its batch job has them.
const SCRIPTS_OWN: [&str; 5] =
    ["SLURM_ARRAY_", "SLURM_BITSTR_LEN", "SLURM_JOB_NAME", "SLURM_SUBMIT_", "SLURM_TIME_FORMAT"];

/// An error makes the batch job fail, so that Slurm's records show how the run went.
pub(crate) fn node_main(state_dir: &Path, name: &str) -> io::Result<()> {
    sys::close_inherited()?;
    let terminate = sys::take_over_signals()?;
    let spool = RunSpool::new(KeeperDirs::of_any_version(state_dir)?);
    let Some(mut launch) = spool.take(name)? else { return Ok(()) };
    fit_to_allocation(&mut launch);
    // The node may lack a program, or a sandbox, that the login node has.
    let outcome = match preflight(&spool.dirs, &launch.spec, None, launch.confinement.as_ref()) {
        Ok(()) => match run_alone(spool.dirs.clone(), &launch, &terminate, exit_cause::interrupted()) {
            Err(error) if is_shortage(&error) => Ok(Outcome::bare(Exit::Returned)),
            other => other.map_err(|error| error.to_string()),
        },
        Err(cause) => Err(format!("on the cluster's node, {cause}")),
    };
    let mut outcome = outcome.unwrap_or_else(|cause| Outcome::bare(Exit::NotStarted(cause)));
    // Slurm may signal the job before us, and a script whose command is killed can go on to exit with 0.
    if matches!(outcome.exit, Exit::Code(_) | Exit::Signal(_))
        && exit_cause::is_being_stopped(&spool.log(launch.run))
    {
        outcome.exit = exit_cause::interrupted();
    }
    spool.write_outcome(launch.run, &outcome)?;
    if outcome.exit == Exit::Code(0) { Ok(()) } else { Err(io::Error::other("the job did not succeed")) }
}

fn fit_to_allocation(launch: &mut Launch) {
    let is_confined = launch.confinement.is_some();
    if launch.spec.slurm.is_some() {
        // With the real ones, its `srun` starts steps within this job. A guest needs only to know where it is.
        let real = env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let is_given = |name: &str| match is_confined {
            true => NODE_NAMES.contains(&name),
            false => name.starts_with("SLURM") && !SCRIPTS_OWN.iter().any(|own| name.starts_with(own)),
        };
        launch.env.extend(real.filter(|(name, _)| is_given(name)));
    }
    let granted = env::var("SLURM_JOB_GPUS").unwrap_or_default();
    let (indices, devices) =
        (granted.split(',').filter_map(|index| index.parse::<u32>().ok()), gpu_devices());
    let device = |index| devices.get(index as usize).map_or(index, |gpu| gpu.number);
    launch.gpus = indices.map(device).take(launch.spec.requirements.resources.gpus as usize).collect();
    // CUDA numbers only the devices that it can open, and a sandbox opens no others.
    let own = (0..launch.gpus.len()).map(|number| number.to_string()).collect::<Vec<_>>().join(",");
    let slurms =
        env::var(CUDA_DEVICES).ok().filter(|_| !is_confined && launch.spec.requirements.resources.gpus > 0);
    launch.env.insert(CUDA_DEVICES.into(), slurms.unwrap_or(own));
}
