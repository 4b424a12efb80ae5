//! Job and task ids as people type them.

use std::fmt;
use std::str::FromStr;

use common::{JobNo, SiteName};
use serde::{Deserialize, Serialize};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

/// The id of a job, as in `lab-42` or `42`, or of one of its tasks, as in `lab-42.7` or `42.7`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct JobRef {
    pub site: Option<SiteName>,
    pub number: JobNo,
    pub task: Option<u32>,
}

/// The text is not the id of a job or a task.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a job id: write it like lab-42, 42, or lab-42.7 for one task")]
pub struct BadJobRef(String);

impl FromStr for JobRef {
    type Err = BadJobRef;

    fn from_str(text: &str) -> Result<Self, BadJobRef> {
        let parse = || {
            let (job, task) = match text.trim().split_once('.') {
                Some((job, task)) => (job, Some(task.parse().ok()?)),
                None => (text.trim(), None),
            };
            let (site, number) = match job.rsplit_once('-') {
                Some((site, number)) => (Some(site.parse().ok()?), number),
                None => (None, job),
            };
            Some(Self { site, number: JobNo(number.parse::<i64>().ok()?.try_into().ok()?), task })
        };
        parse().ok_or_else(|| BadJobRef(text.into()))
    }
}

impl fmt::Display for JobRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(site) = &self.site {
            write!(f, "{site}-")?;
        }
        write!(f, "{}", self.number.0)?;
        if let Some(task) = self.task {
            write!(f, ".{task}")?;
        }
        Ok(())
    }
}

impl TryFrom<String> for JobRef {
    type Error = BadJobRef;

    fn try_from(text: String) -> Result<Self, BadJobRef> {
        text.parse()
    }
}

impl From<JobRef> for String {
    fn from(id: JobRef) -> Self {
        id.to_string()
    }
}

impl ToSchema for JobRef {}

impl PartialSchema for JobRef {
    fn schema() -> RefOr<Schema> {
        let text = ObjectBuilder::new().schema_type(Type::String).examples(["lab-42"]);
        text.description(Some("A job, as in `lab-42` or `42`, or one of its tasks, as in `lab-42.7`.")).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_reads_back_as_written() {
        for id in ["42", "42.0", "lab-42", "node-1-42.7"] {
            assert_eq!(id.parse::<JobRef>().unwrap().to_string(), id);
        }
        for id in ["", "lab", "lab-", "-1", "lab-1.", "lab-1.2.3", "a/b-1", "9223372036854775808"] {
            assert!(id.parse::<JobRef>().is_err(), "{id}");
        }
    }
}
