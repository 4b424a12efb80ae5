//! Formats jobs and their tasks as text.

use api::{
    Counts, Explanation, Job, JobPage, JobRef, JobSummary, NoteCount, Pruned, State, Submitted, Task,
    TasksSummary, duration,
};
use bytesize::ByteSize;
use console::style;

use super::{CommandOutput, table, text};

/// How many of an array's tasks `show` lists.
const TASK_ROWS: usize = api::SAMPLE_LIMIT;

/// Counts tasks by state, as in `97 succeeded, 3 failed`.
pub fn describe_counts(counts: &Counts) -> String {
    let all = [
        (counts.succeeded, State::Succeeded),
        (counts.failed, State::Failed),
        (counts.lost, State::Lost),
        (counts.cancelled, State::Cancelled),
        (counts.unreachable, State::Unreachable),
        (counts.running, State::Running),
        (counts.suspended, State::Suspended),
        (counts.pending, State::Pending),
    ];
    let parts = all.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!("{count} {state}"));
    parts.collect::<Vec<_>>().join(", ")
}

/// Returns the words that follow a task's id in a sentence, such as `failed at hpc with exit code 3`.
pub fn describe_end(task: &Task) -> String {
    let verb = match task.state {
        State::Cancelled | State::Lost => "was ",
        State::Succeeded | State::Failed => "",
        State::Pending | State::Running | State::Suspended | State::Unreachable => "is ",
    };
    let site = task.site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default();
    let code = task.exit_code.map(|code| format!(" with exit code {code}")).unwrap_or_default();
    let reason = task.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    format!("{verb}{}{site}{code}{reason}", task.state)
}

