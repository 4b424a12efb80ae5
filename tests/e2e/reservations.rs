//! `gridlb reserve`. Its timing, and deaths in mid-agreement, are asserted in `sim/tests/sim/reservations.rs`.

use api::{Reservation, ReservationState, Reservations, State};

use crate::harness::{Grid, Ran, Site, until};

/// Those that hold cores, now or later.
fn standing(site: &Site) -> Vec<Reservation> {
    let Reservations { mut reservations } =
        serde_json::from_str(&site.ok(&["reserve", "list", "--json"])).unwrap();
    reservations.retain(|it| it.state != ReservationState::Cancelled);
    reservations
}

#[test]
fn cores_are_held_at_every_site_through_kills_and_a_refusal_holds_nothing() {
    let mut grid = Grid::of(&[2, 2, 2]);
    let id = grid[0]
        .ok(&["reserve", "--cores", "2", "--for", "1h", "--from", "10h", "--site", "b", "--site", "c"]);
    for at in 0..3 {
        grid[at].kill();
        grid[at].start();
    }
    grid.settle();
    let held = standing(&grid[0]);
    assert_eq!(
        held.iter().map(|it| (it.id.to_string(), it.sites.len())).collect::<Vec<_>>(),
        [(id.trim().into(), 2)]
    );
    assert!([1, 2].iter().all(|&at| standing(&grid[at])[0].start == held[0].start));

    let clash = grid[1].run(&[
        "reserve", "--cores", "1", "--for", "30m", "--from", "10h", "--by", "10h45m", "--site", "a",
        "--site", "b",
    ]);
    clash.failed_with("The earliest start that fits is in");
    assert_eq!((standing(&grid[0]).len(), standing(&grid[1]).len()), (1, 1));
    let offered = clash.stderr.trim().rsplit(' ').next().unwrap();
    let later: Reservation = serde_json::from_str(
        &grid[1].ok(&["reserve", "--cores", "1", "--for", "30m", "--from", offered, "--json"]),
    )
    .unwrap();
    assert!((0..1_000).contains(&(later.start.as_millisecond() - held[0].end.as_millisecond())));

    grid[2].ok(&["reserve", "cancel", id.trim()]);
    until("it is released everywhere", || standing(&grid[0]).is_empty() && standing(&grid[1]).len() == 1);
}

#[test]
fn a_reservation_suspends_what_is_in_its_way_and_keeps_its_cores_for_its_own_jobs() {
    let mut grid = Grid::of(&[0]);
    let mut willing = grid.prepare(&["--cores", "2", "--share", grid.shared().to_str().unwrap()]);
    willing.configure("[reservations]\nothers_may_suspend = true");
    grid.enter(willing);
    grid.settle();
    let (home, host, gate) = (&grid[0], &grid[1], grid.gate("go"));
    let other = host.submit_running(&["--cores", "2"], &gate.script());
    let id = home.ok(&["reserve", "--cores", "1", "--for", "1h", "--site", "b"]);
    host.until_state(&other, State::Suspended);
    let waiting = host.submit(&["--cores", "2"], "true");
    host.until_explains(&waiting, &["Reservations now hold 1 core here"]);

    let own = home.submit(&["--reservation", id.trim(), "--array", "1-3"], "true");
    home.until_state(&own, State::Succeeded);
    home.until_explains(&own, &["moved to b, because its reservation has cores there"]);
    assert_eq!(host.show(&other).summary.state, State::Suspended);
    home.run(&["submit", "--reservation", id.trim(), "--cores", "2", "--", "true"])
        .failed_with("on its 1 cores");

    home.ok(&["reserve", "cancel", id.trim()]);
    gate.open();
    host.until_state(&other, State::Succeeded);
    host.until_state(&waiting, State::Succeeded);
}

#[test]
fn nothing_is_reserved_at_another_site_unless_it_is_named() {
    let grid = Grid::of(&[4, 2]);
    grid[1].run(&["reserve", "--cores", "3", "--for", "1h"]).failed_with("it has only 2 cores");
    grid[1].ok(&["site", "drain", "b"]);
    grid[1].run(&["reserve", "--cores", "2", "--for", "1h"]).failed_with("it is draining");
    assert!(standing(&grid[0]).is_empty());
}

