//! `gridlb token` and `gridlb api`: give a program access to a site's HTTP API.

use std::time::Duration;

use anyhow::{Context, Result};
use api::{Client, NewToken, RevokeQuery, Scope, duration};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;

use crate::output::{self, CommandOutput, OutputFormat};

/// The subcommands of `gridlb token`.
#[derive(Debug, clap::Subcommand)]
pub enum TokenCommand {
    /// Print a new token, with which a program can use the API as you
    #[command(after_help = "Examples:
  gridlb token create prometheus
  gridlb token create laptop --scope full --expires 30d")]
    Create {
        /// A name for the token, such as the program that will use it
        name: String,
        /// A read token can only look; a full token can run any command as you
        #[arg(long, default_value = "read", value_parser = scope())]
        scope: Scope,
        /// How long it lasts, such as 8h or 30d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = duration::parse)]
        expires: Option<Duration>,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// List your tokens; the site's owner sees everyone's
    #[command(after_help = "Example:\n  gridlb token list")]
    List(OutputFormat),
    /// Make a token stop working, and close its open streams
    #[command(after_help = "Example:\n  gridlb token revoke laptop")]
    Revoke {
        /// The token's name, as `gridlb token list` shows it
        name: String,
        /// Revoke this user's token instead of your own; only the site's owner may
        #[arg(long)]
        user: Option<String>,
        #[command(flatten)]
        format: OutputFormat,
    },
}

/// The options of `gridlb api`.
#[derive(Debug, clap::Args)]
pub struct ApiArgs {
    /// Print the TLS certificate instead, for clients to trust
    #[arg(long, conflicts_with = "json")]
    certificate: bool,
    #[command(flatten)]
    format: OutputFormat,
}

pub async fn token(client: &Client, command: TokenCommand) -> Result<()> {
    match command {
        TokenCommand::Create { name, scope, expires, format } => {
            let expires_seconds = expires.map(duration::whole_seconds);
            format.print(&client.create_token(&NewToken { name, scope, expires_seconds }).await?)
        }
        TokenCommand::List(format) => format.print(&client.tokens().await?),
        TokenCommand::Revoke { name, user, format } => {
            format.print(&output::RevokedToken(client.revoke_token(&name, &RevokeQuery { user }).await?))
        }
    }
}

pub async fn api(client: &Client, ApiArgs { certificate, format }: ApiArgs) -> Result<()> {
    let listener = client.listener().await?;
    if !certificate {
        return format.print(&listener);
    }
    let missing =
        || format!("{} is on loopback, and has no certificate: leave out --certificate", listener.url);
    format.print(&PemCertificate(listener.certificate.as_deref().with_context(missing)?))
}

fn scope() -> impl TypedValueParser<Value = Scope> {
    PossibleValuesParser::new(["read", "full"])
        .map(|word| if word == "full" { Scope::Full } else { Scope::Read })
}

/// The agent's TLS certificate, printed as it is.
#[derive(Serialize)]
struct PemCertificate<'a>(&'a str);

impl CommandOutput for PemCertificate<'_> {
    fn lines(&self) -> Vec<String> {
        self.0.lines().map(Into::into).collect()
    }
}
