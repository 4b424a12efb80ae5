//! Whether other sites can dial this one now and, if not, whether its address or a firewall is to blame.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use api::{Check, Finding, Severity};
use common::{SiteId, SiteName};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::address::{Advertised, Flaw, is_this_machine};
use super::{firewall_command, list, restart_with};
use crate::agent::Agent;
use crate::net::{DialBack, Miss, Unreached};

const WITNESSES: usize = 3;
/// A peer that cannot try at once is asked again for this long.
const INSIST: Duration = Duration::from_millis(1_500);
const PAUSE: Duration = Duration::from_millis(100);
/// That, and a whole dial.
const PATIENCE: Duration = Duration::from_millis(6_500);

struct Own {
    listen: SocketAddr,
    advertised: Vec<Advertised>,
    /// Its owner gave no --advertise.
    is_guessed: bool,
}

pub async fn check(agent: &Arc<Agent>) -> Vec<Finding> {
    let own = agent.view(|site| {
        Some((site.roster().get(agent.id)?.profile.addresses.clone(), site.members().nth(1).is_none()))
    });
    // A site that was removed has a notice that says so.
    let Some((addresses, is_alone)) = own else { return Vec::new() };
    let listen = agent.net().local_addr();
    // A link that has just stalled, or a site that has just started, is connected in a moment.
    let began = Instant::now();
    while !is_alone && witnesses(agent).is_empty() && began.elapsed() < INSIST {
        sleep(PAUSE).await;
    }
    let (advertised, reports) = tokio::join!(
        join_all(addresses.iter().map(|text| Advertised::new(text.clone(), listen))),
        join_all(witnesses(agent).into_iter().map(|peer| testify(agent, peer, &addresses))),
    );
    let own = Own { listen, advertised, is_guessed: agent.settings.advertise.is_empty() };
    let mut reports: Vec<_> = reports.into_iter().flatten().collect();
    reports.sort_by(|a, b| a.0.cmp(&b.0));
    let (reached, failed): (Vec<_>, Vec<_>) = reports.iter().partition(|(_, report)| report.outcome.is_ok());
    let names = |reports: &[&(SiteName, DialBack)]| -> Vec<_> {
        reports.iter().map(|(name, _)| name.clone()).collect()
    };
    vec![match failed.first() {
        Some((_, DialBack { seen, outcome: Err(misses) })) => {
            let mut finding =
                own.explain(&list(&names(&failed)), SocketAddr::new(*seen, listen.port()), misses);
            if !reached.is_empty() {
                finding.severity = Severity::Warning;
                finding.summary += &format!(" (but {} can dial it)", list(&names(&reached)));
            }
            finding
        }
        _ if reached.is_empty() => own.without_witness(is_alone),
        _ => {
            agent.set_dialable();
            let summary =
                format!("{} dialled this site on UDP port {}", list(&names(&reached)), listen.port());
            Check::Port.finds(Severity::Ok, summary)
        }
    }]
}

/// A few connected sites. One on this machine passes no firewall, so it is asked only if there is no other.
fn witnesses(agent: &Agent) -> Vec<SiteId> {
    let mut peers = agent.net().connected();
    peers.sort();
    let elsewhere = peers.iter().filter(|(_, address)| !is_this_machine(address.ip()));
    let mut chosen: Vec<_> = elsewhere.take(WITNESSES).collect();
    if chosen.is_empty() {
        chosen.extend(peers.iter().take(WITNESSES));
    }
    chosen.into_iter().map(|&(peer, _)| peer).collect()
}

async fn testify(agent: &Agent, peer: SiteId, addresses: &[String]) -> Option<(SiteName, DialBack)> {
    let began = Instant::now();
    let insist = async {
        loop {
            match agent.net().dial_back(peer, addresses.to_vec()).await {
                None if began.elapsed() < INSIST => sleep(PAUSE).await,
                report => return report,
            }
        }
    };
    let report = timeout(PATIENCE, insist).await.ok()??;
    Some((agent.name_of(peer)?, report))
}

