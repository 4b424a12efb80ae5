//! Chooses the log lines about jobs and their tasks.
//!
//! A task's level is settled when this site first sees it, so that the log has either all of its lines or none.
//! The level is `info` for the first few tasks that a job has at each site and for every retry, within a rate
//! limit, and `debug` for the rest. A task that is not logged costs a look-up in a small table at each step.

use std::collections::BTreeMap;

use common::message::{Attempt, HandoffMessage, Message, Offer, OfferAnswer, RunUpdate};
use common::{Exit, JobNo, Outcome, Output, RunId, SiteId, Ticket, Time};
use scheduler::{Effect, Event, Site};

use super::rate_limit::LineRateLimit;

/// How many of a job's tasks at each site are logged at `info`.
const INFO_TASKS_PER_SITE: u32 = 3;
/// A task that moves has lines for its offer, the answer, its start, its end and its results.
const LINES_PER_TASK: u32 = 5;
/// The tables are tidied only once they have more entries than this.
const TABLE_SIZE: usize = 4_096;
/// A detail may quote another site, which can send text of any length.
const DETAIL_BYTES: usize = 300;

/// The level at which a line is logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineLevel {
    Info,
    Debug,
}

/// One line about a job, or about one attempt of one of its tasks.
pub struct JobLine {
    pub level: LineLevel,
    pub message: &'static str,
    pub origin: SiteId,
    pub job: JobNo,
    pub attempt: Option<Attempt>,
    /// The other one of the two sites, if the task has left its origin.
    pub peer: Option<SiteId>,
    pub detail: Option<String>,
}

/// Turns the scheduler's events and effects into [`JobLine`]s.
pub struct JobLog {
    own_id: SiteId,
    is_debug_enabled: bool,
    /// The attempts that are being logged. Most events name one only by its ticket.
    logged: BTreeMap<RunId, LoggedTask>,
    /// The size that `logged` must pass before it is searched for attempts whose end was never seen.
    sweep_above: usize,
    /// How many tasks have been logged at `info`, by their origin, their job and the peer.
    info_counts: BTreeMap<(SiteId, JobNo, Option<SiteId>), u32>,
    rate_limit: LineRateLimit,
    lines: Vec<JobLine>,
}

#[derive(Clone, Copy)]
struct LoggedTask {
    level: LineLevel,
    origin: SiteId,
    job: JobNo,
    attempt: Attempt,
    peer: Option<SiteId>,
    /// The number of the offer that it is part of, until that is answered.
    open_offer: Option<Ticket>,
}

impl LoggedTask {
    fn line(self, message: &'static str, mut detail: Option<String>) -> JobLine {
        if let Some(detail) = &mut detail {
            detail.truncate(detail.floor_char_boundary(DETAIL_BYTES));
        }
        let Self { level, origin, job, attempt, peer, .. } = self;
        JobLine { level, message, origin, job, attempt: Some(attempt), peer, detail }
    }
}

impl JobLog {
    pub fn new(own_id: SiteId, is_debug_enabled: bool) -> Self {
        Self {
            own_id,
            is_debug_enabled,
            logged: BTreeMap::new(),
            sweep_above: TABLE_SIZE,
            info_counts: BTreeMap::new(),
            rate_limit: LineRateLimit::default(),
            lines: Vec::new(),
        }
    }

    pub fn on_submit(&mut self, now: Time, job: JobNo) {
        self.log_job(now, job, "job submitted");
    }

    pub fn on_event(&mut self, now: Time, event: &Event) {
        match event {
            Event::Message(peer, Message::Handoff(message)) => self.on_received(now, *peer, message),
            Event::Started(run, _) => self.log_start(*run),
            Event::Ended(run, outcome) => self.log_end(*run, outcome),
            Event::Collected { ticket, fetched, .. } => {
                let Some(task) = self.logged.remove(&self.own_run(*ticket)) else { return };
                self.lines.push(match fetched {
                    Ok(_) => task.line("results arrived", None),
                    Err(cause) => task.line("results not fetched", Some(cause.to_string())),
                });
            }
            _ => {}
        }
    }

    pub fn on_effect(&mut self, now: Time, effect: &Effect) {
        match effect {
            Effect::Send(peer, Message::Handoff(HandoffMessage::Offer(offer))) => {
                self.log_offer(now, self.own_id, *peer, offer, "offer sent");
            }
            Effect::Send(peer, Message::Handoff(HandoffMessage::Answer { offer, answer })) => {
                self.log_answer(RunId { origin: *peer, ticket: *offer }, *peer, answer);
            }
            // A guest's level was settled when it was offered.
            Effect::Start(start) if start.run.origin == self.own_id => {
                self.begin_logging(now, self.own_id, start.spec.number, start.attempt, None);
            }
            Effect::JobEnded(job) => self.log_job(now, job.spec.number, "job ended"),
            _ => {}
        }
    }

