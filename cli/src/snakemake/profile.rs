//! Writes the profile: its settings, and the executable that Snakemake cancels with.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use crate::output::{self, text};

/// Writes the profile in `folder`. `site` is the state directory to use, or `None` to choose it at each call.
pub fn write(folder: &Path, site: Option<&Path>) -> Result<()> {
    let folder = std::path::absolute(folder).context("name a folder for the profile")?;
    let program = std::env::current_exe().context("cannot find gridlb's own file")?;
    let mut gridlb = format!("exec {}", text::quote(literal(&program)?));
    if let Some(site) = site {
        gridlb += &format!(" --dir {}", text::quote(literal(site)?));
    }
    let cancel = folder.join("cancel");
    // A JSON string is a YAML one too.
    let [submit, status, cancel_path] = [
        format!("{gridlb} snakemake submit"),
        format!("{gridlb} snakemake status"),
        literal(&cancel)?.into(),
    ]
    .map(Value::String);
    let settings = format!(
        "# Written by `gridlb snakemake profile`. Write it again if gridlb or this folder moves.
executor: cluster-generic
cluster-generic-submit-cmd: {submit}
cluster-generic-status-cmd: {status}
cluster-generic-cancel-cmd: {cancel_path}

# Jobs that are queued or running at once.
jobs: 100
# Otherwise Snakemake gives every rule a guess of 1 to 8 GB, which would become its limit.
default-resources:
  mem_mb: 0
seconds-between-status-checks: 2
max-status-checks-per-second: 200
# Seconds for a file that another machine wrote to show here.
latency-wait: 30
"
    );
    let files = [
        (folder.join("config.yaml"), settings, 0o666),
        (cancel, format!("#!/bin/sh\n{gridlb} cancel \"$@\"\n"), 0o777),
    ];
    for (path, ..) in &files {
        ensure!(
            path.symlink_metadata().is_err(),
            "{path:?} exists: delete that profile, or name another folder"
        );
    }
    for (path, text, mode) in files {
        fs::create_dir_all(&folder)
            .and_then(|()| File::options().write(true).create_new(true).mode(mode).open(&path))
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .map_err(|error| {
                anyhow!("cannot write {path:?}: {error}: name a folder that you can write in")
            })?;
    }
    output::notice(format!(
        "wrote the profile: run `snakemake --profile {}`",
        text::quote(literal(&folder)?)
    ));
    Ok(())
}

/// Snakemake expands variables and braces in a profile's values, and not all of that can be escaped.
fn literal(path: &Path) -> Result<&str> {
    let is_literal = |path: &&str| !path.contains(['$', '{', '}']) && text::escape_controls(path) == *path;
    path.to_str().filter(is_literal).with_context(|| {
        format!("Snakemake would misread {path:?}: use a UTF-8 path without $, braces or control characters")
    })
}
