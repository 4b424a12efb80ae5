//! Applies the directives that say where a job runs and writes its output.

use std::fs;
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use common::SlurmStyle;
use slurm_dialect::output_pattern;

use super::directives::PendingDirectives;
use crate::submit::{JobArgs, existing_dir};

const DEV_NULL: &str = "/dev/null";

/// As in Slurm, the job runs in place, unless the command line asks for files to travel.
pub fn apply(directives: &mut PendingDirectives, args: &mut JobArgs, here: &Path) -> SlurmStyle {
    let is_fresh = args.workdir.is_none() && args.moves_files();
    directives.drop_if(args.workdir.is_some() || is_fresh, &["chdir"]);
    if args.workdir.is_none() && !is_fresh {
        let dir = directives.take("chdir", |dir| {
            existing_dir(&here.join(dir))
                .map_err(|_| anyhow!("no such directory: make it, or give --workdir"))
        });
        args.workdir = Some(dir.unwrap_or_else(|| here.into()));
    }
    directives.take("input", |path| match path {
        DEV_NULL => Ok(()),
        _ => bail!(
            "a batch job takes no file as its standard input: redirect it in the script, with `exec < FILE`"
        ),
    });

    let pattern = |text: &str| match text.rsplit('/').next().unwrap_or_default() {
        "" => bail!("not a file's name: write it like slurm-%j.out"),
        _ if text.eq_ignore_ascii_case("none") => Ok(DEV_NULL.into()),
        // A fresh directory has no folders, and only what is in it comes home.
        name if is_fresh && text != DEV_NULL => Ok(name.into()),
        _ => Ok(text.to_owned()),
    };
    let is_array = args.array.is_some() || args.each_line.is_some();
    let output = directives.take("output", pattern).unwrap_or(output_pattern::default(is_array).into());
    let error = directives.take("error", pattern).filter(|error| *error != output);
    let append = directives.take("open-mode", |mode| match mode {
        "append" | "truncate" => Ok(mode == "append"),
        _ => bail!("not a mode: write append or truncate"),
    });
    let style = SlurmStyle { output, error, append: append.unwrap_or(false), is_array };
    if !args.output.is_empty() {
        args.output.extend(files(&style).map(|pattern| output_pattern::to_glob(pattern).into()));
    }
    style
}

/// Tells the user where the script runs, and where its output goes.
pub fn notice(style: &SlurmStyle, workdir: Option<&Path>, here: &Path) -> String {
    let files: Vec<_> = files(style).collect();
    let files = if files.is_empty() { DEV_NULL.into() } else { files.join(" and ") };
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

/// Makes the folders of the output files. Without them the job would fail at its start, perhaps hours later.
pub fn make_folders(style: &SlurmStyle, workdir: &Path) -> Result<()> {
    let folders = files(style).filter_map(|pattern| Some(pattern.rsplit_once('/')?.0));
    for folder in folders.filter(|folder| output_pattern::is_literal(folder)) {
        fs::create_dir_all(workdir.join(folder)).map_err(|error| {
            anyhow!("cannot make {folder:?} for the job's output: {error}: change the script's --output or --error")
        })?;
    }
    Ok(())
}

fn files(style: &SlurmStyle) -> impl Iterator<Item = &str> {
    [&style.output].into_iter().chain(&style.error).map(String::as_str).filter(|&file| file != DEV_NULL)
}
