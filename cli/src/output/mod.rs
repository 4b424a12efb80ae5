//! Prints what commands have to say: results on stdout, as text or JSON, and all else on stderr.

mod api_access;
mod doctor;
mod guests;
mod jobs;
mod sharing;
pub mod sim;
mod sim_experiments;
mod sites;
pub mod table;
pub mod text;

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

pub use self::sharing::CancelledReservation;
pub use api_access::RevokedToken;
pub use jobs::{ArrayDetails, describe_counts, describe_end, describe_note};
pub use sites::StartedSite;

/// A command's result, which can be printed as text. With `--json` it is serialised instead.
pub trait CommandOutput: Serialize {
    /// Returns the result as text. Anything that a user chose must go through [`text::escape_controls`].
    fn lines(&self) -> Vec<String>;

    /// Returns the remarks to print on stderr after the text.
    fn hints(&self) -> Vec<String> {
        Vec::new()
    }
}

/// The `--json` option, which chooses how a result is printed.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct OutputFormat {
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl OutputFormat {
    pub fn print(self, report: &impl CommandOutput) -> Result<()> {
        let written = self.write(report, BufWriter::new(io::stdout().lock()));
        if written.is_ok() && !self.json {
            for hint in report.hints() {
                notice(hint);
            }
        }
        ignore_closed_pipe(written)
    }

    fn write(self, report: &impl CommandOutput, mut out: impl Write) -> io::Result<()> {
        if self.json {
            serde_json::to_writer_pretty(&mut out, report)?;
            writeln!(out)?;
        } else {
            for line in report.lines() {
                writeln!(out, "{line}")?;
            }
        }
        out.flush()
    }
}

/// Writes bytes to stdout as they are.
pub fn raw(bytes: &[u8]) -> Result<()> {
    ignore_closed_pipe(io::stdout().write_all(bytes))
}

/// A reader that stops early, such as `head`, does not make the command fail.
fn ignore_closed_pipe(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to stdout"),
    }
}

/// Makes a bar that is drawn only in a terminal. `figure` is indicatif's template for the text between the bar and
/// its message.
pub fn progress_bar(steps: u64, figure: &str) -> Result<ProgressBar> {
    let cells = (console::Term::stderr().size().1 / 4).min(24);
    let style = ProgressStyle::with_template(&format!("{{bar:{cells}}} {figure} {{wide_msg}}"))?;
    Ok(ProgressBar::new(steps).with_style(style).with_finish(ProgressFinish::AndClear))
}

/// Prints one line on stderr.
pub fn notice(message: impl Display) {
    to_stderr(&format!("gridlb: {}", text::escape_controls(&message.to_string())));
}

/// Prints an error and its causes on stderr.
pub fn error(error: &anyhow::Error) {
    let mut message = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        // Many errors already quote their source, ahead of the next step.
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    to_stderr(&format!(
        "gridlb: {}",
        message.lines().map(text::escape_controls).collect::<Vec<_>>().join("\n  ")
    ));
}

/// Prints clap's help or error, worded like gridlb's other errors, and returns the exit code.
pub fn usage(error: &clap::Error) -> ExitCode {
    match error.to_string().strip_prefix("error: ") {
        Some(message) => to_stderr(&format!("gridlb: {}", message.trim_end())),
        None => drop(error.print()),
    }
    ExitCode::from(if error.use_stderr() { 2 } else { 0 })
}

/// Unlike `eprintln!`, this makes one write, and survives a closed stderr.
fn to_stderr(line: &str) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}
