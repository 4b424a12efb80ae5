//! How well a machine can confine guests.

use serde::{Deserialize, Serialize};

use crate::cause::{CauseText, NoSandbox};

/// The sandbox that a machine gives to guests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sandbox {
    /// A guest has a root, processes and a network of its own.
    Full,
    /// The system refused namespaces, with this error. A guest is confined by Landlock and seccomp alone.
    Plain {
        no_namespaces: CauseText,
    },
    None(NoSandbox),
}
