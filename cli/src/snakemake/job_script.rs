//! Turns a job script's `# properties` line into the options of `gridlb submit`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use api::{Client, NewJob};
use clap::Parser;
use common::limits;
use serde::Deserialize;
use serde_json::Value;

use super::interrupt_watcher::SnakemakeRun;
use crate::submit::{JobArgs, read_script};

/// This much is added to a rule's memory, for the Snakemake process that runs the rule.
const OVERHEAD_MB: u64 = 200;
/// The resource in which a rule can give further options for `gridlb submit`.
const OPTIONS_RESOURCE: &str = "gridlb_options";

/// What Snakemake says of a job in its script's `# properties` line.
#[derive(Deserialize)]
struct JobProperties {
    /// The rule's name, or the group's id if the script runs a group of jobs.
    #[serde(alias = "groupid")]
    rule: Value,
    #[serde(default)]
    wildcards: BTreeMap<String, Value>,
    threads: u32,
    resources: BTreeMap<String, Value>,
}

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true, disable_help_flag = true)]
struct SubmitOptions {
    #[command(flatten)]
    job: JobArgs,
}

pub async fn prepare(client: &Client, path: &str, run: Option<&SnakemakeRun>) -> Result<NewJob> {
    let text = read_script(path)?;
    let properties = JobProperties::read(&text).with_context(|| format!("cannot submit {path:?}"))?;
    let name = properties.name();
    let args = properties.args(path).with_context(|| format!("cannot submit {name}"))?;
    let mut job = args.prepare(client).await?;
    let suffix = run.map(|run| format!(" {}", run.tag())).unwrap_or_default();
    let room = limits::JOB_NAME_BYTES.saturating_sub(suffix.len());
    job.name = Some(format!("{}{suffix}", &name[..name.floor_char_boundary(room)]));
    job.needs.extend(python(&text));
    Ok(job)
}

/// Finds the Python that the script runs. The script names it by its path, so a site without it must refuse the job
/// even if no environment is active.
fn python(script: &str) -> Option<PathBuf> {
    let commands = script.lines().filter(|line| !line.starts_with('#'));
    let (before, _) = commands.filter_map(|line| line.split_once(" -m snakemake ")).next()?;
    before.rsplit(' ').next().map(PathBuf::from).filter(|path| path.is_absolute() && path.exists())
}

impl JobProperties {
    fn read(script: &str) -> Result<Self> {
        let line = script.lines().find_map(|line| line.strip_prefix("# properties = "));
        let line =
            line.context("it has no `# properties = {properties}` line: add one to your --jobscript")?;
        // A rule's parameters may hold Python's `NaN`, which is not JSON. Only a key has an unescaped quote.
        let line = match line.find(r#""params": {"#).zip(line.rfind(r#""threads": "#)) {
            Some((params, threads)) if params < threads => [&line[..params], &line[threads..]].concat(),
            _ => line.into(),
        };
        serde_json::from_str(&line).map_err(|error| anyhow!("its properties are not Snakemake's: {error}"))
    }

    fn name(&self) -> String {
        let wildcards = self.wildcards.iter().map(|(name, value)| format!(" {name}={}", plain(value)));
        plain(&self.rule) + &wildcards.collect::<String>()
    }

    fn args(&self, path: &str) -> Result<JobArgs> {
        let mut words = vec!["--workdir=.".into(), format!("--cores={}", self.threads.max(1))];
        let bytes = |mb: u64| mb.saturating_add(OVERHEAD_MB).saturating_mul(1_000_000);
        words.extend(self.amount("mem_mb")?.map(|mb| format!("--memory={}B", bytes(mb))));
        words.extend(self.amount("runtime")?.map(|minutes| format!("--time={minutes}m")));
        for name in ["nvidia_gpu", "gpus", "gpu"] {
            words.extend(self.amount(name)?.map(|count| format!("--gpus={count}")));
        }
        words.extend(self.text("gpu_model").map(|model| format!("--require=gpu={model}")));
        words.extend(self.text(OPTIONS_RESOURCE).unwrap_or_default().split_whitespace().map(String::from));
        words.extend(["--".into(), path.into()]);
        let line = SubmitOptions::try_parse_from(words).map_err(|error| {
            let error = error.to_string();
            let cause = error.lines().next().unwrap_or_default().trim_start_matches("error: ");
            anyhow!("{cause}: change the rule's threads or resources")
        })?;
        if line.job.words != [path] {
            bail!("{OPTIONS_RESOURCE} holds a word that is no option: see `gridlb submit --help`");
        }
        Ok(line.job)
    }

    /// Reads a numeric resource. Zero counts as not asking for it.
    fn amount(&self, resource: &str) -> Result<Option<u64>> {
        let Some(value) = self.resources.get(resource).filter(|value| !value.is_null()) else {
            return Ok(None);
        };
        let amount =
            value.as_u64().with_context(|| format!("{resource} is {value}: make it a whole number"))?;
        Ok((amount > 0).then_some(amount))
    }

    fn text(&self, resource: &str) -> Option<String> {
        self.resources.get(resource).filter(|value| !value.is_null()).map(plain)
    }
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}
