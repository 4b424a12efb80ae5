//! Routes that download the files that a job made.

use std::io::{self, Write};

use api::{FileQuery, JobRef};
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::Response;

use crate::disk::chunks::from_writer;
use crate::http::ServerState;
use crate::http::params::{JobIdParam, QueryParams};
use crate::http::reply::octet_stream;
use crate::http::server::stream_limit::StreamPermit;
use crate::ops::{self, Caller, RequestError};

/// The files that an ended job or task made, as a tar archive
///
/// For a whole array, each task's are in a folder named by its index.
#[utoipa::path(
    get,
    path = "/jobs/{id}/results",
    params(("id" = JobRef, Path)),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn results(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
) -> Result<Response, RequestError> {
    let archive = ops::results::find_archive(&server.agent, caller, &id?.0).await?;
    let permit = server.downloads.take(caller)?;
    Ok(download(permit, move |out| archive.write(out)))
}

/// One file that an ended task made
#[utoipa::path(
    get,
    path = "/jobs/{id}/file",
    params(("id" = JobRef, Path), FileQuery),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn file(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
    query: QueryParams<FileQuery>,
) -> Result<Response, RequestError> {
    let (Path(id), Query(FileQuery { path })) = (id?, query?);
    let folder = ops::results::find_task_folder(&server.agent, caller, &id).await?;
    let permit = server.downloads.take(caller)?;
    let mut file = folder.open_file(path).await?;
    Ok(download(permit, move |out| io::copy(&mut file, out).map(drop)))
}

/// Streams what `write` writes on a thread of its own, which holds the permit until it is done.
fn download(
    permit: StreamPermit,
    write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()> + Send + 'static,
) -> Response {
    octet_stream(Body::from_stream(from_writer(move |out| {
        let _permit = permit;
        write(out)
    })))
}
