//! `gridlb guests`: lists other sites' tasks at this one, ends them, and deletes their files.

use anyhow::Result;
use api::{Client, EndGuests, GuestChoice, JobRef};
use common::SiteName;

use crate::output::OutputFormat;

/// The options of `gridlb guests`.
#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct GuestsArgs {
    #[command(subcommand)]
    command: Option<GuestsCommand>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, clap::Subcommand)]
enum GuestsCommand {
    /// End other sites' tasks here; those with retries run again
    ///
    /// Other tasks may take their place. To keep them all out, use `gridlb site drain NAME --now`.
    #[command(after_help = "Examples:\n  gridlb guests end lab-42.7\n  gridlb guests end --site lab --clear")]
    End {
        #[command(flatten)]
        choice: ChoiceArgs,
        /// Also delete their output and files, instead of sending those home
        #[arg(long)]
        clear: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Delete what other sites' ended tasks have stored here
    ///
    /// A task whose results have not come home yet then fails. This also deletes those sites' cached inputs that no
    /// task here needs.
    #[command(after_help = "Examples:\n  gridlb guests clear lab-42\n  gridlb guests clear --all")]
    Clear {
        #[command(flatten)]
        choice: ChoiceArgs,
        #[command(flatten)]
        format: OutputFormat,
    },
}

/// Which guests a command is about.
#[derive(Debug, clap::Args)]
#[group(required = true, multiple = false)]
struct ChoiceArgs {
    /// A task or a whole job, as `gridlb guests` shows it
    id: Option<JobRef>,
    /// All that come from this site
    #[arg(long, value_name = "NAME")]
    site: Option<SiteName>,
    /// All guests
    #[arg(long)]
    all: bool,
}

impl From<ChoiceArgs> for GuestChoice {
    fn from(ChoiceArgs { id, site, all }: ChoiceArgs) -> Self {
        Self { id, site, all }
    }
}

pub async fn guests(client: &Client, args: GuestsArgs) -> Result<()> {
    match args.command {
        None => args.format.print(&client.guests().await?),
        Some(GuestsCommand::End { choice, clear, format }) => {
            format.print(&client.end_guests(&EndGuests { guests: choice.into(), clear }).await?)
        }
        Some(GuestsCommand::Clear { choice, format }) => {
            format.print(&client.clear_guests(&choice.into()).await?)
        }
    }
}
