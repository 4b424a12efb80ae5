//! Fills in what a request leaves out. The command line does that from its user's shell, which a remote client lacks.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use api::{NewJob, ProblemKind};
use runner::{Account, HungMount};

use super::uploads::content;
use crate::agent::Agent;
use crate::disk::fs_timeout;
use crate::ops::{Caller, RequestError, invalid};

/// The default `PATH` of a job. The agent's own would differ with how it was started, and under root is not the
/// user's to have.
const PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Gives the request a `PATH`, a place for its results and the full path of its program, where it lacks them.
pub async fn fill_in(agent: &Arc<Agent>, caller: Caller, mut job: NewJob) -> Result<NewJob, RequestError> {
    job.env.entry("PATH".into()).or_insert_with(|| PATH.into());
    if job.script.is_some() && job.command.is_empty() {
        job.command.push("script".into());
    }
    let lacks_results_dir = job.workdir.is_none() && job.results.is_none() && job.submit_dir.is_none();
    let account = agent.accounts.exact_account(caller.uid).await;
    let (agent, account) = (agent.clone(), account.map_err(|error| ProblemKind::Unavailable.because(error))?);
    fs_timeout::check_mounts(job.inputs.iter().map(|input| input.source.clone()).collect())
        .await
        .map_err(hung_mount)?;
    let unavailable = |error| {
        ProblemKind::Unavailable
            .because(format!("cannot prepare for the job: {error}: see the site's free space"))
    };
    fs_timeout::brief(move || {
        if lacks_results_dir {
            job.submit_dir = Some(agent.dir.spare_results(caller.uid).map_err(unavailable)?);
        }
        Account::act(account.as_ref(), || resolve(job)).map_err(unavailable)?
    })
    .await
    .map_err(hung_mount)?
}

fn hung_mount(cause: impl std::fmt::Display) -> RequestError {
    let message = format!("cannot look at the job's paths: {cause}: submit it again once the mount works");
    ProblemKind::Unavailable.because(message).into()
}

/// Fixes the program and its interpreter now, so that no site runs another of the same name.
fn resolve(mut job: NewJob) -> Result<NewJob, RequestError> {
    for dir in job.workdir.iter().chain(&job.results) {
        runner::check_mounts(dir).map_err(hung_mount)?;
    }
    if job.script.is_none() && job.command.first().is_some_and(|first| !first.starts_with('/')) {
        let first = job.command.remove(0);
        job.name.get_or_insert_with(|| first.rsplit('/').next().unwrap_or_default().into());
        let launcher = match &job.workdir {
            Some(dir) if first.contains('/') => vec![dir.join(first).to_string_lossy().into()],
            None if first.contains('/') => api::in_job_directory(first),
            _ => vec![
                runner::first_match(first.as_ref(), &job.env, job.workdir.as_deref())
                    .map_err(hung_mount)?
                    .ok_or_else(|| program_not_found(&first, &job))?
                    .to_string_lossy()
                    .into(),
            ],
        };
        job.command.splice(..0, launcher);
    }
    let found = interpreter(&job).map_err(hung_mount)?.filter(|found| !job.needs.contains(found));
    job.needs.extend(found);
    Ok(job)
}

fn interpreter(job: &NewJob) -> Result<Option<PathBuf>, HungMount> {
    let of_text = |text: &str| runner::env_interpreter(Some(text), Path::new(""), &job.env);
    if let Some(script) = &job.script {
        return of_text(script);
    }
    let program = match program_among_inputs(&job.command).map(|name| without_dots(name.as_ref())) {
        None => job.command.first().map(PathBuf::from),
        Some(name) if let Some(file) = job.files.iter().find(|file| without_dots(&file.name) == name) => {
            return of_text(&String::from_utf8_lossy(&content(file).unwrap_or_default()));
        }
        Some(name) => job.inputs.iter().find_map(|input| {
            Some(
                input
                    .source
                    .iter()
                    .chain(name.strip_prefix(without_dots(&input.name)).ok()?)
                    .collect::<PathBuf>(),
            )
        }),
    };
    let Some(program) = program else { return Ok(None) };
    runner::check_mounts(&program)?;
    // To open a device in the program's place could wake it.
    if program.is_file() { runner::env_interpreter(None, &program, &job.env) } else { Ok(None) }
}

/// The program's name, if it is one of the job's own files.
fn program_among_inputs(command: &[String]) -> Option<&String> {
    let name = command.get(api::in_job_directory(String::new()).len() - 1)?;
    command.starts_with(&api::in_job_directory(name.clone())).then_some(name)
}

fn without_dots(path: &Path) -> PathBuf {
    path.components().filter(|&part| part != Component::CurDir).collect()
}

fn program_not_found(program: &str, job: &NewJob) -> RequestError {
    invalid(format!(
        "the program {program:?} was not found on the job's PATH, {:?}: give its full path, or set PATH in `env`. \
         No shell reads the command, so give each word apart, or send a `script`",
        job.env["PATH"]
    ))
}
