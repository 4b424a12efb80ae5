//! Measures how fast one of the machine's cores is.

use std::hint::black_box;
use std::time::Duration;

use common::Speed;
use rustix::time::{ClockId, clock_gettime};

const BURSTS: usize = 24;
const STEPS_PER_BURST: u32 = 8_192;
/// How long one step takes on a core of speed 1.
const REFERENCE_STEP_TIME: Duration = Duration::from_nanos(20);
/// The table takes 128 KiB, which is more than a core's L1 cache and fits in its L2.
const TABLE_ENTRIES: usize = 1 << 15;
/// The minimal standard generator of Park and Miller.
const MULTIPLIER: u64 = 48_271;
const MODULUS: u64 = 0x7fff_ffff;

/// Runs the benchmark. It takes about 4 ms of this thread's CPU time, which other processes do not add to.
pub fn speed() -> Speed {
    let numbers = std::iter::successors(Some(MULTIPLIER), |last| Some(last * MULTIPLIER % MODULUS));
    let table: Vec<_> = numbers.take(TABLE_ENTRIES).map(|number| number as u32).collect();
    let burst = |_| {
        let start = cpu_time()?;
        black_box(work(black_box(&table)));
        cpu_time()?.checked_sub(start)
    };
    // A clock that is too coarse measures some bursts as zero, and then the speed is unknown.
    let best = (0..BURSTS).filter_map(burst).min().filter(|best| !best.is_zero());
    best.map_or(Speed::ONE, |best| Speed::new((REFERENCE_STEP_TIME * STEPS_PER_BURST).div_duration_f64(best)))
}

/// Runs integer, cache and float operations, each of which waits for the last. Such a chain leaves most of the core
/// unused, so a busy sibling thread hardly slows it. It makes no calls, so a debug build is hardly slower either.
fn work(table: &[u32]) -> u64 {
    let mut state = 1;
    let mut left = STEPS_PER_BURST;
    while left > 0 {
        let first = table[(state * MULTIPLIER % MODULUS) as usize % TABLE_ENTRIES];
        let second = table[first as usize % TABLE_ENTRIES];
        state = ((second as f64 * 1.37 + 0.5) / (state as f64 * 1e-9 + 1.1)) as u32 as u64 ^ left as u64;
        left -= 1;
    }
    state
}

fn cpu_time() -> Option<Duration> {
    clock_gettime(ClockId::ThreadCPUTime).try_into().ok()
}
