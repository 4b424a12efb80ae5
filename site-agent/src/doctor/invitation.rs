//! Whether this machine could join with an invitation. Its secret is never sent, so it is not spent.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::SystemTime;

use api::{Check, Finding, Severity};
use common::WallTime;

use super::outbound::{differences, no_socket, other_protocol};
use crate::net::{
    AddressFailure, DialError, HandshakeRejection, InvitationToken, NetworkError, ProbeEndpoint, SiteIdentity,
};

const INVITER: &str = "the inviting site";

/// Dials the site that issued the token, and says what would keep this machine from joining.
pub async fn invitation(token: &str) -> Vec<Finding> {
    let token: InvitationToken = match token.parse() {
        Ok(token) => token,
        Err(error) => return vec![Check::Invitation.finds(Severity::Problem, error)],
    };
    let endpoint = match ProbeEndpoint::new(Ipv6Addr::UNSPECIFIED.into(), Arc::new(SiteIdentity::generate()))
    {
        Ok(endpoint) => endpoint,
        Err(error) => return vec![no_socket(&error)],
    };
    let mut findings = match endpoint.inquire(token.grid, token.issuer, &token.addresses).await {
        Ok(info) => {
            let summary = format!("{INVITER} answers at {}, and runs gridlb {}", info.address, info.release);
            [vec![Check::Invitation.finds(Severity::Ok, summary)], differences(INVITER, &info)].concat()
        }
        Err(NetworkError::Rejected(HandshakeRejection::Version(theirs))) => {
            vec![other_protocol(INVITER, &theirs)]
        }
        Err(NetworkError::Unreached(failures)) => vec![explain(&failures)],
        Err(error) => vec![
            Check::Invitation
                .finds(Severity::Problem, format!("{INVITER} was dialled, but {error}"))
                .fix("run `gridlb doctor` there"),
        ],
    };
    let past = WallTime::from(SystemTime::now()) - token.expires;
    if !past.is_zero() {
        let summary = format!("the invitation expired {} ago", api::duration::show(past.as_secs_f64()));
        findings.push(
            Check::Invitation.finds(Severity::Problem, summary).fix("get a new one with `gridlb invite`"),
        );
    }
    findings
}

fn explain(failures: &DialError) -> Finding {
    let is_loopback =
        |address: &&str| address.parse::<std::net::SocketAddr>().is_ok_and(|at| at.ip().is_loopback());
    let renew = "restart its agent with `--advertise HOST:PORT`, an address that this machine can reach, \
                 and get a new invitation";
    let port = failures
        .with(AddressFailure::Silent)
        .find(|address| !is_loopback(address))
        .and_then(|at| at.rsplit_once(':'));
    let fix = match port {
        Some((_, port)) => format!(
            "check that its agent runs, and let UDP port {port} in there, as with `sudo ufw allow {port}/udp`; \
             if no such address is its own, {renew}"
        ),
        None if failures.has(AddressFailure::WrongKey) => {
            format!("if it was set up afresh, get a new invitation; otherwise {renew}")
        }
        None if failures.has(AddressFailure::Silent) => {
            format!(
                "check that its agent runs; if it is on another machine, loopback cannot reach it: {renew}"
            )
        }
        None => renew.into(),
    };
    Check::Invitation.finds(Severity::Problem, format!("{INVITER} cannot be reached: {failures}")).fix(fix)
}
