//! Lets a script written for `sbatch` run unchanged: its directives fill in the options not given.

mod directives;
mod header;
mod output;
mod placement;
mod resources;
mod sbatch_options;
mod shell_scan;
mod values;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use api::{Client, SiteStatus};
use common::{Indices, ProcessResource, ProcessState, SlurmStyle};

use self::directives::PendingDirectives;
use self::header::SbatchHeader;
pub use self::output::make_folders;
use super::JobArgs;
use super::environment::{self, EnvOption};

/// A script as the user named it, and what it is submitted with.
pub struct SubmittedScript<'a> {
    pub path: &'a str,
    pub text: &'a str,
    pub here: &'a Path,
    /// How many lines `--each-line` has.
    pub lines: Option<usize>,
    /// The submitter's environment, which loses what the job must not get.
    pub own: &'a mut BTreeMap<OsString, OsString>,
    /// The submitter's process state, likewise.
    pub process: &'a mut ProcessState,
    pub notices: &'a mut Vec<String>,
}

/// Gives nothing for a script without directives.
pub async fn apply_directives(
    client: &Client,
    script: SubmittedScript<'_>,
    args: &mut JobArgs,
) -> Result<Option<SlurmStyle>> {
    let header = SbatchHeader::read(script.text);
    script.notices.extend(header.first_ignored_line.map(|line| {
        format!(
            "{}, line {line}: an #SBATCH that is indented or follows a command is only a comment, as in Slurm",
            script.path
        )
    }));
    if !header.has_directives {
        return Ok(None);
    }
    apply(header, script, args, &client.status().await?.sites).map(Some)
}

fn apply(
    header: SbatchHeader,
    script: SubmittedScript,
    args: &mut JobArgs,
    sites: &[SiteStatus],
) -> Result<SlurmStyle> {
    let (mut directives, mut env) = (PendingDirectives::new(script.path, header), ScriptVariables::default());
    export(&mut directives, script.own, &mut env);
    propagate(&mut directives, script.process);
    schedule(&mut directives, args);
    resources::apply(&mut directives, args, sites, &mut env);
    placement::apply(&mut directives, args, sites, script.text, &mut env);
    let style = output::apply(&mut directives, args, script.here);
    script.notices.extend(directives.finish()?);
    script.notices.push(output::notice(&style, args.workdir.as_deref(), script.here));

    env.set("SLURM_JOB_NAME", args.name.as_deref().unwrap_or(super::file_name(script.path)));
    env.set("SLURM_SUBMIT_DIR", script.here.display());
    env.set("SLURM_SUBMIT_HOST", rustix::system::uname().nodename().to_string_lossy());
    let indices = args.array.as_ref().map(|array| array.indices.clone());
    if let Some(indices) = indices.or(script.lines.map(|count| format!("1-{count}"))) {
        describe_array(&indices, &mut env);
    }
    // In front, so that `--env` has the last word.
    args.env.splice(..0, env.0);
    Ok(style)
}

#[derive(Default)]
struct ScriptVariables(Vec<EnvOption>);

impl ScriptVariables {
    fn set(&mut self, name: &str, value: impl ToString) {
        self.0.push(EnvOption { name: name.into(), value: Some(value.to_string()) });
    }

    fn set_some(&mut self, name: &str, value: Option<impl ToString>) {
        value.into_iter().for_each(|value| self.set(name, value));
    }
}

/// What the job is called, and when and how often it runs.
fn schedule(directives: &mut PendingDirectives, args: &mut JobArgs) {
    directives.drop_if(args.array.is_some() || args.each_line.is_some(), &["array"]);
    directives.drop_if(args.time.is_some(), &["time"]);
    directives.drop_if(args.priority.is_some(), &["nice", "priority"]);
    directives.drop_if(!args.after.is_empty(), &["dependency"]);

    let number =
        |text: &str| text.parse::<i32>().map_err(|_| "not a whole number: write it like 10".to_owned());
    let nice = directives.take("nice", |text| if text.is_empty() { Ok(100) } else { number(text) });
    args.priority = args.priority.or(directives.take("priority", number)).or(nice.map(i32::saturating_neg));
    args.name = args.name.take().or(directives.take("job-name", |name| Ok(name.into())));
    args.array = args.array.take().or(directives.take("array", |text| text.trim_matches(['[', ']']).parse()));
    args.time = args.time.or(directives.take("time", values::time).flatten());
    args.after.extend(directives.take("dependency", values::parents).unwrap_or_default());
    args.hold |= directives.take("hold", |_| Ok(())).is_some();
    directives.take("begin", |when| match when {
        "now" => Ok(()),
        _ => Err("a job cannot wait for a date: use --hold in its place, and `gridlb release` then".into()),
    });
}

fn export(
    directives: &mut PendingDirectives,
    own: &mut BTreeMap<OsString, OsString>,
    env: &mut ScriptVariables,
) {
    let list = directives.take("export", |list| Ok(list.to_owned())).unwrap_or("ALL".into());
    let mut wants_all = false;
    for item in list.split(',') {
        match item.split_once('=') {
            Some((name, value)) => env.set(name, value),
            None if item.eq_ignore_ascii_case("all") => wants_all = true,
            None => env.set_some(item, own.get(&OsString::from(item)).and_then(|value| value.to_str())),
        }
    }
    own.retain(|name, _| {
        let name = name.to_string_lossy();
        // Left by the allocation that this is submitted from. SLURM_CONF is the cluster's, not a job's.
        let is_stale =
            (name.starts_with("SLURM_") || name.starts_with("SLURMD_")) && !name.starts_with("SLURM_CONF");
        // Slurm gives a job that exports nothing the environment of a login.
        let is_login =
            ["HOME", "USER", "LOGNAME", "SHELL"].contains(&&*name) || environment::is_essential(&name);
        !is_stale && (wants_all || is_login)
    });
}

fn propagate(directives: &mut PendingDirectives, process: &mut ProcessState) {
    let Some(list) = directives.take("propagate", |list| Ok(list.to_ascii_lowercase())) else { return };
    let is_named = |resource: ProcessResource| list.split(',').any(|name| name == resource.name());
    match (list.as_str(), &mut process.limits) {
        ("" | "all", _) | (_, None) => {}
        ("none", limits) => *limits = None,
        (_, Some(limits)) => limits.retain(|limit| is_named(limit.resource)),
    }
}

fn describe_array(text: &str, env: &mut ScriptVariables) {
    let Ok(indices) = text.parse::<Indices>() else { return };
    env.set("SLURM_ARRAY_TASK_COUNT", indices.len());
    let ranges = Vec::from(indices);
    env.set_some("SLURM_ARRAY_TASK_MIN", ranges.first().map(|range| range.0));
    env.set_some("SLURM_ARRAY_TASK_MAX", ranges.last().map(|range| range.1));
    let step = text.split_once(':').filter(|_| !text.contains(','));
    env.set("SLURM_ARRAY_TASK_STEP", step.map_or("1", |(_, step)| step.trim()));
}
