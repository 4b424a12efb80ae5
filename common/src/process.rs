//! What a command inherits from the shell that starts it, beside its variables.

use serde::{Deserialize, Serialize};

/// The submitter's process state, which goes with the job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProcessState {
    /// The permissions that new files and folders do not get, as a number: 63 is `umask 077`.
    #[schema(maximum = 511)]
    pub umask: Option<u16>,
}
