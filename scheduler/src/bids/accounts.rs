//! The side of a site that takes bids: users' accounts, the open bids, and the charges for contended time.

use std::collections::BTreeMap;
use std::time::Duration;

use common::message::{Bid, BidMessage, Quote};
use common::{Credits, JobNo, Now, SiteId, TaskSize, Time, WallTime, limits};
use policy::sharing::TaskGroup;
use policy::{AllowedSites, QueueEntry, SimilarityKey, sharing};
use serde::{Deserialize, Serialize};

use crate::{Row, RowKey, Site};

/// A bid that is not repeated lapses after this long.
const BID_LIFETIME: Duration = Duration::from_secs(4);
/// How long the cores that a bid has won are set aside.
const WIN_LIFETIME: Duration = Duration::from_secs(2);
/// Charges are made at most this often.
const MIN_CHARGE_INTERVAL: Duration = Duration::from_millis(100);
/// One charge covers at most this long, so time in which the agent stood still is free.
const MAX_CHARGE_INTERVAL: Duration = Duration::from_secs(1);

/// One user's credits at one site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CreditAccount {
    pub granted: Credits,
    pub spent: Credits,
}

impl CreditAccount {
    pub fn balance(self) -> Credits {
        self.granted - self.spent
    }
}

/// Identifies a grant or a charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CreditEntryId {
    Grant(u64),
    /// All that one job has been charged, by its origin.
    Charge(SiteId, JobNo),
}

/// An amount that was granted to an account, or charged to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CreditEntry {
    pub account: String,
    pub amount: Credits,
    /// When the amount last changed.
    pub at: WallTime,
}

/// A grant is refused, since it would open one account too many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this site has {} accounts, which is the most: grant to one of those", limits::LEDGER)]
pub struct TooManyAccounts;

/// The accounts that this site keeps, and the bids for its cores.
#[derive(Default)]
pub(crate) struct Accounts {
    by_name: BTreeMap<String, CreditAccount>,
    entries: BTreeMap<CreditEntryId, CreditEntry>,
    /// The open bids. Only those that can pay are kept.
    bids: BTreeMap<(SiteId, JobNo), OpenBid>,
    bidders: u64,
    paying: Vec<u64>,
    charged: Time,
    version: u64,
}

/// A bid that has not lapsed.
struct OpenBid {
    bid: Bid,
    account: String,
    /// The number by which its [`TaskGroup`] knows it.
    bidder: u64,
    until: Time,
    /// Tasks that cores are set aside for, and until when.
    won: (u32, Time),
}

impl Accounts {
    /// Rises whenever the bids, or the cores that they have won, change.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn load_account(&mut self, name: String, account: CreditAccount) {
        self.by_name.insert(name, account);
    }

    pub fn load_entry(&mut self, id: CreditEntryId, entry: CreditEntry) {
        self.entries.insert(id, entry);
    }

    pub fn has_bids(&self) -> bool {
        !self.bids.is_empty()
    }

    pub fn bidder(&self, origin: SiteId, job: JobNo) -> Option<u64> {
        self.bids.get(&(origin, job)).map(|open| open.bidder)
    }

    /// Each bidder that cores are set aside for, with the size and the number of its tasks.
    pub fn wins(&self) -> impl Iterator<Item = ((SiteId, JobNo), u64, TaskSize, u32)> {
        let won = self.bids.iter().filter(|(_, open)| open.won.0 > 0);
        won.map(|(&id, open)| (id, open.bidder, open.bid.task_size, open.won.0))
    }

    pub fn use_win(&mut self, origin: SiteId, job: JobNo) {
        if let Some(open) = self.bids.get_mut(&(origin, job)) {
            open.won.0 = open.won.0.saturating_sub(1);
            open.bid.tasks = open.bid.tasks.saturating_sub(1);
        }
    }

    /// The open bids as the sharing policy takes them. Other sites' jobs bid in the group `like`.
    pub fn open_bids(&self, like: TaskGroup) -> Vec<sharing::QueueBid> {
        let bid = |(&(_, job), OpenBid { bid, bidder, won, .. }): (&(SiteId, JobNo), &OpenBid)| {
            let (mut group, tasks) = (like, u64::from(bid.tasks.saturating_sub(won.0)));
            group.bidder = *bidder;
            let wants = QueueEntry {
                job,
                allowed_sites: AllowedSites::Anywhere,
                task_size: bid.task_size,
                tasks,
                priority: 0,
                arrived: Time(0),
                similarity: SimilarityKey(0),
                group,
            };
            sharing::QueueBid {
                bidder: *bidder,
                rate: bid.rate.amount(),
                wants: (tasks > 0).then_some(wants),
            }
        };
        self.bids.iter().map(bid).collect()
    }

    fn spent(&self, (origin, job): (SiteId, JobNo)) -> Credits {
        self.entries.get(&CreditEntryId::Charge(origin, job)).map(|entry| entry.amount).unwrap_or_default()
    }

    fn balance(&self, account: &str) -> Credits {
        self.by_name.get(account).copied().unwrap_or_default().balance()
    }

    fn may_spend(&self, id: (SiteId, JobNo), bid: &Bid, account: &str) -> Credits {
        (bid.allowed - self.spent(id).max(bid.spent)).min(self.balance(account))
    }
}

