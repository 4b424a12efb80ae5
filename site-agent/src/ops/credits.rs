//! Granting credits, and reading the ledger.

use std::cmp::Reverse;
use std::sync::Arc;

use api::{Account, Grant, JobRef, Ledger, LedgerEntry};
use common::{Credits, SiteName};
use scheduler::{CreditEntry, CreditEntryId};

use crate::agent::Agent;
use crate::ops::describe::{site_name, timestamp};
use crate::ops::sites::find_site;
use crate::ops::{Caller, RequestError, invalid};

const USER_BYTES: usize = 256;

/// The accounts and entries that the caller may see, newest first.
pub async fn ledger(agent: &Arc<Agent>, caller: Caller) -> Result<Ledger, RequestError> {
    let user = agent.accounts.user(caller.uid).await;
    let mut ledger = agent.core.view(|site| {
        let own = site.account_of(site.id(), &user.name);
        let is_shown = |account: &String| caller.is_owner || *account == own;
        let entry = |(id, CreditEntry { account, amount, at }): (&CreditEntryId, &CreditEntry)| {
            let job = match *id {
                CreditEntryId::Grant(_) => None,
                CreditEntryId::Charge(origin, number) => {
                    Some(JobRef { site: Some(site_name(site, origin)), number, task: None })
                }
            };
            let credits = if job.is_some() { -amount.amount() } else { amount.amount() };
            LedgerEntry { account: account.clone(), credits, job, at: timestamp(*at) }
        };
        Ledger {
            accounts: site
                .accounts()
                .iter()
                .filter(|(name, _)| is_shown(name))
                .map(|(name, &it)| account(name, it))
                .collect(),
            entries: site.entries().iter().filter(|(_, entry)| is_shown(&entry.account)).map(entry).collect(),
        }
    });
    // No charge is shown that a crash could still undo.
    agent.core.durable().await?;
    ledger.entries.sort_by_key(|entry| Reverse(entry.at));
    Ok(ledger)
}

/// Adds credits to an account at this site.
pub async fn grant(agent: &Arc<Agent>, caller: Caller, grant: Grant) -> Result<Account, RequestError> {
    caller.require_owner()?;
    let amount = checked_credits(grant.credits, "a grant")?;
    let (user, origin) =
        grant.account.rsplit_once('@').map_or((&*grant.account, None), |(user, site)| (user, Some(site)));
    let malformed =
        || invalid(format!("{:?} is not an account: write it like ada, or ada@lab", grant.account));
    let origin = origin.map(str::parse::<SiteName>).transpose().map_err(|_| malformed())?;
    if !(1..=USER_BYTES).contains(&user.len())
        || user.contains(|letter: char| letter.is_control() || letter.is_whitespace())
    {
        return Err(malformed());
    }
    let granted = agent.core.change(|site, now| {
        let name =
            site.account_of(origin.as_ref().map_or(Ok(site.id()), |name| find_site(site, name))?, user);
        let after = site.grant(now, name.clone(), amount).map_err(invalid)?;
        Ok::<_, RequestError>(account(&name, after))
    })?;
    agent.core.durable().await?;
    Ok(granted)
}

/// Refuses an amount that is out of range. `what` names it in the message.
pub fn checked_credits(amount: f64, what: &str) -> Result<Credits, RequestError> {
    let credits = Some(Credits::new(amount)).filter(|credits| !credits.is_zero() && amount <= Credits::MOST);
    credits.ok_or_else(|| {
        invalid(format!("{what} cannot be {amount}: give more than 0 credits, and at most {}", Credits::MOST))
    })
}

fn account(name: &str, it: scheduler::CreditAccount) -> Account {
    Account {
        name: name.into(),
        granted: it.granted.amount(),
        spent: it.spent.amount(),
        balance: it.balance().amount(),
    }
}
