//! The values of `sbatch`'s options: counts, GPUs and dependencies.

use std::str::FromStr;

/// Why the value of an option cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SbatchValueError {
    #[error("not a time")]
    Time,
    #[error("not a count")]
    Count,
    #[error("not a whole number")]
    Integer,
    #[error("not a number of GPUs")]
    GpuCount,
    #[error("gridlb schedules GPUs of one kind, and no other resource")]
    SeveralResources,
    #[error("the only such resource here is gpu")]
    UnknownResource,
    #[error("a job can only wait for others to succeed")]
    DependencyKind,
    #[error("{0:?} is not a job id")]
    JobId(String),
}

/// The GPUs that an option asks for.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct GpuRequest {
    pub count: u32,
    pub model: Option<String>,
}

/// Reads a whole number from 1.
pub fn count(text: &str) -> Result<u32, SbatchValueError> {
    text.parse().ok().filter(|&count| count > 0).ok_or(SbatchValueError::Count)
}

/// Reads a whole number that may be negative.
pub fn integer(text: &str) -> Result<i32, SbatchValueError> {
    text.parse().map_err(|_| SbatchValueError::Integer)
}

/// Reads `--nice`, which means 100 when it has no value.
pub fn nice(text: &str) -> Result<i32, SbatchValueError> {
    if text.is_empty() { Ok(100) } else { integer(text) }
}

/// Reads the fewest nodes that `--nodes` allows, from `2`, `2-4` or `2,4`.
pub fn min_nodes(text: &str) -> Result<u32, SbatchValueError> {
    count(text.split(['-', ',']).next().unwrap_or(text))
}

/// Reads `2` or `a100:2`.
pub fn gpus(text: &str) -> Result<GpuRequest, SbatchValueError> {
    let (model, count) = text.split_once(':').map_or((None, text), |(model, count)| (Some(model), count));
    let count = count.parse().map_err(|_| SbatchValueError::GpuCount)?;
    Ok(GpuRequest { count, model: model.map(Into::into) })
}

/// Reads `gpu`, `gpu:2`, `gpu:a100` or `gpu:a100:2`.
pub fn gres(text: &str) -> Result<GpuRequest, SbatchValueError> {
    match text.strip_prefix("gres/").unwrap_or(text).split(':').collect::<Vec<_>>()[..] {
        _ if text.eq_ignore_ascii_case("none") => Ok(GpuRequest::default()),
        _ if text.contains(',') => Err(SbatchValueError::SeveralResources),
        ["gpu"] => gpus("1"),
        ["gpu", last] => gpus(last).or_else(|_| gpus(&format!("{last}:1"))),
        ["gpu", model, count] => gpus(&format!("{model}:{count}")),
        _ => Err(SbatchValueError::UnknownResource),
    }
}

/// Reads the ids of the jobs that must succeed first, from `afterok:1:2,afterok:3`.
pub fn dependencies<Id: FromStr>(text: &str) -> Result<Vec<Id>, SbatchValueError> {
    let mut jobs = Vec::new();
    for part in text.split(',') {
        let ids = part.strip_prefix("afterok:").filter(|ids| !ids.contains('?'));
        for id in ids.ok_or(SbatchValueError::DependencyKind)?.split(':') {
            jobs.push(id.parse().map_err(|_| SbatchValueError::JobId(id.into()))?);
        }
    }
    Ok(jobs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_may_have_a_model_and_a_count() {
        let read = |text| gres(text).map(|gpus| (gpus.count, gpus.model.unwrap_or_default())).ok();
        assert_eq!(["gpu", "gpu:2"].map(read), [Some((1, "".into())), Some((2, "".into()))]);
        assert_eq!(
            ["gpu:a100", "gpu:a100:4"].map(read),
            [Some((1, "a100".into())), Some((4, "a100".into()))]
        );
        assert_eq!(["mps:50", "gpu:1,lscratch:10"].map(read), [None, None]);
    }
}
