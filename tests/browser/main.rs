//! The dashboard in headless Chromium, against real agents. Needs `chromedriver`.
//!
//! Each test leaves its screenshots in `target/tmp/screenshots`.

#[path = "../harness/mod.rs"]
mod harness;

mod access;
mod driver;
mod grid;
mod jobs;
mod safety;
