//! Sites that have evicted a task or given one back for a shortage, and how long offers to each are paused.
//!
//! The shortage may be the job's alone, as with large inputs. So that job pauses ever longer, and the others only
//! for a moment. This is advice, and is not stored.

use std::collections::BTreeMap;
use std::time::Duration;

use common::cause::{EvictionCause, StartDelay};
use common::{JobNo, SiteId, Time};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The pause after a task's first eviction. It doubles with each further one.
const FIRST_EVICTION_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_EVICTION_PAUSE: Duration = Duration::from_secs(3_600);
/// How long after its pause a shortage is remembered. It covers the next offer, which renews it if it lasts.
const SHORTAGE_RETENTION: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct SiteShortages {
    /// `None` stands for all jobs.
    all: BTreeMap<(SiteId, Option<JobNo>), SiteShortage>,
}

struct SiteShortage {
    cause: StartDelay,
    pause: Duration,
    until: Time,
}

impl SiteShortages {
    pub fn record(&mut self, now: Time, site: SiteId, job: JobNo, cause: StartDelay) {
        self.all.retain(|_, shortage| now < shortage.until + SHORTAGE_RETENTION);
        let pause = match self.all.get(&(site, Some(job))) {
            Some(SiteShortage { cause: StartDelay::Evicted(_), until, .. }) if now < *until => return,
            // This is another task of the same offer.
            Some(last) if now < last.until => last.pause,
            Some(last) => LONGEST_PAUSE.min(last.pause * 2),
            None => FIRST_PAUSE,
        };
        for (job, pause) in [(Some(job), pause), (None, FIRST_PAUSE)] {
            self.all.insert((site, job), SiteShortage { cause: cause.clone(), pause, until: now + pause });
        }
    }

    /// Keeps the job from a site that has evicted a task of it, which had been evicted `earlier` times before.
    pub fn record_eviction(
        &mut self,
        now: Time,
        site: SiteId,
        job: JobNo,
        cause: EvictionCause,
        earlier: u32,
    ) {
        self.all.retain(|_, shortage| now < shortage.until + SHORTAGE_RETENTION);
        let pause =
            FIRST_EVICTION_PAUSE.saturating_mul(2u32.saturating_pow(earlier)).min(LONGEST_EVICTION_PAUSE);
        if self.all.get(&(site, Some(job))).is_none_or(|last| last.until < now + pause) {
            let cause = StartDelay::Evicted(cause);
            self.all.insert((site, Some(job)), SiteShortage { cause, pause, until: now + pause });
        }
    }

    /// How long it is until the job may be offered to the site again, unless it may be now.
    pub fn pause_left(&self, now: Time, site: SiteId, job: JobNo) -> Option<Duration> {
        self.of(site, job).map(|shortage| shortage.until - now).max().filter(|left| !left.is_zero())
    }

    pub fn cause(&self, now: Time, site: SiteId, job: JobNo) -> Option<&StartDelay> {
        self.of(site, job)
            .find(|shortage| now < shortage.until + SHORTAGE_RETENTION)
            .map(|shortage| &shortage.cause)
    }

    fn of(&self, site: SiteId, job: JobNo) -> impl Iterator<Item = &SiteShortage> {
        [Some(job), None].into_iter().filter_map(move |job| self.all.get(&(site, job)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_keeps_coming_back_pauses_ever_longer_and_the_others_only_for_a_moment() {
        let (site, mut shortages, mut now) = (SiteId([1; 32]), SiteShortages::default(), Time(0));
        for seconds in [1, 2, 4, 8, 16, 30, 30] {
            shortages.record(now, site, JobNo(1), StartDelay::StateDiskFull);
            shortages.record(now, site, JobNo(1), StartDelay::StateDiskFull);
            assert_eq!(shortages.pause_left(now, site, JobNo(1)), Some(Duration::from_secs(seconds)));
            assert_eq!(shortages.pause_left(now, site, JobNo(2)), Some(FIRST_PAUSE));
            now = now + Duration::from_secs(seconds);
            assert_eq!(shortages.pause_left(now, site, JobNo(1)), None);
            assert_eq!(shortages.cause(now, site, JobNo(1)), Some(&StartDelay::StateDiskFull));
        }
        assert_eq!(shortages.cause(now + SHORTAGE_RETENTION, site, JobNo(1)), None);
    }
}
