//! Whether other sites' jobs can be confined here.

use api::{Check, Finding, Severity};
use common::SiteName;
use common::cause::NoSandbox;

use super::Doctor;
use super::{list, restart_with};
use crate::users::is_root;

/// Returns `None` for a site that runs no jobs.
pub fn check_site(doctor: &Doctor) -> Option<Finding> {
    let (cores, mut others) = doctor.core.view(|site| {
        let others = site.members().filter(|view| view.site != doctor.core.id);
        let others: Vec<_> = others.map(|view| view.member.name.clone()).collect();
        Some((site.roster().get(doctor.core.id)?.profile.capacity.resources.cores, others))
    })?;
    let is_alone = others.is_empty();
    others.retain(|name| !doctor.settings.trust.contains(name));
    others.sort();
    (cores > 0).then(|| match &doctor.sandbox {
        Err(_) if others.is_empty() && !is_alone => {
            Check::Sandbox.finds(Severity::Ok, "there is no sandbox, and --trust names every other site")
        }
        sandbox => check(sandbox, &others),
    })
}

/// `untrusted` are the sites whose jobs need the sandbox.
pub fn check(sandbox: &Result<(), NoSandbox>, untrusted: &[SiteName]) -> Finding {
    let Err(why) = sandbox else {
        return Check::Sandbox.finds(Severity::Ok, "other sites' jobs run in a sandbox");
    };
    let (severity, refused, name) = match untrusted {
        [] => (Severity::Warning, "other sites' jobs would be refused".into(), "SITE".into()),
        [first, ..] => {
            (Severity::Problem, format!("jobs from {} are refused", list(untrusted)), first.to_string())
        }
    };
    let kernel = if is_root() {
        "use Linux 5.13 or later with Landlock enabled"
    } else {
        "use Linux 6.12 or later with Landlock enabled, or run the agent as root on Linux 5.13 or later"
    };
    let finding = Check::Sandbox.finds(severity, format!("there is no sandbox, so {refused}: {why}"));
    Finding { sites: untrusted.to_vec(), ..finding }.fix(format!(
        "{kernel}; or, to run that site's jobs unconfined, {}, and again with any other site that it trusts",
        restart_with(format_args!("--trust {name}"))
    ))
}
