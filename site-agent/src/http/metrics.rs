//! `GET /metrics` in Prometheus's text format, and `GET /health`. Neither reads the store or goes through the jobs.

use std::fmt::Display;

use api::{Health, ProblemKind, QueueStatus, Role, SiteState, SiteStatus, Status};
use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use scheduler::{Site, TaskStage, WorkloadTotals};

use crate::core::DiskFull;
use crate::http::ServerState;
use crate::http::reply::JsonReply;
use crate::ops::{self, Caller, RequestError, describe};

type SiteMetric = fn(&SiteStatus) -> Option<f64>;

const SITE_METRICS: [(&str, &str, SiteMetric); 9] = [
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

type QueueMetric = fn(&QueueStatus) -> u64;

const QUEUE_METRICS: [(&str, &str, QueueMetric); 4] = [
    ("queue_quota_cores", "The cores that the queue can count on.", |queue| queue.quota_cores.into()),
    ("queue_running_cores", "The cores that its tasks hold here.", |queue| queue.running_cores),
    ("queue_suspended_cores", "The cores that its suspended tasks need.", |queue| queue.suspended_cores),
    ("queue_waiting_cores", "The cores that its other tasks wait for.", |queue| queue.waiting_cores),
];

/// Whether the agent answers, and can take jobs
#[utoipa::path(get, path = "/health", security(()), responses((status = OK, body = Health)))]
pub async fn health(State(server): ServerState) -> JsonReply<Health> {
    // A scheduler that is stuck must not pass.
    server.agent.core.view(|_| ());
    if server.agent.lacks_room() { Err(DiskFull.into()) } else { Ok(Json(Health { ok: true })) }
}

/// Metrics for Prometheus
#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String, content_type = "text/plain")))]
pub async fn metrics(State(server): ServerState, _: Caller) -> Result<impl IntoResponse, RequestError> {
    let (agent, mut page) = (&server.agent, MetricsPage::default());
    page.grid(&ops::status::report(agent));
    page.work(agent.core.view(Site::workload));
    page.single("disk_full", "Whether the state directory lacks room.", f64::from(agent.lacks_room()));
    page.single(
        "store_commits_total",
        "Durable writes in the life of the store.",
        agent.core.commits() as f64,
    );
    page.single(
        "start_time_seconds",
        "When the agent started, since 1970.",
        server.started.as_second() as f64,
    );
    let text = TextEncoder::new()
        .encode_to_string(&page.0)
        .map_err(|error| ProblemKind::Unavailable.because(error))?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

/// The metrics of one scrape. They are read afresh each time, so there is no registry.
#[derive(Default)]
struct MetricsPage(Vec<MetricFamily>);

impl MetricsPage {
    fn grid(&mut self, status: &Status) {
        self.labelled("build_info", "The agent's version.", "version", [(env!("CARGO_PKG_VERSION"), 1.0)]);
        self.labelled("self_info", "This site's name.", "site", [(&status.site, 1.0)]);
        let roles =
            [Role::Master, Role::Backup, Role::Member].map(|role| (role, f64::from(role == status.role)));
        self.labelled("role", "Whether this site has the role.", "role", roles);
        self.single("epoch", "Rises with each new master.", status.epoch as f64);
        self.single(
            "has_master",
            "Whether this site follows a master, or is one.",
            f64::from(status.master.is_some()),
        );
        self.single("has_backup", "Whether that master has a backup.", f64::from(status.backup.is_some()));
        self.single(
            "notices",
            "Matters for the owner, which `gridlb status` lists.",
            status.notices.len() as f64,
        );
        for (name, help, read) in SITE_METRICS {
            self.labelled(
                name,
                help,
                "site",
                status.sites.iter().filter_map(|site| Some((&site.name, read(site)?))),
            );
        }
        for (name, help, read) in QUEUE_METRICS {
            self.labelled(
                name,
                help,
                "queue",
                status.queues.iter().map(|queue| (&queue.name, read(queue) as f64)),
            );
        }
        let counters = status.counters;
        self.single(
            "load_reports_sent_total",
            "Reports of this site's load to the master.",
            counters.load_reports_sent as f64,
        );
        self.single(
            "tasks_forwarded_total",
            "Tasks of this site that others took.",
            counters.jobs_forwarded as f64,
        );
        self.single(
            "tasks_received_total",
            "Tasks of other sites that this one took.",
            counters.jobs_received as f64,
        );
    }

    fn work(&mut self, work: WorkloadTotals) {
        self.single(
            "jobs_unfinished",
            "This site's jobs that have not ended. An array counts once.",
            work.unfinished_jobs as f64,
        );
        self.single(
            "tasks_placed",
            "This site's tasks that some site has, or is being offered.",
            work.placed_tasks as f64,
        );
        self.single(
            "cores_waiting",
            "Cores that this site's tasks wait for, unless they are held.",
            work.waiting_cores as f64,
        );
        self.single(
            "cores_committed",
            "Cores that tasks here hold or are next for, guests included.",
            work.committed_cores as f64,
        );
        let ends = [TaskStage::Succeeded, TaskStage::Failed, TaskStage::Cancelled, TaskStage::Lost];
        let ends = ends.map(|stage| (describe::state(stage), work.ended(stage) as f64));
        self.labelled("tasks_ended_total", "This site's tasks that have ended.", "state", ends);
    }

    /// Adds a metric that has no labels.
    fn single(&mut self, name: &str, help: &str, value: f64) {
        self.add(name, help, [(Vec::new(), value)]);
    }

    /// Adds a metric with one sample for each value of `label`.
    fn labelled<L: Display>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        samples: impl IntoIterator<Item = (L, f64)>,
    ) {
        let samples = samples.into_iter().map(|(which, value)| {
            let mut pair = LabelPair::default();
            pair.set_name(label.into());
            pair.set_value(which.to_string());
            (vec![pair], value)
        });
        self.add(name, help, samples);
    }

    /// A name that ends in `_total` makes a counter, and any other a gauge.
    fn add(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Vec<LabelPair>, f64)>) {
        let is_counter = name.ends_with("_total");
        let mut family = MetricFamily::default();
        family.set_name(format!("gridlb_{name}"));
        family.set_help(help.into());
        family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
        for (labels, value) in samples {
            let mut metric = Metric::from_label(labels);
            if is_counter {
                let mut counter = Counter::default();
                counter.set_value(value);
                metric.set_counter(counter);
            } else {
                let mut gauge = Gauge::default();
                gauge.set_value(value);
                metric.set_gauge(gauge);
            }
            family.mut_metric().push(metric);
        }
        // The encoder refuses a metric that has no samples.
        if !family.get_metric().is_empty() {
            self.0.push(family);
        }
    }
}

fn flag(holds: bool) -> Option<f64> {
    Some(u8::from(holds).into())
}
