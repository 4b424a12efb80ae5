//! Remembers accounts, since a look-up can mean running a program that asks a directory server, which may hang.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::Mutex;
use std::time::Duration;

use runner::Account;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout_at};

use crate::{blocking, lock};

/// How long an answer is used without asking again, and how long the lack of any is.
const LIFE: Duration = Duration::from_secs(60);
const FAILURE_LIFE: Duration = Duration::from_secs(10);
/// How long a look-up is waited for: when there is no earlier answer to go by, and when there is.
const PATIENCE: Duration = Duration::from_secs(12);
const PATIENCE_WHEN_KNOWN: Duration = Duration::from_secs(1);
/// Past this many accounts, those that are out of date are forgotten.
const REMEMBERED: usize = 10_000;

static THREADS: Semaphore = Semaphore::const_new(16);

/// An account and its name, if it exists.
pub type Found = Option<(String, Account)>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Who {
    Uid(u32),
    Name(String),
}

#[derive(Debug, thiserror::Error)]
#[error("the system does not answer when asked about the user's account: check `getent passwd` at the site")]
pub struct Unanswered;

impl From<Unanswered> for io::Error {
    fn from(error: Unanswered) -> Self {
        Self::new(ErrorKind::ResourceBusy, error)
    }
}

#[derive(Default)]
pub struct Accounts(Mutex<HashMap<Who, watch::Sender<Entry>>>);

#[derive(Default)]
struct Entry {
    /// The latest answer, which stands for as long as no other comes.
    answer: Option<Found>,
    expires: Option<Instant>,
    /// When the look-up that is under way began.
    asked: Option<Instant>,
}

impl Entry {
    fn is_due(&self) -> bool {
        self.asked.is_none() && self.expires.is_none_or(|at| at <= Instant::now())
    }
}

impl Accounts {
    /// Whether [`Self::look_up`] is sure to succeed, and soon.
    pub fn knows(&self, who: &Who) -> bool {
        lock(&self.0).get(who).is_some_and(|entry| entry.borrow().answer.is_some())
    }

    pub async fn look_up(&self, who: Who) -> Result<Found, Unanswered> {
        let mut entry = self.refresh(who);
        let (asked, is_known) = {
            let entry = entry.borrow();
            (entry.asked, entry.answer.is_some())
        };
        if let Some(asked) = asked {
            let patience = if is_known { PATIENCE_WHEN_KNOWN } else { PATIENCE };
            let _ = timeout_at(asked + patience, entry.wait_for(|entry| entry.asked.is_none())).await;
        }
        entry.borrow().answer.clone().ok_or(Unanswered)
    }

    /// Starts a look-up if one is due.
    fn refresh(&self, who: Who) -> watch::Receiver<Entry> {
        let mut all = lock(&self.0);
        if all.len() > REMEMBERED {
            all.retain(|_, entry| !entry.borrow().is_due());
        }
        let entry = all.entry(who.clone()).or_default();
        if entry.borrow().is_due() {
            entry.send_modify(|entry| entry.asked = Some(Instant::now()));
            tokio::spawn(ask(who, entry.clone()));
        }
        entry.subscribe()
    }
}

async fn ask(who: Who, entry: watch::Sender<Entry>) {
    let _permit = THREADS.acquire().await;
    let answer = blocking(move || match who {
        Who::Uid(uid) => Account::of_uid(uid),
        Who::Name(name) => Account::of_name(&name).map(|account| account.map(|account| (name, account))),
    });
    let answer = answer.await;
    entry.send_modify(|entry| {
        if let Ok(found) = answer {
            entry.answer = Some(found);
        }
        let life = if entry.answer.is_some() { LIFE } else { FAILURE_LIFE };
        (entry.asked, entry.expires) = (None, Some(Instant::now() + life));
    });
}
