//! `GET /openapi.json`: the document that the routes generate, with what they all have in common.

use std::sync::LazyLock;

use api::Problem;
use axum::http::header;
use axum::response::IntoResponse;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, ResponseBuilder};

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "gridlb", description = "Batch jobs on a grid, as one of its sites sees them."),
    security(("token" = [])),
    components(schemas(Problem, api::JobRef, api::SiteAction, common::Channel)),
)]
struct DocumentBase;

const FAILURES: [(&str, &str); 3] = [
    ("401", "The token is missing, unknown, revoked or expired"),
    ("4XX", "The request was refused, and changed nothing"),
    ("503", "The site cannot do this now, but may later"),
];

/// This document
#[utoipa::path(get, path = "/api/v1/openapi.json", security(()), responses((status = OK, body = Object)))]
pub async fn document() -> impl IntoResponse {
    // It is made once, since any stranger may ask for it.
    static TEXT: LazyLock<String> = LazyLock::new(|| {
        // The formats' registry has `uint32`, which utoipa misspells.
        serde_json::json!(generate()).to_string().replace(r#""format":"u-int"#, r#""format":"uint"#)
    });
    ([(header::CONTENT_TYPE, "application/json")], TEXT.as_str())
}

fn generate() -> OpenApi {
    let mut document = <DocumentBase as utoipa::OpenApi>::openapi();
    document.merge(super::authenticated_routes().merge(super::public_routes()).into_openapi());
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", scheme);
    let paths = document.paths.paths.values_mut();
    for operation in
        paths.flat_map(|path| [&mut path.get, &mut path.post, &mut path.patch, &mut path.delete]).flatten()
    {
        // By default the tag is the handler's module, which means nothing to a client.
        operation.tags = None;
        for (status, meaning) in FAILURES {
            let problem = Content::new(Some(Ref::from_schema_name("Problem")));
            let response = ResponseBuilder::new().description(meaning).content("application/json", problem);
            operation.responses.responses.insert(status.into(), response.into());
        }
    }
    document
}
