//! Sites and agents of other versions. The test plays them, with a stopped site's key and address.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixListener;
use std::time::{Duration, SystemTime};

use api::Check::{Clock, Version as Versions};
use api::Severity::{Problem, Warning};
use common::{Signer, WallTime, wire};
use quinn::Endpoint;
use site_agent::net::{AgentVersion, SiteIdentity, tls, write_frame};
use tokio::runtime::Runtime;

use crate::harness::{Grid, Site, until};

const NEXT: &str = "9.0.0";

fn identity(site: &Site) -> SiteIdentity {
    SiteIdentity::from_pkcs8(&fs::read(site.dir.join("key")).unwrap()).unwrap()
}

fn address(grid: &Grid, at: usize) -> SocketAddr {
    grid[0].status().sites[at].addresses[0].parse().unwrap()
}

/// Stops the founder of a grid of two, and answers inquiries in its place until the runtime is dropped.
/// Gives one of its invitations too. `own` is an address on which no other test can take its port.
fn with_a_founder_that_runs(
    version: AgentVersion,
    clock_ahead: Duration,
    own: &str,
) -> (Grid, String, Runtime) {
    let mut grid = Grid::empty();
    grid.add(&["--cores", "0", "--listen", &format!("{own}:0")]);
    grid.add(&["--cores", "0"]);
    grid.settle();
    let (token, address) = (grid[0].ok(&["invite"]), address(&grid, 0));
    grid[0].stop();
    let runtime = Runtime::new().unwrap();
    let endpoint =
        runtime.block_on(async { Endpoint::server(tls::server(&identity(&grid[0])), address) }).unwrap();
    runtime.spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            let version = version.clone();
            tokio::spawn(async move {
                let connection = incoming.await.ok()?;
                let (mut send, _recv) = connection.accept_bi().await.ok()?;
                version.write(&mut send).await.ok()?;
                write_frame(&mut send, &Ok::<_, ()>(WallTime::from(SystemTime::now() + clock_ahead)))
                    .await
                    .ok()?;
                Some(connection.closed().await)
            });
        }
    });
    (grid, token, runtime)
}

#[test]
fn a_member_of_another_version_is_named_in_the_notices_until_it_is_upgraded() {
    let mut grid = Grid::of(&[1, 1]);
    grid[1].stop();
    let theirs = AgentVersion { protocol: wire::VERSION + 1, release: NEXT.into() };
    let (config, address) = (tls::client(&identity(&grid[1]), identity(&grid[0]).site()), address(&grid, 0));
    Runtime::new().unwrap().block_on(async {
        let endpoint = Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
        let connection = endpoint.connect_with(config, address, tls::NAME).unwrap().await.unwrap();
        let (mut send, mut recv) = connection.open_bi().await.unwrap();
        theirs.write(&mut send).await.unwrap();
        assert_eq!(AgentVersion::read(&mut recv).await.unwrap(), AgentVersion::ours());
    });
    let words = format!("the other runs gridlb {NEXT} (protocol {}): upgrade the older one", theirs.protocol);
    let noticed = |grid: &Grid| {
        grid[0].status().notices.iter().any(|notice| notice.contains("with b") && notice.contains(&words))
    };
    until("the site says so", || noticed(&grid));
    grid[1].start();
    until("the notice has gone", || !noticed(&grid));
}

#[test]
fn the_doctor_says_once_which_end_of_two_protocols_to_upgrade() {
    let newer = AgentVersion { protocol: wire::VERSION + 1, release: NEXT.into() };
    let (grid, token, _founder) = with_a_founder_that_runs(newer, Duration::ZERO, "127.0.0.41");
    until("the site has noticed", || grid[1].status().notices.concat().contains(NEXT));
    for options in [&[][..], &["--join", &token]] {
        grid[1].doctor(options).has_problems(&[Versions]).has(
            Problem,
            Versions,
            &[NEXT, "upgrade gridlb here"],
        );
    }
}

#[test]
fn the_doctor_only_warns_of_another_release_and_of_a_clock_that_is_off() {
    let newer = AgentVersion { protocol: wire::VERSION, release: NEXT.into() };
    let (grid, token, _founder) = with_a_founder_that_runs(newer, Duration::from_secs(9_030), "127.0.0.42");
    for options in [&[][..], &["--join", &token]] {
        let found = grid[1].doctor(options);
        found.has_problems(&[]).has(Warning, Versions, &[NEXT]).has(Warning, Clock, &["2h30m ahead"]);
    }
}

#[test]
fn the_doctor_finds_an_agent_of_another_release_than_the_command() {
    let mut grid = Grid::of(&[0]);
    let status = grid[0].http("GET", "status", "").1;
    let checkup = grid[0].http("POST", "checkup", "").1.replace(env!("CARGO_PKG_VERSION"), "0.0.1");
    grid[0].stop();
    let listener = UnixListener::bind(grid[0].dir.join(api::SOCKET)).unwrap();
    let agent = std::thread::spawn(move || {
        let socket = listener.accept().unwrap().0;
        let mut lines = BufReader::new(&socket).lines();
        for body in [status, checkup] {
            lines.find(|line| line.as_ref().unwrap().is_empty());
            write!(&socket, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        }
    });
    let words = ["the agent runs gridlb 0.0.1", "`gridlb stop` and `gridlb start`"];
    grid[0].doctor(&[]).has_problems(&[Versions]).has(Problem, Versions, &words);
    agent.join().unwrap();
}
