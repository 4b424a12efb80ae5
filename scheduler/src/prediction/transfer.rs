//! Predicts how long a job's inputs take to reach another site, and says when the link should be measured.

use std::collections::VecDeque;
use std::time::Duration;

use common::{Digest, SiteForecast, SiteId, Time};

use crate::{Job, Site};

/// The bytes a second that are assumed for a link that has not been measured, which is 100 Mbit/s.
const ASSUMED_BANDWIDTH: u64 = 12_500_000;
/// Smaller inputs cost less to send than a probe does.
pub(super) const MIN_BYTES_TO_PROBE: u64 = 128 << 10;
/// How long a task waits for a probe's result.
pub(super) const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a measurement counts as recent.
const BANDWIDTH_LIFETIME: Duration = Duration::from_secs(3_600);
/// How soon a probe that came to nothing is repeated.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_secs(90);
/// How many sets of inputs a site is taken to keep.
const CACHED_INPUT_SETS: usize = 8;
/// How long it is taken to keep one, after a task has started on it.
const CACHED_INPUT_LIFETIME: Duration = Duration::from_secs(600);

/// What is known of the link to another site, and of how a task would fare there.
#[derive(Debug, Default)]
pub(crate) struct RouteEstimate {
    /// The forecast from its last report of room.
    pub site_forecast: Option<SiteForecast>,
    /// The bytes a second, and when that was measured.
    pub bandwidth: Option<(u64, Time)>,
    probed: Option<Time>,
    cached_inputs: VecDeque<(Digest, Time)>,
}

impl RouteEstimate {
    /// Whether the link has no recent measurement, and has not just been probed.
    pub(super) fn is_probe_due(&self, now: Time) -> bool {
        self.bandwidth.is_none_or(|(_, measured)| now - measured > BANDWIDTH_LIFETIME)
            && self.probed.is_none_or(|last| now - last > RETRY_INTERVAL)
    }

    /// Whether a probe was sent so lately that its result is still worth waiting for.
    pub(super) fn is_probing(&self, now: Time) -> bool {
        self.probed.is_some_and(|probed| now - probed < PROBE_TIMEOUT)
    }

    pub(super) fn note_probe(&mut self, now: Time) {
        self.probed = Some(now);
    }

    /// A task has started at the site on these inputs, so it has them for a while.
    pub fn note_cached_inputs(&mut self, now: Time, inputs: Digest) {
        self.cached_inputs.retain(|&(held, _)| held != inputs);
        self.cached_inputs.truncate(CACHED_INPUT_SETS - 1);
        self.cached_inputs.push_front((inputs, now));
    }
}

impl Site {
    pub(crate) fn on_bandwidth(&mut self, site: SiteId, rate: u64) {
        if self.is_peer(site) {
            let (now, known) = (self.now.time, &mut self.peers.get(site).route.bandwidth);
            let recent = known
                .filter(|&(_, measured)| now - measured < BANDWIDTH_LIFETIME)
                .map_or(rate, |(old, _)| old);
            *known = Some((recent.midpoint(rate).max(1), now));
            self.room_requests.reconsider_at(now);
        }
    }

    pub(super) fn transfer_time(&self, at: SiteId, job: &Job) -> Duration {
        let rate = || {
            self.peers
                .peek(at)
                .and_then(|peer| peer.route.bandwidth)
                .map_or(ASSUMED_BANDWIDTH, |(rate, _)| rate)
        };
        match self.bytes_for(at, job) {
            0 => Duration::ZERO,
            bytes => common::scale(Duration::from_secs(1), bytes as f64 / rate() as f64),
        }
    }

    /// How many bytes of the job's inputs would have to be sent to `at`.
    pub(super) fn bytes_for(&self, at: SiteId, job: &Job) -> u64 {
        let has = |inputs| {
            let mut cached_inputs =
                self.peers.peek(at).into_iter().flat_map(|peer| &peer.route.cached_inputs);
            cached_inputs.any(|&(held, used)| held == inputs && self.now.time - used < CACHED_INPUT_LIFETIME)
        };
        if at == self.me || job.spec.inputs.is_none_or(has) { 0 } else { job.input_bytes }
    }
}
