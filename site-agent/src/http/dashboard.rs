//! Serves the dashboard's files from the binary. They hold no data, so they need no token.

use axum::Router;
use axum::http::header::{self, HeaderName};
use axum::routing::get;

/// Only the page's own files run, no string can be parsed as markup, and no other page may frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

const SECURITY_HEADERS: [(HeaderName, &str); 7] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::X_FRAME_OPTIONS, "DENY"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    // An upgraded agent must not meet its predecessor's scripts.
    (header::CACHE_CONTROL, "no-cache"),
];

/// The path, type and text of each file.
macro_rules! files {
    ($($kind:literal: $($name:literal)+;)+) => {
        [
            ("/", "text/html; charset=utf-8", include_str!("../../dashboard/index.html")),
            $($((concat!("/assets/", $name), $kind, include_str!(concat!("../../dashboard/", $name))),)+)+
        ]
    };
}

const FILES: &[(&str, &str, &str)] = &files! {
    "image/svg+xml": "icon.svg";
    "text/css; charset=utf-8": "base.css" "controls.css" "grid.css" "jobs.css" "sites.css";
    "text/javascript; charset=utf-8":
        "actions.js" "api.js" "details.js" "dom.js" "flows.js" "format.js" "grid.js" "job.js" "jobs.js" "keys.js"
        "live.js" "log.js" "main.js" "parts.js" "sharing.js" "shell.js" "sites.js" "tasks.js" "timeline.js";
};

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, &(path, kind, text)| {
        router.route(path, get(async move || (SECURITY_HEADERS, [(header::CONTENT_TYPE, kind)], text)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_of_the_dashboard_is_served() {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/dashboard")).unwrap();
        for file in folder.map(|entry| entry.unwrap().path()) {
            let text = std::fs::read_to_string(&file).unwrap();
            assert!(FILES.iter().any(|&(.., served)| served == text), "{} is not in FILES", file.display());
        }
    }
}
