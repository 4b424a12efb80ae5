//! The dashboard in headless Chromium, against real agents. Needs `chromedriver`.
//!
//! Each test leaves its screenshots in `target/tmp/screenshots`.

#[path = "../harness/mod.rs"]
mod harness;

mod driver;
mod grid;
mod injection;
mod jobs;
mod sign_in;
