//! Turns a command line into a job, and delivers it exactly once.

mod environment;
mod program;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use api::{Client, ClientError, NewJob, Submitted};
use common::{BadIndices, Indices, SiteName, limits};
use uuid::Uuid;

use self::environment::Setting;
use crate::output;
use api::duration;

/// How long a submit whose answer was lost waits for the agent to come back.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, clap::Args)]
pub struct JobArgs {
    /// A name for lists [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// Cores for each task [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(limits::CORES)))]
    cores: Option<u32>,
    /// Run one task for each index, such as 1-100, 1,2,5 or 1-9:2. Each sees GRIDLB_TASK_ID
    #[arg(long, value_name = "INDICES", value_parser = indices)]
    array: Option<String>,
    /// How long a task should take, such as 90s or 1h30m. It guides scheduling, and is not a limit
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    estimate: Option<Duration>,
    /// Run at this site and nowhere else
    #[arg(long, value_name = "NAME")]
    site: Option<SiteName>,
    /// Set a variable, or with K alone pass on yours (repeatable)
    #[arg(long, value_name = "K=V")]
    env: Vec<Setting>,
    /// Run in this directory with your whole environment, and not in a fresh one
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Further attempts for a task that fails or is lost
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=i64::from(limits::RETRIES)))]
    retries: u32,
    /// Where the files that the job creates go [default: ./gridlb-ID]
    #[arg(long, value_name = "DIR")]
    results: Option<PathBuf>,
    /// A script, which travels with the job, or a command after `--`. Then its arguments
    #[arg(value_name = "SCRIPT|COMMAND", required = true, trailing_var_arg = true)]
    pub words: Vec<OsString>,
    /// Whether `--` came before `words`.
    #[arg(skip)]
    pub is_command: bool,
}

impl JobArgs {
    pub fn prepare(self) -> Result<NewJob> {
        let here = std::env::current_dir().map_err(|error| {
            anyhow!("cannot find the current directory: {error}: change to one that exists")
        })?;
        let mut command = self.words.iter().map(|word| utf8(word)).collect::<Result<Vec<_>>>()?;
        let given = self.workdir.as_deref().map(existing_dir).transpose()?;
        let local_file =
            local_file(&command, self.is_command, &here).filter(|_| given.is_none()).map(String::from);
        let workdir = given.or_else(|| local_file.is_some().then(|| here.clone()));

        let first = command.first_mut().context("nothing to run: name a script, or a command after `--`")?;
        let mut script = None;
        if self.is_command {
            let search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
            *first = utf8(program::find(first, &search, workdir.as_deref().unwrap_or(&here))?.as_os_str())?;
        } else {
            script = Some(program::read_script(first)?);
            *first = first.rsplit('/').next().unwrap_or_default().to_owned();
        }
        let results = self.results.map(|dir| here.join(dir).components().collect::<PathBuf>());
        for path in [Some(&here), workdir.as_ref(), results.as_ref()].into_iter().flatten() {
            utf8(path.as_os_str())?;
        }
        let env = environment::build(std::env::vars_os().collect(), workdir.as_deref(), self.env)?;

        if let Some(file) = local_file {
            output::notice(format!(
                "the job names {file:?}, so it runs in this directory, and can move only between sites that \
                 both --share it"
            ));
        }
        Ok(NewJob {
            uuid: Some(Uuid::new_v4()),
            name: self.name,
            command,
            script,
            needs: environment::needs(&env),
            env,
            workdir,
            submit_dir: Some(here),
            results,
            cores: self.cores,
            array: self.array,
            estimate_seconds: self.estimate.map(|estimate| estimate.as_secs_f64()),
            site: self.site,
            retries: self.retries,
            ..NewJob::default()
        })
    }
}

/// Repeats the call if its answer is lost. The job's UUID makes that safe.
pub async fn send(client: &Client, job: &NewJob) -> Result<Submitted> {
    match client.submit(job).await {
        Err(ClientError::Lost) => output::notice("lost the agent before its answer: asking again"),
        answer => return Ok(answer?),
    }
    let since = Instant::now();
    while since.elapsed() < PATIENCE {
        match client.submit(job).await {
            Err(ClientError::Lost | ClientError::NoAgent(_) | ClientError::Denied(_)) => {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            answer => return Ok(answer?),
        }
    }
    bail!(
        "the agent went away and may have queued the job: start it, and check `gridlb jobs` before you submit again"
    )
}

/// The first word that leads from `here` to something that exists. A fresh directory would hide it.
fn local_file<'a>(words: &'a [String], is_command: bool, here: &Path) -> Option<&'a str> {
    let (first, args) = words.split_first()?;
    let program = (is_command && first.contains('/')).then_some(first.as_str());
    let args = args.iter().flat_map(|arg| [Some(arg.as_str()), arg.split_once('=').map(|(_, value)| value)]);
    let mut names = program.into_iter().chain(args.flatten());
    names.find(|name| !name.is_empty() && Path::new(name).is_relative() && here.join(name).exists())
}

fn existing_dir(given: &Path) -> Result<PathBuf> {
    let dir = given.canonicalize().map_err(|error| {
        anyhow!("cannot use {given:?} as --workdir: {error}: name a directory that exists")
    })?;
    ensure!(dir.is_dir(), "{given:?} is not a directory: give --workdir one");
    Ok(dir)
}

fn utf8(word: &OsStr) -> Result<String> {
    let text = word.to_str().map(String::from);
    text.with_context(|| format!("{word:?} is not UTF-8, as a job's arguments and paths must be: rename it"))
}

fn indices(text: &str) -> Result<String, BadIndices> {
    text.parse::<Indices>().map(|_| text.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_names_a_file_here_runs_in_place() {
        let here = tempfile::tempdir().unwrap();
        for name in ["train.py", "sort"] {
            std::fs::write(here.path().join(name), "").unwrap();
        }
        let named = |is_command, line: &str| {
            let words: Vec<String> = line.split(' ').map(Into::into).collect();
            local_file(&words, is_command, here.path()).map(String::from)
        };
        assert_eq!(named(true, "python train.py").unwrap(), "train.py");
        assert_eq!(named(true, "python --file=train.py").unwrap(), "train.py");
        assert_eq!(named(true, "./train.py").unwrap(), "./train.py");
        assert_eq!(named(false, "./train.py new.csv"), None, "a script travels");
        assert_eq!(named(true, "sort /etc  --key="), None, "a bare program is found on PATH");
    }
}
