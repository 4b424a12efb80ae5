//! What a command inherits from the shell that starts it, apart from its environment variables.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The submitter's process state, which goes with the job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = ProcessState)]
pub struct InheritedSettings {
    /// The permissions that new files and folders do not get, as a number: 63 is `umask 077`.
    #[schema(maximum = 511)]
    pub umask: Option<u16>,
    /// The job runs with at least this niceness.
    #[schema(maximum = 19)]
    pub nice: u8,
    /// If there is a list, a resource that it leaves out has Linux's usual soft limit: 8 MiB of stack, 1,024 open
    /// files, no core dump, and otherwise none.
    #[schema(max_items = 7)]
    pub limits: Option<Vec<ProcessLimit>>,
}

/// One resource limit, in bytes, seconds or files. No number means no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ProcessLimit {
    pub resource: ProcessResource,
    pub soft: Option<u64>,
    pub hard: Option<u64>,
}

/// What a limit on one process applies to, named as in `prlimit`. The other limits are on an account or a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProcessResource {
    As,
    Core,
    Cpu,
    Data,
    Fsize,
    Nofile,
    Stack,
}

impl InheritedSettings {
    pub fn is_valid(&self) -> bool {
        self.umask.is_none_or(|umask| umask <= 0o777)
            && self.nice <= 19
            && self.limits.as_ref().is_none_or(|limits| limits.len() <= ProcessResource::ALL.len())
    }

    /// Returns the job's limit on this resource, or `None` if that is left to the site.
    pub fn limit(&self, resource: ProcessResource) -> Option<ProcessLimit> {
        let listed = self.limits.as_ref()?.iter().find(|limit| limit.resource == resource);
        Some(listed.copied().unwrap_or(resource.usual_limit()))
    }
}

impl ProcessResource {
    pub const ALL: [Self; 7] =
        [Self::As, Self::Core, Self::Cpu, Self::Data, Self::Fsize, Self::Nofile, Self::Stack];

    pub fn name(self) -> &'static str {
        match self {
            Self::As => "as",
            Self::Core => "core",
            Self::Cpu => "cpu",
            Self::Data => "data",
            Self::Fsize => "fsize",
            Self::Nofile => "nofile",
            Self::Stack => "stack",
        }
    }

    /// Linux's usual limit. Jobs are stored without the limits that equal these, so they must never change.
    pub fn usual_limit(self) -> ProcessLimit {
        let soft = match self {
            Self::Core => Some(0),
            Self::Nofile => Some(1024),
            Self::Stack => Some(8 << 20),
            Self::As | Self::Cpu | Self::Data | Self::Fsize => None,
        };
        ProcessLimit { resource: self, soft, hard: None }
    }
}

impl fmt::Display for ProcessResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::As => "bytes of address space (ulimit -v)",
            Self::Core => "bytes of core dump (ulimit -c)",
            Self::Cpu => "seconds of CPU time (ulimit -t)",
            Self::Data => "bytes of data (ulimit -d)",
            Self::Fsize => "bytes in a file (ulimit -f)",
            Self::Nofile => "open files (ulimit -n)",
            Self::Stack => "bytes of stack (ulimit -s)",
        })
    }
}