impl Site {
    /// Adds credits to the account `user@origin`. Tell the owner once the [barrier](Self::barrier) is durable.
    pub fn grant(
        &mut self,
        now: Now,
        account: String,
        amount: Credits,
    ) -> Result<CreditAccount, TooManyAccounts> {
        if self.accounts.by_name.len() >= limits::LEDGER && !self.accounts.by_name.contains_key(&account) {
            return Err(TooManyAccounts);
        }
        self.advance(now);
        let id = CreditEntryId::Grant(self.own.take_ticket().0);
        let after = self.post(id, CreditEntry { account, amount, at: now.wall }, |account| {
            account.granted = account.granted + amount
        });
        self.bidder.hurry();
        self.settle();
        Ok(after)
    }

    pub fn accounts(&self) -> &BTreeMap<String, CreditAccount> {
        &self.accounts.by_name
    }

    pub fn entries(&self) -> &BTreeMap<CreditEntryId, CreditEntry> {
        &self.accounts.entries
    }

    pub fn account_of(&self, origin: SiteId, user: &str) -> String {
        format!("{user}@{}", self.name_of(origin))
    }

    pub(crate) fn review_bids(&mut self) {
        self.charge(None);
        let now = self.now.time;
        let lapsed = self.accounts.bids.iter().filter(|(_, open)| now >= open.until);
        for id in lapsed.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.drop_bid(id);
        }
        for open in self.accounts.bids.values_mut().filter(|open| open.won.0 > 0 && now >= open.won.1) {
            open.won.0 = 0;
            open.bid.tasks = 0;
            self.accounts.version += 1;
        }
    }

    /// Charges for the time since the last call, and with `paying` says who pays from now on.
    pub(crate) fn charge(&mut self, paying: Option<Vec<u64>>) {
        let span = (self.now.time - self.accounts.charged).min(MAX_CHARGE_INTERVAL);
        if span >= MIN_CHARGE_INTERVAL {
            self.accounts.charged = self.now.time;
            let payers =
                self.accounts.bids.iter().filter(|(_, open)| self.accounts.paying.contains(&open.bidder));
            for id @ (origin, job) in payers.map(|(&id, _)| id).collect::<Vec<_>>() {
                let OpenBid { bid, account, .. } = &self.accounts.bids[&id];
                let most = self.accounts.may_spend(id, bid, account);
                let due = Credits::new(bid.rate.amount() * span.as_secs_f64()).max(Credits(1)).min(most);
                let entry = CreditEntry {
                    account: account.clone(),
                    amount: self.accounts.spent(id).max(bid.spent) + due,
                    at: self.now.wall,
                };
                self.post(CreditEntryId::Charge(origin, job), entry, |account| {
                    account.spent = account.spent + due
                });
                if due == most {
                    self.drop_bid(id);
                }
            }
        }
        if let Some(paying) = paying {
            self.accounts.paying = paying;
        }
    }

    /// Sets cores aside for the entry and tells its origin, if it is another site's bid. Returns whether it is.
    pub(crate) fn award(&mut self, entry: QueueEntry) -> bool {
        let (me, until) = (self.me, self.now.time + WIN_LIFETIME);
        let mut bids = self.accounts.bids.iter_mut();
        let Some((&(origin, job), open)) =
            bids.find(|(id, open)| id.0 != me && open.bidder == entry.group.bidder)
        else {
            return false;
        };
        open.won = (open.won.0 + 1, until);
        self.accounts.version += 1;
        self.send_bid_message(
            origin,
            job,
            BidMessage::Won { tasks: 1, generation: self.own.position.generation },
        );
        true
    }

    pub(super) fn quote(&self, origin: SiteId, job: JobNo, user: &str) -> Quote {
        let others = self
            .accounts
            .bids
            .iter()
            .filter(|(id, _)| **id != (origin, job))
            .map(|(_, open)| open.bid.rate)
            .sum();
        Quote {
            others,
            spent: self.accounts.spent((origin, job)),
            balance: self.accounts.balance(&self.account_of(origin, user)),
        }
    }

    pub(super) fn on_bid(&mut self, origin: SiteId, job: JobNo, mut bid: Bid) {
        let (id, account, quote) =
            ((origin, job), self.account_of(origin, &bid.user), self.quote(origin, job, &bid.user));
        let bids = &self.accounts.bids;
        let has_place = bids.contains_key(&id)
            || bids.len() < limits::BIDS
                && bids.values().filter(|other| other.account == account).count() < limits::OWN_BIDS;
        // No bid is higher than what its user could pay for a second.
        bid.rate = bid.rate.min(quote.balance);
        bid.tasks = if bid.task_size.size.cores == 0 { 0 } else { bid.tasks.min(limits::BATCH as u32) };
        if has_place && !bid.rate.is_zero() && !self.accounts.may_spend(id, &bid, &account).is_zero() {
            let old = self.accounts.bids.remove(&id);
            self.accounts.bidders += u64::from(old.is_none());
            let bidder = old.as_ref().map_or(self.accounts.bidders, |old| old.bidder);
            let won = old
                .filter(|old| bid.tasks > 0 && old.bid.task_size.size == bid.task_size.size)
                .map(|old| old.won)
                .unwrap_or_default();
            self.accounts
                .bids
                .insert(id, OpenBid { bid, account, bidder, until: self.now.time + BID_LIFETIME, won });
            self.accounts.version += 1;
            if origin == self.me {
                self.job_table.set_bidder(job, bidder);
            }
        } else {
            self.drop_bid(id);
        }
        self.send_bid_message(origin, job, BidMessage::Quote(quote));
    }

    fn drop_bid(&mut self, (origin, job): (SiteId, JobNo)) {
        if self.accounts.bids.remove(&(origin, job)).is_some() {
            self.accounts.version += 1;
        }
        if origin == self.me {
            self.job_table.set_bidder(job, 0);
        }
    }

    /// Changes an entry and its account in one write. The account outlives its entries, of which the oldest are
    /// dropped.
    fn post(
        &mut self,
        id: CreditEntryId,
        entry: CreditEntry,
        change: impl FnOnce(&mut CreditAccount),
    ) -> CreditAccount {
        let Accounts { by_name: accounts, entries, bids, .. } = &mut self.accounts;
        let account = accounts.entry(entry.account.clone()).or_default();
        change(account);
        self.out.put(Row::Account(entry.account.clone(), *account));
        self.out.put(Row::Entry(id, entry.clone()));
        if entries.insert(id, entry).is_none() && entries.len() > limits::LEDGER {
            let is_closed = |old: CreditEntryId| {
                old != id
                    && !matches!(old, CreditEntryId::Charge(origin, job) if bids.contains_key(&(origin, job)))
            };
            let closed = entries.iter().filter(|(old, _)| is_closed(**old));
            if let Some((&oldest, _)) = closed.min_by_key(|(_, entry)| entry.at) {
                entries.remove(&oldest);
                self.out.delete(RowKey::Entry(oldest));
            }
        }
        *account
    }
}
