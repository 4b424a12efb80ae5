//! Directives that say where a job runs and writes its output.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use common::SlurmStyle;

use super::directives::PendingDirectives;
use crate::submit::{JobArgs, existing_dir};

const DEV_NULL: &str = "/dev/null";

pub fn apply(directives: &mut PendingDirectives, args: &mut JobArgs, here: &Path) -> SlurmStyle {
    let is_fresh = args.workdir.is_none() && args.moves_files();
    if args.workdir.is_none() && !is_fresh {
        let dir = directives.take("chdir", |dir| {
            existing_dir(&here.join(dir)).map_err(|_| "no such directory: make it, or give --workdir".into())
        });
        args.workdir = Some(dir.unwrap_or_else(|| here.into()));
    }
    directives.drop_if(true, &["chdir"]);
    directives.take("input", |path| match path {
        DEV_NULL => Ok(()),
        _ => Err(
            "a batch job takes no file as its standard input: redirect it in the script, with `exec < FILE`"
                .into(),
        ),
    });

    // A fresh directory has no folders, and only what is in it comes home.
    let pattern = |text: &str| match text.rsplit('/').next().unwrap_or_default() {
        "" => Err("not a file's name: write it like slurm-%j.out".into()),
        _ if text.eq_ignore_ascii_case("none") => Ok(DEV_NULL.into()),
        name if is_fresh && text != DEV_NULL => Ok(name.into()),
        _ => Ok(text.to_owned()),
    };
    let is_array = args.array.is_some() || args.each_line.is_some();
    let usual = if is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" };
    let output = directives.take("output", pattern).unwrap_or(usual.into());
    let error = directives.take("error", pattern).filter(|error| *error != output);
    let append = directives.take("open-mode", |mode| match mode {
        "append" | "truncate" => Ok(mode == "append"),
        _ => Err("not a mode: write append or truncate".into()),
    });
    let style = SlurmStyle { output, error, append: append.unwrap_or(false), is_array };
    if !args.output.is_empty() {
        args.output.extend(files(&style).map(wildcard));
    }
    style
}

pub fn notice(style: &SlurmStyle, workdir: Option<&Path>, here: &Path) -> String {
    let files = Some(files(style).collect::<Vec<_>>().join(" and ")).filter(|files| !files.is_empty());
    let files = files.unwrap_or(DEV_NULL.into());
    let Some(dir) = workdir else {
        return format!(
            "this Slurm script runs in a fresh directory, and its output comes with its results, as {files}"
        );
    };
    let dir = if dir == here { "this directory".into() } else { dir.display().to_string() };
    format!(
        "this Slurm script runs in {dir}, with its output in {files}. To let it move, --share the directory \
         between sites, or name what it reads with --input"
    )
}

/// Without them the job would fail at its start, perhaps hours later.
pub fn make_folders(style: &SlurmStyle, workdir: &Path) -> Result<()> {
    let folders = files(style).filter_map(|pattern| Some(pattern.rsplit_once('/')?.0));
    for folder in folders.filter(|folder| !folder.contains(['%', '\\'])) {
        fs::create_dir_all(workdir.join(folder)).map_err(|error| {
            anyhow!("cannot make {folder:?} for the job's output: {error}: change the script's --output or --error")
        })?;
    }
    Ok(())
}

fn files(style: &SlurmStyle) -> impl Iterator<Item = &str> {
    [&style.output].into_iter().chain(&style.error).map(String::as_str).filter(|&file| file != DEV_NULL)
}

/// `out-%3a.txt` gives `out-*.txt`.
fn wildcard(pattern: &str) -> PathBuf {
    let mut parts = pattern.split('%');
    let mut name = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        if !name.ends_with('*') {
            name.push('*');
        }
        name.extend(part.chars().skip_while(char::is_ascii_digit).skip(1));
    }
    name.into()
}
