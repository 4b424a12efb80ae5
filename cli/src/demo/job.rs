//! The demo's job, and the check that each of its tasks ran exactly once.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use api::{JobRef, LogQuery, NewJob, State, Task, duration};
use common::SiteName;
use serde::Serialize;
use uuid::Uuid;

use super::grid::{CORES, DemoGrid};
use crate::jobs;
use crate::output::{CommandOutput, describe_end, table, text};

/// Each task takes a second, so this is also about the number of seconds that the job takes.
const TASKS_PER_CORE: u32 = 9;
const FAULTS_SHOWN: usize = 10;

/// Each task also appends its line to a shared file, the ledger. A second run could replace the first one's
/// captured output, but not its line there.
const SCRIPT: &str = r#"line="$GRIDLB_TASK_ID $GRIDLB_SITE $$-$(date +%s%N)"
echo "$line" >> "$1" && sleep 1 && echo "$line""#;

/// Which site took over from the killed master, and how soon.
#[derive(Serialize)]
pub struct TakeoverTiming {
    pub from: SiteName,
    pub to: SiteName,
    pub seconds: f64,
}

/// What the demo prints at its end.
#[derive(Serialize)]
pub struct DemoReport {
    job: JobRef,
    tasks: u32,
    tasks_by_site: BTreeMap<SiteName, usize>,
    seconds: f64,
    /// How long one site alone would have taken, computed from the tasks' measured run times.
    one_site_seconds: f64,
    takeover: TakeoverTiming,
    /// What the check found wrong. It is empty if each task ran exactly once.
    pub faults: Vec<String>,
    /// The directory of the grid, if it is still up.
    pub kept: Option<PathBuf>,
    /// A link that works while the grid is up.
    dashboard: String,
}

pub fn tasks(grid: &DemoGrid) -> u32 {
    grid.sites.len() as u32 * CORES * TASKS_PER_CORE
}

pub fn job(grid: &DemoGrid) -> Result<NewJob> {
    let ledger = grid.ledger();
    let ledger =
        ledger.to_str().context("the temporary directory's path is not UTF-8: set TMPDIR to another")?;
    let path = format!("/usr/bin:/bin:{}", std::env::var("PATH").unwrap_or_default());
    Ok(NewJob {
        uuid: Some(Uuid::new_v4()),
        name: Some("flood".into()),
        command: ["/bin/sh", "-c", SCRIPT, "flood", ledger].map(Into::into).into(),
        env: [("PATH".into(), path)].into(),
        submit_dir: Some(grid.root.clone()),
        array: Some(format!("1-{}", tasks(grid))),
        ..NewJob::default()
    })
}

/// Checks every task of the ended job, and sums up the demo.
pub async fn verify(
    grid: &DemoGrid,
    id: JobRef,
    took: Duration,
    takeover: TakeoverTiming,
    dashboard: String,
) -> Result<DemoReport> {
    let client = &grid.submit_site().client;
    let job = jobs::with_all_tasks(client, &id).await?;
    let ledger = std::fs::read_to_string(grid.ledger()).context("cannot read the ledger")?;

    let mut faults = Vec::new();
    for task in &job.tasks {
        let id = JobRef { task: Some(task.index), ..id.clone() };
        let output = client.logs(&id, &LogQuery::default()).await?.collect().await?;
        if let Some(fault) = check_task(task, &String::from_utf8_lossy(&output), &ledger) {
            faults.push(format!("{id} {fault}"));
        }
    }
    let (tasks, listed, noted) = (tasks(grid), job.tasks.len(), ledger.lines().count());
    if listed != tasks as usize || noted != listed {
        faults.push(format!("of {tasks} tasks, the agent lists {listed} and the ledger {noted}"));
    }

    let ran_at = |name| job.tasks.iter().filter(|task| task.site.as_ref() == Some(name)).count();
    let work: f64 = job.tasks.iter().filter_map(|task| task.elapsed_seconds).sum();
    Ok(DemoReport {
        job: id,
        tasks,
        tasks_by_site: grid.sites.iter().map(|site| (site.name.clone(), ran_at(&site.name))).collect(),
        seconds: took.as_secs_f64(),
        one_site_seconds: work / f64::from(CORES),
        takeover,
        faults,
        kept: None,
        dashboard,
    })
}

