//! The checks of a new job that need nothing but its request.

use std::path::{Component, Path};
use std::time::Duration;

use api::NewJob;
use common::{BadJob, Indices, limits};

use crate::ops::{LONGEST_SPAN, RequestError, invalid};

/// Refuses a request that is past a limit, or whose names and paths are malformed.
pub fn check_limits(request: &NewJob) -> Result<(), RequestError> {
    let lines = || request.lines.iter().flatten();
    let bounds = [
        (
            request.name.as_ref().map_or(0, String::len),
            limits::JOB_NAME_BYTES,
            "a job's name",
            "bytes: shorten it",
        ),
        (request.retries as usize, limits::RETRIES as usize, "a job", "retries: lower --retries"),
        (request.after.len(), limits::PARENTS, "a job", "parents: join some of them in a job of their own"),
        (request.inputs.len(), limits::INPUTS, "a job", "--input paths: name a folder instead"),
        (request.files.len(), limits::INLINE_FILES, "a request", "files: send them as one archive"),
        (
            lines().map(String::len).max().unwrap_or(0),
            limits::LINE_BYTES,
            "a line for --each-line",
            "bytes: pass the name of a file instead",
        ),
        (lines().map(String::len).sum(), limits::LINES_BYTES, "an --each-line file", "bytes: split it"),
    ];
    if let Some((_, most, what, advice)) = bounds.into_iter().find(|&(count, most, ..)| count > most) {
        return Err(invalid(format!("{what} has at most {most} {advice}")));
    }
    if lines().any(|line| line.contains('\0')) {
        return Err(BadJob::Nul.into());
    }
    if request.stdin && (request.array.is_some() || request.lines.is_some()) {
        return Err(invalid("an array's tasks cannot share standard input: send the data as a file"));
    }
    if request.at_once == Some(0) {
        return Err(invalid(
            "with none running at once, the array would never start: raise the number after %",
        ));
    }
    check_paths(request)
}

fn check_paths(request: &NewJob) -> Result<(), RequestError> {
    let inside =
        |name: &Path| name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    let files = || request.files.iter().map(|file| &file.name);
    let names = || request.inputs.iter().map(|input| &input.name).chain(files());
    if names().any(|name| name.as_os_str().as_encoded_bytes().contains(&0)) {
        return Err(BadJob::Nul.into());
    }
    let outside = names().find(|name| !inside(name));
    if let Some(name) = outside.or_else(|| files().find(|name| name.file_name().is_none())) {
        return Err(invalid(format!("an input cannot be named {name:?}: give a relative path without ..")));
    }
    let paths = [
        &request.workdir,
        &request.results,
        &request.submit_dir,
        &request.script_source,
        &request.lines_source,
    ]
    .into_iter()
    .flatten();
    paths.chain(request.inputs.iter().map(|input| &input.source)).try_for_each(|path| check_path(path))
}

fn check_path(path: &Path) -> Result<(), RequestError> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.len() > limits::PATH_BYTES {
        Err(invalid(format!(
            "a directory's path has at most {} bytes: use a shorter one",
            limits::PATH_BYTES
        )))
    } else if bytes.contains(&0) {
        Err(BadJob::Nul.into())
    } else if path.is_relative() {
        Err(BadJob::Relative(path.into()).into())
    } else {
        Ok(())
    }
}

/// The indices of the job's tasks.
pub fn task_indices(request: &NewJob) -> Result<Indices, RequestError> {
    let tasks = match (&request.array, &request.lines) {
        (Some(_), Some(_)) => return Err(invalid("--each-line numbers the tasks itself: leave out --array")),
        (Some(array), None) => array.parse()?,
        (None, Some(lines)) if lines.is_empty() => {
            return Err(invalid("there are no lines for --each-line: check the file"));
        }
        (None, Some(lines)) => Indices::from(vec![(1, lines.len() as u32)]),
        (None, None) => Indices::one(1),
    };
    if tasks.len() > limits::ARRAY_TASKS {
        return Err(invalid(format!(
            "an array has at most {} tasks: split it into several",
            limits::ARRAY_TASKS
        )));
    }
    Ok(tasks)
}

/// Checks a length of time. `option` names it in the message.
pub fn checked_duration(seconds: Option<f64>, option: &str) -> Result<Option<Duration>, RequestError> {
    let Some(seconds) = seconds else { return Ok(None) };
    let span =
        Duration::try_from_secs_f64(seconds).ok().filter(|span| !span.is_zero() && *span <= LONGEST_SPAN);
    span.map(Some).ok_or_else(|| {
        invalid(format!("a length of time is more than zero and at most ten years: change {option}"))
    })
}
