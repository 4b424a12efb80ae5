//! The origin gives up on attempts whose site has fallen silent, or has left the grid.

use common::cause::LossCause;
use common::{Exit, JobNo, Outcome, SiteId};

use super::AttemptFiles;
use crate::{EndState, Site, Task};

impl Site {
    /// Makes a task wait for a new attempt. The old one may still succeed first.
    pub(crate) fn abandon_attempt(&mut self, number: JobNo, index: u32, mut task: Task) {
        task.abandon_attempt(index);
        self.job_table.set(&mut self.out, number, index, task);
    }

    /// Retries the tasks, where they have a retry left, of each site that has been silent for too long.
    pub(crate) fn abandon_silent_sites(&mut self) {
        let now = self.now.time;
        let silent = |&site: &SiteId| {
            self.peers.is_silent(now, site) && self.peers.silence(now, site) > self.config.lost_after
        };
        for site in
            self.job_table.tickets.sites().filter(|&site| site != self.me).filter(silent).collect::<Vec<_>>()
        {
            for ticket in self.job_table.tickets.at(site) {
                if let Some((number, index, mut task)) = self.job_table.holder(site, ticket)
                    && task.placement() == Some((site, ticket))
                    && self.will_retry(number, &task, EndState::Lost)
                {
                    task.retries_used += 1;
                    self.abandon_attempt(number, index, task);
                }
            }
        }
    }

    pub(crate) fn lose_tasks_at(&mut self, site: SiteId) {
        let exit = Exit::lost(LossCause::SiteLeft { site: self.name_of(site).to_string() });
        for ticket in self.job_table.tickets.at(site) {
            self.conclude(site, ticket, Outcome::bare(exit.clone()), AttemptFiles::None);
        }
    }
}
