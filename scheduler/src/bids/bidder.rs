//! The origin's side of bidding: each second, each job with a budget answers the rival bids at the sites that it
//! can use.

use std::collections::BTreeMap;
use std::time::Duration;

use common::message::{Bid, BidMessage, Quote};
use common::{Credits, JobNo, SiteId, Time, limits};
use policy::{MoveEstimate, QueueEntry, bidding};
use serde::{Deserialize, Serialize};

use crate::Site;
use crate::handoff::OfferGrounds;
use crate::jobs::LiveJob;
use crate::prediction::MoveEstimator;

const BID_INTERVAL: Duration = Duration::from_secs(1);
/// A job without a deadline spends its budget as if it had this long.
const DEFAULT_SPENDING_TIME: Duration = Duration::from_secs(24 * 3_600);
/// A job that is near or past its deadline spends as if it had this long.
const MIN_SPENDING_TIME: Duration = Duration::from_secs(10);
/// A site's share of a budget is topped up to this many seconds of the bid there, once it is down to half of that.
const TOP_UP_SECONDS: f64 = 10.0;

/// Steps get no smaller after this many turns, so that bids still follow a market that changes.
const MAX_DAMPING_TURNS: u32 = 64;

/// The part of a job's budget that one site has been given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BudgetShare {
    pub site: SiteId,
    pub allowed: Credits,
    /// What that site last said that it has charged.
    pub spent: Credits,
}

/// The bids of this site's own jobs, and the quotes that answered them.
#[derive(Default)]
pub(crate) struct Bidder {
    quotes: BTreeMap<(JobNo, SiteId), Quote>,
    /// Each job's last bid at each site, in credits a second.
    rates: BTreeMap<(JobNo, SiteId), Credits>,
    turns: BTreeMap<JobNo, u32>,
    last: Time,
    is_hurried: bool,
}

impl Bidder {
    /// Brings the next round of bids forward. A new job should not wait a whole period, and many must not cost a
    /// round each.
    pub fn hurry(&mut self) {
        self.is_hurried = true;
    }

    /// Bids that add up to `rate`, between the job's last ones and the best answer to the others'.
    fn take_turn(
        &mut self,
        job: JobNo,
        rate: f64,
        sites: &[SiteId],
        markets: &[bidding::SiteMarket],
    ) -> Vec<f64> {
        let best = bidding::respond(rate, markets);
        let last = |(&site, market): (_, &bidding::SiteMarket)| match self.rates.get(&(job, site)) {
            Some(rate) if market.worth > 0.0 => rate.amount(),
            _ => 0.0,
        };
        let old: Vec<_> = sites.iter().zip(markets).map(last).collect();
        let (sum, turn) = (old.iter().sum::<f64>(), self.turns.entry(job).or_default());
        *turn = (*turn + 1).min(MAX_DAMPING_TURNS);
        if sum == 0.0 {
            best
        } else {
            bidding::approach(*turn, &old.iter().map(|old| old * rate / sum).collect::<Vec<_>>(), &best)
        }
    }
}

impl Site {
    /// What each site that the job bids at last said, and the job's bid there.
    pub fn bids_of(&self, job: JobNo) -> impl Iterator<Item = (SiteId, Quote, Credits)> {
        let quotes = self.bidder.quotes.range((job, SiteId([0; 32]))..=(job, SiteId([u8::MAX; 32])));
        quotes.map(|(key, &quote)| (key.1, quote, self.bidder.rates.get(key).copied().unwrap_or_default()))
    }

