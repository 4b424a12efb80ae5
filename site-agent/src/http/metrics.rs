//! `GET /metrics` in Prometheus's text format, and `GET /health`. Neither reads the store or goes through the jobs.

use std::fmt::{Display, Write};

use api::{Health, QueueStatus, Role, SiteState, SiteStatus, Status};
use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use scheduler::{Site, TaskStage, WorkloadTotals};

use super::caller::Caller;
use super::reply::JsonReply;
use super::{ServerState, describe, sites};
use crate::agent::DiskFull;

type Reading = fn(&SiteStatus) -> Option<f64>;

const OF_EACH_SITE: [(&str, &str, Reading); 9] = [
    ("site_up", "Whether the site is within reach.", |site| flag(site.state != SiteState::Unreachable)),
    ("site_draining", "Whether it is within reach and draining.", |site| {
        flag(site.state == SiteState::Draining)
    }),
    ("site_load_ratio", "Its load, where 1 is full.", |site| {
        (site.state != SiteState::Unreachable).then_some(site.load)
    }),
    ("site_cores", "The cores that it offers.", |site| Some(site.cores.into())),
    ("site_memory_bytes", "The memory that it offers.", |site| Some(site.memory_bytes as f64)),
    ("site_gpus", "The GPUs that it offers.", |site| Some(site.gpus.into())),
    ("site_speed_ratio", "The speed of one core, where 1 is typical.", |site| site.speed),
    ("site_round_trip_seconds", "The round trip from this site.", |site| site.round_trip_seconds),
    ("site_bandwidth_bytes_per_second", "The rate at which inputs go there from this site.", |site| {
        site.bandwidth_bytes_per_second.map(|rate| rate as f64)
    }),
];

type Cores = fn(&QueueStatus) -> u64;

const OF_EACH_QUEUE: [(&str, &str, Cores); 4] = [
    ("queue_quota_cores", "The cores that the queue can count on.", |queue| queue.quota_cores.into()),
    ("queue_running_cores", "The cores that its tasks hold here.", |queue| queue.running_cores),
    ("queue_suspended_cores", "The cores that its suspended tasks need.", |queue| queue.suspended_cores),
    ("queue_waiting_cores", "The cores that its other tasks wait for.", |queue| queue.waiting_cores),
];

/// Whether the agent answers, and can take jobs
#[utoipa::path(get, path = "/health", security(()), responses((status = OK, body = Health)))]
pub async fn health(State(server): ServerState) -> JsonReply<Health> {
    // A scheduler that is stuck must not pass.
    server.agent.view(|_| ());
    if server.agent.lacks_room() { Err(DiskFull.into()) } else { Ok(Json(Health { ok: true })) }
}

/// Metrics for Prometheus
#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String, content_type = "text/plain")))]
pub async fn metrics(State(server): ServerState, _: Caller) -> impl IntoResponse {
    let (agent, mut page) = (&server.agent, Page::default());
    page.grid(&sites::report(agent));
    page.work(agent.view(Site::workload));
    page.one("disk_full", "Whether the state directory lacks room.", u8::from(agent.lacks_room()));
    page.one("store_commits_total", "Durable writes in the life of the store.", agent.commits());
    page.one("start_time_seconds", "When the agent started, since 1970.", server.started.as_second());
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.0)
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn grid(&mut self, status: &Status) {
        self.many("build_info", "The agent's version.", "version", [(env!("CARGO_PKG_VERSION"), 1)]);
        self.many("self_info", "This site's name.", "site", [(&status.site, 1)]);
        let roles =
            [Role::Master, Role::Backup, Role::Member].map(|role| (role, u8::from(role == status.role)));
        self.many("role", "Whether this site has the role.", "role", roles);
        self.one("epoch", "Rises with each new master.", status.epoch);
        self.one(
            "has_master",
            "Whether this site follows a master, or is one.",
            u8::from(status.master.is_some()),
        );
        self.one("has_backup", "Whether that master has a backup.", u8::from(status.backup.is_some()));
        self.one("notices", "Matters for the owner, which `gridlb status` lists.", status.notices.len());
        for (name, help, read) in OF_EACH_SITE {
            self.many(
                name,
                help,
                "site",
                status.sites.iter().filter_map(|site| Some((&site.name, read(site)?))),
            );
        }
        for (name, help, read) in OF_EACH_QUEUE.iter().filter(|_| !status.queues.is_empty()) {
            self.many(name, help, "queue", status.queues.iter().map(|queue| (&queue.name, read(queue))));
        }
        let counters = status.counters;
        self.one(
            "load_reports_sent_total",
            "Reports of this site's load to the master.",
            counters.load_reports_sent,
        );
        self.one("tasks_forwarded_total", "Tasks of this site that others took.", counters.jobs_forwarded);
        self.one("tasks_received_total", "Tasks of other sites that this one took.", counters.jobs_received);
    }

    fn work(&mut self, work: WorkloadTotals) {
        self.one(
            "jobs_unfinished",
            "This site's jobs that have not ended. An array counts once.",
            work.unfinished_jobs,
        );
        self.one(
            "tasks_placed",
            "This site's tasks that some site has, or is being offered.",
            work.placed_tasks,
        );
        self.one(
            "cores_waiting",
            "Cores that this site's tasks wait for, unless they are held.",
            work.waiting_cores,
        );
        self.one(
            "cores_committed",
            "Cores that tasks here hold or are next for, guests included.",
            work.committed_cores,
        );
        let ends = [TaskStage::Succeeded, TaskStage::Failed, TaskStage::Cancelled, TaskStage::Lost];
        let ends = ends.map(|stage| (describe::state(stage), work.ended(stage)));
        self.many("tasks_ended_total", "This site's tasks that have ended.", "state", ends);
    }

    fn one(&mut self, name: &str, help: &str, value: impl Display) {
        self.head(name, help);
        let _ = writeln!(self.0, "gridlb_{name} {value}");
    }

    /// Labels are the program's own words or the names of sites and queues, none of which needs escaping.
    fn many<L: Display, V: Display>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        all: impl IntoIterator<Item = (L, V)>,
    ) {
        self.head(name, help);
        for (which, value) in all {
            let _ = writeln!(self.0, "gridlb_{name}{{{label}=\"{which}\"}} {value}");
        }
    }

    fn head(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP gridlb_{name} {help}\n# TYPE gridlb_{name} {kind}");
    }
}

fn flag(holds: bool) -> Option<f64> {
    Some(u8::from(holds).into())
}