impl Own {
    /// `seen` is where `who` sees this site's packets come from, with the port that it listens on.
    fn explain(&self, who: &str, seen: SocketAddr, misses: &Unreached) -> Finding {
        let port = self.listen.port();
        let flaws =
            self.flaws(|address| match (address.flaw(seen.ip().is_loopback()), misses.at(&address.text)) {
                (Some(Flaw::Loopback), _) => Some(Flaw::Loopback),
                (_, Some(Miss::Unresolved)) => Some(Flaw::Unresolved),
                (_, Some(Miss::WrongKey)) => Some(Flaw::OtherSite),
                (flaw, _) => flaw,
            });
        let open = format!("let UDP port {port} in, as with {}", firewall_command(port));
        if !is_this_machine(seen.ip()) {
            return self.behind_nat(who, seen, &flaws);
        }
        let sound: Vec<_> =
            flaws.iter().filter(|(_, flaw)| flaw.is_none()).map(|&(address, _)| address).collect();
        if let Some(right) = sound.iter().find(|address| address.leads_to(seen.ip())) {
            let summary = format!(
                "UDP port {port} is blocked: {who} cannot dial this site at {}, though that address is right",
                right.text
            );
            return Check::Port.finds(Severity::Problem, summary).fix(format!(
                "{open}; if this machine has no firewall, ask whoever runs the network or its security group"
            ));
        }
        let advertise = format!(
            "{}; that is where {who} sees this site",
            restart_with(format_args!("--advertise {seen}"))
        );
        if sound.is_empty() {
            let summary =
                format!("the advertised address is wrong, and {who} cannot dial it: {}", describe(&flaws));
            return Check::Address.finds(Severity::Problem, summary).fix(advertise);
        }
        let summary = format!(
            "{who} cannot dial this site at {}: either it has no route there, or UDP port {port} is blocked",
            texts(sound)
        );
        Check::Address
            .finds(Severity::Problem, summary)
            .fix(format!("{advertise}; if that is not enough, {open}"))
    }

    /// From here, a port that is not forwarded looks the same as one that a firewall blocks.
    fn behind_nat(&self, who: &str, seen: SocketAddr, flaws: &[(&Advertised, Option<Flaw>)]) -> Finding {
        let (port, router) = (self.listen.port(), seen.ip());
        let forward = format!("have the router forward UDP to port {port} of this machine");
        let advertise = restart_with(format_args!("--advertise {seen}"));
        if self.is_guessed {
            let summary = format!(
                "this site is behind NAT ({who} sees it at {router}) and cannot be dialled: \
                 it holds no role, and shares jobs only with sites that can be"
            );
            return Check::Address
                .finds(Severity::Warning, summary)
                .fix(format!("if that matters, {forward}, and {advertise}"));
        }
        let is_router =
            |&&(address, flaw): &&(&Advertised, _)| flaw == Some(Flaw::Foreign) && address.leads_to(router);
        if let Some((address, _)) = flaws.iter().find(is_router) {
            let summary = format!(
                "{who} cannot dial this site at {}, its NAT router: \
                 either the port is not forwarded or a firewall blocks it, which look the same from here",
                address.text
            );
            return Check::Port
                .finds(Severity::Problem, summary)
                .fix(format!("{forward}, and let it in here, as with {}", firewall_command(port)));
        }
        let summary = format!(
            "{who} cannot dial this site at {}, and sees it behind NAT at {router}: the address is probably wrong",
            texts(&self.advertised)
        );
        Check::Address.finds(Severity::Problem, summary).fix(format!("{forward}, and {advertise}"))
    }

    fn without_witness(&self, is_alone: bool) -> Finding {
        let port = self.listen.port();
        // A grid that has grown on loopback is meant to be on one machine.
        let flaws = self.flaws(|address| address.flaw(!is_alone && self.listen.ip().is_loopback()));
        if flaws.iter().all(|(_, flaw)| flaw.is_some()) {
            // Loopback and a forwarded address may both be meant.
            let may_be_meant =
                flaws.iter().any(|(_, flaw)| matches!(flaw, Some(Flaw::Loopback | Flaw::Foreign)));
            let severity = if may_be_meant { Severity::Warning } else { Severity::Problem };
            let listen =
                if self.listen.ip().is_loopback() { format!("--listen [::]:{port} ") } else { String::new() };
            let summary = format!("other machines may be unable to dial this site: {}", describe(&flaws));
            return Check::Address.finds(severity, summary).fix(format!(
                "unless that is meant, {}; HOST is this machine as the others know it",
                restart_with(format_args!("{listen}--advertise HOST:{port}"))
            ));
        }
        if is_alone {
            let summary = format!(
                "this site is alone, so UDP port {port} is untested: \
                 `gridlb doctor --join TOKEN` on another machine tests it"
            );
            return Check::Port.finds(Severity::Ok, summary);
        }
        Check::Port
            .finds(Severity::Warning, format!("no other site could try to dial this one on UDP port {port}"))
            .fix(format!(
                "if they are running, check this machine's network, and let the port in, as with {}",
                firewall_command(port)
            ))
    }

    fn flaws(&self, judge: impl Fn(&Advertised) -> Option<Flaw>) -> Vec<(&Advertised, Option<Flaw>)> {
        self.advertised.iter().map(|address| (address, judge(address))).collect()
    }
}

fn describe(flaws: &[(&Advertised, Option<Flaw>)]) -> String {
    let told = flaws.iter().filter_map(|(address, flaw)| Some(format!("{} {}", address.text, (*flaw)?)));
    told.collect::<Vec<_>>().join("; ")
}

fn texts<'a>(addresses: impl IntoIterator<Item = &'a Advertised>) -> String {
    addresses.into_iter().map(|address| address.text.as_str()).collect::<Vec<_>>().join(", ")
}
