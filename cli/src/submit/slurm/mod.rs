//! Lets a script written for `sbatch` run unchanged: its directives fill in the options not given.

mod directives;
mod output;
mod placement;
mod resources;
mod shell_scan;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Result, bail};
use api::{Client, JobRef, SiteStatus};
use common::{InheritedSettings, ProcessResource, SlurmStyle};
use slurm_dialect::header::SbatchHeader;
use slurm_dialect::{time, values, variables};

use self::directives::PendingDirectives;
pub use self::output::make_folders;
use super::JobArgs;
use super::environment::{self, EnvOption};

/// A script as the user named it, and what it is submitted with.
pub struct SubmittedScript<'a> {
    pub path: &'a str,
    pub text: &'a str,
    /// The submitter's current directory.
    pub here: &'a Path,
    /// How many lines `--each-line` has.
    pub line_count: Option<usize>,
    /// The submitter's environment. What the job must not get is removed from it.
    pub submitter_env: &'a mut BTreeMap<OsString, OsString>,
    /// The submitter's process state. The limits that the job must not get are removed from it.
    pub process: &'a mut InheritedSettings,
    /// Messages for the user are added to this.
    pub notices: &'a mut Vec<String>,
}

/// Fills in `args` from the script's `#SBATCH` lines. Returns `None` for a script that has none.
pub async fn apply_directives(
    client: &Client,
    script: SubmittedScript<'_>,
    args: &mut JobArgs,
) -> Result<Option<SlurmStyle>> {
    let header = SbatchHeader::read(script.text);
    if let Some(line) = header.first_ignored_line {
        script.notices.push(format!(
            "{}, line {line}: an #SBATCH that is indented or follows a command is only a comment, as in Slurm",
            script.path
        ));
    }
    if !header.has_directives {
        return Ok(None);
    }
    apply_header(header, script, args, &client.status().await?.sites).map(Some)
}

fn apply_header(
    header: SbatchHeader,
    script: SubmittedScript,
    args: &mut JobArgs,
    sites: &[SiteStatus],
) -> Result<SlurmStyle> {
    let mut directives = PendingDirectives::new(script.path, header);
    let mut env = apply_export(&mut directives, script.submitter_env);
    apply_propagate(&mut directives, script.process);
    apply_scheduling(&mut directives, args);
    let mut described = variables::for_allocation(&resources::apply(&mut directives, args, sites));
    if let Some(partition) = placement::apply(&mut directives, args, sites, script.text) {
        described.push((variables::PARTITION, partition));
    }
    let style = output::apply(&mut directives, args, script.here);
    script.notices.extend(directives.finish()?);
    script.notices.push(output::notice(&style, args.workdir.as_deref(), script.here));

    let name = args.name.as_deref().unwrap_or(super::file_name(script.path));
    let system = rustix::system::uname();
    described.extend(variables::for_submit(name, script.here, &system.nodename().to_string_lossy()));
    let indices = args.array.as_ref().map(|array| array.indices.clone());
    if let Some(indices) = indices.or(script.line_count.map(|count| format!("1-{count}"))) {
        described.extend(variables::for_array(&indices));
    }
    env.extend(described.into_iter().map(|(name, value)| EnvOption::set(name, value)));
    // These go in front, so that `--env` has the last word.
    args.env.splice(..0, env);
    Ok(style)
}

/// Applies the directives that say what the job is called, and when and how often it runs.
fn apply_scheduling(directives: &mut PendingDirectives, args: &mut JobArgs) {
    directives.drop_if(args.array.is_some() || args.each_line.is_some(), &["array"]);
    directives.drop_if(args.time.is_some(), &["time"]);
    directives.drop_if(args.priority.is_some(), &["nice", "priority"]);
    directives.drop_if(!args.after.is_empty(), &["dependency"]);

    let nice = directives.parse("nice", values::nice);
    let priority = directives.parse("priority", values::integer);
    args.priority = args.priority.or(priority).or(nice.map(i32::saturating_neg));
    args.name = args.name.take().or(directives.take("job-name", |name| Ok(name.into())));
    args.array = args.array.take().or(directives.take("array", |text| text.trim_matches(['[', ']']).parse()));
    args.time = args.time.or(directives.parse("time", time::parse).flatten());
    args.after.extend(directives.parse("dependency", values::dependencies::<JobRef>).unwrap_or_default());
    args.hold |= directives.take("hold", |_| Ok(())).is_some();
    directives.take("begin", |when| match when {
        "now" => Ok(()),
        _ => bail!("a job cannot wait for a date: use --hold in its place, and `gridlb release` then"),
    });
}

/// Removes what `--export` does not pass on from the submitter's environment. Returns the variables that it names.
fn apply_export(
    directives: &mut PendingDirectives,
    submitter_env: &mut BTreeMap<OsString, OsString>,
) -> Vec<EnvOption> {
    let list = directives.take("export", |list| Ok(list.to_owned())).unwrap_or("ALL".into());
    let mut named = Vec::new();
    let mut wants_all = false;
    for item in list.split(',') {
        if let Some((name, value)) = item.split_once('=') {
            named.push(EnvOption::set(name, value));
        } else if item.eq_ignore_ascii_case("all") {
            wants_all = true;
        } else if let Some(value) = submitter_env.get(OsStr::new(item)).and_then(|value| value.to_str()) {
            named.push(EnvOption::set(item, value));
        }
    }
    submitter_env.retain(|name, _| {
        let name = name.to_string_lossy();
        // A submit from within an allocation must not hand on that allocation's variables.
        let is_stale = variables::describes_a_job(&name);
        // Slurm gives a job that exports nothing the environment of a login.
        let is_login =
            ["HOME", "USER", "LOGNAME", "SHELL"].contains(&&*name) || environment::is_essential(&name);
        !is_stale && (wants_all || is_login)
    });
    named
}

/// Keeps only those of the submitter's resource limits that `--propagate` names.
fn apply_propagate(directives: &mut PendingDirectives, process: &mut InheritedSettings) {
    let Some(list) = directives.take("propagate", |list| Ok(list.to_ascii_lowercase())) else { return };
    let is_named = |resource: ProcessResource| list.split(',').any(|name| name == resource.name());
    match (list.as_str(), &mut process.limits) {
        ("" | "all", _) | (_, None) => {}
        ("none", limits) => *limits = None,
        (_, Some(limits)) => limits.retain(|limit| is_named(limit.resource)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_success_can_be_waited_for() {
        let parents = values::dependencies::<JobRef>;
        assert_eq!(parents("afterok:1:lab-2,afterok:3").unwrap().len(), 3);
        for bad in ["afterany:1", "singleton", "afterok:1?afterok:2", "afterok:$ID"] {
            assert!(parents(bad).is_err(), "{bad}");
        }
    }
}
