//! Signing in and out, and losing the agent.

use serde_json::{Value, json};

use crate::driver::Browser;
use crate::harness::Grid;

#[test]
fn only_a_valid_link_signs_in() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    let id = site.submit(&["--name", "private"], &grid.gate("never").script());
    let link: Value = serde_json::from_str(&site.ok(&["dashboard", "--json"])).unwrap();
    let url = link["url"].as_str().unwrap();
    let (bare, _) = url.split_once('#').unwrap();
    let browser = Browser::start();

    browser.open(&format!("{bare}#/jobs"));
    browser.sees(".notice", "gridlb dashboard");
    browser.sees_no("nav, table");
    browser.screenshot("signed-out");
    browser.open(&format!("{bare}#token=glb_wrong"));
    browser.sees("h1", "This link is no longer valid");

    browser.open(url);
    browser.sees(".tiles .master .value", "a");
    assert_eq!(browser.value("location.href"), format!("{bare}#/"));
    browser.go("#/jobs");
    browser.call("/refresh", json!({}));
    browser.sees("td.name", "private");

    // A bad link, which any page could send the user to, does not sign them out.
    browser.open(&format!("{bare}#token=glb_wrong"));
    browser.sees(".tiles .master .value", "a");

    site.ok(&["token", "revoke", link["token"]["name"].as_str().unwrap()]);
    browser.sees("h1", "expired or was revoked");
    browser.sees_no("nav, .tiles");

    browser.open(site.ok(&["dashboard", "--read-only"]).trim());
    browser.sees(".scope", "read-only");
    browser.go(&format!("#/jobs/{id}"));
    browser.sees("h1", "private");
    browser.sees_no(".actions");

    browser.click("button", "Sign out");
    browser.sees("h1", "You have signed out");
    browser.call("/refresh", json!({}));
    browser.sees("h1", "Sign in");
    browser.finish();
}

#[test]
fn the_page_says_when_it_has_lost_its_agent_and_carries_on_when_that_returns() {
    let mut grid = Grid::empty();
    // On an address of its own, so that nothing takes the port while the agent is down.
    grid.add(&["--cores", "1", "--http", "127.0.0.2:0"]);
    let (first, second) = (grid.gate("first"), grid.gate("second"));
    let script = format!("echo one; {}; echo two; {}; echo three", first.script(), second.script());
    let id = grid[0].submit(&[], &script);
    let browser = Browser::at(&grid[0]);
    browser.go(&format!("#/jobs/{id}"));
    browser.lists(".log pre", &["one\n"]);

    grid[0].kill();
    browser.sees("#outage", "Lost contact with the agent of a");
    browser.screenshot("lost");
    first.open();
    grid[0].start();
    browser.sees_no("#outage p");
    browser.lists(".log pre", &["one\ntwo\n"]);

    // A frozen agent closes no connection, like one behind a cut cable.
    grid[0].freeze();
    browser.sees("#outage", "Lost contact");
    grid[0].thaw();
    browser.sees_no("#outage p");
    second.open();
    browser.sees(".named .badge", "succeeded");
    browser.lists(".log pre", &["one\ntwo\nthree\n"]);
    browser.finish();
}