    pub fn take_lines(&mut self) -> impl Iterator<Item = JobLine> {
        self.lines.drain(..)
    }

    /// Returns how much the rate limit has kept out of the log, if it is time to say so.
    pub fn take_skipped_count(&mut self) -> Option<u64> {
        let count = self.rate_limit.take_report()?;
        // At `debug`, what the limit refuses is still logged.
        if self.is_debug_enabled { None } else { Some(count) }
    }

    /// Bounds the tables. An attempt's end is never seen if, for example, its site is lost.
    pub fn forget_finished(&mut self, site: &Site) {
        if self.logged.len() > self.sweep_above {
            self.logged.retain(|&run, task| {
                site.hosts(run)
                    || (run.origin == site.id() && site.awaits(task.peer.unwrap_or(run.origin), run.ticket))
            });
            self.sweep_above = TABLE_SIZE.max(2 * self.logged.len());
        }
        if self.info_counts.len() > TABLE_SIZE {
            self.info_counts.clear();
        }
    }

    fn on_received(&mut self, now: Time, peer: SiteId, message: &HandoffMessage) {
        match message {
            HandoffMessage::Offer(offer) => self.log_offer(now, peer, peer, offer, "offer received"),
            HandoffMessage::Answer { offer, answer } => self.log_answer(self.own_run(*offer), peer, answer),
            HandoffMessage::Update(ticket, update) => {
                let run = self.own_run(*ticket);
                if self.logged.get(&run).is_none_or(|task| task.peer != Some(peer)) {
                    return;
                }
                match update {
                    RunUpdate::Started(_) => self.log_start(run),
                    RunUpdate::Ended(outcome) => self.log_end(run, outcome),
                    _ => {}
                }
            }
            _ => {}
        }
    }

    fn log_job(&mut self, now: Time, job: JobNo, message: &'static str) {
        let is_info = self.rate_limit.allows(1, now);
        if let Some(level) = self.level(is_info) {
            let origin = self.own_id;
            self.lines.push(JobLine { level, message, origin, job, attempt: None, peer: None, detail: None });
        }
    }

    fn log_offer(&mut self, now: Time, origin: SiteId, peer: SiteId, offer: &Offer, message: &'static str) {
        for &attempt in &offer.tasks {
            if let Some(task) = self.begin_logging(now, origin, offer.spec.number, attempt, Some(peer)) {
                task.open_offer = Some(offer.id.number);
                let line = task.line(message, None);
                self.lines.push(line);
            }
        }
    }

    /// `offer` is the offer's origin and its number, which is its first ticket. The other tickets follow that one.
    fn log_answer(&mut self, offer: RunId, peer: SiteId, answer: &OfferAnswer) {
        let mut refused = Vec::new();
        for (&run, task) in self.logged.range_mut(offer..) {
            if run.origin != offer.origin || task.peer != Some(peer) || task.open_offer != Some(offer.ticket)
            {
                break;
            }
            task.open_offer = None;
            let reason = match answer {
                OfferAnswer::Took { below } if run.ticket < *below => {
                    self.lines.push(task.line("offer accepted", None));
                    continue;
                }
                OfferAnswer::Took { .. } => "no room".into(),
                OfferAnswer::Unfit(cause) => cause.to_string(),
                OfferAnswer::Forgotten => "a store went back in time, and the answer is not known".into(),
            };
            self.lines.push(task.line("offer refused", Some(reason)));
            refused.push((run, *task));
        }
        for (run, task) in refused {
            self.logged.remove(&run);
            // The task has not run there, so a later offer may take its place in the log.
            if task.level == LineLevel::Info
                && let Some(count) = self.info_counts.get_mut(&(task.origin, task.job, task.peer))
            {
                *count = count.saturating_sub(1);
            }
        }
    }

    fn log_start(&mut self, run: RunId) {
        if let Some(task) = self.logged.get(&run) {
            self.lines.push(task.line("task started", None));
        }
    }

