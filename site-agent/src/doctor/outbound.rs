//! Whether this site can dial the others now, and whether their versions and clocks match its own.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use api::{Check, Finding, Severity};
use common::{SiteId, SiteName, limits};
use futures_util::future::{Either, join_all, select};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::Doctor;
use super::address::{is_this_machine, look_up};
use super::list;
use crate::net::{
    AddressFailure, AgentVersion, ClockOffset, DialError, HandshakeRejection, NetworkError, ProbeEndpoint,
    RELEASE, RemoteInfo,
};

/// The most sites that are dialled.
const MAX_DIALLED_SITES: usize = 512;
/// Sites take turns, so that handshakes leave room for heartbeats. A turn ends after its share of this.
const STAGGER_PERIOD: Duration = Duration::from_secs(1);
/// How many findings of one kind are given in full.
const MAX_FULL_FINDINGS: usize = 3;

/// What the roster says of a site that is to be dialled.
struct OtherSite {
    id: SiteId,
    name: SiteName,
    addresses: Vec<String>,
    /// Some site has dialled this one.
    is_dialable: bool,
    is_up: bool,
}

pub async fn check(doctor: &Doctor) -> Vec<Finding> {
    let mut others = others(doctor);
    let all = others.len();
    others.truncate(MAX_DIALLED_SITES);
    let endpoint = match doctor.net.scout() {
        Ok(endpoint) => endpoint,
        Err(error) => return vec![no_socket(&error)],
    };
    let turns = Mutex::new(());
    let visits = others.iter().map(async |other| {
        let (turn, mut visit) = (turns.lock().await, Box::pin(other.visit(doctor, &endpoint)));
        let within_turn = timeout(STAGGER_PERIOD / others.len() as u32, &mut visit).await;
        drop(turn);
        match within_turn {
            Ok(findings) => findings,
            Err(_) => visit.await,
        }
    });
    let mut findings = shorten(join_all(visits).await.concat());
    let lacks = |findings: &[Finding], check| findings.iter().all(|finding| finding.check != check);
    if all > 0 && lacks(&findings, Check::Sites) {
        let summary = match all {
            1 => format!("{} answers", others[0].name),
            ..=MAX_DIALLED_SITES => format!("all {all} other sites answer"),
            _ => format!("{MAX_DIALLED_SITES} of the {all} other sites were tried, and answer"),
        };
        findings.push(Check::Sites.finds(Severity::Ok, summary));
        if lacks(&findings, Check::Version) {
            findings
                .push(Check::Version.finds(Severity::Ok, format!("all that answer run gridlb {RELEASE}")));
        }
    }
    findings
}

pub fn no_socket(error: &std::io::Error) -> Finding {
    Check::Sites
        .finds(Severity::Problem, format!("cannot open a UDP socket to dial from: {error}"))
        .fix("check that this machine still has the --listen address, and this account's limit on open files")
}

pub fn other_protocol(name: &str, theirs: &AgentVersion) -> Finding {
    let ours = AgentVersion::ours();
    let older = if theirs.protocol < ours.protocol { format!("at {name}") } else { "here".into() };
    Check::Version
        .finds(Severity::Problem, format!("{name} runs {theirs}, which cannot talk with {ours} here"))
        .fix(format!("upgrade gridlb {older}, and restart its agent"))
}

/// How a site that answers differs from this one.
pub fn differences(name: &str, RemoteInfo { release, clock, .. }: &RemoteInfo) -> Vec<Finding> {
    let release = (release != RELEASE).then(|| {
        let summary = format!("{name} runs gridlb {release}, and this is {RELEASE}; they can work together");
        Check::Version.finds(Severity::Warning, summary).fix("upgrade the older one, and restart its agent")
    });
    let (by, way) = match *clock {
        ClockOffset::Ahead(by) => (by, "ahead of"),
        ClockOffset::Behind(by) => (by, "behind"),
    };
    let clock = (by > Duration::from_secs(limits::CLOCK_SKEW_SECONDS)).then(|| {
        let by = api::duration::show(by.as_secs_f64());
        let summary =
            format!("the clock at {name} is {by} {way} this one, so reservations between them fail");
        Check::Clock
            .finds(Severity::Warning, summary)
            .fix("on both machines, run `sudo timedatectl set-ntp true`")
    });
    release.into_iter().chain(clock).collect()
}

/// Lists the other sites. Those that are likeliest to be in trouble come first.
fn others(doctor: &Doctor) -> Vec<OtherSite> {
    let own =
        doctor.core.view(|site| site.roster().get(doctor.core.id).map(|own| own.profile.addresses.clone()));
    // A site that was removed has a notice that says so.
    let Some(mut own) = own else { return Vec::new() };
    // Most sites also list loopback or a container bridge, which from here lead to this site.
    let port = doctor.net.local_addr().port();
    own.retain(|text| text.parse().is_ok_and(|at: SocketAddr| at.port() == port && is_this_machine(at.ip())));
    let mut others: Vec<_> = doctor.core.view(|site| {
        let others = site.members().filter(|view| view.site != doctor.core.id).map(|view| {
            let profile = &view.member.profile;
            let apart: Vec<_> =
                profile.addresses.iter().filter(|address| !own.contains(address)).cloned().collect();
            OtherSite {
                id: view.site,
                name: view.member.name.clone(),
                addresses: if apart.is_empty() { profile.addresses.clone() } else { apart },
                is_dialable: profile.reachability.is_dialable(),
                is_up: view.up,
            }
        });
        others.collect()
    });
    others.sort_by_cached_key(|other| (other.is_up, other.is_dialable, other.name.clone()));
    others
}

