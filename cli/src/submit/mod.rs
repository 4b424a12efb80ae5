//! Turns a command line into a job, and delivers it exactly once.

mod each_line;
mod environment;
mod files;
mod options;
mod program;
mod slurm;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use api::{Client, ClientError, NewJob, Submitted};
use uuid::Uuid;

use self::files::JobFiles;
pub use self::options::{JobArgs, label};
pub use self::program::read_script;
use crate::output;

/// How long a submit whose answer was lost waits for the agent to come back.
const RESUBMIT_TIMEOUT: Duration = Duration::from_secs(30);

impl JobArgs {
    pub async fn prepare(mut self, client: &Client) -> Result<NewJob> {
        let here = std::env::current_dir().map_err(|error| {
            anyhow!("cannot find the current directory: {error}: change to one that exists")
        })?;
        let mut args = self.words.iter().map(|word| utf8(word)).collect::<Result<Vec<_>>>()?;
        ensure!(!args.is_empty(), "nothing to run: name a script, or a command after `--`");
        let first = args.remove(0);
        let script = (!self.is_command).then(|| program::read_script(&first)).transpose()?;
        let lines = self.each_line.as_deref().map(each_line::read).transpose()?;
        let script_source = script.as_ref().and_then(|_| rereadable_file(&here, first.as_ref()));
        let lines_source = self
            .each_line
            .as_deref()
            .filter(|&path| path != "-")
            .and_then(|path| rereadable_file(&here, path));
        self.workdir = self.workdir.as_deref().map(existing_dir).transpose()?;

        let (mut own, mut notices) = (std::env::vars_os().collect(), Vec::new());
        if let Some(text) = &script {
            notices.extend(likely_mistakes(&first, text, &args));
        }
        let enclosing = runner::EnclosingJob::find();
        let mut process = runner::own_process_state(&enclosing);
        let mut slurm = None;
        if let Some(text) = &script {
            let (lines, own, notices) = (lines.as_ref().map(Vec::len), &mut own, &mut notices);
            let script = slurm::SubmittedScript {
                path: &first,
                text,
                here: &here,
                lines,
                own,
                process: &mut process,
                notices,
            };
            slurm = slurm::apply_directives(client, script, &mut self).await?;
        }
        ensure!(
            self.at_once.is_none() || self.array.is_some() || lines.is_some(),
            "--at-once caps the tasks of one job: add --array or --each-line"
        );

        let mut files = JobFiles::declared(&here, &self.input, &self.output)?;
        let words = args.iter().chain(lines.iter().flatten()).map(String::as_str);
        if self.workdir.is_none() && self.moves_files() {
            notices.extend(files.add_named_inputs(&here, words)?);
        } else if self.workdir.is_none()
            && let Some(file) =
                files::first_existing_path(&here, self.program_path(&first).into_iter().chain(words))
        {
            notices.push(format!(
                "the job names {file:?}, so it runs in this directory, and can move only between sites that \
                 both --share it. To let it move anywhere, name what it reads with --input"
            ));
            self.workdir = Some(here.clone());
        }
        if self.workdir.is_none() {
            notices.extend(files.missing_file_notice(&here, script.iter().chain(&args).map(String::as_str)));
        }

        let command = [self.launch_words(&first, &files, &here)?, args].concat();
        let workdir = self.workdir;
        let results = self.results.map(|dir| here.join(dir).components().collect::<PathBuf>());
        for path in [Some(&here), workdir.as_ref(), results.as_ref()].into_iter().flatten() {
            utf8(path.as_os_str())?;
        }
        let env = environment::build(own, &enclosing, workdir.as_deref(), self.env)?;
        if let Some((style, dir)) = slurm.as_ref().zip(workdir.as_ref()) {
            slurm::make_folders(style, dir)?;
        }

        notices.iter().for_each(output::notice);
        Ok(NewJob {
            uuid: Some(Uuid::new_v4()),
            name: self.name.or_else(|| Some(file_name(&first).into())),
            command,
            script,
            script_source,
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
            lines_source,
            after: self.after,
            inputs: files.inputs,
            files: Vec::new(),
            outputs: files.outputs,
            slurm,
            process: Some(process),
            stdin: false,
            queue: self.queue,
            deadline: self.deadline,
            budget: self.budget,
            class: self.class,
            reservation: self.reservation,
            held: self.hold,
        })
    }

    /// A program named by its path, and not to be looked for on `PATH`.
    fn program_path<'a>(&self, first: &'a str) -> Option<&'a str> {
        (self.is_command && first.contains('/')).then_some(first)
    }

    /// A program that travels among the job's inputs.
    fn program_among_inputs<'a>(&self, first: &'a str, files: &JobFiles, here: &Path) -> Option<&'a str> {
        self.program_path(first).filter(|path| files.has_input(here, path))
    }

    /// The words that start the script or program `first`.
    fn launch_words(&self, first: &str, files: &JobFiles, here: &Path) -> Result<Vec<String>> {
        let search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
        let found = || program::find(first, &search, self.workdir.as_deref().unwrap_or(here));
        if !self.is_command {
            Ok(vec![file_name(first).into()])
        } else if self.program_among_inputs(first, files, here).is_some() {
            // A parent may have yet to build it.
            if self.after.is_empty() {
                found()?;
            }
            Ok(api::in_job_directory(first.into()))
        } else {
            Ok(vec![utf8(found()?.as_os_str())?])
        }
    }
}

/// What is probably not meant in the way that a script was given.
fn likely_mistakes(path: &str, text: &str, args: &[String]) -> impl Iterator<Item = String> {
    let ours = <JobArgs as clap::Args>::augment_args(clap::Command::new("submit"));
    let is_ours = |name: &str| ours.get_arguments().any(|option| option.get_long() == Some(name));
    let stray = args
        .iter()
        .find(|arg| arg.strip_prefix("--").and_then(|rest| rest.split('=').next()).is_some_and(is_ours));
    let stray = stray.map(|arg| {
        format!("{arg} comes after {path}, so it goes to the script: put it first if it is for gridlb")
    });
    let foreign = Path::new(path).extension().is_some_and(|kind| {
        ["py", "r", "jl", "pl", "rb", "js"].iter().any(|other| kind.eq_ignore_ascii_case(other))
    });
    let headless = (foreign && !text.starts_with("#!")).then(|| {
        format!("{path} has no #! line, so /bin/sh runs it: add one, such as #!/usr/bin/env python3")
    });
    stray.into_iter().chain(headless)
}

/// Repeats the call if its answer is lost. The job's UUID makes that safe.
pub async fn send(client: &Client, job: &NewJob) -> Result<Submitted> {
    match client.submit(job).await {
        Err(ClientError::Lost) => output::notice("lost the agent before its answer: asking again"),
        answer => return Ok(answer?),
    }
    let since = Instant::now();
    while since.elapsed() < RESUBMIT_TIMEOUT {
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

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The full path of a file that the agent could read again, unlike a pipe or one of this process's descriptors.
fn rereadable_file(here: &Path, given: &Path) -> Option<PathBuf> {
    let path: PathBuf = here.join(given).components().collect();
    let is_descriptor = ["/dev/fd", "/dev/stdin", "/proc"].iter().any(|start| path.starts_with(start));
    (!is_descriptor && path.is_file() && path.to_str().is_some()).then_some(path)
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
