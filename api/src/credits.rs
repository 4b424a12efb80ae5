//! A site's accounts, and what has been granted to them and charged.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::JobRef;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    /// `user@site`, or a user of this site.
    pub account: String,
    #[schema(exclusive_minimum = 0)]
    pub credits: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Ledger {
    /// The caller's own. The site's owner sees all.
    pub accounts: Vec<Account>,
    /// Newest first.
    pub entries: Vec<LedgerEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Account {
    pub name: String,
    pub granted: f64,
    pub spent: f64,
    pub balance: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LedgerEntry {
    pub account: String,
    /// A grant, or below zero all that one job has been charged here.
    pub credits: f64,
    pub job: Option<JobRef>,
    /// When it last changed.
    pub at: Timestamp,
}
