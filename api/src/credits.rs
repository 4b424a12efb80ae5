//! A site's accounts, and what has been granted to them and charged.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::JobRef;

/// A request to add credits to an account at this site.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    /// The account, as `user@site` or as the name of a user of this site.
    pub account: String,
    #[schema(exclusive_minimum = 0)]
    pub credits: f64,
}

/// A site's accounts, and the grants and charges to them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Ledger {
    /// The caller's own accounts. The site's owner sees all accounts.
    pub accounts: Vec<Account>,
    /// The grants and charges, newest first.
    pub entries: Vec<LedgerEntry>,
}

/// One user's credits at this site.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Account {
    pub name: String,
    pub granted: f64,
    pub spent: f64,
    pub balance: f64,
}

/// One grant, or the charges to one job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LedgerEntry {
    pub account: String,
    /// The credits granted, or, if negative, all that one job has been charged at this site.
    pub credits: f64,
    pub job: Option<JobRef>,
    /// When the entry last changed.
    pub at: Timestamp,
}