#[test]
fn another_sites_reservation_suspends_only_guests_and_is_named_as_the_cause() {
    let grid = Grid::of(&[2, 0]);
    let (host, asker, gate) = (&grid[0], &grid[1], grid.gate("go"));
    let own = host.submit_running(&[], &gate.script());
    let guest = asker.submit_running(&[], "sleep 600");
    let made = asker.run(&["reserve", "--cores", "2", "--for", "1h", "--site", "a"]);
    assert!(made.stderr.contains("come only as those tasks end"), "{made:?}");

    asker.until_state(&guest, State::Suspended);
    let cause = format!("reservation b-2 of {}", standing(asker)[0].user);
    for command in [&["show", &guest][..], &["jobs"], &["explain", &guest]] {
        let said = asker.ok(command);
        assert!(said.contains(&cause), "{said}");
    }
    until("it is logged", || {
        host.log().contains(&format!("suspended b-1.1: its cores have gone to {cause}"))
    });

    let wide = asker.submit(&["--reservation", "b-2", "--cores", "2"], "true");
    asker.until_explains(&wide, &["that site's own tasks"]);
    assert_eq!(host.show(&own).summary.state, State::Running);
    gate.open();
    host.until_state(&own, State::Succeeded);
    asker.until_state(&wide, State::Succeeded);
    asker.ok(&["cancel", &guest]);
    asker.until_state(&guest, State::Cancelled);
}

#[test]
fn a_job_waits_for_its_reservation_and_runs_as_any_other_once_that_is_cancelled() {
    let grid = Grid::of(&[1]);
    let id = grid[0].ok(&["reserve", "--cores", "1", "--for", "1h", "--from", "2d"]);
    let job = grid[0].submit(&["--reservation", id.trim()], "true");
    grid[0].until_explains(&job, &["waiting for reservation a-1, which begins in"]);
    grid[0].ok(&["reserve", "cancel", id.trim()]);
    grid[0].until_state(&job, State::Succeeded);
}

#[test]
fn a_reservation_is_shown_with_its_zone_and_is_not_taken_for_a_job() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    let in_india = |args: &[&str]| Ran::from(site.command(args).env("TZ", "IST-5:30").output().unwrap());
    let start = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(48);
    let start = start
        .to_zoned(jiff::tz::TimeZone::posix("IST-5:30").unwrap())
        .strftime("%F 09:00:00 +05:30")
        .to_string();
    let made = in_india(&["reserve", "--cores", "1", "--for", "1h", "--from", &start]);
    assert!(made.stderr.contains(&format!("from {start} to")), "{made:?}");
    assert!(in_india(&["reserve", "list"]).stdout.contains(&start));
    site.run(&["cancel", made.stdout.trim()]).failed_with("`gridlb reserve cancel a-1`");
    assert_eq!(standing(site).len(), 1);
}

#[test]
fn a_request_that_cannot_work_is_named() {
    let mut grid = Grid::empty();
    grid.add(&["--cores", "2"]);
    let site = &grid[0];
    let refused = |options: &[&str], words| {
        site.run(&[&["reserve", "--cores", "1", "--for"], options].concat()).failed_with(words)
    };
    refused(&["1h", "--from", "2020-01-01 09:00", "--by", "2020-01-01 18:00"], "lies in the past");
    refused(&["1h", "--by", "30m"], "shorter than --for");
    refused(&["40d"], "31 days");
    refused(&["1h", "--site", "nowhere"], "no site named nowhere");
    site.run(&["reserve", "--cores", "3", "--for", "1h"]).failed_with("it has only 2 cores");
    site.run(&["submit", "--reservation", "a-99", "--", "true"]).failed_with("no reservation a-99");

    let mut twice = site.command(&["reserve", "--cores", "1", "--for", "1h", "--from", "2100-10-31 02:30"]);
    let said = twice.env("TZ", "CET-1CEST,M3.5.0,M10.5.0/3").output().unwrap();
    assert!(String::from_utf8_lossy(&said.stderr).contains("comes twice here"), "{said:?}");
    assert!(standing(site).is_empty());
}