    pub(crate) fn bid_if_due(&mut self) {
        if self.job_table.budgeted.is_empty() && self.bidder.quotes.is_empty()
            || self.now.time - self.bidder.last
                < if self.bidder.is_hurried { BID_INTERVAL / 10 } else { BID_INTERVAL }
        {
            return;
        }
        self.bidder.last = self.now.time;
        self.bidder.is_hurried = false;
        let mut counts = BTreeMap::<&str, usize>::new();
        let is_active = |&job: &JobNo| {
            let Some(live) = self.job_table.get(job) else { return false };
            let has_work = !live.is_reserved && live.allowance() > 0 || !live.tasks.is_empty();
            let count = counts.entry(&live.job.spec.user.name).or_default();
            let may_bid = has_work && *count < limits::OWN_BIDS && !budget_left(live).is_zero();
            *count += usize::from(may_bid);
            may_bid
        };
        let jobs: Vec<_> =
            self.job_table.budgeted.iter().copied().filter(is_active).take(limits::BIDS).collect();
        self.bidder.quotes.retain(|(job, _), _| jobs.binary_search(job).is_ok());
        self.bidder.rates.retain(|(job, _), _| jobs.binary_search(job).is_ok());
        self.bidder.turns.retain(|job, _| jobs.binary_search(job).is_ok());
        if self.may_place() {
            for job in jobs {
                self.bid_for(job);
            }
        }
    }

    pub(super) fn on_quote(&mut self, from: SiteId, job: JobNo, quote: Quote) {
        if !self.bidder.rates.contains_key(&(job, from)) {
            return;
        }
        let Some(live) = self.job_table.get(job) else { return };
        let is_news =
            |share: &BudgetShare| share.site == from && share.spent < quote.spent.min(share.allowed);
        if let Some(at) = live.progress.budget_shares.iter().position(is_news) {
            self.job_table.edit(&mut self.out, job, |live| {
                let share = &mut live.progress.budget_shares[at];
                share.spent = quote.spent.min(share.allowed);
            });
        }
        self.bidder.quotes.insert((job, from), quote);
    }

    pub(super) fn on_win(&mut self, from: SiteId, job: JobNo, won: u32, generation: u64) {
        let is_bidding = self.may_place() && self.bidder.rates.contains_key(&(job, from));
        match self.wants(job, from) {
            Some((entry, estimate)) if is_bidding && won > 0 => {
                self.offer(
                    from,
                    generation,
                    QueueEntry { tasks: entry.tasks.min(won.into()), ..entry },
                    OfferGrounds::Estimate(estimate),
                );
            }
            // A bid for no tasks frees the cores.
            _ if is_bidding => self.send_bid(from, job),
            _ => {}
        }
    }

    fn bid_for(&mut self, job: JobNo) {
        let Some(live) = self.job_table.get(job) else { return };
        let (class, budget) = (live.class(), live.job.budget.unwrap_or_default());
        let others = self.roster.iter().map(|(site, _)| site).filter(|&site| {
            site != self.me
                && self.is_up(site)
                && self.can_connect(site)
                && class.suits(site, self.open_capacity_at(site))
        });
        // Those where the user has credits come first, and the rest are asked in turn.
        let mut others: Vec<_> = others.collect();
        let shift =
            ((self.now.time - Time(0)).as_secs() as usize * limits::MARKETS / 2).checked_rem(others.len());
        others.rotate_left(shift.unwrap_or(0));
        others.sort_by_key(|&site| {
            self.bidder.quotes.get(&(job, site)).is_none_or(|quote| quote.balance.is_zero())
        });
        let sites: Vec<_> = class
            .suits_home(self.open_capacity())
            .then_some(self.me)
            .into_iter()
            .chain(others)
            .take(limits::MARKETS)
            .collect();
        let left = budget_left(live);
        let time = live
            .job
            .deadline
            .map_or(DEFAULT_SPENDING_TIME, |deadline| (deadline - self.now.wall).max(MIN_SPENDING_TIME));
        let own_quote = self.quote(self.me, job, &live.job.spec.user.name);

        if sites.first() == Some(&self.me) {
            self.bidder.quotes.insert((job, self.me), own_quote);
        }
        let markets: Vec<_> = sites.iter().map(|&site| self.market(job, site)).collect();
        let rates = self.bidder.take_turn(job, left.amount() / time.as_secs_f64(), &sites, &markets);
        for (site, rate) in sites.into_iter().zip(rates) {
            self.top_up(job, site, budget, Credits::new(rate * TOP_UP_SECONDS));
            self.bidder.rates.insert((job, site), Credits::new(rate));
            if site == self.me || self.out.is_greeted(site) {
                self.send_bid(site, job)
            } else {
                self.ping_if_due(site)
            }
        }
    }

