//! Generates `docs/reference/limits.md`, by filling in the template `limits.md` with the constants that it names.

use std::time::Duration;

use ::sim::replay_input::limits as sim;
use common::limits::*;
use indicatif::HumanCount;

use super::page::{expect_generated, repository};

/// Constants of `common::limits` at which nothing is refused or lost, so that users never meet them.
const UNSEEN: [&str; 3] = ["TASK_SIZES", "KINDS", "INLINE_OUTPUT_BYTES"];

fn amount(name: &str, value: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB"), (0, "bytes")];
    let (shift, unit) = units.into_iter().find(|&(shift, _)| value.trailing_zeros() >= shift).unwrap();
    if name.ends_with("_BYTES") {
        format!("{} {unit}", HumanCount(value >> shift))
    } else {
        HumanCount(value).to_string()
    }
}

fn span(length: Duration) -> String {
    match length.as_secs() / (365 * 86_400) {
        0 => format!("{} ms", length.as_millis()),
        years => format!("{years} years"),
    }
}

macro_rules! amounts {
    ($($name:path),* $(,)?) => {
        [$((stringify!($name), amount(stringify!($name), $name as u64))),*]
    };
}

#[test]
fn the_limits_are_those_of_the_constants() {
    #[rustfmt::skip]
    let amounts = amounts![
        COMMAND_BYTES, ARGUMENT_BYTES, SCRIPT_BYTES, JOB_NAME_BYTES, PATH_BYTES, ARRAY_TASKS, ARRAY_RANGES,
        LINES_BYTES, LINE_BYTES, RETRIES, FREE_EVICTIONS, PARENTS, INPUTS, INPUT_FILES, MANIFEST_BYTES, OUTPUTS, QUEUED_JOBS,
        QUEUED_BYTES, SITES, SITE_NAME_BYTES, CORES, GPUS, LABELS, LABEL_BYTES, RESERVED_DAYS,
        RESERVED_AHEAD_DAYS, RESERVED_SITES, CLOCK_SKEW_SECONDS, RESERVATIONS, BIDS, OWN_BIDS, MARKETS,
        LEDGER, GUEST_PORTS, ADDRESSES, ADDRESS_BYTES, sim::GRID_BYTES, sim::JOBS, sim::TRACE_BYTES, sim::TRACE_LINES,
        sim::LINE_BYTES, sim::INPUT_BYTES, sim::USERS, sim::SEEDS, CONNECTIONS, TCP_CONNECTIONS, UNAUTHENTICATED_CONNECTIONS,
        TOKENS, EVENT_STREAMS, DOWNLOADS, INLINE_FILES, api::CHANGES_LIMIT, REQUEST_BYTES, api::PAGE_LIMIT,
        api::OUTPUTS_LIMIT, api::TIMELINE_LIMIT, api::TRACES_LIMIT, api::FLOWS_LIMIT, FRAME_BYTES, BATCH,
        OPEN_OFFERS, STDIN_KEPT_BYTES, STDIN_AHEAD_BYTES, STDIN_REQUEST_BYTES, OUTPUT_WAIT_SECONDS, HELPER_IDLE_SECONDS, HELPER_WORK_SECONDS, NOTES,
        NOTE_BYTES, LISTED_TRUSTED_SITES, GUEST_UPLOAD_SECONDS,
    ];
    let spans = [("sim::CLOCK", sim::CLOCK), ("sim::SPAN", sim::SPAN), ("sim::DELAY", sim::DELAY)];
    let mut text = include_str!("limits.md").to_owned();
    for (name, value) in amounts.into_iter().chain(spans.map(|(name, length)| (name, span(length)))) {
        text = text.replace(&format!("{{{name}}}"), &value);
    }
    assert_eq!(text.lines().find(|line| line.contains('{')), None, "list its constant above");
    expect_generated("docs/reference/limits.md", "cli/src/reference/limits.md and the constants", &text);
}

#[test]
fn no_limit_is_left_out() {
    for (file, prefix) in [("common/src/limits.rs", ""), ("sim/src/replay_input/limits.rs", "sim::")] {
        let source = std::fs::read_to_string(repository().join(file)).unwrap();
        for name in source.lines().filter_map(|line| line.strip_prefix("pub const ")?.split(':').next()) {
            let is_listed = include_str!("limits.md").contains(&format!("{{{prefix}{name}}}"));
            assert!(is_listed || UNSEEN.contains(&name), "add {prefix}{name} to cli/src/reference/limits.md");
        }
    }
}
