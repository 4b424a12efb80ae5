//! Reads the submitter's umask, niceness and limits, and works out how much of that a site can give the job.
//!
//! Anyone may ask for anything, so not even a root keeper raises a hard limit or lowers its niceness.

use std::sync::LazyLock;

use common::{InheritedSettings, Note, ProcessLimit, ProcessResource};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getpriority_process, getrlimit, umask};

use crate::sys::{GUEST_NICENESS, ProcessSettings};
use crate::{EnclosingJob, Launch, open_file_limit};

/// The keeper's own limits, which a job has unless they are changed.
static SITE_LIMITS: LazyLock<[(ProcessResource, Rlimit); 7]> =
    LazyLock::new(|| ProcessResource::ALL.map(|resource| (resource, getrlimit(kernel_name(resource)))));
static SITE_NICENESS: LazyLock<i32> = LazyLock::new(niceness);

/// Reads this process's umask, niceness and limits. No other thread may be making a file, since the umask is read by
/// setting it.
pub fn own_process_state(enclosing: &EnclosingJob) -> InheritedSettings {
    let mask = umask(Mode::from_raw_mode(0o077));
    umask(mask);
    let mut limits = Vec::new();
    for resource in ProcessResource::ALL {
        let Rlimit { current: soft, maximum: hard } = getrlimit(kernel_name(resource));
        let limit = ProcessLimit { resource, soft, hard };
        if limit != resource.usual_limit() {
            limits.push(limit);
        }
    }
    let nice = niceness();
    let nice = if enclosing.was_given_niceness(nice) { 0 } else { u8::try_from(nice).unwrap_or(0) };
    InheritedSettings { umask: Some(mask.as_raw_mode() as u16), nice, limits: Some(limits) }
}

/// What the job's process must change to, from the keeper's state.
pub(crate) fn for_job(launch: &Launch) -> ProcessSettings {
    let wanted = &launch.spec.process;
    let mut limits = Vec::new();
    for (resource, site) in *SITE_LIMITS {
        let limit = match wanted.limit(resource) {
            Some(limit) => within(limit, site.maximum),
            None if resource == ProcessResource::Nofile => open_file_limit::for_jobs(),
            None => site,
        };
        if limit != site {
            limits.push(ProcessLimit { resource, soft: limit.current, hard: limit.maximum });
        }
    }
    ProcessSettings {
        umask: wanted.umask,
        niceness: Some(job_niceness(launch)).filter(|&nice| nice > *SITE_NICENESS),
        limits,
    }
}

pub(crate) fn job_niceness(launch: &Launch) -> i32 {
    match launch.spec.process.nice {
        _ if launch.confinement.is_some() => GUEST_NICENESS,
        0 => *SITE_NICENESS,
        nice => SITE_NICENESS.max(nice.into()),
    }
}

/// The soft limits that this site cannot give in full.
pub(crate) fn shortfalls(wanted: &InheritedSettings) -> Vec<Note> {
    let mut notes = Vec::new();
    for (resource, site) in *SITE_LIMITS {
        if let Some((limit, given)) = wanted.limit(resource).zip(site.maximum)
            && within(limit, None).current.is_none_or(|soft| soft > given)
        {
            notes.push(Note::LimitLowered { resource, given });
        }
    }
    notes
}

fn within(limit: ProcessLimit, ceiling: Option<u64>) -> Rlimit {
    let lower = |one: Option<u64>, other: Option<u64>| one.into_iter().chain(other).min();
    let maximum = lower(limit.hard, ceiling);
    Rlimit { current: lower(limit.soft, maximum), maximum }
}

fn niceness() -> i32 {
    getpriority_process(None).unwrap_or(0)
}

pub(crate) fn kernel_name(resource: ProcessResource) -> Resource {
    match resource {
        ProcessResource::As => Resource::As,
        ProcessResource::Core => Resource::Core,
        ProcessResource::Cpu => Resource::Cpu,
        ProcessResource::Data => Resource::Data,
        ProcessResource::Fsize => Resource::Fsize,
        ProcessResource::Nofile => Resource::Nofile,
        ProcessResource::Stack => Resource::Stack,
    }
}