/// Says what is wrong, unless the ledger, the task's output and the agent's record all show the same single run.
fn check_task(task: &Task, output: &str, ledger: &str) -> Option<String> {
    if task.state != State::Succeeded {
        return Some(describe_end(task));
    }
    let prefix = format!("{} ", task.index);
    let starts: Vec<&str> = ledger.lines().filter(|line| line.starts_with(&prefix)).collect();
    match starts[..] {
        [line] if output.strip_suffix('\n') != Some(line) => {
            Some(format!("noted {line:?} but printed {output:?}"))
        }
        [line] if line.split(' ').nth(1) != task.site.as_ref().map(SiteName::as_str) => {
            Some(format!("noted {line:?} but is recorded at {}", text::or_dash(task.site.as_ref())))
        }
        [_] => None,
        _ => Some(format!("started {} times", starts.len())),
    }
}

impl CommandOutput for DemoReport {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![String::new()];
        let rows = self.tasks_by_site.iter().map(|(site, tasks)| [site.to_string(), tasks.to_string()]);
        lines.extend(table::render(["SITE", "TASKS"], rows));
        lines.push(String::new());
        if self.faults.is_empty() {
            lines.push(format!(
                "All {} tasks ran exactly once: each one's output matches its only line in a shared ledger.",
                self.tasks
            ));
        } else {
            lines.push(format!("The proof FAILED, with {}:", text::count(self.faults.len() as u64, "fault")));
            lines.extend(
                self.faults
                    .iter()
                    .take(FAULTS_SHOWN)
                    .map(|fault| format!("  {}", text::escape_controls(fault))),
            );
        }
        let TakeoverTiming { from, to, seconds } = &self.takeover;
        lines.push(format!("{to} took over from {from} in {}.", duration::show(*seconds)));
        lines.push(format!(
            "The grid took {}, against {} for one site alone (computed from the tasks' measured run times): \
             {:.1} times as fast.",
            duration::show(self.seconds),
            duration::show(self.one_site_seconds),
            self.one_site_seconds / self.seconds
        ));
        match &self.kept {
            Some(root) => lines.extend(things_to_try(root, &self.job, &self.dashboard)),
            None => {
                lines.push("With --keep, the grid stays up for you to try commands and the dashboard.".into())
            }
        }
        lines
    }
}

fn things_to_try(root: &Path, job: &JobRef, dashboard: &str) -> Vec<String> {
    // The demo is often started by cargo, with no gridlb on the PATH.
    let gridlb = match std::env::args_os().next() {
        Some(name) if name == "gridlb" => "gridlb".into(),
        _ => text::quote(&std::env::current_exe().unwrap_or_else(|_| "gridlb".into()).to_string_lossy()),
    };
    let home = root.join(job.site.as_ref().map_or("", SiteName::as_str));
    vec![
        format!("\nThe grid is still up, with its dashboard at\n  {dashboard}\nTry:"),
        format!("  export GRIDLB_DIR={}", text::quote(&home.to_string_lossy())),
        format!("  {gridlb} status"),
        format!("  {gridlb} show {job}"),
        format!(
            "  {gridlb} run --array 1-20 -- /bin/sh -c 'sleep 1; echo $GRIDLB_TASK_ID ran at $GRIDLB_SITE'"
        ),
        "To take it all down:".into(),
        format!("  {gridlb} demo --stop {}", text::quote(&root.to_string_lossy())),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proof_catches_a_second_run_that_the_output_hides() {
        let task = serde_json::json!({
            "index": 1, "state": "succeeded", "site": "a", "attempts": 1, "unstarted": 0, "forwarded": true
        });
        let task: Task = serde_json::from_value(task).unwrap();
        assert_eq!(check_task(&task, "1 a x\n", "1 a x\n11 a y\n"), None);
        assert_eq!(check_task(&task, "1 a x\n", "1 b w\n1 a x\n").unwrap(), "started 2 times");
        assert_eq!(check_task(&task, "1 a x\n", "").unwrap(), "started 0 times");
        assert!(check_task(&task, "1 a x\n", "1 a y\n").is_some());
        assert!(check_task(&task, "1 b x\n", "1 b x\n").is_some());
    }
}
