//! The types for sending a job's standard input.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// Says where the request's body belongs in a job's standard input.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StdinQuery {
    /// How many bytes of the input come before this request's body.
    pub offset: u64,
    /// Whether this request's body is the end of the input.
    pub end: bool,
}

/// How much of a job's standard input the site has taken.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct StdinReceipt {
    /// How many bytes of the input the site has. While the job is not reading, this may not include those just
    /// sent.
    pub received: u64,
    /// Whether the site takes more input. It does not once it has the end, or the job has ended.
    pub open: bool,
}
