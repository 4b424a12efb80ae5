//! Turns the command line of `submit` or `run` into a job.

mod delivery;
mod each_line;
mod environment;
mod files;
mod mistakes;
mod options;
mod program;
mod slurm;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use api::{Client, NewJob};
use uuid::Uuid;

pub use self::delivery::send;
use self::files::JobFiles;
pub use self::options::{JobArgs, label};
pub use self::program::read_script;
use crate::output;

/// What a job runs: the command line's last words, and the files that they and `--each-line` name.
struct JobCommand {
    /// The script or the program, as the user wrote it.
    first: String,
    args: Vec<String>,
    /// The text of the script, unless `first` is a program.
    script: Option<String>,
    /// The lines of `--each-line`.
    lines: Option<Vec<String>>,
}

impl JobArgs {
    /// Builds the job from the options and from the user's directory, environment and limits. Prints any notices.
    pub async fn prepare(mut self, client: &Client) -> Result<NewJob> {
        let here = std::env::current_dir().map_err(|error| {
            anyhow!("cannot find the current directory: {error}: change to one that exists")
        })?;
        let given = self.read_command()?;
        self.workdir = self.workdir.as_deref().map(existing_dir).transpose()?;

        let mut submitter_env = std::env::vars_os().collect();
        let enclosing = runner::EnclosingJob::find();
        let mut process = runner::own_process_state(&enclosing);
        let mut notices = Vec::new();
        let mut slurm = None;
        if let Some(text) = &given.script {
            notices.extend(mistakes::likely_mistakes(&given.first, text, &given.args));
            let script = slurm::SubmittedScript {
                path: &given.first,
                text,
                here: &here,
                line_count: given.lines.as_ref().map(Vec::len),
                submitter_env: &mut submitter_env,
                process: &mut process,
                notices: &mut notices,
            };
            slurm = slurm::apply_directives(client, script, &mut self).await?;
        }
        ensure!(
            self.at_once.is_none() || self.array.is_some() || given.lines.is_some(),
            "--at-once caps the tasks of one job: add --array or --each-line"
        );

        let files = self.choose_files_and_workdir(&given, &here, &mut notices)?;
        let launcher = self.launch_words(&given.first, &files, &here)?;
        self.results = self.results.map(|dir| here.join(dir).components().collect());
        for path in [Some(&here), self.workdir.as_ref(), self.results.as_ref()].into_iter().flatten() {
            utf8(path.as_os_str())?;
        }
        let env_options = std::mem::take(&mut self.env);
        let env = environment::build(submitter_env, &enclosing, self.workdir.as_deref(), env_options)?;
        if let (Some(style), Some(dir)) = (&slurm, &self.workdir) {
            slurm::make_folders(style, dir)?;
        }
        for notice in &notices {
            output::notice(notice);
        }
        let job = self.into_job(given, launcher, files, here);
        Ok(NewJob { needs: environment::needs(&env), env, slurm, process: Some(process), ..job })
    }

    fn read_command(&self) -> Result<JobCommand> {
        let mut args = self.words.iter().map(|word| utf8(word)).collect::<Result<Vec<_>>>()?;
        ensure!(!args.is_empty(), "nothing to run: name a script, or a command after `--`");
        let first = args.remove(0);
        let script = if self.is_command { None } else { Some(read_script(&first)?) };
        let lines = self.each_line.as_deref().map(each_line::read).transpose()?;
        Ok(JobCommand { first, args, script, lines })
    }

    /// Returns the files that travel with the job. A job that names a local file, and asks for none to travel,
    /// is made to run in place.
    fn choose_files_and_workdir(
        &mut self,
        given: &JobCommand,
        here: &Path,
        notices: &mut Vec<String>,
    ) -> Result<JobFiles> {
        let mut files = JobFiles::declared(here, &self.input, &self.output)?;
        if self.workdir.is_some() {
            return Ok(files);
        }
        let words = given.args.iter().chain(given.lines.iter().flatten()).map(String::as_str);
        if self.moves_files() {
            notices.extend(files.add_named_inputs(here, words)?);
        } else if let Some(file) =
            files::first_existing_path(here, self.program_path(&given.first).into_iter().chain(words))
        {
            notices.push(format!(
                "the job names {file:?}, so it runs in this directory, and can move only between sites that \
                 both --share it. To let it move anywhere, name what it reads with --input"
            ));
            self.workdir = Some(here.into());
            return Ok(files);
        }
        notices.extend(
            files.missing_file_notice(here, given.script.iter().chain(&given.args).map(String::as_str)),
        );
        Ok(files)
    }

    /// Builds the job, but for what it takes from the submitter's environment and process.
    fn into_job(self, given: JobCommand, launcher: Vec<String>, files: JobFiles, here: PathBuf) -> NewJob {
        let JobCommand { first, args, script, lines } = given;
        let script_source = if script.is_some() { rereadable_file(&here, first.as_ref()) } else { None };
        let lines_file = self.each_line.as_deref().filter(|&path| path != "-");
        NewJob {
            uuid: Some(Uuid::new_v4()),
            name: self.name.or_else(|| Some(file_name(&first).into())),
            command: [launcher, args].concat(),
            script,
            script_source,
            lines,
            lines_source: lines_file.and_then(|path| rereadable_file(&here, path)),
            workdir: self.workdir,
            submit_dir: Some(here),
            results: self.results,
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
            after: self.after,
            inputs: files.inputs,
            outputs: files.outputs,
            queue: self.queue,
            deadline: self.deadline,
            budget: self.budget,
            class: self.class,
            reservation: self.reservation,
            held: self.hold,
            ..NewJob::default()
        }
    }

    /// Returns `first` if it is a program's path, and not a name to look for on `PATH`.
    fn program_path<'a>(&self, first: &'a str) -> Option<&'a str> {
        (self.is_command && first.contains('/')).then_some(first)
    }

    /// The words that start the script or program `first`.
    fn launch_words(&self, first: &str, files: &JobFiles, here: &Path) -> Result<Vec<String>> {
        let search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
        let found = || program::find(first, &search, self.workdir.as_deref().unwrap_or(here));
        if !self.is_command {
            Ok(vec![file_name(first).into()])
        } else if self.program_path(first).is_some_and(|path| files.has_input(here, path)) {
            // The program travels with the job. If the job follows another, that one may have yet to build it.
            if self.after.is_empty() {
                found()?;
            }
            Ok(api::in_job_directory(first.into()))
        } else {
            Ok(vec![utf8(found()?.as_os_str())?])
        }
    }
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
