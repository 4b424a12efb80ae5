//! Tests that keep the manual in step with the command line: they generate its commands and limits, and parse what
//! it quotes.

mod commands;
mod limits;
#[path = "../../../tests/e2e/manual/page.rs"]
mod page;
mod quoted_commands;
