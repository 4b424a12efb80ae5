//! Turns a command line into a job, and delivers it exactly once.

mod environment;
mod files;
mod lines;
mod options;
mod program;
mod text;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use api::{Client, ClientError, NewJob, Submitted};
use uuid::Uuid;

use self::files::Files;
pub use self::options::JobArgs;
use crate::output;

/// How long a submit whose answer was lost waits for the agent to come back.
const PATIENCE: Duration = Duration::from_secs(30);

impl JobArgs {
    pub fn prepare(self) -> Result<NewJob> {
        let here = std::env::current_dir().map_err(|error| {
            anyhow!("cannot find the current directory: {error}: change to one that exists")
        })?;
        let mut args = self.words.iter().map(|word| utf8(word)).collect::<Result<Vec<_>>>()?;
        ensure!(!args.is_empty(), "nothing to run: name a script, or a command after `--`");
        let first = args.remove(0);
        let script = (!self.is_command).then(|| program::read_script(&first)).transpose()?;
        let lines = self.each_line.as_deref().map(lines::read).transpose()?;
        ensure!(
            self.at_once.is_none() || self.array.is_some() || lines.is_some(),
            "--at-once caps the tasks of one job: add --array or --each-line"
        );

        let mut files = Files::declared(&here, &self.input, &self.output)?;
        let mut workdir = self.workdir.as_deref().map(existing_dir).transpose()?;
        let mut notices = Vec::new();
        let has_path = self.is_command && first.contains('/');
        let words = args.iter().chain(lines.iter().flatten()).map(String::as_str);
        if workdir.is_none() {
            if self.moves_files() {
                notices.extend(files.complete(&here, words)?);
            } else if let Some(file) =
                files::first_local(&here, has_path.then_some(&*first).into_iter().chain(words))
            {
                notices.push(format!(
                    "the job names {file:?}, so it runs in this directory, and can move only between sites that \
                     both --share it. To let it move anywhere, name what it reads with --input"
                ));
                workdir = Some(here.clone());
            }
        }

        let file_name = first.rsplit('/').next().unwrap_or_default().to_owned();
        let mut name = self.name;
        let mut command = if script.is_some() {
            vec![file_name]
        } else if has_path && files.carries(&here, &first) {
            // A parent may have yet to build it.
            if self.after.is_empty() {
                program::find(&first, "".as_ref(), &here)?;
            }
            name.get_or_insert(file_name);
            program::in_job_directory(first)
        } else {
            let search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
            vec![utf8(program::find(&first, &search, workdir.as_deref().unwrap_or(&here))?.as_os_str())?]
        };
        command.extend(args);
        let results = self.results.map(|dir| here.join(dir).components().collect::<PathBuf>());
        for path in [Some(&here), workdir.as_ref(), results.as_ref()].into_iter().flatten() {
            utf8(path.as_os_str())?;
        }
        let env = environment::build(std::env::vars_os().collect(), workdir.as_deref(), self.env)?;

        notices.iter().for_each(output::notice);
        Ok(NewJob {
            uuid: Some(Uuid::new_v4()),
            name,
            command,
            script,
            needs: environment::needs(&env),
            env,
            workdir,
            submit_dir: Some(here),
            results,
            cores: self.cores,
            at_once: self.at_once.or(self.array.as_ref().and_then(|array| array.at_once)),
            array: self.array.map(|array| array.indices),
            estimate_seconds: self.estimate.map(|estimate| estimate.as_secs_f64()),
            site: self.site,
            retries: self.retries,
            memory_bytes: self.memory.unwrap_or(0),
            gpus: self.gpus.unwrap_or(0),
            require: self.require.into_iter().collect(),
            time_limit_seconds: self.time.map(|limit| limit.as_secs_f64()),
            priority: self.priority.unwrap_or(0),
            lines,
            after: self.after,
            inputs: files.inputs,
            outputs: files.outputs,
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
