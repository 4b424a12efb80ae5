//! The checks behind `gridlb doctor`. Each gives findings, and none waits more than a few seconds.

mod address;
mod disk;
mod inbound;
mod invitation;
mod outbound;
mod sandbox;

use std::path::Path;
use std::sync::Arc;

use api::{Check, Finding, Severity};
use common::{Sandbox, SiteId, SiteName};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::core::AgentCore;
use crate::disk::StateDir;
use crate::net::LateBoundNetwork;
use crate::settings::Settings;
pub use invitation::invitation;

/// The most sites that one finding's text names.
const MAX_NAMED_SITES: usize = 8;

/// Makes the checks that need no running agent.
pub async fn machine(state_dir: &Path) -> Vec<Finding> {
    let mut findings = disk::check(state_dir, false).await;
    findings.push(sandbox::check_machine().await);
    findings
}

/// Makes the checks of a running site.
pub(crate) struct Doctor {
    core: Arc<AgentCore>,
    grid: SiteId,
    net: LateBoundNetwork,
    settings: Arc<Settings>,
    dir: Arc<StateDir>,
    sandbox: Sandbox,
    /// The latest check of the network, and when it ended. Callers that come during one share it.
    network: Mutex<Option<(Instant, Vec<Finding>)>>,
}

impl Doctor {
    pub fn new(
        core: &Arc<AgentCore>,
        grid: SiteId,
        net: &LateBoundNetwork,
        settings: &Arc<Settings>,
        dir: &Arc<StateDir>,
        sandbox: Sandbox,
    ) -> Self {
        Self {
            core: core.clone(),
            grid,
            net: net.clone(),
            settings: settings.clone(),
            dir: dir.clone(),
            sandbox,
            network: Mutex::default(),
        }
    }

    /// Makes every check. `notices` are pairs of a subject and a text. Nothing is sent to other sites unless `may_dial`.
    pub async fn examine(&self, notices: Vec<(String, String)>, may_dial: bool) -> Vec<Finding> {
        let network = async {
            if may_dial {
                return self.network().await;
            }
            let summary =
                "the network was not checked: only the account that runs the agent may have it dial";
            vec![Check::Sites.finds(Severity::Warning, summary).fix("run this with sudo")]
        };
        let disks = disk::check(self.dir.root(), self.core.is_disk_full());
        let (mut findings, disks, sandbox) = tokio::join!(network, disks, sandbox::check_site(self));
        findings.extend(disks);
        findings.extend(sandbox);
        findings.extend(replaced_program());
        findings.extend(crowded_out(&self.core));
        // A site that speaks another protocol has a notice as well as a finding.
        let mismatched = findings.iter().filter(|finding| finding.check == Check::Version);
        let told: Vec<_> = self.core.view(|site| {
            let ids =
                mismatched.flat_map(|finding| &finding.sites).filter_map(|name| site.roster().find(name));
            ids.map(|id| id.to_string()).collect()
        });
        let notices = notices.into_iter().filter(|(subject, _)| !told.contains(subject));
        findings.extend(notices.filter_map(|(subject, text)| {
            let severity = match subject.as_str() {
                "disk" | "sandbox" => return None,
                "dialable" if may_dial => return None,
                "dialable" | "gpus" | "gpus-missing" | "settings" | "store" => Severity::Warning,
                _ => Severity::Problem,
            };
            Some(Check::Agent.finds(severity, text))
        }));
        findings
    }

    async fn network(&self) -> Vec<Finding> {
        let asked = Instant::now();
        let mut latest = self.network.lock().await;
        if let Some((_, findings)) = latest.as_ref().filter(|(ended, _)| *ended > asked) {
            return findings.clone();
        }
        let (inbound, outbound) = tokio::join!(inbound::check(self), outbound::check(self));
        latest.insert((Instant::now(), [inbound, outbound].concat())).1.clone()
    }
}

/// Warns if the agent's program file has been replaced. A new build may have the same release number, and
/// shows only in this way.
fn replaced_program() -> Option<Finding> {
    let path = std::fs::read_link("/proc/self/exe").ok()?;
    let path = path.to_str()?.strip_suffix(" (deleted)")?;
    let summary = format!("{path} has been replaced or removed since the agent started from it");
    Some(Check::Version.finds(Severity::Warning, summary).fix(RESTART))
}

fn crowded_out(core: &AgentCore) -> Option<Finding> {
    let summary = "other programs keep all of this machine's cores busy, so other sites' jobs wait";
    let fix = format!("to offer cores whatever else runs, {}", restart_with(format_args!("--cores N")));
    core.view(|site| site.is_crowded_out()).then(|| Check::Agent.finds(Severity::Warning, summary).fix(fix))
}

/// How to have an agent take up a new program.
pub const RESTART: &str =
    "restart the agent, with `gridlb stop` and `gridlb start` or through its service; its jobs keep running";

fn restart_with(options: std::fmt::Arguments<'_>) -> String {
    format!("restart the agent with `{options}`")
}

fn list(names: &[SiteName]) -> String {
    let named: Vec<_> = names.iter().take(MAX_NAMED_SITES).map(ToString::to_string).collect();
    match names.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// How to open a UDP port. Any of these may be installed and idle, and only root can list the rules.
fn firewall_command(port: u16) -> String {
    let ufw = std::fs::read_to_string("/etc/ufw/ufw.conf").unwrap_or_default();
    if ufw.lines().any(|line| line == "ENABLED=yes") {
        format!("`sudo ufw allow {port}/udp`")
    } else if Path::new("/run/firewalld").exists() {
        format!("`sudo firewall-cmd --permanent --add-port={port}/udp && sudo firewall-cmd --reload`")
    } else {
        format!(
            "`sudo nft insert rule inet filter input udp dport {port} accept` or \
             `sudo iptables -I INPUT -p udp --dport {port} -j ACCEPT`, whichever holds its rules"
        )
    }
}
