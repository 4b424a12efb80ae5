//! Adds the next step to the facts that the layers below report. Those layers name no option or command.

use std::fmt::Display;
use std::io;

use common::cause::{
    EvictionCause, HoldRefusal, InputFault, LossCause, StartDelay, StartFailure, UnfitCause,
};
use common::{BadJob, Note, limits};
use files::BadOutputs;
use scheduler::sharing::BadQueue;
use scheduler::{BadReservation, MembershipError, SiteScope, SubmitError};

use crate::inputs::{StoreInputsError, input_fault};

const PINNED_SITE_LEFT: &str = "its --site and this site are no longer in one grid";
const OR_TRUST: &str = "or its owner can --trust your site";
const CHECK_ACCOUNTS: &str = "check `getent passwd` at the site";

/// An error, a cause or a note that can be worded for a user.
pub trait WithAdvice: Display {
    /// The fact in the terms of the command line, with what the user can do about it.
    fn with_advice(&self) -> String;
}

impl WithAdvice for LossCause {
    fn with_advice(&self) -> String {
        match self {
            Self::PinnedSiteLeft => format!(
                "{PINNED_SITE_LEFT}, and it may have run there before this site's store went back in time"
            ),
            _ => self.to_string(),
        }
    }
}

impl WithAdvice for EvictionCause {
    fn with_advice(&self) -> String {
        let advice = match self {
            Self::Owner | Self::Drained | Self::Cleared => {
                "`gridlb retry` runs it again, and --retries would do so by itself"
            }
            Self::DiskShare => {
                "write less, use another --site, or ask that site's owner to raise --guest-disk"
            }
        };
        format!("{self}: {advice}")
    }
}

impl WithAdvice for StartFailure {
    fn with_advice(&self) -> String {
        let advice = match self {
            Self::Unfit(cause) => return cause.with_advice(),
            Self::BadInput(fault) => return fault.with_advice(),
            Self::PinnedSiteLeft => return PINNED_SITE_LEFT.into(),
            // These causes carry their own advice, and no input would help.
            Self::NoSiteLeft { site, cause } if is_about_the_sandbox(cause) => {
                return format!("{site} cannot run it: {}", cause.with_advice());
            }
            Self::NoSiteLeft { site, cause } => {
                let advice = "Send a program or file with --input and name it by its relative path, as in `--input bin/tool -- bin/tool`, or ask that site's owner to install it, or for --share or --trust";
                return format!("{site} cannot run it: {}. {advice}", cause.with_advice());
            }
            Self::ParentResultsDisplaced { .. } => "move them into place, and retry",
            Self::InputsTooLarge { .. } => "send less, or use another --site",
            Self::InputsOverShare { .. } => {
                "send less, use another --site, or ask that site's owner to raise --guest-disk"
            }
            Self::MountHung { .. } => "retry it once the mount works",
            Self::SlurmEndedFirst { .. } => {
                "check that the nodes share the site's state directory, and can run programs there"
            }
            _ => return self.to_string(),
        };
        format!("{self}: {advice}")
    }
}

fn is_about_the_sandbox(cause: &UnfitCause) -> bool {
    matches!(
        cause,
        UnfitCause::NoSandbox(_)
            | UnfitCause::OriginNotTrusted(_)
            | UnfitCause::GpuInPlainSandbox
            | UnfitCause::GpuDeviceMissing { .. }
            | UnfitCause::GpuDeviceDenied { .. }
            | UnfitCause::GpuIsMigInstance
    )
}

impl WithAdvice for UnfitCause {
    fn with_advice(&self) -> String {
        match self {
            Self::OutlastsDefaultTime { minutes } => {
                format!("it ends a job without --time after {minutes} minutes")
            }
            Self::OverPartitionTime { partition, minutes } => {
                format!("the partition {partition} allows a --time of at most {minutes} minutes")
            }
            Self::OriginNotTrusted(_) => {
                format!(
                    "{self}, and takes jobs only by --trust: `gridlb doctor` there says how to get a sandbox"
                )
            }
            Self::NoSandbox(_) => format!("{self}: `gridlb doctor` there says how to get a sandbox"),
            Self::GpuInPlainSandbox => {
                format!("{self}: `gridlb doctor` there says how to get a full one, {OR_TRUST}")
            }
            Self::GpuDeviceMissing { .. } => format!(
                "{self}: its owner can check the GPU's driver and, for NVIDIA, install nvidia-modprobe or run any \
                 CUDA program once"
            ),
            Self::GpuDeviceDenied { .. } => {
                format!("{self}: root can give that file mode 0666 with a udev rule, {OR_TRUST}")
            }
            Self::GpuIsMigInstance => format!("{self}: its owner can --trust your site"),
            Self::DirNotShared { dir } => format!("it does not --share {dir}"),
            Self::AccountLookupTimeout => format!("{self}: {CHECK_ACCOUNTS}"),
            _ => self.to_string(),
        }
    }
}

impl WithAdvice for StartDelay {
    fn with_advice(&self) -> String {
        match self {
            Self::StateDiskFull | Self::NoRoomForInputs { .. } => format!("{self}: free some space there"),
            Self::GuestsOverShare | Self::NoShareForInputs { .. } => {
                format!("{self}: its owner can free some space, or raise --guest-disk")
            }
            Self::AccountLookupTimeout => format!("{self}: {CHECK_ACCOUNTS}"),
            _ => self.to_string(),
        }
    }
}

