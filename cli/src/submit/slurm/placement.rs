//! Directives and commands that limit where a job may run.

use api::SiteStatus;
use common::SiteName;

use super::directives::PendingDirectives;
use super::{ScriptVariables, shell_scan};
use crate::submit::JobArgs;

pub fn apply(
    directives: &mut PendingDirectives,
    args: &mut JobArgs,
    sites: &[SiteStatus],
    script: &str,
    env: &mut ScriptVariables,
) {
    let is_placed = args.site.is_some() || args.require.iter().any(|(key, _)| key == "partition");
    directives.drop_if(is_placed, &["partition", "nodelist", "clusters", "exclude", "constraint"]);

    let partition = directives.take("partition", |list| {
        let mut usable = list.split(',').filter(|name| {
            require(args, sites, "partition", name).is_ok()
                || named(sites, name).map(|site| args.site = Some(site)).is_some()
        });
        usable.next().map(String::from).ok_or_else(|| {
            let first = list.split(',').next().unwrap_or(list);
            format!("no site has that name, or the label partition={first}: give a site that label, or choose one with --site")
        })
    });
    env.set_some("SLURM_JOB_PARTITION", partition);
    for name in ["clusters", "nodelist"] {
        let site = directives.take(name, |name| {
            named(sites, name).ok_or("that is not the name of one site: choose one with --site".into())
        });
        args.site = site.or(args.site.take());
    }
    directives.take("exclude", |list| match list.split(',').find_map(|name| named(sites, name)) {
        Some(site) => Err(format!("a job cannot be kept from {site} alone: choose another with --site")),
        None => Ok(()),
    });
    directives.take("constraint", |text| {
        let features = |choice: &'_ str| {
            choice.split(['&', ',']).map(|name| (name.to_owned(), "yes".to_owned())).collect()
        };
        let is_met = |labels: &Vec<(String, String)>| {
            sites.iter().any(|site| labels.iter().all(|(key, value)| site.labels.get(key) == Some(value)))
        };
        let labels = text.split('|').map(features).find(is_met);
        args.require.extend(
            labels.ok_or("no site has such labels, each FEATURE=yes: label one, or choose with --site")?,
        );
        Ok(())
    });

    for (command, advice) in
        [("srun", "start the program directly"), ("module", "put the software on your PATH")]
    {
        if let Some(line) = shell_scan::first_use(script, command)
            && let Err(why) = require(args, sites, command, "yes")
        {
            directives.refuse(line, format!("the script uses {command}, but {why}, or {advice}"));
        }
    }
}

/// Adds a label to what the job needs, if some site has it.
pub fn require(args: &mut JobArgs, sites: &[SiteStatus], key: &str, value: &str) -> Result<(), String> {
    if !sites.iter().any(|site| site.labels.get(key).is_some_and(|own| own == value)) {
        return Err(format!("no site has the label {key}={value}: invite one that has"));
    }
    // In front, so that the command line has the last word.
    args.require.insert(0, (key.into(), value.into()));
    Ok(())
}

fn named(sites: &[SiteStatus], name: &str) -> Option<SiteName> {
    sites.iter().find(|site| site.name.to_string() == name).map(|site| site.name.clone())
}
