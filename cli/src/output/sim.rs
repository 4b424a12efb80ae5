//! Formats the results of `gridlb sim` as text, with the policies side by side.

use std::time::Duration;

use api::duration;
use common::SiteName;
use serde::Serialize;
use sim::replay_input::{MissingTraceFields, ReplayInput};
use sim::replay_report::{PolicyStats, SiteStats, WaitStats};

use super::{CommandOutput, table, text};

/// The most sites that the text lists.
const SITES_SHOWN: usize = 12;

/// The result of replaying one grid under each policy.
#[derive(Serialize)]
pub struct PolicyComparison {
    jobs: u64,
    skipped: u64,
    #[serde(flatten)]
    missing: MissingTraceFields,
    policies: Vec<PolicyStats>,
    sites: Vec<SiteInputs>,
}

/// What one site brought to the replay.
#[derive(Serialize)]
struct SiteInputs {
    name: SiteName,
    cores: u32,
    jobs: u64,
    #[serde(flatten)]
    missing: MissingTraceFields,
}

impl PolicyComparison {
    pub fn new(input: &ReplayInput, policies: Vec<PolicyStats>) -> Self {
        let sites = input.grid.sites.iter().zip(&input.missing).map(|(site, &missing)| SiteInputs {
            name: site.name.clone(),
            cores: site.cores,
            jobs: site.jobs.len() as u64,
            missing,
        });
        let missing: MissingTraceFields = input.missing.iter().sum();
        Self { jobs: input.jobs(), skipped: missing.skipped(), missing, policies, sites: sites.collect() }
    }

    /// A cell for each policy. The table leaves out the columns that stay empty.
    fn cells(&self, cell: impl Fn(&PolicyStats) -> String) -> [String; 3] {
        std::array::from_fn(|column| self.policies.get(column).map(&cell).unwrap_or_default())
    }

    fn row(&self, title: &str, cell: impl Fn(&PolicyStats) -> String) -> [String; 4] {
        let [a, b, c] = self.cells(cell);
        [title.into(), a, b, c]
    }

    fn wait_rows(&self, indent: &str, of: fn(&PolicyStats) -> Option<WaitStats>) -> [[String; 4]; 4] {
        let row = |title, cell: fn(WaitStats) -> String| {
            self.row(&format!("{indent}{title}"), |policy| text::or_dash(of(policy).map(cell)))
        };
        [
            row("mean wait", |waits| time(waits.mean_wait_s)),
            row("99th percentile wait", |waits| time(waits.p99_wait_s)),
            row("longest wait", |waits| time(waits.max_wait_s)),
            row("bounded slowdown", |waits| format!("{:.2}", waits.bounded_slowdown)),
        ]
    }

    fn policy_table(&self) -> Vec<String> {
        let any = |has: fn(&PolicyStats) -> bool| self.policies.iter().any(has);
        let mut rows = Vec::from(self.wait_rows("", |policy| policy.all));
        rows.extend([
            self.row("all done after", |policy| time(policy.makespan_s)),
            self.row("jobs moved", |policy| format!("{} ({:.1}%)", policy.moved, policy.moved_pct)),
            self.row("load reports", |policy| policy.reports.to_string()),
            self.row("messages", |policy| policy.messages.to_string()),
        ]);
        if any(|policy| policy.reruns > 0) {
            rows.push(self.row("reruns", |policy| policy.reruns.to_string()));
        }
        if any(|policy| policy.could_not_run > 0) {
            rows.push(self.row("could not run", |policy| policy.could_not_run.to_string()));
        }
        if any(|policy| policy.wide.is_some()) {
            rows.push(self.row("wide jobs", |policy| policy.wide.map_or(0, |wide| wide.jobs).to_string()));
            rows.extend(self.wait_rows("  ", |policy| policy.wide));
        }
        let [a, b, c] = self.cells(|policy| policy.policy.to_uppercase());
        table::render(["POLICY", &a, &b, &c], rows)
    }

