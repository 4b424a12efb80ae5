//! Counts the tasks that moved between any two sites. Each site knows only its own, so the master, which has a
//! link with all, asks the rest. That happens only while somebody is looking.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use api::{FLOWS_LIMIT, LookbackPeriod};
use common::{SiteId, limits};
use futures_util::stream::{self, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::core::AgentCore;
use crate::net::{LateBoundNetwork, SendStream, read_frame, write_frame};
use crate::transfer::{FlowQuery, StreamRequest};

/// How long the master waits for the sites. A site waits twice as long for the master.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// A count serves all askers for this long, and longer in a large grid, as the load table's copies do.
const CACHE_TTL: Duration = Duration::from_secs(1);
const CACHE_TTL_PER_SITE: Duration = Duration::from_millis(20);
const MAX_CONCURRENT_QUERIES: usize = 128;
/// The size of the largest answer, which has two ids and two numbers for each flow, and an id for each site.
const TALLY_BYTES: usize = 96 * FLOWS_LIMIT + 32 * limits::SITES;

/// The flows of tasks between sites, as far as they have been counted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowTally {
    /// The flows, by sender and receiver.
    pub flows: BTreeMap<(SiteId, SiteId), FlowCount>,
    /// The sites whose own counts are in it.
    pub heard: Vec<SiteId>,
}

/// How many tasks one site has sent to another within the span, and how many of its tasks are there now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FlowCount {
    pub moved: u64,
    pub present: u64,
}

/// Counts the flows of the grid, and answers other sites that are counting.
pub struct FlowCounter {
    core: Arc<AgentCore>,
    net: LateBoundNetwork,
    /// The master's latest count for each span. Its lock is held while counting, so that askers share one round.
    latest: [Mutex<Option<(Instant, FlowTally)>>; LookbackPeriod::ALL.len()],
}

impl FlowTally {
    /// Both ends count a flow. The larger figure stands, as either may have restarted.
    fn merge(&mut self, other: Self) {
        for (ends, FlowCount { moved, present }) in other.flows {
            let count = self.flows.entry(ends).or_default();
            *count = FlowCount { moved: count.moved.max(moved), present: count.present.max(present) };
        }
        self.heard.extend(other.heard);
        self.trim();
    }

    /// Drops what one site says of flows between others.
    fn reported_by(mut self, site: SiteId) -> Self {
        self.flows.retain(|&(from, to), _| from == site || to == site);
        Self { heard: vec![site], ..self }
    }

    fn trim(&mut self) {
        if self.flows.len() > FLOWS_LIMIT {
            self.flows = self.largest_first().into_iter().take(FLOWS_LIMIT).collect();
        }
    }

    pub fn largest_first(&self) -> Vec<((SiteId, SiteId), FlowCount)> {
        let mut flows: Vec<_> = self.flows.iter().map(|(&ends, &count)| (ends, count)).collect();
        flows.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        flows
    }
}

impl FlowCounter {
    pub fn new(core: &Arc<AgentCore>, net: &LateBoundNetwork) -> Arc<Self> {
        Arc::new(Self { core: core.clone(), net: net.clone(), latest: Default::default() })
    }

    /// Returns the whole grid's flows, or only this site's if the master does not answer.
    pub async fn count(&self, span: LookbackPeriod) -> FlowTally {
        let mut tally = match self.core.view(|site| site.roles().master) {
            Some(master) if master == self.core.id => self.ask_all_sites(span).await,
            Some(master) => {
                let answer = timeout(ANSWER_TIMEOUT * 2, self.ask(master, FlowQuery::GridFlows(span))).await;
                answer.ok().flatten().unwrap_or_default()
            }
            None => FlowTally::default(),
        };
        tally.merge(self.own_flows(span));
        tally
    }

