//! Why nobody knows how a run ended.

use serde::{Deserialize, Serialize};

/// Why nobody knows whether a command began, or how it ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(remote = "Self")]
pub enum LossCause {
    /// A new keeper found the run unfinished in the journal.
    #[error("its keeper or its machine stopped while it ran")]
    KeeperDied,
    /// The site had claimed the run, and the keeper has no record of it.
    #[error("its machine or its keeper went down, so it may have run")]
    UnknownToKeeper,
    #[error("its keeper was told to stop")]
    KeeperStopped,
    #[error("its exit could not be read: {error}")]
    ExitUnreadable { error: String },
    #[error("its files could not be kept: {error}")]
    FilesNotKept { error: String },
    #[error("it ended, but what it left cannot be brought home: {error}")]
    ResultsNotFetched { error: String },
    #[error("its site's store went back in time, so it may have run")]
    RolledBackAtSite,
    #[error("a store went back in time while the task was on offer")]
    RolledBackOnOffer,
    #[error("its site has no record of it: a store went back in time")]
    UnknownToSite,
    #[error("{site} and this site are no longer in one grid")]
    SiteLeft { site: String },
    #[error("the site that it is pinned to has left the grid, and it may have run there before a rollback")]
    PinnedSiteLeft,
    #[error("Slurm stopped it")]
    SlurmStopped,
    #[error("its node of the cluster failed while it ran")]
    SlurmNodeFailed,
    #[error("Slurm took its node back while it ran")]
    SlurmPreempted,
    /// `report` has the batch job's state and the gist of its log, as far as those are known.
    #[error("its Slurm job ended without a result{}{report}", if .report.is_empty() { "" } else { ": " })]
    SlurmNoResult { report: String },
    /// Release 0.1.0 recorded this sentence.
    #[error("{0}")]
    Text(String),
}

impl LossCause {
    /// The name by which programs know this kind of cause.
    pub fn code(&self) -> &'static str {
        match self {
            Self::KeeperDied | Self::UnknownToKeeper => "keeper-died",
            Self::KeeperStopped => "keeper-stopped",
            Self::ExitUnreadable { .. } => "exit-unreadable",
            Self::FilesNotKept { .. } => "files-not-kept",
            Self::ResultsNotFetched { .. } => "results-not-fetched",
            Self::RolledBackAtSite | Self::RolledBackOnOffer | Self::UnknownToSite => "store-rolled-back",
            Self::SiteLeft { .. } | Self::PinnedSiteLeft => "site-left",
            Self::SlurmStopped => "slurm-stopped",
            Self::SlurmNodeFailed => "slurm-node-failed",
            Self::SlurmPreempted => "slurm-preempted",
            Self::SlurmNoResult { .. } => "slurm-no-result",
            Self::Text(_) => super::TEXT_CODE,
        }
    }
}
