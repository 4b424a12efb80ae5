//! Sending a job's standard input.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StdinQuery {
    /// How many bytes of the input come before these.
    pub offset: u64,
    /// Whether these are the last.
    pub end: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct StdinReceipt {
    /// How many bytes of the input the site has. While the job does not read, that lacks those just sent.
    pub received: u64,
    /// Whether it takes more. It does not once it has the end, or the job has ended.
    pub open: bool,
}
