//! Granting credits, and reading the ledger.

use std::cmp::Reverse;

use api::{Account, Grant, JobRef, Ledger, LedgerEntry};
use axum::Json;
use axum::extract::State;
use common::{Credits, SiteName};
use scheduler::{CreditEntry, CreditEntryId};

use super::ServerState;
use super::body::JsonBody;
use super::caller::Caller;
use super::describe::{name, timestamp};
use super::reply::{JsonReply, RequestError, invalid};
use super::sites::find_site;

const USER_BYTES: usize = 256;

/// This site's accounts and ledger
#[utoipa::path(get, path = "/credits", responses((status = OK, body = Ledger)))]
pub async fn ledger(State(server): ServerState, caller: Caller) -> JsonReply<Ledger> {
    let user = server.agent.trust.user(caller.uid).await;
    let mut ledger = server.agent.view(|site| {
        let own = site.account_of(site.id(), &user.name);
        let is_shown = |account: &String| caller.is_owner || *account == own;
        let entry = |(id, CreditEntry { account, amount, at }): (&CreditEntryId, &CreditEntry)| {
            let job = match *id {
                CreditEntryId::Grant(_) => None,
                CreditEntryId::Charge(origin, number) => {
                    Some(JobRef { site: Some(name(site, origin)), number, task: None })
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
    server.agent.durable().await?;
    ledger.entries.sort_by_key(|entry| Reverse(entry.at));
    Ok(Json(ledger))
}

/// Grant credits at this site
#[utoipa::path(post, path = "/credits", request_body = Grant, responses((status = OK, body = Account)))]
pub async fn grant(
    State(server): ServerState,
    caller: Caller,
    JsonBody(grant): JsonBody<Grant>,
) -> JsonReply<Account> {
    caller.require_owner()?;
    let amount = credits(grant.credits, "a grant")?;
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
    let granted = server.agent.change(|site, now| {
        let name =
            site.account_of(origin.as_ref().map_or(Ok(site.id()), |name| find_site(site, name))?, user);
        let after = site.grant(now, name.clone(), amount).map_err(invalid)?;
        Ok::<_, RequestError>(account(&name, after))
    })?;
    server.agent.durable().await?;
    Ok(Json(granted))
}

pub fn credits(amount: f64, what: &str) -> Result<Credits, RequestError> {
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
