//! The findings of `gridlb doctor`.

use common::SiteName;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The result of checking a site for common problems.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Checkup {
    /// Whether no finding has the severity `problem`.
    pub ok: bool,
    /// The agent's release, if an agent answered.
    pub release: Option<String>,
    /// The findings, worst first.
    pub findings: Vec<Finding>,
}

/// The result of one check.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Finding {
    pub check: Check,
    pub severity: Severity,
    /// The other sites that the finding is about.
    pub sites: Vec<SiteName>,
    pub summary: String,
    /// What to do about it. This is null if there is nothing to do, or if the summary says what.
    pub fix: Option<String>,
    /// The shell command to which `fix` refers, if there is one.
    #[serde(default)]
    pub command: Option<String>,
}

/// What was checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    /// The agent runs, and has no notice for its owner.
    Agent,
    Invitation,
    /// The addresses that this site advertises lead to it.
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

/// How serious a finding is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Problem,
    /// This may be intended, or does no harm yet.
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
        Finding {
            check: self,
            severity,
            sites: Vec::new(),
            summary: summary.to_string(),
            fix: None,
            command: None,
        }
    }
}

impl Finding {
    pub fn fix(self, fix: impl ToString) -> Self {
        Self { fix: Some(fix.to_string()), ..self }
    }
}