    fn site_table(&self) -> Vec<String> {
        let mut shown: Vec<usize> = (0..self.sites.len()).collect();
        let mut title = "Each site's use, and the mean wait of its own jobs:".to_owned();
        if shown.len() > SITES_SHOWN {
            shown.sort_by_key(|&site| std::cmp::Reverse(self.sites[site].jobs));
            shown.truncate(SITES_SHOWN);
            title =
                format!("Use and mean wait at the {SITES_SHOWN} sites with the most jobs (--json has all):");
        }
        let rows = shown.into_iter().map(|index| {
            let [a, b, c] = self.cells(|policy| {
                let SiteStats { use_pct, mean_wait_s, .. } = policy.sites[index];
                format!("{use_pct:3.0}% {}", text::or_dash(mean_wait_s.map(time)))
            });
            let SiteInputs { name, cores, jobs, .. } = &self.sites[index];
            [name.to_string(), cores.to_string(), jobs.to_string(), a, b, c]
        });
        let [a, b, c] = self.cells(|policy| policy.policy.to_uppercase());
        [vec![title], table::render(["SITE", "CORES", "JOBS", &a, &b, &c], rows)].concat()
    }

    /// Lists the queues under the last policy, which is the one that was asked for, or else the default one.
    fn queue_table(&self) -> Option<Vec<String>> {
        let policy = self.policies.last()?;
        let queues = policy.sites.iter().flat_map(|site| site.queues.iter().map(move |queue| (site, queue)));
        let rows: Vec<_> = queues
            .map(|(site, queue)| {
                [
                    format!("{}/{}", site.name, queue.name),
                    queue.waits.jobs.to_string(),
                    format!("{}%", queue.quota_pct),
                    format!("{:.0}%", queue.share_pct),
                    text::or_dash(queue.contended_share_pct.map(|share| format!("{share:.0}%"))),
                    time(queue.waits.mean_wait_s),
                    time(queue.waits.max_wait_s),
                    queue.suspensions.to_string(),
                ]
            })
            .collect();
        let title = format!("Each queue's share of its site's use, under `{}`:", policy.policy);
        let header = ["QUEUE", "JOBS", "QUOTA", "SHARE", "CONTENDED", "MEAN WAIT", "LONGEST", "SUSPENDED"];
        (!rows.is_empty()).then(|| [vec![title], table::render(header, rows)].concat())
    }
}

impl CommandOutput for PolicyComparison {
    fn lines(&self) -> Vec<String> {
        let cores = self.sites.iter().map(|site| u64::from(site.cores)).sum();
        let counts = [(self.jobs, "job"), (self.sites.len() as u64, "site"), (cores, "core")];
        let title = counts.map(|(number, noun)| text::count(number, noun)).join(", ");
        let mut tables = vec![vec![title], self.policy_table(), self.site_table()];
        tables.extend(self.queue_table());
        tables.join(&String::new())
    }

    fn hints(&self) -> Vec<String> {
        let stranded = self.policies.iter().any(|policy| policy.could_not_run > 0);
        let hint = "jobs that could not run are too wide for every site open to them, or were refused whenever they asked; they count in no figure";
        if stranded { vec![hint.into()] } else { Vec::new() }
    }
}

/// Returns the flaws in the input that a reader of the results should know about.
pub fn input_warnings(input: &ReplayInput) -> Vec<String> {
    let mut input_warnings = Vec::new();
    let missing: MissingTraceFields = input.missing.iter().sum();
    if missing.skipped() > 0 {
        let reasons = [
            (missing.skipped_no_run_time, "run time"),
            (missing.skipped_no_width, "width"),
            (missing.skipped_no_submit_time, "submit time"),
        ];
        let reasons = reasons.iter().filter(|(count, _)| *count > 0);
        let reasons: Vec<_> = reasons.map(|(count, lack)| format!("{count} with no {lack}")).collect();
        input_warnings.push(format!(
            "skipped {}: {}",
            text::count(missing.skipped(), "record"),
            reasons.join(", ")
        ));
    }
    if missing.no_estimate > 0 {
        input_warnings.push(format!(
            "no estimate for {}: `default` has to learn their length, and the other policies are given it",
            text::count(missing.no_estimate, "job")
        ));
    }
    let submits = input.grid.sites.iter().flat_map(|site| &site.jobs).map(|job| job.submit);
    let first = submits.min().unwrap_or(Duration::ZERO);
    if let Some(failure) = input.grid.failures.iter().find(|failure| failure.at + failure.lasts < first) {
        let (name, first) = (&input.grid.sites[failure.site].name, first.as_secs());
        input_warnings.push(format!(
            "a failure of {name} is over before the first job, at {first}s on the traces' clock"
        ));
    }
    input_warnings
}

fn time(seconds: f64) -> String {
    if seconds == 0.0 { "0s".into() } else { duration::show(seconds) }
}
