//! The batch job itself: it takes its run on the compute node, under the same sandbox and limits as anywhere.

use std::path::Path;
use std::{env, io};

use common::cause::StartFailure;
use common::{Exit, Outcome};
use slurm_dialect::replies::job_end;
use slurm_dialect::variables;

use super::exit_cause;
use super::spool::RunSpool;
use crate::keeper::supervise_single_run;
use crate::{KeeperDirs, Launch, gpu_devices, preflight, sys};

const CUDA_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// Takes the named run from the spool, runs it, and writes its outcome there.
///
/// An error makes the batch job fail, so that Slurm's records show how the run went.
pub(crate) fn node_main(state_dir: &Path, name: &str) -> io::Result<()> {
    sys::close_inherited()?;
    let terminate = sys::take_over_signals(libc::SIGTERM)?;
    let spool = RunSpool::new(KeeperDirs::of_any_version(state_dir)?);
    let Some(mut launch) = spool.take(name)? else { return Ok(()) };
    if launch.spec.slurm.is_some() {
        pass_on_slurm_variables(&mut launch);
    }
    assign_granted_gpus(&mut launch);
    // The node may lack a program, or a sandbox, that the login node has.
    let mut outcome = match preflight(&spool.dirs, &launch.spec, None, launch.confinement.as_deref()) {
        Ok(()) => {
            match supervise_single_run(spool.dirs.clone(), &launch, &terminate, exit_cause::interrupted()) {
                Ok(outcome) => outcome,
                Err(error) if files::is_shortage(&error) => Outcome::bare(Exit::Returned),
                Err(error) => {
                    Outcome::bare(Exit::not_started(StartFailure::System { error: error.to_string() }))
                }
            }
        }
        Err(cause) => Outcome::bare(Exit::not_started(StartFailure::UnfitOnNode(cause))),
    };
    // Slurm may signal the job before this process, and a script whose command is killed can go on to exit with 0.
    if matches!(outcome.exit, Exit::Code(_) | Exit::Signal(_))
        && job_end::is_being_stopped(&spool.log(launch.run))
    {
        outcome.exit = exit_cause::interrupted();
    }
    spool.write_outcome(launch.run, &outcome)?;
    if outcome.exit == Exit::Code(0) { Ok(()) } else { Err(io::Error::other("the job did not succeed")) }
}

/// Gives a script the batch job's real variables, so that its `srun` starts steps within this job. A confined
/// guest cannot call `srun`, and learns only which node it is on.
fn pass_on_slurm_variables(launch: &mut Launch) {
    let is_wanted = match launch.confinement {
        Some(_) => variables::names_the_node,
        None => variables::describes_the_allocation,
    };
    for (name, value) in env::vars_os() {
        if let (Ok(name), Ok(value)) = (name.into_string(), value.into_string())
            && is_wanted(&name)
        {
            launch.env.insert(name, value);
        }
    }
}

fn assign_granted_gpus(launch: &mut Launch) {
    let wanted = launch.spec.requirements.resources.gpus as usize;
    let granted = env::var(variables::GRANTED_GPUS).unwrap_or_default();
    let indices = granted.split(',').filter_map(|index| index.parse::<u32>().ok());
    let devices = gpu_devices();
    let device_number = |index| devices.get(index as usize).map_or(index, |gpu| gpu.number);
    launch.gpus = indices.map(device_number).take(wanted).collect();
    let visible = match env::var(CUDA_DEVICES) {
        Ok(set_by_slurm) if launch.confinement.is_none() && wanted > 0 => set_by_slurm,
        // CUDA numbers only the devices that it can open, and a sandbox opens no others.
        _ => (0..launch.gpus.len()).map(|number| number.to_string()).collect::<Vec<_>>().join(","),
    };
    launch.env.insert(CUDA_DEVICES.into(), visible);
}
