//! Reads the file of `--each-line`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use common::limits;

/// Returns one line for each task. The path `-` is the standard input.
pub fn read(path: &Path) -> Result<Vec<String>> {
    let source: io::Result<Box<dyn Read>> = if path == "-" {
        Ok(Box::new(io::stdin()))
    } else {
        File::open(path).map(|file| Box::new(file) as _)
    };
    let mut bytes = Vec::new();
    source.and_then(|source| source.take(limits::LINES_BYTES as u64 + 1).read_to_end(&mut bytes)).map_err(
        |error| anyhow!("cannot read {path:?}: {error}: give --each-line a text file, or - for stdin"),
    )?;
    ensure!(
        bytes.len() <= limits::LINES_BYTES,
        "{path:?} is over {} MiB: split it",
        limits::LINES_BYTES >> 20
    );
    let text = api::text::decode(bytes).map_err(|error| anyhow!("{path:?} {error}"))?;
    let lines = api::text::task_lines(&text);
    if let Some((number, _)) = lines.clone().find(|(_, line)| line.ends_with(' ')) {
        crate::output::notice(format!(
            "{path:?}, line {number}: the space at its end is part of the argument"
        ));
    }
    Ok(lines.map(|(_, line)| line.into()).collect())
}
