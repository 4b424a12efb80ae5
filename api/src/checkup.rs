//! What `gridlb doctor` finds.

use common::SiteName;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Checkup {
    /// No finding is a problem.
    pub ok: bool,
    /// Of the agent, if one answered.
    pub release: Option<String>,
    /// Worst first.
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Finding {
    pub check: Check,
    pub severity: Severity,
    /// The other sites that it is about.
    pub sites: Vec<SiteName>,
    pub summary: String,
    /// Null if there is nothing to do, or if the summary says what.
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    /// It runs, and has no notice for its owner.
    Agent,
    Invitation,
    /// What this site advertises leads to it.
    Address,
    /// Other sites get through to this site's UDP port.
    Port,
    /// This site gets through to the others.
    Sites,
    Version,
    Clock,
    Disk,
    Sandbox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Problem,
    /// It may be meant, or does no harm yet.
    Warning,
    Ok,
}

impl Checkup {
    pub fn new(release: Option<String>, mut findings: Vec<Finding>) -> Self {
        findings.sort_by_key(|finding| (finding.severity, finding.check));
        Self { ok: findings.iter().all(|finding| finding.severity != Severity::Problem), release, findings }
    }
}

impl Check {
    pub fn finds(self, severity: Severity, summary: impl ToString) -> Finding {
        Finding { check: self, severity, sites: Vec::new(), summary: summary.to_string(), fix: None }
    }
}

impl Finding {
    pub fn fix(self, fix: impl ToString) -> Self {
        Self { fix: Some(fix.to_string()), ..self }
    }
}
