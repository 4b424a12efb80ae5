//! Bringing an ended attempt's output and files home, so that what stands is all of one attempt.
//!
//! 1. The agent fetches them into a hidden folder. Several attempts of one task may be fetched at once.
//! 2. The scheduler chooses the attempt that stands, and records that as [`TaskPhase::Landing`].
//! 3. Once that is on disk, the agent moves those files into place and deletes the other attempts'.
//! 4. The task ends.
//!
//! A restart repeats step 1 or step 3, so no crash lets a second attempt into the results folder.

use std::path::PathBuf;

use common::cause::LossCause;
use common::{Exit, JobNo, Note, Outcome, Output, SiteId, Ticket, Time};

use crate::outbox::When;
use crate::{CollectResults, Effect, EndState, Site, StagedFiles, Task, TaskPhase};

/// An attempt that has ended, and whose outcome has yet to be recorded.
pub(crate) struct EndedAttempt {
    outcome: Outcome,
    since: Time,
    /// This is `None` while the agent is still fetching them.
    files: Option<AttemptFiles>,
}

/// What the agent has brought home of an attempt.
#[derive(Clone, Debug, Default)]
pub struct FetchedResults {
    pub files: AttemptFiles,
    pub notes: Vec<Note>,
}

/// Where an attempt's files are.
#[derive(Clone, Debug, Default)]
pub enum AttemptFiles {
    /// The attempt made no files.
    #[default]
    None,
    /// They are in a folder of their own, because another attempt was to follow.
    SetAside(PathBuf),
    /// They are in a hidden folder, ready to be moved into place.
    Staged(StagedFiles),
}

/// Where the files of the attempt that stands have gone.
#[derive(Clone, Debug, Default)]
pub struct LandedResults {
    pub results: Option<PathBuf>,
    pub note: Option<Note>,
}

impl Site {
    /// Has what the attempt left fetched, if that is wanted, and concludes it when its turn comes.
    pub(super) fn on_attempt_ended(&mut self, site: SiteId, ticket: Ticket, outcome: Outcome) {
        let Some((number, index, task)) = self.job_table.holder(site, ticket) else { return };
        if self.ended_attempts.contains_key(&(site, ticket)) {
            return;
        }
        let has_succeeded = outcome.exit == Exit::Code(0);
        let is_wanted = has_succeeded || task.placement() == Some((site, ticket));
        let files = match outcome.output {
            Output::Spooled { files, lengths } if is_wanted => {
                let job = self.job_table.live(number).job.clone();
                let superseded = !self.ends_task(number, &task, EndState::of(&outcome.exit));
                let attempt = task.attempt_under(index, ticket);
                self.out.emit(
                    Effect::Collect(CollectResults { site, job, attempt, files, lengths, superseded }),
                    When::Now,
                );
                None
            }
            _ if has_succeeded && !task.abandoned.is_empty() => Some(AttemptFiles::None),
            Output::Spooled { .. } => {
                let outcome = Outcome { output: Output::default(), ..outcome };
                return self.conclude(site, ticket, outcome, AttemptFiles::None);
            }
            Output::Inline { .. } => return self.conclude(site, ticket, outcome, AttemptFiles::None),
        };
        self.ended_attempts.insert((site, ticket), EndedAttempt { outcome, since: self.now.time, files });
        self.conclude_ended_attempts_of(&task);
    }

    /// The agent has fetched what an attempt left, or has found that it cannot.
    pub(crate) fn collected(
        &mut self,
        site: SiteId,
        ticket: Ticket,
        fetched: Result<FetchedResults, LossCause>,
    ) {
        let Some(ended) = self.ended_attempts.get_mut(&(site, ticket)) else { return };
        match fetched {
            Ok(FetchedResults { files, notes }) => {
                ended.files = Some(files);
                for note in notes {
                    ended.outcome.add_note(note);
                }
            }
            Err(cause) => {
                ended.files = Some(AttemptFiles::None);
                ended.outcome.output = Output::default();
                ended.outcome.exit = Exit::lost(cause);
            }
        }
        if let Some((.., task)) = self.job_table.holder(site, ticket) {
            self.conclude_ended_attempts_of(&task);
        }
    }

    /// Lets go of attempts whose task has ended some other way, and of waits that are over.
    pub(crate) fn review_ended_attempts(&mut self) {
        for (site, ticket) in self.ended_attempts.keys().copied().collect::<Vec<_>>() {
            if let Some((.., task)) = self.job_table.holder(site, ticket) {
                self.conclude_ended_attempts_of(&task);
            } else if let Some(ended) = self.ended_attempts.remove(&(site, ticket)) {
                self.conclude(site, ticket, ended.outcome, AttemptFiles::None);
            }
        }
    }

    /// Concludes those of a task's attempts that are home, in the order in which their ends were heard of.
    fn conclude_ended_attempts_of(&mut self, task: &Task) {
        let mut ended_attempts: Vec<_> =
            task.tickets().filter_map(|key| Some((self.ended_attempts.get(&key)?.since, key))).collect();
        ended_attempts.sort();
        let mut is_success_on_its_way = false;
        for (since, key @ (site, ticket)) in ended_attempts {
            let ended = &self.ended_attempts[&key];
            let has_succeeded = ended.outcome.exit == Exit::Code(0);
            if ended.files.is_none() {
                // A later success waits for this one, but not for a site that has gone or a transfer that is stuck.
                let is_moving = !self.is_silent(site) && self.now.time - since < self.config.lost_after;
                is_success_on_its_way |= has_succeeded && is_moving;
            } else if !(has_succeeded && is_success_on_its_way)
                && let Some(EndedAttempt { outcome, files: Some(files), .. }) =
                    self.ended_attempts.remove(&key)
            {
                self.conclude(site, ticket, outcome, files);
            }
        }
    }

    /// The agent has moved a task's files into place, so the task ends.
    pub(crate) fn landed(
        &mut self,
        number: JobNo,
        index: u32,
        LandedResults { results, note }: LandedResults,
    ) {
        let Some(task) = self.job_table.get(number).and_then(|live| live.tasks.get(&index)) else { return };
        let TaskPhase::Landing(landing) = task.phase() else { return };
        let mut end = landing.end.clone();
        end.results = results.or(end.results);
        if let Some(note) = note {
            end.add_note(note);
        }
        if end.results.is_some() && end.ending != EndState::Succeeded {
            end.landed = Some(self.now.wall);
        }
        let mut task = task.clone();
        task.finish_landing(end);
        self.job_table.set(&mut self.out, number, index, task);
    }
}
