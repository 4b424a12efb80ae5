//! The jobs that were submitted at this site, from submit to their end, wherever they run.

mod dependencies;
mod job;
mod job_table;
mod live_job;
mod parked_tasks;
mod pinned_to_removed_site;
mod progress;
mod reserved_and_bidding;
mod results_folders;
mod site_failures;
mod source_paths;
mod task;
mod task_end;
mod ticket_index;
mod unread_jobs;

pub use self::job::{InputPath, Job};
pub(crate) use self::job_table::JobTable;
pub(crate) use self::live_job::LiveJob;
pub(crate) use self::parked_tasks::{ParkedTask, PendingRecall};
pub use self::progress::JobProgress;
pub(crate) use self::site_failures::JobHistoryAtSite;
pub use self::source_paths::JobSources;
pub(crate) use self::task::OfferTerms;
pub use self::task::{MoveReason, Task, TaskPhase, TaskStage};
pub use self::task_end::{EndState, Landing, StagedFiles, TaskEnd};
pub use self::unread_jobs::QueueUsage;
pub(crate) use self::unread_jobs::UnreadJobs;
