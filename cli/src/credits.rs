//! `gridlb credits`: shows and grants the credits with which jobs bid for cores.

use anyhow::{Result, bail};
use api::{Client, Grant};

use crate::output::OutputFormat;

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
        /// Who gets them: a user of this site, or USER@SITE for a user of another
        account: String,
        /// How many credits to add
        #[arg(allow_negative_numbers = true, value_parser = parse_amount)]
        credits: f64,
        #[command(flatten)]
        format: OutputFormat,
    },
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
pub fn parse_amount(text: &str) -> Result<f64> {
    match text.trim().parse::<f64>() {
        Ok(amount) if amount.is_finite() && amount > 0.0 => Ok(amount),
        Ok(amount) if amount <= 0.0 => bail!("credits cannot be negative or zero: give a number such as 100"),
        _ => bail!("not a number of credits: write it like 100 or 2.5"),
    }
}
