//! `gridlb generate`: makes shell completions, man pages and a systemd unit.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::help;
use crate::output::{self, text};

const USER_UNIT: &str = include_str!("../../packaging/user.service");
/// The path of the program in the packaged unit, which is replaced by this binary's path.
const PACKAGED_PROGRAM: &str = "/usr/bin/gridlb";

/// The subcommands of `gridlb generate`.
#[derive(Debug, clap::Subcommand)]
pub enum GenerateCommand {
    /// Print the script that lets a shell complete gridlb's commands
    #[command(
        after_help = "Example:\n  gridlb generate completions fish > ~/.config/fish/completions/gridlb.fish"
    )]
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command
    #[command(after_help = "Example:\n  gridlb generate man ~/.local/share/man/man1")]
    Man {
        /// The folder to write them in, which is created if it is missing
        #[arg(value_name = "FOLDER")]
        folder: PathBuf,
    },
    /// Print a systemd user service that starts this site at boot
    #[command(after_help = "Example:\n  gridlb generate unit > ~/.config/systemd/user/gridlb.service")]
    Unit,
}

pub fn generate(command: GenerateCommand) -> Result<()> {
    match command {
        GenerateCommand::Completions { shell } => {
            // The generator panics if a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut help::command_line(), "gridlb", &mut script);
            output::raw(&script)
        }
        GenerateCommand::Man { folder } => {
            let mut root = help::command_line().disable_help_subcommand(true);
            root.build();
            fs::create_dir_all(&folder).and_then(|()| write_pages(&root, &folder)).with_context(|| {
                format!("cannot write to {}: name a folder of your own", text::path(&folder))
            })
        }
        GenerateCommand::Unit => {
            let program = std::env::current_exe().context("cannot find gridlb's own file")?;
            let unfit = |c: char| c.is_control() || "\"'\\".contains(c);
            let path = program.to_str().filter(|path| !path.contains(unfit)).with_context(|| {
                format!("systemd cannot run {}: move it to a plainer path", text::path(&program))
            })?;
            output::raw(
                USER_UNIT.replace(PACKAGED_PROGRAM, &format!("\"{}\"", path.replace('%', "%%"))).as_bytes(),
            )
        }
    }
}

fn write_pages(command: &clap::Command, folder: &Path) -> std::io::Result<()> {
    let source = format!("gridlb {}", env!("CARGO_PKG_VERSION"));
    // The library would set the examples as one paragraph, in which they run together.
    let man = Man::new(command.clone().after_help(None)).source(source);
    let mut page = Vec::new();
    man.render(&mut page)?;
    let mut examples = Roff::new();
    examples.control("SH", ["EXAMPLES"]).control("nf", []);
    for line in command.get_after_help().map(ToString::to_string).unwrap_or_default().lines().skip(1) {
        examples.text([roman(line.trim_start())]);
    }
    examples.control("fi", []).to_writer(&mut page)?;
    fs::write(folder.join(man.get_filename()), page)?;
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        write_pages(subcommand, folder)?;
    }
    Ok(())
}