    fn log_end(&mut self, run: RunId, outcome: &Outcome) {
        let Some(&task) = self.logged.get(&run) else { return };
        self.lines.push(task.line("task ended", Some(describe_exit(&outcome.exit))));
        if run.origin == self.own_id {
            match outcome.output {
                // Its last line comes when its output and files have been fetched.
                Output::Spooled { .. } => return,
                Output::Inline { .. } if task.peer.is_some() && outcome.started.is_some() => {
                    self.lines.push(task.line("results arrived", None));
                }
                Output::Inline { .. } => {}
            }
        }
        self.logged.remove(&run);
    }

    /// Settles the level of an attempt. Returns `None` if it is not to be logged, or is being logged already.
    fn begin_logging(
        &mut self,
        now: Time,
        origin: SiteId,
        job: JobNo,
        attempt: Attempt,
        peer: Option<SiteId>,
    ) -> Option<&mut LoggedTask> {
        let run = RunId { origin, ticket: attempt.ticket };
        if self.logged.contains_key(&run) {
            return None;
        }
        let key = (origin, job, peer);
        let is_among_first = self.info_counts.get(&key).is_none_or(|&count| count < INFO_TASKS_PER_SITE);
        let is_info =
            (is_among_first || attempt.ordinal() > 1) && self.rate_limit.allows(LINES_PER_TASK, now);
        if is_info {
            *self.info_counts.entry(key).or_default() += 1;
        }
        let level = self.level(is_info)?;
        Some(self.logged.entry(run).or_insert(LoggedTask {
            level,
            origin,
            job,
            attempt,
            peer,
            open_offer: None,
        }))
    }

    /// Returns `None` for a line that would not be written.
    fn level(&self, is_info: bool) -> Option<LineLevel> {
        if is_info { Some(LineLevel::Info) } else { self.is_debug_enabled.then_some(LineLevel::Debug) }
    }

    fn own_run(&self, ticket: Ticket) -> RunId {
        RunId { origin: self.own_id, ticket }
    }
}

fn describe_exit(exit: &Exit) -> String {
    match exit {
        Exit::Code(code) => format!("exit code {code}"),
        Exit::Signal(signal) => format!("signal {signal}"),
        Exit::Cancelled => "cancelled".into(),
        Exit::OutOfTime => "out of time".into(),
        Exit::OutOfMemory => "out of memory".into(),
        Exit::Evicted(cause) => format!("evicted: {cause}"),
        Exit::Preempted => "preempted".into(),
        Exit::DependencyFailed(parent) => format!("job {} did not succeed", parent.0),
        Exit::NotStarted(cause) => format!("not started: {cause}"),
        Exit::Returned => "given back before its start".into(),
        Exit::Lost(cause) => format!("lost: {cause}"),
        Exit::Incomplete => "exit code 0, but some of its input, output or files is missing".into(),
    }
}

#[cfg(test)]
mod tests {
    use common::WallTime;

    use super::*;
    use crate::logging::rate_limit::BURST_LINES;

    const HOME: SiteId = SiteId([1; 32]);

    /// Runs each task of one array at home, and returns the levels of the lines.
    fn run_array(log: &mut JobLog, tasks: u32) -> Vec<LineLevel> {
        for index in 0..tasks {
            let run = log.own_run(Ticket(index.into()));
            let attempt = Attempt { ticket: run.ticket, index, number: 1, unstarted: 0 };
            log.begin_logging(Time(0), HOME, JobNo(1), attempt, None);
            log.on_event(Time(0), &Event::Started(run, WallTime(0)));
            log.on_event(Time(0), &Event::Ended(run, Outcome::bare(Exit::Code(0))));
        }
        assert!(log.logged.is_empty());
        log.take_lines().map(|line| line.level).collect()
    }

    #[test]
    fn only_the_first_tasks_of_an_array_are_logged_at_info_and_all_at_debug() {
        assert_eq!(run_array(&mut JobLog::new(HOME, false), 1_000), [LineLevel::Info; 6]);
        let levels = run_array(&mut JobLog::new(HOME, true), 1_000);
        assert_eq!(levels[..6], [LineLevel::Info; 6]);
        assert_eq!(levels[6..], [LineLevel::Debug; 1_994]);
    }

    #[test]
    fn a_flood_of_jobs_is_cut_short_and_counted_and_the_log_then_resumes() {
        let mut log = JobLog::new(HOME, false);
        for number in 0..5_000 {
            log.on_submit(Time(0), JobNo(number));
        }
        assert_eq!(log.take_lines().count(), BURST_LINES as usize);
        assert_eq!(log.take_skipped_count(), Some(5_000 - u64::from(BURST_LINES)));
        log.on_submit(Time(1_000_000), JobNo(5_000));
        assert_eq!(log.take_lines().count(), 1);
    }
}
