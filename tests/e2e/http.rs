//! The way in over TCP: the listener, tokens and TLS.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use api::State;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;

use crate::harness::{Answer, Grid, UNPRIVILEGED, Web, is_root, until};

const OPEN: [&str; 2] = ["/api/v1/openapi.json", "/health"];

/// Each method and path in the agent's own description, with something in place of each parameter.
fn operations(web: &Web) -> Vec<(String, String)> {
    let document = web.get("openapi.json");
    let paths =
        document["paths"].as_object().unwrap().iter().filter(|(path, _)| !OPEN.contains(&path.as_str()));
    let all = paths.flat_map(|(path, item)| {
        let path = path.replace("{id}", "1").replace("{name}", "a").replace("{action}", "drain");
        item.as_object().unwrap().keys().map(move |method| (method.to_uppercase(), path.clone()))
    });
    all.collect()
}

#[track_caller]
fn breaks_off(mut answer: Answer) {
    let kind = answer.body().unwrap_err().kind();
    assert!(matches!(kind, ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset), "{kind}");
}

#[test]
fn every_route_with_data_needs_a_token_and_every_change_a_full_one() {
    let grid = Grid::of(&[1]);
    let (stranger, reader) = (grid[0].stranger(), grid[0].web("reader", "read"));
    let guesser = Web { secret: Some("glb_guess".into()), ..stranger.clone() };
    let operations = operations(&stranger);
    assert!(operations.len() > 20);
    for (method, path) in &operations {
        let answer = stranger.send(method, path, "{}");
        assert_eq!(answer.header("www-authenticate"), Some("bearer"));
        answer.refused(401, "gridlb token create");
        guesser.send(method, path, "{}").refused(401, "unknown");
        if method != "GET" {
            reader.send(method, path, "{}").refused(403, "can only read");
        }
    }
    let in_query = format!("status?access_token={}", reader.secret.as_ref().unwrap());
    stranger.send("GET", &in_query, "").refused(401, "Bearer");
    assert!(!stranger.send("OPTIONS", "status", "").head.contains("access-control"));
    assert_eq!(reader.get("me")["scope"], "read");
    assert_eq!(reader.get("sites/a"), reader.get("sites")["sites"][0]);
    reader.send("GET", "sites/b", "").refused(404, "no site named b");
}

#[test]
fn tokens_and_their_revocation_survive_a_crash_and_no_secret_is_kept() {
    let mut grid = Grid::of(&[0]);
    let (kept, gone) = (grid[0].web("kept", "full"), grid[0].web("gone", "full"));
    grid[0].run(&["token", "create", "kept"]).failed_with("already");
    grid[0].run(&["token", "create", "a b"]).failed_with("cannot name a token");
    grid[0].run(&["token", "revoke", "a/b"]).failed_with("no token named");
    assert_eq!(gone.send("DELETE", "tokens/gone", "").json()["name"], "gone");
    grid[0].kill();
    grid[0].start();

    let address = grid[0].stranger().address;
    let (kept, gone) = (Web { address: address.clone(), ..kept }, Web { address, ..gone });
    assert_eq!(kept.get("me")["token"]["name"], "kept");
    gone.send("GET", "me", "").refused(401, "revoked");
    let listed = grid[0].ok(&["token", "list"]);
    assert!(listed.contains("kept") && !listed.contains("gone"));
    let secret = kept.secret.unwrap();
    for text in [listed, grid[0].log(), fs::read_to_string(grid[0].dir.join("tokens")).unwrap()] {
        assert!(!text.contains(&secret));
    }

    grid[0].stop();
    fs::write(grid[0].dir.join("tokens"), "{").unwrap();
    grid[0].start_in_vain().failed_with("delete it to revoke them all");
}

#[test]
fn revoking_a_token_ends_those_that_descend_from_it_and_no_others() {
    let mut grid = Grid::of(&[0]);
    let make = |maker: &Web, name: &str| {
        let issued = maker.post("tokens", serde_json::json!({"name": name, "scope": "full"}));
        Web { secret: issued["secret"].as_str().map(Into::into), ..maker.clone() }
    };
    let first = grid[0].web("first", "full");
    let (child, sibling) = (make(&first, "child"), make(&first, "sibling"));
    let grandchild = make(&child, "grandchild");
    let last = make(&grandchild, "last");
    grid[0].kill();
    grid[0].start();
    let address = grid[0].stranger().address;
    let me = |web: &Web| Web { address: address.clone(), ..web.clone() }.send("GET", "me", "");

    grid[0].ok(&["token", "revoke", "child"]);
    [&child, &grandchild, &last].into_iter().for_each(|web| me(web).refused(401, "revoked"));
    assert_eq!([&first, &sibling].map(|web| me(web).status), [200, 200]);
    assert!(!fs::read_to_string(grid[0].dir.join("tokens")).unwrap().contains("last"));
}

