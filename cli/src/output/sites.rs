//! Formats sites, queues and invitations as text.

use std::path::PathBuf;

use api::{Invitation, QueueStatus, Queues, Role, SiteState, SiteStatus, Status};
use common::{LoadLevel, SandboxKind};
use console::style;

use super::{CommandOutput, table, text};

impl CommandOutput for Invitation {
    fn lines(&self) -> Vec<String> {
        vec![self.token.clone()]
    }
}

/// The result of `gridlb start`.
#[derive(serde::Serialize)]
pub struct StartedSite {
    pub status: Status,
    /// The agent's log, which is unknown if the agent was running already.
    #[serde(skip)]
    pub log: Option<PathBuf>,
    /// An invitation for a second site, if this start founded a grid.
    pub invitation: Option<Invitation>,
}

impl CommandOutput for StartedSite {
    fn lines(&self) -> Vec<String> {
        let Status { site, sites, .. } = &self.status;
        let mut lines = vec![format!(
            "Site {site} is running, in a grid of {}.",
            text::count(sites.len() as u64, "site")
        )];
        if let Some(log) = &self.log {
            lines.push(format!("Its log is {}", text::path(log)));
        }
        if let Some(Invitation { token, expires }) = &self.invitation {
            let until = text::local_time(*expires);
            lines.push(format!(
                "To add a machine, run the line below on it by {until}; `gridlb invite` admits more:"
            ));
            lines.extend([String::new(), format!("  gridlb start --join {token}")]);
        }
        lines
    }

    fn hints(&self) -> Vec<String> {
        self.status.hints()
    }
}

impl CommandOutput for Status {
    fn lines(&self) -> Vec<String> {
        let (master, backup) = (text::or_dash(self.master.as_ref()), text::or_dash(self.backup.as_ref()));
        let mut lines = vec![
            format!("This is {}. Master: {master}  Backup: {backup}  Epoch: {}", self.site, self.epoch),
            String::new(),
        ];
        let rows = self.sites.iter().map(|site| row(self, site));
        lines.extend(table::render(
            [
                "SITE", "ROLE", "STATE", "LOAD", "CORES", "SPEED", "MEMORY", "GPUS", "SANDBOX", "LINK",
                "ADDRESS", "LABELS",
            ],
            rows,
        ));
        // A GPU that does not work has a notice.
        let in_use: Vec<_> = self.unavailable_gpus.iter().filter(|gpu| gpu.fault.is_none()).collect();
        if !in_use.is_empty() {
            lines.push(String::new());
            lines.extend(in_use.iter().map(|gpu| text::escape_controls(&gpu.to_string())));
        }
        lines
    }

    fn hints(&self) -> Vec<String> {
        let mut hints = self.notices.clone();
        let own = self.sites.iter().find(|site| site.name == self.site);
        if own.is_some_and(|own| own.sandbox == SandboxKind::Plain && own.cores > 0 && !own.cluster) {
            hints.push("this site's sandbox is plain: `gridlb doctor` says how to get a full one".into());
        }
        hints
    }
}

impl CommandOutput for Queues {
    fn lines(&self) -> Vec<String> {
        let row = |queue: &QueueStatus| {
            let is_guests = queue.name == policy::sharing::GUESTS;
            let anyone = if is_guests { "other sites" } else { "anyone" };
            [
                queue.name.clone(),
                text::or_dash((!is_guests).then_some(&queue.policy)),
                format!("{} ({}%)", queue.quota_cores, queue.quota_percent),
                queue.limit_cores.to_string(),
                if queue.shareable { "yes" } else { "no" }.into(),
                queue.running_cores.to_string(),
                queue.suspended_cores.to_string(),
                queue.waiting_cores.to_string(),
                if queue.members.is_empty() {
                    anyone.into()
                } else {
                    text::escape_controls(&queue.members.join(" "))
                },
            ]
        };
        let header =
            ["QUEUE", "POLICY", "QUOTA", "LIMIT", "LENDS", "RUNNING", "SUSPENDED", "WAITING", "MEMBERS"];
        table::render(header, self.queues.iter().map(row))
    }

    fn hints(&self) -> Vec<String> {
        let none = "this site has no queues: add [queues.NAME] tables to its config file";
        vec![if self.queues.is_empty() { none } else { "all counts are of cores" }.into()]
    }
}

fn row(status: &Status, site: &SiteStatus) -> [String; 12] {
    let role = match Some(&site.name) {
        name if name == status.master.as_ref() => Role::Master,
        name if name == status.backup.as_ref() => Role::Backup,
        _ => Role::Member,
    };
    let state = match site.state {
        SiteState::Up => style(site.state).green(),
        SiteState::Draining => style(site.state).yellow(),
        SiteState::Unreachable => style(site.state).red(),
    };
    let level = match site.level {
        LoadLevel::Light => "light",
        LoadLevel::Medium => "medium",
        LoadLevel::Busy => "busy",
        LoadLevel::Heavy => "heavy",
    };
    let load = (site.state != SiteState::Unreachable).then(|| format!("{:.0}% {level}", site.load * 100.0));
    [
        site.name.to_string(),
        format!("{role}{}", if site.admin { ", admin" } else { "" }),
        state.to_string(),
        text::or_dash(load),
        format!("{}{}", site.cores, if site.cluster { " of Slurm" } else { "" }),
        text::or_dash(site.speed.map(|speed| format!("{speed:.2}"))),
        bytesize::ByteSize(site.memory_bytes).to_string(),
        site.gpus.to_string(),
        sandbox(site),
        link(site),
        site.addresses
            .first()
            .map_or_else(|| "dials out only".into(), |address| text::escape_controls(address)),
        site.labels
            .iter()
            .map(|(key, value)| text::escape_controls(&format!("{key}={value}")))
            .collect::<Vec<_>>()
            .join(" "),
    ]
}

fn sandbox(site: &SiteStatus) -> String {
    match site.sandbox {
        _ if site.refuses_jobs => style("none, refuses you").red().to_string(),
        SandboxKind::Full | SandboxKind::Plain if site.cluster => format!("{} at login", site.sandbox),
        kind => kind.to_string(),
    }
}

/// Describes the round trip and the bandwidth to a site, as far as they are known.
fn link(site: &SiteStatus) -> String {
    let trip = site.round_trip_seconds.map(|trip| match trip {
        ..0.01 => format!("{:.1}ms", trip * 1_000.0),
        _ => api::duration::show(trip),
    });
    let rate = site.bandwidth_bytes_per_second.map(|rate| format!("{}/s", bytesize::ByteSize(rate)));
    trip.into_iter().chain(rate).collect::<Vec<_>>().join(", ")
}
