//! Why a job waits, moved or failed, and the predictions behind that.

use common::SiteName;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{JobRef, State};

/// Why a job waits, moved or failed.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    pub id: JobRef,
    pub state: State,
    /// Sentences that say why the job waits, moved or failed, and what can be done.
    pub findings: Vec<String>,
    /// For a waiting job, what is in the way at each site.
    pub sites: Vec<SiteFinding>,
    /// When the job's next task should start here, if that is more than a guess.
    pub expected_start: Option<Timestamp>,
    /// How long one of the job's waiting tasks should take on an idle core here.
    pub expected_seconds: Option<f64>,
    pub forecast: Option<Forecast>,
    /// The sites that tasks moved to, or did not move to although there was room.
    pub decisions: Vec<Decision>,
}

/// What keeps a waiting job from one site.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SiteFinding {
    pub site: SiteName,
    pub finding: String,
    /// Names the kind of `finding` for programs, such as `lacks-resources`.
    #[serde(default)]
    pub reason_code: String,
    /// The prediction that keeps the job from this site, if one does.
    pub figures: Option<MoveTimeEstimates>,
}

/// When a waiting job should start here.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Forecast {
    pub tasks_ahead: u64,
    /// The wait of the job's next task. It is null if no end is in sight.
    pub wait_seconds: Option<f64>,
    /// The wait of the job's last task. It is null if no end is in sight.
    pub last_wait_seconds: Option<f64>,
    /// Whether the forecast depends on tasks whose length is unknown or has been overrun.
    pub is_guess: bool,
}

/// The predicted times for a task to wait and run here, and to be transferred and run at another site.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Figures)]
pub struct MoveTimeEstimates {
    /// The wait here. It is null if the task cannot run here, or if no end is in sight.
    pub wait_seconds: Option<f64>,
    pub wait_is_guess: bool,
    /// The run time here. This and `run_there_seconds` are null if the task's length is unknown.
    pub run_here_seconds: Option<f64>,
    pub transfer_seconds: f64,
    /// The wait in the other site's own queue, if it is a cluster.
    pub wait_there_seconds: f64,
    pub run_there_seconds: Option<f64>,
}

/// A decision on whether to move to one site, which stands for all the tasks that were decided alike.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Decision {
    /// The other site.
    pub site: SiteName,
    pub moved: bool,
    pub tasks: u64,
    /// The index of the first of these tasks, which the `figures` describe.
    pub task: u32,
    pub figures: MoveTimeEstimates,
}
