//! How well other sites' jobs can be confined here, and what would improve that.

mod facts;
mod remedy;

use api::{Check, Finding, Severity};
use common::cause::NoSandbox;
use common::{Sandbox, SiteName};

use self::facts::MachineFacts;
use super::{Doctor, list, restart_with};
use crate::disk::fs_timeout;

/// Checks the machine as an agent that was started now would find it.
pub async fn check_machine() -> Finding {
    let sandbox = crate::blocking(runner::probe_sandbox).await;
    check(&sandbox, &read_facts().await, &[])
}

/// Returns `None` for a site that runs no jobs.
pub async fn check_site(doctor: &Doctor) -> Option<Finding> {
    let (cores, mut others) = doctor.core.view(|site| {
        let others = site.members().filter(|view| view.site != doctor.core.id);
        let others: Vec<_> = others.map(|view| view.member.name.clone()).collect();
        Some((site.roster().get(doctor.core.id)?.profile.capacity.resources.cores, others))
    })?;
    if cores == 0 {
        return None;
    }
    let is_alone = others.is_empty();
    others.retain(|name| !doctor.settings.trust.contains(name));
    others.sort();
    if matches!(doctor.sandbox, Sandbox::None(_)) && others.is_empty() && !is_alone {
        return Some(
            Check::Sandbox.finds(Severity::Ok, "there is no sandbox, and --trust names every other site"),
        );
    }
    if doctor.settings.slurm.is_some() && !matches!(doctor.sandbox, Sandbox::None(_)) {
        let summary = format!(
            "this login node has a {} sandbox, but each compute node decides its own: `srun gridlb doctor` checks one",
            doctor.sandbox.kind()
        );
        return Some(Check::Sandbox.finds(Severity::Ok, summary));
    }
    let mut facts = read_facts().await;
    if !doctor.settings.guest_network {
        facts.tun_error = None;
    }
    Some(check(&doctor.sandbox, &facts, &others))
}

async fn read_facts() -> MachineFacts {
    fs_timeout::brief(MachineFacts::read).await.unwrap_or_default()
}

/// `untrusted` are the sites whose jobs need the sandbox.
fn check(sandbox: &Sandbox, facts: &MachineFacts, untrusted: &[SiteName]) -> Finding {
    let mut finding = match sandbox {
        Sandbox::Full if let Some(error) = facts.tun_error => Check::Sandbox.finds(
            Severity::Warning,
            format!(
                "other sites' jobs run in a full sandbox, but their only network is an HTTP proxy, because \
                 /dev/net/tun cannot be opened: {error}"
            ),
        ),
        Sandbox::Full => Check::Sandbox.finds(Severity::Ok, "other sites' jobs run in a full sandbox"),
        Sandbox::Plain { no_namespaces } => Check::Sandbox.finds(
            Severity::Warning,
            format!(
                "other sites' jobs run in a plain sandbox, with no GPU, no UDP, and by default no TCP ports of other \
                 machines but 80 and 443, because the system refuses namespaces: {no_namespaces}"
            ),
        ),
        Sandbox::None(why) => without_sandbox(why, untrusted),
    };
    if let Some(remedy) = remedy::choose(sandbox, facts) {
        // The remedy comes last, next to its command.
        finding.fix = Some(match finding.fix {
            Some(trust) => format!("{trust}. Otherwise: {}", remedy.advice),
            None => remedy.advice,
        });
        finding.command = remedy.command;
    }
    finding
}

fn without_sandbox(why: &NoSandbox, untrusted: &[SiteName]) -> Finding {
    let (severity, refused, name) = match untrusted {
        [] => (Severity::Warning, "other sites' jobs would be refused".into(), "SITE".into()),
        [first, ..] => {
            (Severity::Problem, format!("jobs from {} are refused", list(untrusted)), first.to_string())
        }
    };
    let finding = Check::Sandbox.finds(severity, format!("there is no sandbox, so {refused}: {why}"));
    Finding { sites: untrusted.to_vec(), ..finding }.fix(format!(
        "to run a site's jobs unconfined, {}, repeating the option for each site that it trusts",
        restart_with(format_args!("--trust {name}"))
    ))
}