/// Names the first task that has a note of this kind, and counts the others.
pub fn describe_note(job: &JobRef, NoteCount { note, first, tasks }: &NoteCount) -> String {
    let more = match tasks.saturating_sub(1) {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    format!("{}{more}: {}", JobRef { task: Some(*first), ..job.clone() }, note.message)
}

impl CommandOutput for Submitted {
    fn lines(&self) -> Vec<String> {
        vec![self.id.to_string()]
    }

    fn hints(&self) -> Vec<String> {
        self.notices.clone()
    }
}

impl CommandOutput for Pruned {
    fn lines(&self) -> Vec<String> {
        vec![format!("deleted {}", text::count(self.jobs, "ended job"))]
    }
}

impl CommandOutput for Explanation {
    fn lines(&self) -> Vec<String> {
        let findings = self.findings.iter().map(|finding| text::escape_controls(finding));
        let sites = self
            .sites
            .iter()
            .map(|at| format!("  {} {}", style(&at.site).bold(), text::escape_controls(&at.finding)));
        [format!("{}: {}", self.id, styled(self.state))].into_iter().chain(findings).chain(sites).collect()
    }
}

impl CommandOutput for JobPage {
    fn lines(&self) -> Vec<String> {
        let header = ["ID", "NAME", "USER", "STATE", "DONE", "CORES", "SUBMITTED", "NOTE"];
        table::render(header, self.jobs.iter().map(job_row))
    }

    fn hints(&self) -> Vec<String> {
        match self.next {
            _ if self.jobs.is_empty() => vec!["no jobs to list: start one with `gridlb submit`".into()],
            Some(next) => vec![format!("for older jobs, add --before {next} or --all")],
            None => Vec::new(),
        }
    }
}

/// This form is used for a job with one task.
impl CommandOutput for Job {
    fn lines(&self) -> Vec<String> {
        let task = self.tasks.iter().flat_map(|task| task_fields(task, self));
        job_fields(self).into_iter().chain(task).filter_map(field_line).collect()
    }
}

/// What `gridlb show` prints for a job with several tasks.
#[derive(serde::Serialize)]
pub struct ArrayDetails {
    pub job: Job,
    pub overview: TasksSummary,
}

impl CommandOutput for ArrayDetails {
    fn lines(&self) -> Vec<String> {
        let fields = job_fields(&self.job).into_iter().chain(array_fields(self));
        fields.filter_map(field_line).chain(task_table(self)).collect()
    }
}

/// A label, and its value if there is one to show.
type LabelledValue = (&'static str, Option<String>);

fn field_line((label, value): LabelledValue) -> Option<String> {
    Some(format!("{} {}", style(format!("{label:10}")).bold(), value?))
}

fn job_row(job: &JobSummary) -> [String; 8] {
    let mixed = job.array.is_some() && job.counts.ended() > job.counts.succeeded;
    let note = job
        .reason
        .as_deref()
        .map(text::escape_controls)
        .or_else(|| mixed.then(|| describe_counts(&job.counts)));
    let note = note.or_else(|| job.has_notes.then(|| format!("see `gridlb show {}`", job.id)));
    let age = jiff::Timestamp::now().duration_since(job.submitted).as_secs_f64();
    [
        job.id.to_string(),
        text::escape_controls(&job.name),
        text::escape_controls(&job.user),
        styled(job.state),
        format!("{}/{}", job.counts.ended(), job.counts.total()),
        job.cores.to_string(),
        if age < 60.0 { format!("{:.0}s ago", age.max(0.0)) } else { format!("{} ago", duration::show(age)) },
        note.unwrap_or_default(),
    ]
}

fn job_fields(job: &Job) -> Vec<LabelledValue> {
    let summary = &job.summary;
    let command: Vec<String> = job.command.iter().map(|word| text::quote(word)).collect();
    let size =
        common::Resources { cores: summary.cores, memory: job.memory_bytes.unwrap_or(0), gpus: job.gpus };
    let labels = job.require.iter().map(|(key, value)| text::escape_controls(&format!("{key}={value}")));
    let needs: Vec<String> = [size.to_string()].into_iter().chain(labels).collect();
    vec![
        ("Job", Some(summary.id.to_string())),
        ("Name", Some(text::escape_controls(&summary.name))),
        ("State", Some(styled(summary.state))),
        (
            if summary.ended.is_some() { "Reason" } else { "Waiting" },
            summary.reason.as_deref().map(text::escape_controls),
        ),
        ("Command", Some(command.join(" "))),
        ("Directory", job.workdir.as_deref().map(text::path)),
        ("User", Some(text::escape_controls(&summary.user))),
        ("Queue", summary.queue.as_deref().map(text::escape_controls)),
        ("Deadline", job.deadline.map(text::local_time)),
        ("Budget", job.budget.map(|budget| format!("{budget} credits"))),
        ("Class", job.class.map(|class| if class == common::JobClass::Disk { "disk" } else { "cpu" }.into())),
        ("Reserved", job.reservation.as_ref().map(ToString::to_string)),
        ("Needs", Some(needs.join(", "))),
        ("Time limit", job.time_limit_seconds.map(duration::show)),
        ("Priority", (job.priority != 0).then(|| job.priority.to_string())),
        ("At once", job.at_once.map(|most| most.to_string())),
        (
            "After",
            (!job.after.is_empty())
                .then(|| job.after.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")),
        ),
        ("Estimate", job.estimate_seconds.map(duration::show)),
        ("Retries", (job.retries > 0).then(|| job.retries.to_string())),
        ("Submitted", Some(text::local_time(summary.submitted))),
        ("Ended", summary.ended.map(text::local_time)),
    ]
}

fn task_fields(task: &Task, job: &Job) -> Vec<LabelledValue> {
    let own_reason = if task.reason == job.summary.reason { None } else { task.reason.as_deref() };
    let moved = if task.forwarded { " (moved there)" } else { "" };
    let mut fields = vec![
        ("Line", task.line.as_deref().map(text::escape_controls)),
        ("Site", task.site.as_ref().map(|site| format!("{site}{moved}"))),
        ("Attempts", (task.attempts > 1).then(|| task.attempts.to_string())),
        ("Started", task.started.map(text::local_time)),
        ("Run time", task.elapsed_seconds.map(duration::show)),
        ("CPU time", task.cpu_seconds.map(duration::show)),
        ("Memory", task.peak_memory_bytes.map(|bytes| format!("{} at its peak", ByteSize(bytes)))),
        ("Exit code", task.exit_code.map(|code| code.to_string())),
        ("Reason", own_reason.map(text::escape_controls)),
        ("Results", task.results.as_deref().map(text::path)),
    ];
    fields.extend(task.notes.iter().map(|note| ("Note", Some(text::escape_controls(&note.message)))));
    fields
}

fn array_fields(ArrayDetails { job, overview }: &ArrayDetails) -> Vec<LabelledValue> {
    let sites: Vec<String> =
        overview.sites.iter().map(|(site, tasks)| format!("{tasks} at {site}")).collect();
    let results = if overview.has_results { job.results.as_deref() } else { None };
    let peak = overview.peak_memory_bytes;
    let mut fields = vec![
        ("CPU time", peak.map(|_| format!("{} in all", duration::show(overview.cpu_seconds)))),
        ("Memory", peak.map(|bytes| format!("{} at the peak of the largest task", ByteSize(bytes)))),
        ("Array", job.summary.array.as_deref().map(text::escape_controls)),
        ("Tasks", Some(describe_counts(&job.summary.counts))),
        ("Sites", (!sites.is_empty()).then(|| sites.join(", "))),
        ("Results", results.map(text::path)),
    ];
    let notes = overview.notes.iter().map(|count| describe_note(&job.summary.id, count));
    fields.extend(notes.map(|note| ("Note", Some(text::escape_controls(&note)))));
    fields
}

fn task_table(ArrayDetails { job, overview }: &ArrayDetails) -> Vec<String> {
    let row = |task: &Task| {
        [
            JobRef { task: Some(task.index), ..job.summary.id.clone() }.to_string(),
            styled(task.state),
            text::or_dash(task.site.as_ref()),
            text::or_dash(task.exit_code),
            task.attempts.to_string(),
            text::or_dash(task.elapsed_seconds.map(duration::show)),
            task.reason.as_deref().map(text::escape_controls).unwrap_or_default(),
        ]
    };
    let header = ["TASK", "STATE", "SITE", "EXIT", "ATTEMPTS", "TIME", "REASON"];
    let mut lines = vec![String::new()];
    lines.extend(table::render(header, worth_listing(&overview.sample).into_iter().map(row)));
    if let more @ 1.. = job.summary.counts.total().saturating_sub(TASK_ROWS as u64) {
        lines.push(format!("and {more} more: --json lists them all"));
    }
    lines
}

/// Picks all the tasks of a small array in index order, or those of a big one that most need attention.
fn worth_listing(tasks: &[Task]) -> Vec<&Task> {
    let mut tasks: Vec<&Task> = tasks.iter().collect();
    if tasks.len() > TASK_ROWS {
        tasks.sort_by_key(|task| match task.state {
            State::Failed | State::Lost => 0,
            State::Unreachable | State::Suspended => 1,
            State::Running => 2,
            State::Cancelled => 3,
            State::Pending => 4,
            State::Succeeded => 5,
        });
        tasks.truncate(TASK_ROWS);
    }
    tasks
}

fn styled(state: State) -> String {
    let word = style(state);
    match state {
        State::Pending => word,
        State::Running => word.cyan(),
        State::Succeeded => word.green(),
        State::Failed | State::Lost => word.red(),
        State::Cancelled | State::Suspended | State::Unreachable => word.yellow(),
    }
    .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task(index: u32) -> Task {
        let state = if index == 90 { "failed" } else { "succeeded" };
        let fields = serde_json::json!({
            "index": index, "state": state, "attempts": 1, "unstarted": 0, "forwarded": false
        });
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn a_big_array_lists_its_failures_first() {
        let tasks: Vec<Task> = (1..=100).map(task).collect();
        let listed: Vec<u32> = worth_listing(&tasks).iter().map(|task| task.index).collect();
        assert_eq!((listed.len(), &listed[..3]), (TASK_ROWS, &[90, 1, 2][..]));
    }
}
