//! Why a job waits, moved or failed, and the predictions behind that.

use common::SiteName;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{JobRef, State};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    pub id: JobRef,
    pub state: State,
    /// Whole sentences: why it waits, moved or failed, and what can be done.
    pub findings: Vec<String>,
    /// For a waiting job, what is in the way at each site.
    pub sites: Vec<SiteFinding>,
    /// When its next task should start here, if that is more than a guess.
    pub expected_start: Option<Timestamp>,
    /// What one of its waiting tasks should take on an idle core here.
    pub expected_seconds: Option<f64>,
    pub forecast: Option<Forecast>,
    /// Where tasks went, or did not go although there was room.
    pub decisions: Vec<Decision>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SiteFinding {
    pub site: SiteName,
    pub finding: String,
    /// The prediction that keeps the job from this site, if one does.
    pub figures: Option<Figures>,
}

/// When a waiting job should start here.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Forecast {
    pub tasks_ahead: u64,
    /// For its next task, and for its last. `None` if no end is in sight.
    pub wait_seconds: Option<f64>,
    pub last_wait_seconds: Option<f64>,
    /// It rests on tasks whose length is unknown or overrun.
    pub is_guess: bool,
}

/// Wait and run here, against transfer and run at another site.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Figures {
    /// `None` if the task cannot run here, or no end is in sight.
    pub wait_seconds: Option<f64>,
    pub wait_is_guess: bool,
    /// Both runs are `None` if its length is unknown.
    pub run_here_seconds: Option<f64>,
    pub transfer_seconds: f64,
    /// In the other site's own queue, if it is a cluster.
    pub wait_there_seconds: f64,
    pub run_there_seconds: Option<f64>,
}

/// Stands for all the tasks that were decided alike.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Decision {
    /// The other site.
    pub site: SiteName,
    pub moved: bool,
    pub tasks: u64,
    /// The first of them, whose figures these are.
    pub task: u32,
    pub figures: Figures,
}