#[test]
fn the_port_is_shut_until_asked_for_and_reopens_only_while_a_token_is_left() {
    let mut grid = Grid::of(&[0]);
    let openings = |grid: &Grid| grid[0].log().matches("the API listens").count();
    let restart = |grid: &mut Grid| {
        grid[0].stop();
        grid[0].start();
    };
    assert_eq!(openings(&grid), 0);
    assert!(grid[0].web("page", "read").address.starts_with("127.0.0.1:"));
    assert_eq!(grid[0].ok(&["api"]), grid[0].ok(&["api"]));
    restart(&mut grid);
    assert_eq!(openings(&grid), 2);
    grid[0].ok(&["token", "revoke", "page"]);
    restart(&mut grid);
    assert_eq!(openings(&grid), 2);
}

#[test]
fn revoking_a_token_breaks_off_its_streams_and_no_others() {
    let grid = Grid::of(&[1]);
    let (gate, site) = (grid.gate("gate"), &grid[0]);
    let id = site.submit(&[], &format!("{}; echo done", gate.script()));
    site.until_state(&id, State::Running);
    let (gone, kept) = (site.web("gone", "read"), site.web("kept", "read"));
    let log = format!("jobs/{id}/logs?follow=true");
    let streams = [gone.send("GET", "events", ""), gone.send("GET", &log, "")];
    let mut other = kept.send("GET", &log, "");
    std::thread::scope(|scope| {
        scope.spawn(|| gone.send("GET", &format!("jobs/{id}/wait"), "").refused(401, "revoked"));
        site.ok(&["token", "revoke", "gone"]);
    });
    streams.into_iter().for_each(breaks_off);
    gate.open();
    assert_eq!(other.text(), "done\n");
}

#[test]
fn a_token_expires_and_none_outlives_the_one_that_made_it() {
    let grid = Grid::of(&[0]);
    let full = grid[0].web("full", "full");
    let make = |maker: &Web, request| {
        let made = maker.post("tokens", request);
        (Web { secret: made["secret"].as_str().map(Into::into), ..full.clone() }, made["expires"].clone())
    };
    let (daily, end) = make(&full, json!({"name": "day", "scope": "full", "expires_seconds": 86_400}));
    assert!(end.is_string());
    assert_eq!(make(&daily, json!({"name": "heir", "scope": "full"})).1, end);
    let (brief, _) = make(&full, json!({"name": "brief", "scope": "read", "expires_seconds": 1}));
    until("the token has expired", || brief.send("GET", "me", "").status == 401);
    assert!(!grid[0].ok(&["token", "list"]).contains("brief"));
}

