//! Simulates how the output and files of an attempt are fetched to its origin, and moved into the results folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use common::cause::LossCause;
use common::{Output, RunId, Ticket};
use scheduler::{
    AttemptFiles, CollectResults, Event, FetchedResults, LandResults, LandedResults, StagedFiles,
};
use uuid::Uuid;

use super::agent::AgentEvent;
use super::{Observer, World};
use crate::ms;

/// The files that a machine holds for one task, outside the store. A ticket stands for all that its attempt made.
/// They outlive the agent, and a restore of the store leaves them as they are.
#[derive(Clone, Debug, Default)]
pub struct TaskFolders {
    /// The attempts whose files were moved into place. More than one means that the results folder was already
    /// taken.
    pub results: Vec<Ticket>,
    /// The files that wait in a hidden folder, by the attempt's number.
    pub staged: BTreeMap<u32, Ticket>,
    /// The output that has been fetched, by the attempt's number.
    pub logs: BTreeMap<u32, Ticket>,
    pub set_aside: BTreeSet<Ticket>,
}

/// Returns output that identifies the attempt that printed it.
pub fn printed_by(ticket: Ticket) -> Output {
    Output::Inline { stdout: ticket.0.to_le_bytes().into(), stderr: Vec::new() }
}

impl<W: Observer> World<W> {
    /// Fetches an attempt's results. They are on disk some time before the scheduler hears of it, and the agent may
    /// die in between.
    pub(super) fn collect(&mut self, at: usize, collect: CollectResults) {
        let (site, attempt) = (collect.site, collect.attempt);
        let ticket = attempt.ticket;
        let Some(host) = self.index_of(site) else { return };
        if !self.site(at).awaits(site, ticket) {
            return;
        }
        if host != at && !self.can_talk(at, host) {
            return self.later(at, ms(500), AgentEvent::Collect(collect));
        }
        let run = RunId { origin: self.id(at), ticket };
        if !self.site(host).hosts(run) || self.site(host).is_cleared(run) {
            let written = self.machines[host].disk.as_ref().map_or(0, |disk| disk.site.position.commits);
            if host != at && written < self.site(host).barrier() {
                return self.later(at, ms(10), AgentEvent::Collect(collect));
            }
            return self.tell(
                at,
                Event::Collected {
                    site,
                    ticket,
                    fetched: Err(LossCause::ResultsNotFetched { error: "its site no longer has it".into() }),
                },
            );
        }
        let folders = self.folders(at, collect.job.spec.uuid, attempt.index);
        folders.logs.insert(attempt.number, ticket);
        let files = if !collect.files {
            AttemptFiles::None
        } else if collect.superseded {
            folders.set_aside.insert(ticket);
            AttemptFiles::SetAside("aside".into())
        } else {
            folders.staged.insert(attempt.number, ticket);
            AttemptFiles::Staged(StagedFiles {
                path: "staged".into(),
                inode: ticket.0,
                dest: "results".into(),
            })
        };
        let delay = self.rng.span(ms(50));
        self.tell_after(
            at,
            delay,
            Event::Collected { site, ticket, fetched: Ok(FetchedResults { files, notes: Vec::new() }) },
        );
    }

    pub(super) fn land(&mut self, at: usize, LandResults { job, index, landing, .. }: LandResults) {
        let folders = self.folders(at, job.spec.uuid, index);
        for loser in &landing.losers {
            folders.logs.remove(&loser.number);
        }
        let staged = std::mem::take(&mut folders.staged);
        let mut results = None;
        if let Some(ticket) = landing.staged.map(|staged| Ticket(staged.inode)) {
            if staged.values().any(|&staged| staged == ticket) {
                folders.results.push(ticket);
            }
            results = folders.results.contains(&ticket).then(|| PathBuf::from("results"));
        }
        let delay = self.rng.span(ms(50));
        let landed = LandedResults { results, note: None };
        self.tell_after(at, delay, Event::Landed { job: job.spec.number, index, landed });
    }

    /// Moves a task's results out of the way, as a retry does.
    pub(super) fn set_results_aside(&mut self, at: usize, job: Uuid, index: u32) {
        let folders = self.folders(at, job, index);
        folders.set_aside.extend(std::mem::take(&mut folders.results));
    }

    fn folders(&mut self, at: usize, job: Uuid, index: u32) -> &mut TaskFolders {
        self.machines[at].folders.entry((job, index)).or_default()
    }
}
