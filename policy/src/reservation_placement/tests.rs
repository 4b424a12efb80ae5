//! Tests the placing of reservations, on calendars small enough to check moment by moment.

use fastrand::Rng;

use super::*;

fn period(start: u64, end: u64) -> Period {
    Period { start: WallTime(start), end: WallTime(end) }
}

fn recent(lengths: impl IntoIterator<Item = u64>) -> RecentReservationLengths {
    let mut recent = RecentReservationLengths::default();
    for length in lengths {
        recent.note(Duration::from_millis(length));
    }
    recent
}

/// Each request is for some of three sites at once, and is checked against a count of the cores held at each moment.
#[test]
fn a_request_is_placed_in_its_window_without_overbooking_or_else_fits_nowhere() {
    let (mut accepted, mut refused) = (0, 0);
    for (seed, fit) in (0..60).flat_map(|seed| FitRule::ALL.map(|fit| (seed, fit))) {
        let (mut rng, mut recent, mut now) = (Rng::with_seed(seed), RecentReservationLengths::default(), 0);
        let mut sites = [(); 3].map(|()| (rng.u32(1..=6), Vec::new(), [0; 300]));
        for _ in 0..60 {
            now += rng.u64(0..3);
            let (length, cores, asked) = (rng.u64(1..10), rng.u32(1..=3), &mut sites[..rng.usize(1..=3)]);
            let earliest = (now + rng.u64(0..30)).saturating_sub(5);
            let window = period(earliest, earliest + rng.u64(0..30));
            let fits = |start: u64| {
                let moments = start as usize..(start + length) as usize;
                asked
                    .iter()
                    .all(|(all, _, held)| held[moments.clone()].iter().all(|held| held + cores <= *all))
            };
            let starts: Vec<u64> = (earliest.max(now)..(window.end.0 + 1).saturating_sub(length))
                .filter(|&start| fits(start))
                .collect();

            let free = asked
                .iter()
                .map(|(all, holds, _)| openings(*all, holds.iter().copied(), cores, WallTime(now)));
            let free = free.reduce(|first, second| common_openings(&first, &second)).unwrap();
            let placed = place(fit, &free, window, Duration::from_millis(length), &recent);
            recent.note(Duration::from_millis(length));
            let Some(placed @ Period { start: WallTime(start), end: WallTime(end) }) = placed else {
                assert!(starts.is_empty(), "seed {seed}, {fit}");
                refused += 1;
                continue;
            };
            assert!(starts.contains(&start) && end == start + length, "seed {seed}, {fit}");
            assert!(fit != FitRule::FirstFit || start == starts[0], "seed {seed}");
            for (_, holds, held) in asked {
                holds.push((placed, cores));
                for held in &mut held[start as usize..end as usize] {
                    *held += cores;
                }
            }
            accepted += 1;
        }
    }
    assert!(accepted > 1000 && refused > 1000, "{accepted} and {refused}");
}

#[test]
fn each_rule_makes_its_own_choice() {
    let starts = |free: &[Period], window| {
        FitRule::ALL.map(|fit| {
            place(fit, free, window, Duration::from_millis(10), &recent([10, 20])).unwrap().start.0
        })
    };
    let free = [period(0, 50), period(60, 100), period(110, 135), period(140, 158), period(170, u64::MAX)];
    // In the order of `FitRule::ALL`. The opening of 18 weighs 9, and none of that is left. Any other loses 10 or more.
    assert_eq!(starts(&free, period(5, 200)), [5, 140, 60, 40, 140, 140]);
    // The opening of 25 would leave 7 and lose 18. Those of 50 and 40 leave more, and lose 10.
    assert_eq!(starts(&free, period(5, 135)), [5, 110, 60, 40, 110, 40]);
    assert_eq!(starts(&free, period(5, u64::MAX)), [5; 6]);
    assert_eq!(starts(&free, period(170, 900)), [170; 6]);
}

#[test]
fn only_the_latest_requests_weigh() {
    let recent = recent(
        (0..MAX_RECENT_LENGTHS).map(|_| 1).chain((0..MAX_RECENT_LENGTHS as u64).map(|at| 100 + at % 2 * 100)),
    );
    assert_eq!([99, 100, 200].map(|length| recent.weight(Duration::from_millis(length))), [0, 50, 200]);
}

#[test]
fn odd_holds_open_nothing() {
    let free = |holds: &[(Period, u32)], cores| openings(2, holds.iter().copied(), cores, WallTime(10));
    assert_eq!(free(&[(period(20, 50), 2), (period(40, 30), 2)], 1), [period(10, 20), period(50, u64::MAX)]);
    assert_eq!(free(&[(period(20, u64::MAX), u32::MAX)], 1), [period(10, 20)]);
    assert_eq!(free(&[], 3), []);
}