impl WithAdvice for HoldRefusal {
    fn with_advice(&self) -> String {
        match self {
            Self::ClockSkew { .. } => format!("{self}: set both by NTP"),
            Self::NumberInUse => format!("{self}; ask again"),
            _ => self.to_string(),
        }
    }
}

impl WithAdvice for InputFault {
    fn with_advice(&self) -> String {
        let advice = match self {
            Self::OuterLink { .. } => {
                "name the link in an --input of its own, or copy the folder with `cp -rL`"
            }
            Self::LinkOutOfResults { .. } => "have that job copy the file instead",
            Self::WrongFiles { .. } => "move those away, and submit again",
        };
        format!("{self}: {advice}")
    }
}

impl WithAdvice for StoreInputsError {
    fn with_advice(&self) -> String {
        match self {
            Self::Input(error) => input_error(error),
            Self::StateDir(..) => self.to_string(),
        }
    }
}

/// Words an error that came from reading a job's inputs.
pub fn input_error(error: &io::Error) -> String {
    input_fault(error).map_or_else(|| error.to_string(), InputFault::with_advice)
}

impl WithAdvice for Note {
    fn with_advice(&self) -> String {
        let advice = match self {
            Self::OutputOverLimit { .. } => "write it to a file, or raise the limit",
            Self::OutputNotStored { .. } => "make room at its site, and retry",
            Self::OutputMissing { .. } => "keep clean-up jobs out of that site's state directory, and retry",
            Self::DiskFull => "make room there, and retry",
            Self::ResultsRemoved { .. } | Self::ClearedByOwner => "`gridlb retry` runs it again",
            Self::HelpersCutOff { .. } => "have the script `wait` for them, or `kill` them",
            Self::HelpersStopped { .. } => "if they had work left, have the script `wait` for them",
            Self::FilesTooDeep { .. } => "write it higher up",
            Self::FileNotKept { .. } => "have the job write a copy of its own, and retry",
            Self::NetworkLimited(_) => {
                "choose another site with --site, or ask that site's owner about --guest-network and --guest-port"
            }
            Self::DataUnsent => "have the job wait for the server's answer",
            Self::LinkToTemporaryFile { .. } => "have the job copy that data instead",
            Self::PatternUnmatched { pattern, others } => {
                let more = if *others == 0 { String::new() } else { format!(" and {others} more") };
                return format!("--output {pattern:?}{more} matched nothing, so all that it wrote came home");
            }
            _ => return self.to_string(),
        };
        format!("{self}: {advice}")
    }
}

impl WithAdvice for BadJob {
    fn with_advice(&self) -> String {
        match self {
            Self::Cores => format!("{self}: change --cores"),
            Self::Variable(_) => format!("{self}: write --env NAME=VALUE"),
            _ => self.to_string(),
        }
    }
}

impl WithAdvice for BadOutputs {
    fn with_advice(&self) -> String {
        match self {
            Self::TooMany => {
                format!("a job has at most {} --output paths: name a folder or a pattern", limits::OUTPUTS)
            }
            Self::Outside(pattern) => format!(
                "--output {pattern:?} is not within the job's directory: give a relative path without .."
            ),
            Self::Malformed { pattern, fault } => format!(
                "--output {pattern:?} is a bad pattern ({fault}): use *, ?, [a-z] and **/, or [[] for a bracket"
            ),
        }
    }
}

impl WithAdvice for SubmitError {
    fn with_advice(&self) -> String {
        let advice = match self {
            Self::Queue(error) => return error.with_advice(),
            Self::TimeLimitTooLong { site, minutes } => {
                let advice = "ask for less, or let the job run at another site";
                return format!("{site} allows a --time of at most {minutes} minutes: {advice}");
            }
            Self::Impossible { scope, .. } => match scope {
                SiteScope::Any => "ask for less, or invite a site that has it",
                SiteScope::Pinned => "ask for less, or choose another --site",
                SiteScope::HomeOnly => {
                    "it runs in place, so ask for less, or --share its directory with a site that has it"
                }
            },
            Self::NoRoute => "open a UDP port at either",
            Self::CannotMove => "start both agents with --share, or name what the job reads with --input",
            Self::QueueFull => "wait for some, or use an array",
            Self::ResultsTaken(_) => "give --results another",
            Self::ReservationOver => "see `gridlb reserve list`",
            Self::ReservationUnfit(_) => "ask for less, or check --site and --share",
        };
        format!("{self}: {advice}")
    }
}

impl WithAdvice for BadQueue {
    fn with_advice(&self) -> String {
        let advice = match self {
            Self::Unknown(_) => "see `gridlb queues`",
            Self::NotMember { .. } => "choose another with --queue, or ask the site's owner",
            Self::Guests => "choose another, or leave out --queue",
            Self::TooWide { .. } => "ask for fewer, or choose another --queue or --site",
        };
        format!("{self}: {advice}")
    }
}

impl WithAdvice for BadReservation {
    fn with_advice(&self) -> String {
        let advice = match self {
            Self::Size => "change --cores or --site",
            Self::Length => "change --for",
            Self::Past => "give a later --from or --by",
            Self::Narrow => return "the time from --from to --by is shorter than --for: widen it".into(),
            Self::Distant => "give an earlier --from",
            Self::TooMany => "cancel some, and try again in an hour",
        };
        format!("{self}: {advice}")
    }
}

impl WithAdvice for MembershipError {
    fn with_advice(&self) -> String {
        let advice = match self {
            Self::NotAdmin => "run the command at the founder, or at a site invited with --admin",
            Self::TooManyInvitations => "reuse one made with --uses",
        };
        format!("{self}: {advice}")
    }
}
