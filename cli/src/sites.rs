//! `gridlb invite` and `gridlb site`: add, drain, resume and remove the grid's sites.

use std::time::Duration;

use anyhow::Result;
use api::{Client, NewInvitation, SiteAction, duration};
use common::SiteName;

use crate::output::{self, OutputFormat, text};

/// The options of `gridlb invite`.
#[derive(Debug, clap::Args)]
pub struct InviteArgs {
    /// How many machines may join with the token
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    uses: u32,
    /// How long the token works, such as 10m or 2d
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = duration::parse)]
    expires: Duration,
    /// Let the new sites invite and remove other sites
    #[arg(long)]
    admin: bool,
    #[command(flatten)]
    format: OutputFormat,
}

/// The subcommands of `gridlb site`.
#[derive(Debug, clap::Subcommand)]
pub enum SiteCommand {
    /// Stop a site from starting jobs; those that are running there finish
    #[command(after_help = "Examples:\n  gridlb site drain hpc\n  gridlb site drain desk --now")]
    Drain {
        #[command(flatten)]
        site: OneSiteArgs,
        /// Also end the tasks that other sites have there; its own jobs still finish
        #[arg(long)]
        now: bool,
    },
    /// Let a drained site start jobs again
    #[command(after_help = "Example:\n  gridlb site resume hpc")]
    Resume(OneSiteArgs),
    /// Remove a site from the grid for good; its unfinished jobs from other sites end as lost
    #[command(after_help = "Example:\n  gridlb site remove old-laptop")]
    Remove(OneSiteArgs),
}

/// The options of a command that takes one site.
#[derive(Debug, clap::Args)]
pub struct OneSiteArgs {
    /// The site's name, as `gridlb status` shows it
    name: SiteName,
    #[command(flatten)]
    format: OutputFormat,
}

/// Returns the invitation that `gridlb invite` asks for when it is given no options.
pub fn default_invitation() -> NewInvitation {
    NewInvitation { uses: 1, expires_seconds: 24 * 3600, admin: false }
}

pub async fn invite(client: &Client, InviteArgs { uses, expires, admin, format }: InviteArgs) -> Result<()> {
    let expires_seconds = duration::whole_seconds(expires);
    let invitation = client.invite(&NewInvitation { uses, expires_seconds, admin }).await?;
    format.print(&invitation)?;
    output::notice(format!(
        "this token admits {} until {}: on the new machine, run `gridlb start --join TOKEN`",
        text::count(uses.into(), "site"),
        text::local_time(invitation.expires)
    ));
    Ok(())
}

pub async fn change(client: &Client, command: SiteCommand) -> Result<()> {
    let (action, site) = match command {
        SiteCommand::Drain { site, now: true } => {
            return site.format.print(&client.drain_now(&site.name).await?);
        }
        SiteCommand::Drain { site, now: false } => (SiteAction::Drain, site),
        SiteCommand::Resume(site) => (SiteAction::Resume, site),
        SiteCommand::Remove(site) => (SiteAction::Remove, site),
    };
    site.format.print(&client.change_site(&site.name, action).await?)
}
