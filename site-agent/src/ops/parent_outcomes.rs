//! How a job's parents ended. The scheduler knows only those that have not, so the store must say.

use std::collections::HashMap;
use std::sync::Arc;

use common::JobNo;
use scheduler::Site;

use crate::agent::Agent;
use crate::ops::RequestError;

/// The parents that are known to have ended.
#[derive(Default)]
pub struct ParentOutcomes(HashMap<JobNo, ParentOutcome>);

#[derive(Clone, Copy, PartialEq)]
enum ParentOutcome {
    Succeeded,
    /// It succeeded, but some of its results are not in their folder.
    Displaced,
    Failed,
}

impl ParentOutcomes {
    /// Reads the ends that are not known yet. `pruned` is whether one that has been pruned counts as a success.
    pub async fn catch_up(
        &mut self,
        agent: &Arc<Agent>,
        after: &[JobNo],
        pruned: bool,
    ) -> Result<(), RequestError> {
        for parent in agent
            .core
            .view(|site| self.unknown(site, after).filter(|&job| site.is_unread(job)).collect::<Vec<_>>())
        {
            if let Some(stored) = agent.core.store.read(move |db| db.job(parent)).await? {
                agent.core.load_job(&stored).await?;
            }
        }
        let unknown: Vec<_> = agent.core.view(|site| self.unknown(site, after).collect());
        if !unknown.is_empty() {
            agent.core.durable().await?;
            let read = agent.core.store.read(move |db| {
                let end = |parent| {
                    let end = match db.job(parent)?.map(|stored| stored.progress) {
                        Some(progress) if !progress.has_succeeded() => ParentOutcome::Failed,
                        Some(progress) if progress.displaced > 0 => ParentOutcome::Displaced,
                        None if !pruned => ParentOutcome::Failed,
                        _ => ParentOutcome::Succeeded,
                    };
                    Ok((parent, end))
                };
                unknown.into_iter().map(end).collect::<Result<Vec<_>, _>>()
            });
            self.0.extend(read.await?);
        }
        Ok(())
    }

    /// A parent that has ended without success, if any has. The outer `None` means that more have
    /// ended since the last [`catch_up`](Self::catch_up).
    pub fn first_failed(&self, site: &Site, after: &[JobNo]) -> Option<Option<JobNo>> {
        let failed = after.iter().copied().find(|&parent| {
            !site.is_unfinished(parent) && self.0.get(&parent) == Some(&ParentOutcome::Failed)
        });
        if self.unknown(site, after).next().is_some() { None } else { Some(failed) }
    }

    /// The earliest parent that had to put its results outside their folder.
    pub fn first_displaced(&self) -> Option<JobNo> {
        self.0.iter().filter(|(_, end)| **end == ParentOutcome::Displaced).map(|(parent, _)| *parent).min()
    }

    fn unknown(&self, site: &Site, after: &[JobNo]) -> impl Iterator<Item = JobNo> {
        after.iter().copied().filter(|&parent| !site.is_unfinished(parent) && !self.0.contains_key(&parent))
    }
}
