//! Applies the directives, and the commands in a script, that limit where a job may run.

use anyhow::{Context, Result, bail, ensure};
use api::SiteStatus;
use common::SiteName;

use super::directives::PendingDirectives;
use super::shell_scan;
use crate::submit::JobArgs;

/// Commands that only a site with a label of the same name has, and how a script can do without each.
const CLUSTER_COMMANDS: [(&str, &str); 2] =
    [("srun", "start the program directly"), ("module", "put the software on your PATH")];

/// Returns the partition that was chosen from the script's `--partition`.
pub fn apply(
    directives: &mut PendingDirectives,
    args: &mut JobArgs,
    sites: &[SiteStatus],
    script: &str,
) -> Option<String> {
    let is_placed = args.site.is_some() || args.require.iter().any(|(key, _)| key == "partition");
    directives.drop_if(is_placed, &["partition", "nodelist", "clusters", "exclude", "constraint"]);

    let partition = directives.take("partition", |list| choose_partition(args, sites, list));
    for name in ["clusters", "nodelist"] {
        let site = directives.take(name, |name| {
            site_named(sites, name).context("that is not the name of one site: choose one with --site")
        });
        args.site = site.or(args.site.take());
    }
    directives.take("exclude", |list| match list.split(',').find_map(|name| site_named(sites, name)) {
        Some(site) => bail!("a job cannot be kept from {site} alone: choose another with --site"),
        None => Ok(()),
    });
    if let Some(labels) = directives.take("constraint", |text| labels_for_constraint(sites, text)) {
        args.require.extend(labels);
    }
    for (command, advice) in CLUSTER_COMMANDS {
        if let Some(line) = shell_scan::first_use(script, command)
            && let Err(why) = require_label(args, sites, command, "yes")
        {
            directives.refuse(line, format!("the script uses {command}, but {why}, or {advice}"));
        }
    }
    partition
}

/// Adds a label to what the job needs, if some site has it.
pub fn require_label(args: &mut JobArgs, sites: &[SiteStatus], key: &str, value: &str) -> Result<()> {
    ensure!(
        sites.iter().any(|site| has_label(site, key, value)),
        "no site has the label {key}={value}: invite one that has"
    );
    // It goes in front, so that the command line has the last word.
    args.require.insert(0, (key.into(), value.into()));
    Ok(())
}

/// Binds the job to the first name in the list that is a site's `partition` label, or a site's own name.
fn choose_partition(args: &mut JobArgs, sites: &[SiteStatus], list: &str) -> Result<String> {
    for name in list.split(',') {
        if require_label(args, sites, "partition", name).is_ok() {
            return Ok(name.into());
        }
        if let Some(site) = site_named(sites, name) {
            args.site = Some(site);
            return Ok(name.into());
        }
    }
    let first = list.split(',').next().unwrap_or(list);
    bail!(
        "no site has that name, or the label partition={first}: give a site that label, or choose one with --site"
    )
}

/// Returns the labels for the first alternative of `a&b|c` that some site meets.
fn labels_for_constraint(sites: &[SiteStatus], constraint: &str) -> Result<Vec<(String, String)>> {
    for alternative in constraint.split('|') {
        let features = || alternative.split(['&', ',']);
        if sites.iter().any(|site| features().all(|feature| has_label(site, feature, "yes"))) {
            return Ok(features().map(|feature| (feature.into(), "yes".into())).collect());
        }
    }
    bail!("no site has such labels, each FEATURE=yes: label one, or choose with --site")
}

fn has_label(site: &SiteStatus, key: &str, value: &str) -> bool {
    site.labels.get(key).is_some_and(|own| own == value)
}

fn site_named(sites: &[SiteStatus], name: &str) -> Option<SiteName> {
    sites.iter().find(|site| site.name.to_string() == name).map(|site| site.name.clone())
}
