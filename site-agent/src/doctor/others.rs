//! Whether this site can dial the others now, and whether their versions and clocks match its own.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use api::{Check, Finding, Severity};
use common::{SiteId, SiteName, limits};
use futures_util::future::{Either, join_all, select};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::address::{is_this_machine, look_up};
use super::list;
use crate::agent::Agent;
use crate::net::{Error, Miss, Offset, RELEASE, Rejection, Scout, Sighting, Unreached, Version};

/// The most sites that are dialled.
const MOST: usize = 512;
/// Sites take turns, so that handshakes leave room for heartbeats. A turn ends after its share of this.
const ALL_TURNS: Duration = Duration::from_secs(1);
/// Findings of one kind that are given in full.
const IN_FULL: usize = 3;

struct Other {
    id: SiteId,
    name: SiteName,
    addresses: Vec<String>,
    /// Some site has dialled it.
    is_dialable: bool,
    is_up: bool,
}

pub async fn check(agent: &Agent) -> Vec<Finding> {
    let mut others = others(agent);
    let all = others.len();
    others.truncate(MOST);
    let scout = match agent.net().scout() {
        Ok(scout) => scout,
        Err(error) => return vec![no_socket(&error)],
    };
    let turns = Mutex::new(());
    let visits = others.iter().map(async |other| {
        let (turn, mut visit) = (turns.lock().await, Box::pin(other.visit(agent, &scout)));
        let within_turn = timeout(ALL_TURNS / others.len() as u32, &mut visit).await;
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
            ..=MOST => format!("all {all} other sites answer"),
            _ => format!("{MOST} of the {all} other sites were tried, and answer"),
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

pub fn other_protocol(name: &str, theirs: &Version) -> Finding {
    let ours = Version::ours();
    let older = if theirs.protocol < ours.protocol { format!("at {name}") } else { "here".into() };
    Check::Version
        .finds(Severity::Problem, format!("{name} runs {theirs}, which cannot talk with {ours} here"))
        .fix(format!("upgrade gridlb {older}, and restart its agent"))
}

/// How a site that answers differs from this one.
pub fn differences(name: &str, Sighting { release, clock, .. }: &Sighting) -> Vec<Finding> {
    let release = (release != RELEASE).then(|| {
        let summary = format!("{name} runs gridlb {release}, and this is {RELEASE}; they can work together");
        Check::Version.finds(Severity::Warning, summary).fix("upgrade the older one, and restart its agent")
    });
    let (by, way) = match *clock {
        Offset::Ahead(by) => (by, "ahead of"),
        Offset::Behind(by) => (by, "behind"),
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

/// Those that are likeliest to be in trouble come first.
fn others(agent: &Agent) -> Vec<Other> {
    let own = agent.view(|site| site.roster().get(agent.id).map(|own| own.profile.addresses.clone()));
    // A site that was removed has a notice that says so.
    let Some(mut own) = own else { return Vec::new() };
    // Most sites also list loopback or a container bridge, which from here lead to this site.
    let port = agent.net().local_addr().port();
    own.retain(|text| text.parse().is_ok_and(|at: SocketAddr| at.port() == port && is_this_machine(at.ip())));
    let mut others: Vec<_> = agent.view(|site| {
        let others = site.members().filter(|view| view.site != agent.id).map(|view| {
            let profile = &view.member.profile;
            let apart: Vec<_> =
                profile.addresses.iter().filter(|address| !own.contains(address)).cloned().collect();
            Other {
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

impl Other {
    async fn visit(&self, agent: &Agent, scout: &Scout) -> Vec<Finding> {
        let name = self.name.to_string();
        let (dialled, linked) =
            (scout.inquire(agent.grid, self.id, &self.addresses), agent.net().inquire(self.id));
        tokio::pin!(dialled);
        // An answer to the dial is enough, so a connection that has gone dead is not waited for.
        let (dialled, linked) = match select(dialled, Box::pin(linked)).await {
            Either::Left((Ok(sighting), _)) => (Ok(sighting), Err(Error::NotConnected)),
            Either::Left((failed, linked)) => (failed, linked.await),
            Either::Right((linked, dialled)) => (dialled.await, linked),
        };
        let mut findings: Vec<_> = match &dialled {
            Ok(_) => Vec::new(),
            Err(Error::Rejected(Rejection::Version(theirs))) => vec![other_protocol(&name, theirs)],
            Err(Error::Unreached(misses)) => vec![self.explain(misses, &linked).await],
            Err(error) => vec![
                Check::Sites
                    .finds(Severity::Problem, format!("{name} was dialled, but {error}"))
                    .fix(format!("run `gridlb doctor` at {name}")),
            ],
        };
        findings.extend(dialled.or(linked).iter().flat_map(|sighting| differences(&name, sighting)));
        findings.iter_mut().for_each(|finding| finding.sites.push(self.name.clone()));
        findings
    }

    /// `linked` is its answer over a connection that was open already.
    async fn explain(&self, misses: &Unreached, linked: &Result<Sighting, Error>) -> Finding {
        let name = &self.name;
        let ask = format!("run `gridlb doctor` at {name}");
        let found = |severity, summary: String, fix: String| Check::Sites.finds(severity, summary).fix(fix);
        let silent = join_all(misses.with(Miss::Silent).map(look_up)).await.concat();
        match linked {
            _ if self.addresses.is_empty() => found(
                Severity::Warning,
                format!("{name} has joined, but has yet to say where it is"),
                format!("if that lasts, {ask}"),
            ),
            Ok(at) if silent.contains(&at.address) => found(
                Severity::Problem,
                format!("{name} is running, but its UDP port {} is blocked: {misses}", at.address.port()),
                format!("let that port in at {name}; `gridlb doctor` there gives the command"),
            ),
            Ok(at) if misses.has(Miss::Silent) && !self.is_dialable => found(
                Severity::Warning,
                format!("{name} dials out from {}, but cannot be dialled: {misses}", at.address.ip()),
                format!("if it is not behind NAT, its address is wrong or its port blocked: {ask}"),
            ),
            Ok(at) => found(
                Severity::Problem,
                format!("{name} is running at {}, but cannot be dialled: {misses}", at.address),
                format!("its --advertise is wrong or its port blocked: {ask}"),
            ),
            Err(Error::NotConnected) if self.is_up && !self.is_dialable => found(
                Severity::Warning,
                format!("{name} is up, but cannot be dialled: {misses}"),
                format!("if it is not behind NAT, its address is wrong or its port blocked: {ask}"),
            ),
            Err(_) => found(
                Severity::Problem,
                format!("{name} cannot be reached: {misses}"),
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
    for (&(check, severity), kind) in kinds.iter_mut().filter(|(_, kind)| kind.len() > IN_FULL + 1) {
        let sites: Vec<_> = kind.drain(IN_FULL..).flat_map(|finding| finding.sites).collect();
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
        assert_eq!(findings.len(), IN_FULL + 1);
        assert!(findings[IN_FULL].summary.ends_with("s10 and 289 more"));
        assert!(findings.into_iter().flat_map(|finding| finding.sites).eq(names));
    }
}
