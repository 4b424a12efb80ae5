//! Gives each running task a cgroup of its own, in scopes that systemd delegates to the keeper.
//!
//! ```text
//! gridlb-tasks-ID.scope/      in the manager's default slice
//!     keeper/                 the keeper, and the init of each sandbox
//!     task-N/                 one unconfined task
//! gridlb-guests-ID.scope/     at the top of the manager's tree, with the lowest CPU and I/O weight
//!     holder/                 a process that keeps the scope from ending
//!     task-N/                 one guest
//! ```
//!
//! The agent's own unit is left alone. Before version 254, systemd cannot restart a service whose cgroup has children
//! with controllers, and jobs must outlive the agent. systemd removes a scope when its last process ends, so no crash
//! leaves a cgroup behind. The CPU controller stays off within a scope, so that niceness keeps its meaning there.

mod cgroup_dir;
mod limits;
mod pool;
mod scope;

use std::path::Path;

use self::pool::CgroupPool;
pub(super) use self::pool::TaskCgroup;
use self::scope::Scope;
use crate::Launch;

/// When this variable is `1`, the keeper asks systemd for cgroups. `gridlb start` and the service files set it.
pub const CGROUPS_VARIABLE: &str = "GRIDLB_CGROUPS";
/// What the keeper needs of the agent's environment in order to ask.
pub(crate) const SCOPE_VARIABLES: [&str; 4] =
    [CGROUPS_VARIABLE, "PATH", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"];

const MOUNT: &str = "/sys/fs/cgroup";

/// The cgroups of one keeper's tasks. By default there are none.
#[derive(Default)]
pub(super) struct TaskCgroups {
    tasks: Option<CgroupPool>,
    guests: Option<CgroupPool>,
}

impl TaskCgroups {
    /// Moves the keeper into a scope of its own, if it is asked to and can.
    pub fn from_systemd() -> Self {
        let is_wanted = std::env::var_os(CGROUPS_VARIABLE).is_some_and(|value| value == "1");
        let has_version_2 = Path::new(MOUNT).join("cgroup.controllers").exists();
        if !is_wanted || !has_version_2 || scope::would_escape_limits() {
            return Self::default();
        }
        let id = format!("{:08x}", uuid::Uuid::new_v4().as_u128() as u32);
        let Ok(tasks) = Scope::for_tasks(&id) else { return Self::default() };
        Self { guests: Scope::for_guests(&id).ok().map(CgroupPool::new), tasks: Some(CgroupPool::new(tasks)) }
    }

    /// An empty cgroup with the run's limits. Without one, the run is held to its limits by sampling alone.
    pub fn take(&self, launch: &Launch) -> Option<TaskCgroup<'_>> {
        let guests = self.guests.as_ref().filter(|_| launch.confinement.is_some());
        guests.into_iter().chain(&self.tasks).find_map(|pool| pool.take(launch).ok())
    }
}
