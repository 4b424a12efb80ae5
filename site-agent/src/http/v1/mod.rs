//! The routes under `/api/v1`. Each handler parses its request, calls an operation and replies.
//!
//! The handlers' names and doc comments go into the OpenAPI document.

mod access;
mod activity;
mod arrays;
mod checkup;
mod credits;
mod events;
mod explain;
mod guests;
mod job_control;
mod jobs;
mod logs;
mod reservations;
mod results;
mod retry;
mod sites;
mod stdin;
mod submit;

use utoipa_axum::routes;

use super::Routes;
pub use events::StatusCache;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(sites::status))
        .routes(routes!(checkup::checkup))
        .routes(routes!(sites::list_sites))
        .routes(routes!(sites::show_site))
        .routes(routes!(sites::change_site))
        .routes(routes!(sites::invite))
        .routes(routes!(sites::list_queues))
        .routes(routes!(guests::list_guests))
        .routes(routes!(guests::end_guests))
        .routes(routes!(guests::clear_guests))
        .routes(routes!(reservations::list_reservations, reservations::reserve))
        .routes(routes!(reservations::cancel_reservation))
        .routes(routes!(credits::ledger, credits::grant))
        .routes(routes!(events::events))
        .routes(routes!(activity::activity))
        .routes(routes!(activity::flows))
        .routes(routes!(jobs::list_jobs, submit::submit))
        .routes(routes!(jobs::show_job, job_control::adjust))
        .routes(routes!(jobs::wait))
        .routes(routes!(jobs::summaries))
        .routes(routes!(explain::explain))
        .routes(routes!(arrays::overview))
        .routes(routes!(arrays::outputs))
        .routes(routes!(logs::logs))
        .routes(routes!(stdin::send_stdin))
        .routes(routes!(stdin::hold_stdin))
        .routes(routes!(results::results))
        .routes(routes!(results::file))
        .routes(routes!(job_control::cancel))
        .routes(routes!(retry::retry))
        .routes(routes!(job_control::change_many))
        .routes(routes!(job_control::prune))
        .routes(routes!(access::me))
        .routes(routes!(access::list_tokens, access::create_token))
        .routes(routes!(access::revoke_token))
        .routes(routes!(access::open_listener))
}
