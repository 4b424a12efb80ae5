//! Parses a grid's TOML file into its tables, and points errors at the line that caused them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use common::SiteName;
use serde::Deserialize;
use toml::Spanned;

use super::values::{
    ArrivalRate, CoreCount, CoreSpeed, EstimateError, InputSize, JobCount, JobWidth, LinkBandwidth,
    LinkDelay, OfferedLoad, Percent, QueueMember, QueuePolicy, RunTimeSpread, Seed, TimeSpan, TraceTime,
    UserCount,
};
use super::{ReplayInputError, limits};

/// The whole file, as it was written.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GridFile {
    pub seed: Option<Seed>,
    pub site: Vec<SiteTable>,
    pub link: Vec<LinkTable>,
    pub failure: Vec<FailureTable>,
}

/// One `[[site]]` table.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[site]] table")]
pub struct SiteTable {
    pub name: Spanned<SiteName>,
    pub cores: CoreCount,
    pub speed: Option<CoreSpeed>,
    #[serde(default, alias = "neighbors")]
    pub neighbours: Vec<Spanned<SiteName>>,
    pub delay: Option<LinkDelay>,
    pub bandwidth: Option<LinkBandwidth>,
    pub input: Option<InputSize>,
    pub trace: Option<Spanned<PathBuf>>,
    pub workload: Option<WorkloadTable>,
    #[serde(default)]
    pub queues: BTreeMap<String, QueueTable>,
    pub grace: Option<TimeSpan>,
    #[serde(default)]
    pub suspend_guests: bool,
}

/// One entry of a site's `queues`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { members = [1, 2], quota = 70 }")]
pub struct QueueTable {
    #[serde(default)]
    pub members: Vec<QueueMember>,
    pub quota: Option<Percent>,
    pub limit: Option<Percent>,
    pub shareable: Option<bool>,
    pub policy: Option<QueuePolicy>,
}

/// A site's `workload`, from which its jobs are generated.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { jobs = 1000, load = 0.8 }")]
pub struct WorkloadTable {
    pub jobs: Option<JobCount>,
    pub duration: Option<TimeSpan>,
    pub load: Option<OfferedLoad>,
    pub rate: Option<ArrivalRate>,
    pub mean_run: Option<TimeSpan>,
    pub spread: Option<RunTimeSpread>,
    pub widths: Option<Vec<JobWidth>>,
    pub users: Option<UserCount>,
    pub estimate_error: Option<EstimateError>,
    pub seed: Option<Seed>,
}

/// One `[[link]]` table, which sets the link between two sites.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[link]] table")]
pub struct LinkTable {
    pub between: Spanned<Vec<Spanned<SiteName>>>,
    pub delay: Option<LinkDelay>,
    pub bandwidth: Option<LinkBandwidth>,
}

/// One `[[failure]]` table, which takes a site down for a while.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[failure]] table")]
pub struct FailureTable {
    pub site: Spanned<SiteName>,
    pub at: Spanned<TraceTime>,
    pub lasts: TimeSpan,
}

/// The file's path and text, kept so that an error can name its line.
pub struct GridFileText<'a> {
    pub path: &'a Path,
    pub text: String,
}

impl<'a> GridFileText<'a> {
    pub fn read(path: &'a Path) -> Result<Self, ReplayInputError> {
        let text = File::open(path)
            .and_then(|file| io::read_to_string(file.take(limits::GRID_BYTES + 1)))
            .map_err(|error| ReplayInputError::Unreadable(path.into(), error))?;
        let source = Self { path, text };
        if source.text.len() as u64 > limits::GRID_BYTES {
            let mib = limits::GRID_BYTES >> 20;
            return Err(source.file_error(format!("the file is over {mib} MiB: give a grid's TOML file")));
        }
        Ok(source)
    }

    pub fn parse(&self) -> Result<GridFile, ReplayInputError> {
        toml::from_str(&self.text).map_err(|error| {
            let cause = error.message().replace(" field `", " key `");
            let advice = if cause.starts_with("missing key") {
                ": add it to this table"
            } else if cause.ends_with("expected a sequence") {
                ": write a list as [\"a\", \"b\"], and a table's title as [[site]]"
            } else if cause.starts_with("duplicate key") {
                ": keep one of them"
            } else if cause.starts_with("invalid type") || cause.contains(", expected") {
                ": correct it; `gridlb sim --help` shows the form"
            } else {
                ""
            };
            self.error_at_offset(error.span().map_or(0, |span| span.start), format!("{cause:.400}{advice}"))
        })
    }

    pub fn error_at<T>(&self, value: &Spanned<T>, problem: impl Display) -> ReplayInputError {
        self.error_at_offset(value.span().start, problem)
    }

    pub fn file_error(&self, problem: impl Display) -> ReplayInputError {
        ReplayInputError::File(self.path.into(), problem.to_string())
    }

    fn error_at_offset(&self, offset: usize, problem: impl Display) -> ReplayInputError {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() as u64;
        ReplayInputError::Line { path: self.path.into(), line, problem: problem.to_string() }
    }
}
