//! Remembers accounts, since a look-up can mean running a program that asks a directory server, which may hang.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::Mutex;
use std::time::Duration;

use common::User;
use runner::Account;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout_at};

use super::is_root;
use crate::{blocking, lock};

/// How long an answer is used without asking again.
const ANSWER_TTL: Duration = Duration::from_secs(60);
/// How long after a look-up that got no answer the next is made.
const FAILURE_TTL: Duration = Duration::from_secs(10);
/// How long a look-up is waited for when there is no earlier answer to go by.
const FIRST_LOOKUP_TIMEOUT: Duration = Duration::from_secs(12);
/// How long a look-up is waited for before the earlier answer is used.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);
/// Past this many accounts, those that are out of date are forgotten.
const MAX_CACHED: usize = 10_000;

static LOOKUP_THREADS: Semaphore = Semaphore::const_new(16);

/// An account and its name, if it exists.
pub type FoundAccount = Option<(String, Account)>;

/// What an account is looked up by.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum AccountKey {
    Uid(u32),
    Name(String),
}

/// The system has not said whether an account exists.
#[derive(Debug, thiserror::Error)]
#[error("the system does not answer when asked about the user's account: check `getent passwd` at the site")]
pub struct AccountLookupTimeout;

impl From<AccountLookupTimeout> for io::Error {
    fn from(error: AccountLookupTimeout) -> Self {
        Self::new(ErrorKind::ResourceBusy, error)
    }
}

/// The accounts that have been looked up. Callers that want the same one share a look-up.
#[derive(Default)]
pub struct AccountCache(Mutex<HashMap<AccountKey, watch::Sender<CachedAccount>>>);

#[derive(Default)]
struct CachedAccount {
    /// The latest answer, which stands for as long as no other comes.
    answer: Option<FoundAccount>,
    expires: Option<Instant>,
    /// When the look-up that is under way began.
    asked: Option<Instant>,
}

impl CachedAccount {
    fn is_due(&self) -> bool {
        self.asked.is_none() && self.expires.is_none_or(|at| at <= Instant::now())
    }
}

impl AccountCache {
    /// The user with this uid. One whose name cannot be found is called by the number.
    pub async fn user(&self, uid: u32) -> User {
        let found = self.look_up(AccountKey::Uid(uid)).await.unwrap_or_default();
        User { uid, name: found.map_or_else(|| uid.to_string(), |(name, _)| name) }
    }

    /// The account for a local user's jobs and files. `None` is the agent's own.
    pub async fn exact_account(&self, uid: u32) -> Result<Option<Account>, AccountLookupTimeout> {
        if !has_own_account(uid) {
            return Ok(None);
        }
        let found = self.look_up(AccountKey::Uid(uid)).await?;
        Ok(Some(found.map_or_else(|| without_groups(uid), |(_, account)| account)))
    }

    /// Like [`Self::exact_account`], but leaves out the user's groups while the system does not say which
    /// they are.
    pub async fn account(&self, uid: u32) -> Option<Account> {
        self.exact_account(uid).await.unwrap_or_else(|_| Some(without_groups(uid)))
    }

    /// Whether [`Self::look_up`] is sure to succeed, and soon.
    pub(super) fn knows(&self, key: &AccountKey) -> bool {
        lock(&self.0).get(key).is_some_and(|entry| entry.borrow().answer.is_some())
    }

    pub(super) async fn look_up(&self, key: AccountKey) -> Result<FoundAccount, AccountLookupTimeout> {
        let mut entry = self.refresh(key);
        let (asked, is_known) = {
            let entry = entry.borrow();
            (entry.asked, entry.answer.is_some())
        };
        if let Some(asked) = asked {
            let timeout = if is_known { REFRESH_TIMEOUT } else { FIRST_LOOKUP_TIMEOUT };
            let _ = timeout_at(asked + timeout, entry.wait_for(|entry| entry.asked.is_none())).await;
        }
        entry.borrow().answer.clone().ok_or(AccountLookupTimeout)
    }

    /// Starts a look-up if one is due.
    fn refresh(&self, key: AccountKey) -> watch::Receiver<CachedAccount> {
        let mut all = lock(&self.0);
        if all.len() > MAX_CACHED {
            all.retain(|_, entry| !entry.borrow().is_due());
        }
        let entry = all.entry(key.clone()).or_default();
        if entry.borrow().is_due() {
            entry.send_modify(|entry| entry.asked = Some(Instant::now()));
            tokio::spawn(ask(key, entry.clone()));
        }
        entry.subscribe()
    }
}

async fn ask(key: AccountKey, entry: watch::Sender<CachedAccount>) {
    let _permit = LOOKUP_THREADS.acquire().await;
    let answer = blocking(move || match key {
        AccountKey::Uid(uid) => Account::of_uid(uid),
        AccountKey::Name(name) => {
            Account::of_name(&name).map(|account| account.map(|account| (name, account)))
        }
    });
    let answer = answer.await;
    entry.send_modify(|entry| {
        if let Ok(found) = answer {
            entry.answer = Some(found);
        }
        let ttl = if entry.answer.is_some() { ANSWER_TTL } else { FAILURE_TTL };
        entry.asked = None;
        entry.expires = Some(Instant::now() + ttl);
    });
}

/// Whether a local user's work is done under another account than the agent's own.
pub(super) fn has_own_account(uid: u32) -> bool {
    uid != 0 && is_root()
}

fn without_groups(uid: u32) -> Account {
    Account { uid, ..Account::guest() }
}
