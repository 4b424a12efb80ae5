//! The types for giving tasks another attempt.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::JobRef;

/// The options for retrying a job.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RetryQuery {
    /// Which script, inputs and lines to run with. It is needed only if they have changed on the site's disk.
    #[param(inline)]
    pub files: Option<RetryFiles>,
}

/// Which version of a job's script, inputs and lines a retry runs with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RetryFiles {
    /// Use the files that were stored with the job.
    AsSubmitted,
    /// Use the files that are on the disk now, which then replace the stored ones.
    AsNow,
}

/// The result of a retry.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Retried {
    pub id: JobRef,
    /// How many tasks get another attempt.
    pub tasks: u64,
    /// Warnings about anything that the caller may not expect.
    pub notices: Vec<String>,
}
