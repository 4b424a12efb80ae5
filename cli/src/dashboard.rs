//! `gridlb dashboard`: prints a link that signs the user in to the site's web page.

use std::time::Duration;

use anyhow::Result;
use api::{Client, NewToken, Scope, Token, duration};
use serde::Serialize;
use uuid::Uuid;

use crate::output::{CommandOutput, OutputFormat, text};

/// A link lasts for a working day, and for the night that a long job may run into.
pub const DEFAULT_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// The options of `gridlb dashboard`.
#[derive(Debug, clap::Args)]
pub struct DashboardArgs {
    /// Make a link that shows everything and changes nothing
    #[arg(long)]
    read_only: bool,
    /// How long the link works, such as 30m or 7d [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    expires: Option<Duration>,
    /// The address that your browser uses for this site, if you go through a tunnel, a proxy or a container's port
    #[arg(long, env = "GRIDLB_DASHBOARD_URL", value_parser = parse_base_url)]
    url: Option<String>,
    #[command(flatten)]
    format: OutputFormat,
}

/// A link to the dashboard that carries a new API token.
#[derive(Debug, Serialize)]
pub struct SignInLink {
    /// The token is in the URL's fragment, which a browser sends to no server.
    pub url: String,
    token: Token,
    /// The SHA-256 of the agent's certificate, if it serves TLS.
    fingerprint: Option<String>,
    /// The argument for `ssh -L`, if the link works only on this machine.
    #[serde(skip)]
    tunnel: Option<String>,
}

pub async fn dashboard(client: &Client, args: DashboardArgs) -> Result<()> {
    let scope = if args.read_only { Scope::Read } else { Scope::Full };
    args.format
        .print(&SignInLink::new(client, scope, args.expires.unwrap_or(DEFAULT_LIFETIME), args.url).await?)
}

impl SignInLink {
    pub async fn new(
        client: &Client,
        scope: Scope,
        lifetime: Duration,
        base: Option<String>,
    ) -> Result<Self> {
        let listener = client.listener().await?;
        let name = format!("dashboard-{:08x}", Uuid::new_v4().as_fields().0);
        let expires_seconds = Some(duration::whole_seconds(lifetime));
        let issued = client.create_token(&NewToken { name, scope, expires_seconds }).await?;
        let local = if base.is_none() { listener.url.strip_prefix("http://") } else { None };
        let tunnel = local.and_then(|at| Some(format!("{}:{at}", at.rsplit_once(':')?.1)));
        let url = format!("{}/#token={}", base.unwrap_or(listener.url), issued.secret);
        Ok(Self { url, token: issued.token, fingerprint: listener.fingerprint, tunnel })
    }
}

impl CommandOutput for SignInLink {
    fn lines(&self) -> Vec<String> {
        vec![self.url.clone()]
    }

    fn hints(&self) -> Vec<String> {
        let Token { name, scope, expires, .. } = &self.token;
        let power = match scope {
            Scope::Read => "see your jobs and their output",
            Scope::Full => "run commands as you",
        };
        let end = text::or_dash(expires.map(text::local_time));
        let mut hints =
            vec![format!("whoever has this link can {power} until {end}, or `gridlb token revoke {name}`")];
        if let Some(tunnel) = &self.tunnel {
            let host = text::quote(&rustix::system::uname().nodename().to_string_lossy());
            hints.push(format!("to open it on another machine, first run there: ssh -N -L {tunnel} {host}"));
        }
        if let Some(hash) = &self.fingerprint {
            hints.push(format!(
                "if your browser does not know the certificate, check that its SHA-256 is {hash}"
            ));
        }
        hints
    }
}

/// Parses `--url`, and refuses an address to which a browser would send the token unencrypted.
fn parse_base_url(url: &str) -> Result<String, &'static str> {
    let malformed = "write it like https://grid.example.org or http://localhost:8080";
    let (scheme, rest) = url.split_once("://").ok_or(malformed)?;
    let authority = rest.split('/').next().unwrap_or_default();
    if authority.is_empty() || rest.contains(|c: char| !c.is_ascii_graphic() || "#?@\\".contains(c)) {
        return Err(malformed);
    }
    let host = authority.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let host = host.map_or(authority, |(host, _)| host).trim_matches(['[', ']']);
    let is_local = host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
    match scheme {
        "http" if !is_local => {
            Err("the token would cross the network in clear: use https, or a tunnel to localhost")
        }
        "http" | "https" => Ok(url.trim_end_matches('/').into()),
        _ => Err(malformed),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_in_clear_only_on_loopback() {
        for url in
            ["https://grid.example.org/lab", "http://localhost:8080", "http://127.0.0.1", "http://[::1]:80"]
        {
            assert_eq!(parse_base_url(&format!("{url}/")).as_deref(), Ok(url));
        }
        for url in ["http://grid.example.org", "http://localhost.example.org:80", "http://192.0.2.1:7412"] {
            assert!(parse_base_url(url).unwrap_err().contains("in clear"), "{url}");
        }
        for url in
            ["", "localhost:8080", "ftp://localhost", "https://", "https://a/#b", "http://localhost:1@a"]
        {
            assert!(parse_base_url(url).unwrap_err().contains("write it like"), "{url}");
        }
    }
}
