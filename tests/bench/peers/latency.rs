//! How long one short command takes on an idle grid.

use super::hyperqueue::HyperQueue;
use super::results_table::{Target, compare, state};
use super::throughput::{distant, round_trips};
use crate::harness::{Grid, Site};
use crate::measure::{Samples, milliseconds, scaled};

/// A request for room and its answer, then an offer and the result.
const STEPS: f64 = 2.0;
/// Of a round trip, for the relays' own lateness. A timer in the path would take more.
const SLACK: f64 = 0.25;

pub fn run() {
    let (alone, pair, hq) = (Grid::of(&[4]), Grid::of(&[0, 4]), HyperQueue::start(&[4]));
    let time = |site: &Site| milliseconds(|| site.ok(&["run", "--", "true"]));
    let [mut ours, mut theirs, mut near] = <[Samples; 3]>::default();
    for _ in 0..scaled(200) {
        ours.push(time(&alone[0]));
        theirs.extend(hq.as_ref().map(|hq| milliseconds(|| hq.ok(&["submit", "--wait", "--", "true"]))));
        near.push(time(&pair[0]));
    }
    compare(
        "`run -- true` on an idle site",
        " ms",
        &ours,
        ("`hq submit --wait`", &theirs),
        Target::AtMost(0.5),
    );
    compare("the same as a guest, over loopback", " ms", &near, ("at home", &ours), Target::None);

    let (apart, _relays) = distant(&[0, 4]);
    let times: Vec<_> = (0..scaled(40)).map(|_| time(&apart[0])).collect();
    // It checks that the link is long, but its smoothed figure runs high and would flatter.
    round_trips(&apart[0]);
    let base = near.median().unwrap();
    let trips = times.iter().map(|time| (time - base) / 50.0).collect();
    state("the same over a 50 ms round trip", " ms", &times.into_iter().collect(), Target::None);
    state("round trips that this adds", "", &trips, Target::AtMost(STEPS + SLACK));
}
