//! What the dashboard draws, as the API gives it: load over time, the timeline, flows, and the ends of logs.

use api::{Activity, Flows, GridEventKind as Kind, SLOTS, State};
use serde_json::from_value;

use crate::harness::{Grid, Web, until};

fn activity(web: &Web, query: &str) -> Activity {
    from_value(web.get(&format!("activity?{query}"))).unwrap()
}

#[track_caller]
fn until_told(web: &Web, kind: Kind, site: &str) {
    until(&format!("the timeline has {kind:?} for {site}"), || {
        activity(web, "").timeline.iter().any(|it| it.kind == kind && it.site.as_str() == site)
    });
}

#[test]
fn a_site_remembers_joins_drains_failures_and_removals() {
    let mut grid = Grid::of(&[1, 1]);
    let web = grid[0].web("reader", "read");
    grid.add(&["--cores", "1"]);
    until_told(&web, Kind::Joined, "c");
    for (action, kind) in [("drain", Kind::Draining), ("resume", Kind::Resumed)] {
        grid[0].ok(&["site", action, "b"]);
        until_told(&web, kind, "b");
    }
    until("c has a load", || activity(&web, "site=c").load[0].load.iter().any(Option::is_some));
    grid[2].kill();
    until_told(&web, Kind::Unreachable, "c");
    until("c's load is unknown", || activity(&web, "site=c").load[0].load[SLOTS - 1].is_none());
    grid[2].start();
    until_told(&web, Kind::Returned, "c");
    grid[0].ok(&["site", "remove", "c"]);
    until_told(&web, Kind::Removed, "c");

    let Activity { timeline, load, .. } = activity(&web, "span=24h");
    assert_eq!(timeline.last().map(|first| first.kind), Some(Kind::Started));
    assert_eq!(load.iter().map(|trace| trace.site.as_str()).collect::<Vec<_>>(), ["a", "b"]);
    web.send("GET", "activity?span=1y", "").refused(400, "24h");
}

#[test]
fn every_site_sees_the_load_and_the_flows_of_the_others_even_after_one_dies() {
    let mut grid = Grid::of(&[1, 1, 2]);
    let webs: Vec<_> = grid.sites.iter().map(|site| site.web("reader", "read")).collect();
    grid[1].ok(&["wait", &grid[1].submit(&["--site", "c", "--array", "1-2"], "true")]);
    grid[1].submit(&["--site", "c"], &grid.gate("never").script());
    let flows = |web: &Web| {
        let Flows { flows, silent } = from_value(web.get("flows?span=1h")).unwrap();
        let flows = flows.iter().map(|it| format!("{}>{} {} {}", it.from, it.to, it.moved, it.present));
        flows.chain(silent.iter().map(|site| format!("{site} is silent"))).collect::<Vec<_>>()
    };
    for web in &webs {
        until("it sees the flow", || flows(web) == ["b>c 3 1"]);
        until("it sees c half full", || activity(web, "site=c").load[0].load.contains(&Some(0.5)));
    }
    grid[1].kill();
    until("the other end still counts it", || flows(&webs[0]) == ["b>c 3 0", "b is silent"]);
}

#[test]
fn the_end_of_a_log_is_sent_alone_wherever_the_log_is() {
    let grid = Grid::of(&[1, 1]);
    let web = grid[0].web("reader", "read");
    let tail = |id: &str, query: &str| {
        let mut answer = web.send("GET", &format!("jobs/{id}/logs?{query}"), "");
        (answer.header("gridlb-offset").map(|offset| offset.parse::<u64>().unwrap()), answer.text())
    };
    // Short output ends up in the store, and long output in a file.
    for (site, length) in [("a", 100), ("b", 100_000)] {
        let gate = grid.gate(site);
        let script = format!("head -c {length} /dev/zero; echo end; {}", gate.script());
        let id = grid[0].submit(&["--site", site], &script);
        until("its end is there", || tail(&id, "tail=4") == (Some(length), "end\n".into()));
        gate.open();
        grid[0].until_state(&id, State::Succeeded);
        assert_eq!(tail(&id, "tail=4"), (Some(length), "end\n".into()));
        assert_eq!(tail(&id, &format!("tail=4&offset={}", length + 2)), (Some(length + 2), "d\n".into()));
        assert_eq!(tail(&id, "tail=999999").0, Some(0));
    }
}
