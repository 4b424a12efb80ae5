//! Giving tasks another attempt.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::JobRef;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RetryQuery {
    /// Which script, inputs and lines to run with. It is needed only if they have changed on the site's disk.
    #[param(inline)]
    pub files: Option<RetryFiles>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RetryFiles {
    /// Those that the job has stored.
    AsSubmitted,
    /// Those on the disk now, which then replace the stored ones.
    AsNow,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Retried {
    pub id: JobRef,
    /// How many tasks get another attempt.
    pub tasks: u64,
    /// What the caller may not expect.
    pub notices: Vec<String>,
}
