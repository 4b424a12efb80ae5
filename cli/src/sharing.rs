//! `gridlb reserve` and `gridlb credits`: reserve cores ahead of time, and show or grant the credits that jobs bid
//! with.

use std::time::Duration;

use anyhow::{Context, Result};
use api::{Client, Grant, JobRef, NewReservation, duration};
use common::{SiteName, limits};
use jiff::Timestamp;

use crate::output::{self, OutputFormat};
use crate::time_parser;

/// The options of `gridlb reserve`.
#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct ReserveArgs {
    #[command(subcommand)]
    command: Option<ReserveCommand>,
    /// Cores to hold, at each site
    #[arg(long, required = true, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(limits::CORES)))]
    cores: Option<u32>,
    /// How long to hold them, such as 90m
    #[arg(long = "for", required = true, value_name = "TIME", value_parser = duration::parse)]
    length: Option<Duration>,
    /// The earliest start: a span from now such as 2h, or a date and time such as "2027-05-01 09:00" [default: now]
    #[arg(long, value_name = "WHEN", value_parser = time_parser::parse)]
    from: Option<Timestamp>,
    /// The latest end [default: none, and it starts as early as it can]
    #[arg(long, value_name = "WHEN", value_parser = time_parser::parse)]
    by: Option<Timestamp>,
    /// Hold them there (repeatable: at all, or at none) [default: here]
    #[arg(long = "site", value_name = "NAME")]
    sites: Vec<SiteName>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, clap::Subcommand)]
enum ReserveCommand {
    /// List the reservations that were made here, or hold cores here
    #[command(after_help = "Example:\n  gridlb reserve list --json")]
    List(OutputFormat),
    /// Give up a reservation at all of its sites. Its jobs carry on as ordinary ones
    #[command(after_help = "Example:\n  gridlb reserve cancel lab-7")]
    Cancel {
        /// The reservation, as `gridlb reserve list` names it
        id: JobRef,
        #[command(flatten)]
        format: OutputFormat,
    },
}

/// The options of `gridlb credits`.
#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct CreditsArgs {
    #[command(subcommand)]
    command: Option<CreditsCommand>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, clap::Subcommand)]
enum CreditsCommand {
    /// Add credits to an account at this site
    #[command(after_help = "Example:\n  gridlb credits grant ada@lab 500")]
    Grant {
        /// A user of this site, or USER@SITE
        account: String,
        /// How many to add
        #[arg(allow_negative_numbers = true, value_parser = amount)]
        credits: f64,
        #[command(flatten)]
        format: OutputFormat,
    },
}

pub async fn reserve(client: &Client, args: ReserveArgs) -> Result<()> {
    match args.command {
        Some(ReserveCommand::List(format)) => format.print(&client.reservations().await?),
        Some(ReserveCommand::Cancel { id, format }) => {
            format.print(&output::CancelledReservation(client.cancel_reservation(&id).await?))
        }
        None => {
            let (cores, length) = args.cores.zip(args.length).context("give --cores and --for")?;
            let (seconds, from) =
                (duration::whole_seconds(length), Some(args.from.unwrap_or_else(time_parser::now)));
            let made = client
                .reserve(&NewReservation { cores, seconds, from, by: args.by, sites: args.sites })
                .await?;
            if made.sites.iter().any(|site| Some(site) != made.id.site.as_ref()) {
                output::notice(
                    "at another site, the cores that its own tasks hold at the start come only as those tasks end, \
                     unless its owner has set others_may_suspend",
                );
            }
            args.format.print(&made)
        }
    }
}

pub async fn credits(client: &Client, args: CreditsArgs) -> Result<()> {
    match args.command {
        Some(CreditsCommand::Grant { account, credits, format }) => {
            format.print(&client.grant(&Grant { account, credits }).await?)
        }
        None => args.format.print(&client.ledger().await?),
    }
}

/// Parses a number of credits, which must be above zero.
pub fn amount(text: &str) -> Result<f64, String> {
    match text.trim().parse::<f64>() {
        Ok(amount) if amount.is_finite() && amount > 0.0 => Ok(amount),
        Ok(amount) if amount <= 0.0 => {
            Err("credits cannot be negative or zero: give a number such as 100".into())
        }
        _ => Err("not a number of credits: write it like 100 or 2.5".into()),
    }
}
