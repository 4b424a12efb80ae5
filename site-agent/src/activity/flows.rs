//! Counts the tasks that moved between any two sites. Each site knows only its own, so the master, which has a
//! link with all, asks the rest. That happens only while somebody is looking.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use api::{FLOWS_LIMIT, Span};
use common::{SiteId, limits};
use futures_util::stream::{self, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::agent::Agent;
use crate::net::{SendStream, read_frame, write_frame};
use crate::transfer::Request;

/// How long the master waits for the sites. A site waits twice as long for the master.
const PATIENCE: Duration = Duration::from_secs(2);
/// A count serves all askers for this long, and longer in a large grid, as the load table's copies do.
const FRESH: Duration = Duration::from_secs(1);
const FRESH_PER_SITE: Duration = Duration::from_millis(20);
const ASKED_AT_ONCE: usize = 128;
/// Two ids and two numbers for each flow, and an id for each site.
const TALLY_BYTES: usize = 96 * FLOWS_LIMIT + 32 * limits::SITES;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Question {
    /// The flows that the site is party to.
    Yours(Span),
    /// To the master.
    Everyones(Span),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// By sender and receiver.
    pub flows: BTreeMap<(SiteId, SiteId), Count>,
    /// The sites whose own counts are in it.
    pub heard: Vec<SiteId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Count {
    pub moved: u64,
    pub present: u64,
}

/// The latest count for each span. Its lock is held while counting, so that askers share one round.
#[derive(Default)]
pub struct Census([Mutex<Option<(Instant, Tally)>>; Span::ALL.len()]);

impl Tally {
    /// Both ends count a flow. The larger figure stands, as either may have restarted.
    fn merge(&mut self, other: Self) {
        for (ends, Count { moved, present }) in other.flows {
            let count = self.flows.entry(ends).or_default();
            *count = Count { moved: count.moved.max(moved), present: count.present.max(present) };
        }
        self.heard.extend(other.heard);
        self.trim();
    }

    /// Drops what one site says of flows between others.
    fn vouched_by(mut self, site: SiteId) -> Self {
        self.flows.retain(|&(from, to), _| from == site || to == site);
        Self { heard: vec![site], ..self }
    }

    fn trim(&mut self) {
        if self.flows.len() > FLOWS_LIMIT {
            self.flows = self.largest_first().into_iter().take(FLOWS_LIMIT).collect();
        }
    }

    pub fn largest_first(&self) -> Vec<((SiteId, SiteId), Count)> {
        let mut flows: Vec<_> = self.flows.iter().map(|(&ends, &count)| (ends, count)).collect();
        flows.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        flows
    }
}

impl Agent {
    /// The whole grid's, or only this site's if the master does not answer.
    pub async fn flows(&self, span: Span) -> Tally {
        let mut tally = match self.view(|site| site.roles().master) {
            Some(master) if master == self.id => self.census(span).await,
            Some(master) => {
                let answer = timeout(PATIENCE * 2, self.ask(master, Question::Everyones(span))).await;
                answer.ok().flatten().unwrap_or_default()
            }
            None => Tally::default(),
        };
        tally.merge(self.own_flows(span));
        tally
    }

    pub async fn serve_flows(self: Arc<Self>, question: Question, mut send: SendStream) {
        let tally = match question {
            Question::Everyones(span) if self.view(|site| site.roles().master) == Some(self.id) => {
                self.census(span).await
            }
            Question::Everyones(span) | Question::Yours(span) => self.own_flows(span),
        };
        let _ = timeout(PATIENCE, write_frame(&mut send, &tally)).await;
    }

    async fn census(&self, span: Span) -> Tally {
        let others: Vec<_> = self.view(|site| {
            site.members().filter(|view| view.up && view.site != self.id).map(|view| view.site).collect()
        });
        let fresh = FRESH.max(FRESH_PER_SITE * others.len() as u32);
        let mut latest = self.census.0[span as usize].lock().await;
        if let Some((_, tally)) = latest.as_ref().filter(|(at, _)| at.elapsed() < fresh) {
            return tally.clone();
        }
        let mut tally = self.own_flows(span);
        let answers = stream::iter(others)
            .map(|site| async move { Some(self.ask(site, Question::Yours(span)).await?.vouched_by(site)) })
            .buffer_unordered(ASKED_AT_ONCE)
            .take_until(tokio::time::sleep(PATIENCE));
        let mut answers = std::pin::pin!(answers);
        while let Some(answer) = answers.next().await {
            tally.merge(answer.unwrap_or_default());
        }
        *latest = Some((Instant::now(), tally.clone()));
        tally
    }

    async fn ask(&self, site: SiteId, question: Question) -> Option<Tally> {
        let (mut send, mut recv) = self.net().open(site).await.ok()?;
        write_frame(&mut send, &Request::Flows(question)).await.ok()?;
        read_frame(&mut recv, TALLY_BYTES).await.ok()
    }

    fn own_flows(&self, span: Span) -> Tally {
        let flows = self.recall(|recorder, site, now| {
            let others = recorder.traffic(span, now.time).filter(|&(peer, _)| peer != self.id);
            let both_ways = others.flat_map(|(peer, traffic)| {
                let out = Count { moved: traffic.sent, present: site.tasks_at(peer) as u64 };
                [((self.id, peer), out), ((peer, self.id), Count { moved: traffic.received, present: 0 })]
            });
            both_ways.filter(|&(_, count)| count != Count::default()).collect()
        });
        let mut tally = Tally { flows, heard: vec![self.id] };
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

    fn tally(flows: impl IntoIterator<Item = (usize, usize, u64)>) -> Tally {
        let flow = |(from, to, moved)| ((site(from), site(to)), Count { moved, present: moved });
        Tally { flows: flows.into_iter().map(flow).collect(), heard: Vec::new() }
    }

    #[test]
    fn a_flow_counts_once_and_only_on_the_word_of_its_ends() {
        let mut all = tally([(1, 2, 10)]);
        all.merge(tally([(1, 2, 7), (2, 3, 4), (1, 3, 99)]).vouched_by(site(2)));
        assert_eq!(all, Tally { heard: vec![site(2)], ..tally([(1, 2, 10), (2, 3, 4)]) });
    }

    #[test]
    fn the_largest_tally_keeps_the_largest_flows_and_fits_its_frame() {
        let mut all = Tally { heard: (0..limits::SITES).map(site).collect(), ..Tally::default() };
        all.merge(tally((0..2 * FLOWS_LIMIT).map(|to| (0, to, u64::MAX - to as u64))));
        assert_eq!(all.flows, tally((0..FLOWS_LIMIT).map(|to| (0, to, u64::MAX - to as u64))).flows);
        assert!(common::wire::size(&all) <= TALLY_BYTES);
    }
}