    pub async fn serve(&self, query: FlowQuery, mut send: SendStream) {
        let tally = match query {
            FlowQuery::GridFlows(span)
                if self.core.view(|site| site.roles().master) == Some(self.core.id) =>
            {
                self.ask_all_sites(span).await
            }
            FlowQuery::GridFlows(span) | FlowQuery::OwnFlows(span) => self.own_flows(span),
        };
        let _ = timeout(ANSWER_TIMEOUT, write_frame(&mut send, &tally)).await;
    }

    async fn ask_all_sites(&self, span: LookbackPeriod) -> FlowTally {
        let others: Vec<_> = self.core.view(|site| {
            site.members().filter(|view| view.up && view.site != self.core.id).map(|view| view.site).collect()
        });
        let ttl = CACHE_TTL.max(CACHE_TTL_PER_SITE * others.len() as u32);
        let mut latest = self.latest[span as usize].lock().await;
        if let Some((_, tally)) = latest.as_ref().filter(|(at, _)| at.elapsed() < ttl) {
            return tally.clone();
        }
        let mut tally = self.own_flows(span);
        let answers =
            stream::iter(others)
                .map(|site| async move {
                    Some(self.ask(site, FlowQuery::OwnFlows(span)).await?.reported_by(site))
                })
                .buffer_unordered(MAX_CONCURRENT_QUERIES)
                .take_until(tokio::time::sleep(ANSWER_TIMEOUT));
        let mut answers = std::pin::pin!(answers);
        while let Some(answer) = answers.next().await {
            tally.merge(answer.unwrap_or_default());
        }
        *latest = Some((Instant::now(), tally.clone()));
        tally
    }

    async fn ask(&self, site: SiteId, query: FlowQuery) -> Option<FlowTally> {
        let (mut send, mut recv) = self.net.open(site).await.ok()?;
        write_frame(&mut send, &StreamRequest::Flows(query)).await.ok()?;
        read_frame(&mut recv, TALLY_BYTES).await.ok()
    }

    fn own_flows(&self, span: LookbackPeriod) -> FlowTally {
        let flows = self.core.view_activity(|recorder, site, now| {
            let others = recorder.traffic(span, now.time).filter(|&(peer, _)| peer != self.core.id);
            let both_ways = others.flat_map(|(peer, traffic)| {
                let out = FlowCount { moved: traffic.sent, present: site.tasks_at(peer) as u64 };
                [
                    ((self.core.id, peer), out),
                    ((peer, self.core.id), FlowCount { moved: traffic.received, present: 0 }),
                ]
            });
            both_ways.filter(|&(_, count)| count != FlowCount::default()).collect()
        });
        let mut tally = FlowTally { flows, heard: vec![self.core.id] };
        tally.trim();
        tally
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site(number: usize) -> SiteId {
        let mut id = [0xff; 32];
        id[..8].copy_from_slice(&(number as u64).to_be_bytes());
        SiteId(id)
    }

    fn tally(flows: impl IntoIterator<Item = (usize, usize, u64)>) -> FlowTally {
        let flow = |(from, to, moved)| ((site(from), site(to)), FlowCount { moved, present: moved });
        FlowTally { flows: flows.into_iter().map(flow).collect(), heard: Vec::new() }
    }

    #[test]
    fn a_flow_counts_once_and_only_on_the_word_of_its_ends() {
        let mut all = tally([(1, 2, 10)]);
        all.merge(tally([(1, 2, 7), (2, 3, 4), (1, 3, 99)]).reported_by(site(2)));
        assert_eq!(all, FlowTally { heard: vec![site(2)], ..tally([(1, 2, 10), (2, 3, 4)]) });
    }

    #[test]
    fn the_largest_tally_keeps_the_largest_flows_and_fits_its_frame() {
        let mut all = FlowTally { heard: (0..limits::SITES).map(site).collect(), ..FlowTally::default() };
        all.merge(tally((0..2 * FLOWS_LIMIT).map(|to| (0, to, u64::MAX - to as u64))));
        assert_eq!(all.flows, tally((0..FLOWS_LIMIT).map(|to| (0, to, u64::MAX - to as u64))).flows);
        assert!(common::wire::size(&all) <= TALLY_BYTES);
    }
}