#[test]
fn a_token_has_only_the_rights_of_its_user() {
    let mut grid = Grid::empty();
    grid.add_as(None, &["--cores", "1"]);
    let (site, owner) = (&grid[0], grid[0].web("mine", "full"));
    assert_eq!(owner.get("me")["owner"], true);
    // Only a root agent serves other users.
    if !is_root() {
        return;
    }
    let secret = site.run_as(UNPRIVILEGED, &["token", "create", "mine", "--scope", "full"]).stdout;
    let user = Web { secret: Some(secret.trim().into()), ..owner.clone() };
    let mut events = user.send("GET", "events", "");
    let roots = site.submit(&[], "true");
    user.send("GET", &format!("jobs/{roots}"), "").refused(403, "another user's");
    user.send("POST", "invitations", r#"{"uses": 1, "expires_seconds": 9}"#).refused(403, "sudo");
    user.send("DELETE", "tokens/mine?user=root", "").refused(404, "no token");
    assert_eq!(user.get("tokens")["tokens"].as_array().unwrap().len(), 1);

    let id = user.post("jobs", json!({"command": ["/usr/bin/id", "-u"], "workdir": "/"}))["id"].clone();
    let log = format!("jobs/{}/logs?follow=true", id.as_str().unwrap());
    assert_eq!(user.send("GET", &log, "").text(), format!("{UNPRIVILEGED}\n"));
    until("the user hears of their own job, and of no other", || {
        let (name, job) = events.event();
        assert!(name != "job" || job["id"] == id, "{job}");
        job["state"] == "succeeded"
    });
    site.ok(&["token", "revoke", "mine", "--user", &UNPRIVILEGED.to_string()]);
    user.send("GET", "me", "").refused(401, "revoked");
    assert_eq!(owner.get("me")["user"], "root");
}

#[test]
fn events_tell_of_the_status_at_once_and_then_of_each_change() {
    let grid = Grid::of(&[2]);
    let mut events = grid[0].web("page", "read").send("GET", "events", "");
    assert_eq!(events.header("content-type"), Some("text/event-stream"));
    let (name, status) = events.event();
    assert_eq!((name.as_str(), &status["site"]), ("status", &json!("a")));
    let id = grid[0].submit(&["--array", "1-50"], "true");
    until("the job's end is told", || {
        let (name, job) = events.event();
        name == "job" && job["id"] == id && job["counts"]["succeeded"] == 50
    });
    grid[0].ok(&["site", "drain", "a"]);
    until("the drain is told", || events.event().1["sites"][0]["state"] == "draining");
}

#[test]
fn idle_strangers_shut_out_neither_a_token_nor_the_control_socket() {
    let mut grid = Grid::empty();
    let mut site = grid.prepare(&["--cores", "1"]);
    // That leaves room for 32 strangers.
    site.wrap(r#"ulimit -n 256; exec $real "$@""#);
    grid.enter(site);
    let web = grid[0].web("user", "read");
    let mut events = web.send("GET", "events", "");
    let mut idle: Vec<_> = (0..80).map(|_| web.connect()).collect();
    assert_eq!(web.get("status")["site"], "a");
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);
    let id = grid[0].submit(&[], "true");
    until("the old stream still tells of jobs", || events.event().1["id"] == id);
}

/// `GET /me` from a client that trusts only this certificate.
fn over_tls(web: &Web, pem: &str) -> String {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(site_agent::net::tls::provider())
        .with_safe_default_protocol_versions();
    let config = config.unwrap().with_root_certificates(roots).with_no_client_auth();
    let client = rustls::ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
    let mut stream = rustls::StreamOwned::<_, TcpStream>::new(client, web.connect());
    let request = web.request("GET", "me", "").replacen("\r\n", "\r\nConnection: close\r\n", 1);
    stream.write_all(request.as_bytes()).unwrap();
    std::io::read_to_string(stream).unwrap()
}

#[test]
fn beyond_loopback_there_is_only_tls_with_a_certificate_that_lasts() {
    let mut grid = Grid::empty();
    grid.add(&["--cores", "0", "--http", "0.0.0.0:0"]);
    assert!(grid[0].ok(&["api"]).starts_with("https://"));
    let pem = grid[0].ok(&["api", "--certificate"]);
    assert!(!pem.contains("PRIVATE"));
    grid[0].kill();
    grid[0].start();
    let web = grid[0].web("remote", "read");
    assert!(over_tls(&web, &pem).contains(r#""scope":"read""#));
    web.send("GET", "me", "").refused(400, "use https://");

    // To the next site, that file is a certificate and a key of its owner's.
    let mut site = grid.prepare(&["--cores", "0"]);
    site.configure("http = '127.0.0.1:0'\n[tls]\ncertificate = 'own.pem'\nkey = 'own.pem'\n");
    grid.sites.push(site);
    grid[1].start_in_vain().failed_with("own.pem");
    fs::copy(grid[0].dir.join("http.pem"), grid[1].home().join("own.pem")).unwrap();
    grid[1].start();
    assert!(over_tls(&grid[1].web("remote", "full"), &pem).contains(r#""scope":"full""#));
}

#[test]
fn an_address_that_cannot_be_had_stops_the_agent() {
    let (grid, taken) = (Grid::empty(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    for address in [taken.local_addr().unwrap().to_string(), "7412".into()] {
        grid.prepare(&["--cores", "0", "--http", &address]).start_in_vain().failed_with("give --http a free");
    }
}
