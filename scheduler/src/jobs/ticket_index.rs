//! An index of every attempt that some site has or may have, abandoned ones included.

use std::collections::{BTreeMap, BTreeSet};

use common::{JobNo, SiteId, Ticket};

use super::{Task, TaskPhase};

const LAST: Ticket = Ticket(u64::MAX);

#[derive(Default)]
pub(crate) struct TicketIndex {
    /// The job and the task of each attempt.
    holders: BTreeMap<(SiteId, Ticket), (JobNo, u32)>,
    /// The attempts that are on offer, by their site, their offer's number and their ticket.
    offered: BTreeSet<(SiteId, Ticket, Ticket)>,
}

impl TicketIndex {
    pub fn count(&self) -> usize {
        self.holders.len()
    }

    pub fn at(&self, site: SiteId) -> Vec<Ticket> {
        self.with_jobs_at(site).map(|(ticket, _)| ticket).collect()
    }

    /// The sites that have or may have any.
    pub fn sites(&self) -> impl Iterator<Item = SiteId> + '_ {
        let after = |&site: &SiteId| self.holders.range((site, LAST)..).next().map(|(&(site, _), _)| site);
        std::iter::successors(self.holders.keys().next().map(|&(site, _)| site), after)
    }

    /// The numbers and tickets of unanswered offers to `site`, from the offer `from` on.
    pub fn offered(&self, site: SiteId, from: Ticket) -> impl Iterator<Item = (Ticket, Ticket)> + '_ {
        let open = self.offered.range((site, from, Ticket(0))..=(site, LAST, LAST));
        open.map(|&(_, offer, ticket)| (offer, ticket))
    }

    pub(super) fn holder(&self, site: SiteId, ticket: Ticket) -> Option<(JobNo, u32)> {
        self.holders.get(&(site, ticket)).copied()
    }

    pub(super) fn with_jobs_at(&self, site: SiteId) -> impl Iterator<Item = (Ticket, JobNo)> + '_ {
        self.holders.range((site, Ticket(0))..=(site, LAST)).map(|(&(_, ticket), &(job, _))| (ticket, job))
    }

    pub(super) fn insert(&mut self, job: JobNo, index: u32, task: &Task) {
        if let TaskPhase::Offered { site, ticket, offer, .. } = *task.phase() {
            self.offered.insert((site, offer, ticket));
        }
        self.holders.extend(task.tickets().map(|ticket| (ticket, (job, index))));
    }

    pub(super) fn remove(&mut self, task: &Task) {
        if let TaskPhase::Offered { site, ticket, offer, .. } = *task.phase() {
            self.offered.remove(&(site, offer, ticket));
        }
        for ticket in task.tickets() {
            self.holders.remove(&ticket);
        }
    }
}
