//! `gridlb reserve`: makes, lists and cancels reservations of cores.

use std::time::Duration;

use anyhow::{Context, Result};
use api::{Client, JobRef, NewReservation, duration};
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
    /// How many cores to reserve at each site
    #[arg(long, required = true, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(limits::CORES)))]
    cores: Option<u32>,
    /// How long to reserve them for, such as 90m
    #[arg(long = "for", required = true, value_name = "TIME", value_parser = duration::parse)]
    length: Option<Duration>,
    /// Start no earlier than this: a time from now such as 2h, or a date and time such as "2027-05-01 09:00"
    /// [default: now]
    #[arg(long, value_name = "WHEN", value_parser = time_parser::parse)]
    from: Option<Timestamp>,
    /// End no later than this [default: no limit, and it starts as early as it can]
    #[arg(long, value_name = "WHEN", value_parser = time_parser::parse)]
    by: Option<Timestamp>,
    /// Reserve at this site (repeatable). With several, you get the cores at all of them or at none [default: this
    /// site]
    #[arg(long = "site", value_name = "NAME")]
    sites: Vec<SiteName>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, clap::Subcommand)]
enum ReserveCommand {
    /// List the reservations that were made at this site, or that use its cores
    #[command(after_help = "Example:\n  gridlb reserve list --json")]
    List(OutputFormat),
    /// Cancel a reservation at all of its sites. Its jobs go on as ordinary jobs
    #[command(after_help = "Example:\n  gridlb reserve cancel lab-7")]
    Cancel {
        /// The reservation's id, as `gridlb reserve list` shows it
        id: JobRef,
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
