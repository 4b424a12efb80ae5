//! Whether other sites can dial this one now and, if not, whether its address or a firewall is to blame.

use std::net::SocketAddr;
use std::time::Duration;

use api::{Check, Finding, Severity};
use common::{SiteId, SiteName};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::Doctor;
use super::address::{AddressProblem, AdvertisedAddress, is_this_machine};
use super::{firewall_command, list, restart_with};
use crate::net::{AddressFailure, DialBackResult, DialError};
use crate::peers::set_dialable;

/// The most peers that are asked to dial this site.
const MAX_DIALERS: usize = 3;
/// A peer that cannot try at once is asked again for this long.
const RETRY_PERIOD: Duration = Duration::from_millis(1_500);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// This leaves time for the retries, and then for a whole dial.
const DIAL_BACK_TIMEOUT: Duration = Duration::from_millis(6_500);

/// Where this site listens, and where it tells the others to dial it.
struct OwnAddresses {
    listen: SocketAddr,
    advertised: Vec<AdvertisedAddress>,
    /// The site's owner gave no `--advertise`.
    is_guessed: bool,
}

pub async fn check(doctor: &Doctor) -> Vec<Finding> {
    let own = doctor.core.view(|site| {
        Some((site.roster().get(doctor.core.id)?.profile.addresses.clone(), site.members().nth(1).is_none()))
    });
    // A site that was removed has a notice that says so.
    let Some((addresses, is_alone)) = own else { return Vec::new() };
    let listen = doctor.net.local_addr();
    // A link that has just stalled, or a site that has just started, is connected in a moment.
    let began = Instant::now();
    while !is_alone && dialers(doctor).is_empty() && began.elapsed() < RETRY_PERIOD {
        sleep(RETRY_INTERVAL).await;
    }
    let (advertised, reports) = tokio::join!(
        join_all(addresses.iter().map(|text| AdvertisedAddress::new(text.clone(), listen))),
        join_all(dialers(doctor).into_iter().map(|peer| ask_to_dial(doctor, peer, &addresses))),
    );
    let own = OwnAddresses { listen, advertised, is_guessed: doctor.settings.advertise.is_empty() };
    let mut reports: Vec<_> = reports.into_iter().flatten().collect();
    reports.sort_by(|a, b| a.0.cmp(&b.0));
    let (reached, failed): (Vec<_>, Vec<_>) = reports.iter().partition(|(_, report)| report.outcome.is_ok());
    let names = |reports: &[&(SiteName, DialBackResult)]| -> Vec<_> {
        reports.iter().map(|(name, _)| name.clone()).collect()
    };
    vec![match failed.first() {
        Some((_, DialBackResult { seen, outcome: Err(failures) })) => {
            let mut finding =
                own.explain(&list(&names(&failed)), SocketAddr::new(*seen, listen.port()), failures);
            if !reached.is_empty() {
                finding.severity = Severity::Warning;
                finding.summary += &format!(" (but {} can dial it)", list(&names(&reached)));
            }
            finding
        }
        _ if reached.is_empty() => own.without_dialer(is_alone),
        _ => {
            set_dialable(&doctor.core);
            let summary =
                format!("{} dialled this site on UDP port {}", list(&names(&reached)), listen.port());
            Check::Port.finds(Severity::Ok, summary)
        }
    }]
}

/// Chooses a few connected sites to dial this one. One on this machine passes no firewall, so it is chosen
/// only if there is no other.
fn dialers(doctor: &Doctor) -> Vec<SiteId> {
    let mut peers = doctor.net.connected();
    peers.sort();
    let elsewhere = peers.iter().filter(|(_, address)| !is_this_machine(address.ip()));
    let mut chosen: Vec<_> = elsewhere.take(MAX_DIALERS).collect();
    if chosen.is_empty() {
        chosen.extend(peers.iter().take(MAX_DIALERS));
    }
    chosen.into_iter().map(|&(peer, _)| peer).collect()
}

async fn ask_to_dial(
    doctor: &Doctor,
    peer: SiteId,
    addresses: &[String],
) -> Option<(SiteName, DialBackResult)> {
    let began = Instant::now();
    let retry = async {
        loop {
            match doctor.net.dial_back(peer, addresses.to_vec()).await {
                None if began.elapsed() < RETRY_PERIOD => sleep(RETRY_INTERVAL).await,
                report => return report,
            }
        }
    };
    let report = timeout(DIAL_BACK_TIMEOUT, retry).await.ok()??;
    Some((doctor.core.name_of(peer)?, report))
}

impl OwnAddresses {
    /// `seen` is where `who` sees this site's packets come from, with the port that it listens on.
    fn explain(&self, who: &str, seen: SocketAddr, failures: &DialError) -> Finding {
        let port = self.listen.port();
        let problems = self.problems(|address| {
            match (address.problem(seen.ip().is_loopback()), failures.at(&address.text)) {
                (Some(AddressProblem::Loopback), _) => Some(AddressProblem::Loopback),
                (_, Some(AddressFailure::Unresolved)) => Some(AddressProblem::Unresolved),
                (_, Some(AddressFailure::WrongKey)) => Some(AddressProblem::OtherSite),
                (problem, _) => problem,
            }
        });
        let open = format!("let UDP port {port} in, as with {}", firewall_command(port));
        if !is_this_machine(seen.ip()) {
            return self.behind_nat(who, seen, &problems);
        }
        let sound: Vec<_> =
            problems.iter().filter(|(_, problem)| problem.is_none()).map(|&(address, _)| address).collect();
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
                format!("the advertised address is wrong, and {who} cannot dial it: {}", describe(&problems));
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
    fn behind_nat(
        &self,
        who: &str,
        seen: SocketAddr,
        problems: &[(&AdvertisedAddress, Option<AddressProblem>)],
    ) -> Finding {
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
        let is_router = |&&(address, problem): &&(&AdvertisedAddress, _)| {
            problem == Some(AddressProblem::Foreign) && address.leads_to(router)
        };
        if let Some((address, _)) = problems.iter().find(is_router) {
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

    fn without_dialer(&self, is_alone: bool) -> Finding {
        let port = self.listen.port();
        // A grid that has grown on loopback is meant to be on one machine.
        let problems = self.problems(|address| address.problem(!is_alone && self.listen.ip().is_loopback()));
        if problems.iter().all(|(_, problem)| problem.is_some()) {
            // Loopback and a forwarded address may both be meant.
            let may_be_meant = problems.iter().any(|(_, problem)| {
                matches!(problem, Some(AddressProblem::Loopback | AddressProblem::Foreign))
            });
            let severity = if may_be_meant { Severity::Warning } else { Severity::Problem };
            let listen =
                if self.listen.ip().is_loopback() { format!("--listen [::]:{port} ") } else { String::new() };
            let summary = format!("other machines may be unable to dial this site: {}", describe(&problems));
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

    fn problems(
        &self,
        judge: impl Fn(&AdvertisedAddress) -> Option<AddressProblem>,
    ) -> Vec<(&AdvertisedAddress, Option<AddressProblem>)> {
        self.advertised.iter().map(|address| (address, judge(address))).collect()
    }
}

fn describe(problems: &[(&AdvertisedAddress, Option<AddressProblem>)]) -> String {
    let told =
        problems.iter().filter_map(|(address, problem)| Some(format!("{} {}", address.text, (*problem)?)));
    told.collect::<Vec<_>>().join("; ")
}

fn texts<'a>(addresses: impl IntoIterator<Item = &'a AdvertisedAddress>) -> String {
    addresses.into_iter().map(|address| address.text.as_str()).collect::<Vec<_>>().join(", ")
}
