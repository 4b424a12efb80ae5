//! Reads a request's JSON, within limits on its size and its time.

use std::time::Duration;

use api::{Object, ProblemKind};
use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};
use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;

use crate::http::auth::middleware::while_token_valid;
use crate::ops::{RequestError, invalid};

/// No body but a job's is larger than this.
pub const SMALL_BODY_BYTES: usize = 64 << 10;
/// How long a caller may take to send a body.
const BODY_TIMEOUT: Duration = Duration::from_secs(20);

/// A small JSON body. Its `Content-Type` does not matter: with no cookies, a web page's form carries no rights.
pub struct JsonBody<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = RequestError;

    async fn from_request(request: Request, _: &S) -> Result<Self, RequestError> {
        let refusal =
            || format!("this request has at most {} KiB: split it into several", SMALL_BODY_BYTES >> 10);
        let grant = request.extensions().get().cloned();
        parse(&while_token_valid(grant, read(request.into_body(), SMALL_BODY_BYTES, refusal)).await??)
            .map(Self)
    }
}

/// Reads a whole body. One of more than `most` bytes is refused with the message of `refusal`.
pub async fn read(body: Body, most: usize, refusal: impl Fn() -> String) -> Result<Vec<u8>, RequestError> {
    let check =
        |bytes| if bytes > most as u64 { Err(ProblemKind::TooLarge.because(refusal())) } else { Ok(()) };
    check(body.size_hint().lower())?;
    let reading = async {
        let (mut pieces, mut bytes) = (body.into_data_stream(), Vec::new());
        let broken = |error| invalid(format!("the request broke off ({error}): send it again"));
        while let Some(piece) = pieces.try_next().await.map_err(broken)? {
            check((bytes.len() + piece.len()) as u64)?;
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    };
    let read = tokio::time::timeout(BODY_TIMEOUT, reading).await;
    read.map_err(|_| invalid("the request took too long to arrive: send it again"))?
}

/// Parses a body that must be a JSON object.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, RequestError> {
    let axum::Json(Object(value)) = axum::Json::from_bytes(bytes).map_err(|error| {
        invalid(format!("{}: see /api/v1/openapi.json for this request's form", error.body_text()))
    })?;
    Ok(value)
}
