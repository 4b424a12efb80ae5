//! The options of `submit` and `run`.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use api::{JobRef, duration, size};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use common::{Indices, JobClass, SiteName, limits};

use super::environment::EnvOption;

/// The job that the command line of `submit` or `run` describes.
#[derive(Debug, clap::Args)]
pub struct JobArgs {
    /// A name for the job, which `gridlb jobs` shows [default: the program's name]
    #[arg(long)]
    pub(super) name: Option<String>,
    /// Cores for each task [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(limits::CORES)))]
    pub(super) cores: Option<u32>,
    /// Memory for each task, such as 512M or 4G. A task that uses more is stopped
    #[arg(long, alias = "mem", value_name = "SIZE", value_parser = size::parse)]
    pub(super) memory: Option<u64>,
    /// GPUs for each task. Without this, a task sees no GPU
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=i64::from(limits::GPUS)))]
    pub(super) gpus: Option<u32>,
    /// Stop a task that runs for longer than this, such as 90m or 1:30:00
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub(super) time: Option<Duration>,
    /// How long a task should take. It guides scheduling, and is not a limit
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub(super) estimate: Option<Duration>,
    /// Jobs with a higher priority start first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(super) priority: Option<i32>,
    /// Put the job in this queue, from those that `gridlb queues` lists [default: the first that names you]
    #[arg(long, value_name = "NAME")]
    pub(super) queue: Option<String>,
    /// When the job should be finished: a time from now such as 2h, or "2027-05-01 17:00". A --budget is spread
    /// over that time, and a queue that goes by deadlines starts the earliest first
    #[arg(long, value_name = "WHEN", value_parser = crate::time_parser::parse)]
    pub(super) deadline: Option<jiff::Timestamp>,
    /// The most credits that the job may spend, in bidding for cores that others want too
    #[arg(long, value_name = "CREDITS", allow_negative_numbers = true, value_parser = crate::credits::parse_amount)]
    pub(super) budget: Option<f64>,
    /// Whether the job mostly uses the CPU or the disk, for a site that runs the two kinds side by side [default:
    /// learned from its first task]
    #[arg(long, value_parser = class())]
    pub(super) class: Option<JobClass>,
    /// Run on the cores of this reservation, once it begins
    #[arg(long, value_name = "ID")]
    pub(super) reservation: Option<JobRef>,
    /// Run one task for each index, such as 1-100, 1,2,5 or 1-9:2. Each sees GRIDLB_TASK_ID.
    /// 1-100%10 runs ten at once
    #[arg(long, value_name = "INDICES")]
    pub(super) array: Option<ArrayOption>,
    /// Run one task for each line of this file (- for stdin), with the line as its last argument
    #[arg(long, value_name = "FILE", conflicts_with = "array")]
    pub(super) each_line: Option<PathBuf>,
    /// Run at most this many of the tasks at once
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(super) at_once: Option<u32>,
    /// Start only once these jobs have succeeded (repeatable)
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    pub(super) after: Vec<JobRef>,
    /// Start only after `gridlb release`
    #[arg(long)]
    pub(super) hold: bool,
    /// How many more times to try a task that fails or is lost
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u32).range(..=i64::from(limits::RETRIES)))]
    pub(super) retries: u32,
    /// Set an environment variable, or with K alone pass on your own value (repeatable)
    #[arg(long, value_name = "K=V")]
    pub(super) env: Vec<EnvOption>,
    /// A file or folder to copy to wherever the job runs (repeatable). One under the current directory keeps its
    /// relative path, and any other keeps only its name
    #[arg(long, value_name = "PATH", conflicts_with = "workdir")]
    pub(super) input: Vec<PathBuf>,
    /// Copy back only this file, folder or pattern (repeatable) [default: all that the job creates]
    #[arg(long, value_name = "PATH", conflicts_with = "workdir")]
    pub(super) output: Vec<PathBuf>,
    /// Where the files that the job creates go [default: ./gridlb-ID]
    #[arg(long, value_name = "DIR")]
    pub(super) results: Option<PathBuf>,
    /// Run in this directory with your whole environment, and not in a fresh one
    #[arg(long, value_name = "DIR")]
    pub(super) workdir: Option<PathBuf>,
    /// Run at this site and nowhere else
    #[arg(long, value_name = "NAME")]
    pub(super) site: Option<SiteName>,
    /// Run only at a site with this label (repeatable)
    #[arg(long, value_name = "K=V", value_parser = label)]
    pub(super) require: Vec<(String, String)>,
    /// A script, which is copied to wherever the job runs, or a command after `--`. Its arguments follow
    #[arg(value_name = "SCRIPT|COMMAND", required = true, trailing_var_arg = true)]
    pub words: Vec<OsString>,
    /// Whether `--` came before `words`.
    #[arg(skip)]
    pub is_command: bool,
}

impl JobArgs {
    /// Whether `--each-line` names the standard input, as `-` or by a path.
    pub fn has_lines_on_stdin(&self) -> bool {
        let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
        let is_stdin = |path: &Path| path == "-" || identity(path) == identity("/dev/stdin".as_ref());
        self.each_line.as_deref().is_some_and(is_stdin)
    }

    /// Whether the user asked for files to travel, which they do only for a job in a fresh directory.
    pub(super) fn moves_files(&self) -> bool {
        !self.input.is_empty() || !self.output.is_empty() || self.results.is_some()
    }
}

/// The value of `--array`: indices, and perhaps a cap on how many run at once: `1-100%10`.
#[derive(Clone, Debug)]
pub struct ArrayOption {
    pub indices: String,
    pub at_once: Option<u32>,
}

impl FromStr for ArrayOption {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (indices, cap) = text.split_once('%').map_or((text, None), |(indices, cap)| (indices, Some(cap)));
        indices.parse::<Indices>()?;
        let at_once = cap.map(|cap| {
            let count = cap.trim().parse().ok().filter(|&count| count > 0);
            count.context("after % comes how many tasks run at once, from 1: write it like 1-100%10")
        });
        Ok(Self { indices: indices.into(), at_once: at_once.transpose()? })
    }
}

fn class() -> impl TypedValueParser<Value = JobClass> {
    PossibleValuesParser::new(["cpu", "disk"])
        .map(|word| if word == "disk" { JobClass::Disk } else { JobClass::Cpu })
}

/// Reads `KEY=VALUE`.
pub fn label(text: &str) -> Result<(String, String)> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.into(), value.into())).context("write a label as KEY=VALUE")
}