impl OtherSite {
    async fn visit(&self, doctor: &Doctor, endpoint: &ProbeEndpoint) -> Vec<Finding> {
        let name = self.name.to_string();
        let (dialled, linked) =
            (endpoint.inquire(doctor.grid, self.id, &self.addresses), doctor.net.inquire(self.id));
        tokio::pin!(dialled);
        // An answer to the dial is enough, so a connection that has gone dead is not waited for.
        let (dialled, linked) = match select(dialled, Box::pin(linked)).await {
            Either::Left((Ok(info), _)) => (Ok(info), Err(NetworkError::NotConnected)),
            Either::Left((failed, linked)) => (failed, linked.await),
            Either::Right((linked, dialled)) => (dialled.await, linked),
        };
        let mut findings: Vec<_> = match &dialled {
            Ok(_) => Vec::new(),
            Err(NetworkError::Rejected(HandshakeRejection::Version(theirs))) => {
                vec![other_protocol(&name, theirs)]
            }
            Err(NetworkError::Unreached(failures)) => vec![self.explain(failures, &linked).await],
            Err(error) => vec![
                Check::Sites
                    .finds(Severity::Problem, format!("{name} was dialled, but {error}"))
                    .fix(format!("run `gridlb doctor` at {name}")),
            ],
        };
        findings.extend(dialled.or(linked).iter().flat_map(|info| differences(&name, info)));
        for finding in &mut findings {
            finding.sites.push(self.name.clone());
        }
        findings
    }

    /// Says why the site could not be dialled. `linked` is its answer over a connection that was open
    /// already.
    async fn explain(&self, failures: &DialError, linked: &Result<RemoteInfo, NetworkError>) -> Finding {
        let name = &self.name;
        let ask = format!("run `gridlb doctor` at {name}");
        let found = |severity, summary: String, fix: String| Check::Sites.finds(severity, summary).fix(fix);
        let silent = join_all(failures.with(AddressFailure::Silent).map(look_up)).await.concat();
        match linked {
            _ if self.addresses.is_empty() => found(
                Severity::Warning,
                format!("{name} has joined, but has yet to say where it is"),
                format!("if that lasts, {ask}"),
            ),
            Ok(at) if silent.contains(&at.address) => found(
                Severity::Problem,
                format!("{name} is running, but its UDP port {} is blocked: {failures}", at.address.port()),
                format!("let that port in at {name}; `gridlb doctor` there gives the command"),
            ),
            Ok(at) if failures.has(AddressFailure::Silent) && !self.is_dialable => found(
                Severity::Warning,
                format!("{name} dials out from {}, but cannot be dialled: {failures}", at.address.ip()),
                format!("if it is not behind NAT, its address is wrong or its port blocked: {ask}"),
            ),
            Ok(at) => found(
                Severity::Problem,
                format!("{name} is running at {}, but cannot be dialled: {failures}", at.address),
                format!("its --advertise is wrong or its port blocked: {ask}"),
            ),
            Err(NetworkError::NotConnected) if self.is_up && !self.is_dialable => found(
                Severity::Warning,
                format!("{name} is up, but cannot be dialled: {failures}"),
                format!("if it is not behind NAT, its address is wrong or its port blocked: {ask}"),
            ),
            Err(_) => found(
                Severity::Problem,
                format!("{name} cannot be reached: {failures}"),
                format!(
                    "it is off, or UDP to it is blocked: {ask}; if it is gone for good, `gridlb site remove {name}`"
                ),
            ),
        }
    }
}

/// Keeps the list short when many sites have the same trouble.
fn shorten(findings: Vec<Finding>) -> Vec<Finding> {
    let mut kinds: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for finding in findings {
        kinds.entry((finding.check, finding.severity)).or_default().push(finding);
    }
    for (&(check, severity), kind) in kinds.iter_mut().filter(|(_, kind)| kind.len() > MAX_FULL_FINDINGS + 1)
    {
        let sites: Vec<_> = kind.drain(MAX_FULL_FINDINGS..).flat_map(|finding| finding.sites).collect();
        let summary = format!("{} more sites fail the same check: {}", sites.len(), list(&sites));
        kind.push(Finding { sites, ..check.finds(severity, summary) });
    }
    kinds.into_values().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hundreds_of_sites_with_one_trouble_make_a_short_list_that_loses_none() {
        let names: Vec<SiteName> = (0..300).map(|number| format!("s{number}").parse().unwrap()).collect();
        let down = |name: &SiteName| Finding {
            sites: vec![name.clone()],
            ..Check::Sites.finds(Severity::Problem, format!("{name} is down"))
        };
        let findings = shorten(names.iter().map(down).collect());
        assert_eq!(findings.len(), MAX_FULL_FINDINGS + 1);
        assert!(findings[MAX_FULL_FINDINGS].summary.ends_with("s10 and 289 more"));
        assert!(findings.into_iter().flat_map(|finding| finding.sites).eq(names));
    }
}