    /// What bidding at a site is worth to a job. That is nothing until the site has said that the user has credits
    /// there.
    fn market(&mut self, job: JobNo, site: SiteId) -> bidding::SiteMarket {
        let quote = self.bidder.quotes.get(&(job, site)).copied().unwrap_or_default();
        let has_use = |this: &mut Self| {
            let has_tasks = this.job_table.jobs_at(site).any(|live| live.job.spec.number == job);
            has_tasks
                || if site == this.me {
                    this.job_table.main_entry(job).is_some()
                } else {
                    this.wants(job, site).is_some()
                }
        };
        let is_worth = !quote.balance.is_zero() && has_use(self);
        let cores = self.roster.get(site).map_or(0, |member| member.profile.capacity.resources.cores);
        let worth = if is_worth { f64::from(cores) * self.forecast_at(site).speed.factor() } else { 0.0 };
        bidding::SiteMarket { worth, others: quote.others.amount() }
    }

    fn top_up(&mut self, job: JobNo, site: SiteId, budget: Credits, wanted: Credits) {
        let Some(stakes) = self.job_table.get(job).map(|live| &live.progress.budget_shares) else { return };
        let old = stakes.iter().copied().find(|share| share.site == site);
        let old = old.unwrap_or(BudgetShare { site, allowed: Credits(0), spent: Credits(0) });
        let unspent = old.allowed - old.spent;
        let more = (wanted - unspent).min(budget - stakes.iter().map(|share| share.allowed).sum());
        if unspent + unspent < wanted && !more.is_zero() {
            let others = stakes.iter().copied().filter(|share| share.site != site);
            let stakes = others.chain([BudgetShare { allowed: old.allowed + more, ..old }]).collect();
            self.job_table.edit(&mut self.out, job, |live| live.progress.budget_shares = stakes);
        }
    }

    fn send_bid(&mut self, site: SiteId, job: JobNo) {
        let rate = self.bidder.rates.get(&(job, site)).copied().unwrap_or_default();
        let wants = if rate.is_zero() { None } else { self.wants(job, site) };
        let Some(live) = self.job_table.get(job) else { return };
        let share = live.progress.budget_shares.iter().find(|share| share.site == site);
        let (allowed, spent) = share.map(|share| (share.allowed, share.spent)).unwrap_or_default();
        let (task_size, tasks) =
            wants.map(|(entry, _)| (entry.task_size, entry.tasks as u32)).unwrap_or_default();
        let bid = Bid { user: live.job.spec.user.name.clone(), rate, allowed, spent, task_size, tasks };
        self.send_bid_message(site, job, BidMessage::Bid(bid));
    }

    /// The job's waiting tasks that would gain by going to another site.
    fn wants(&mut self, job: JobNo, site: SiteId) -> Option<(QueueEntry, MoveEstimate)> {
        let may_go = self
            .job_table
            .get(job)
            .is_some_and(|live| !live.is_reserved && live.class().suits(site, self.open_capacity_at(site)));
        if !may_go || site == self.me {
            return None;
        }
        let entry = self.job_table.main_entry(job)?;
        let mut estimator = MoveEstimator::new(self);
        let terms = estimator.offer_for(entry, site);
        self.follow_up_on(estimator.follow_up());
        terms
    }
}

fn budget_left(live: &LiveJob) -> Credits {
    live.job.budget.unwrap_or_default() - live.progress.budget_shares.iter().map(|share| share.spent).sum()
}
