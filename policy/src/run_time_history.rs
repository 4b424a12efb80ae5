//! Learns run times from the tasks that have ended, to predict those of similar jobs.

use std::time::Duration;

use common::{JobSpec, scale, wire};
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

/// The most run times that are remembered. Past this, the half that was seen longest ago is dropped.
const MAX_KEYS: usize = 20_000;
const NEW_SAMPLE_WEIGHT: f64 = 0.25;
/// A run time is stored again once it has drifted by this factor.
const REWRITE_FACTOR: f64 = 1.1;

/// A hash of the properties that similar jobs have in common. It is stored, so the hash function must never change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SimilarityKey(pub u64);

impl SimilarityKey {
    pub fn of(properties: &impl Serialize) -> Self {
        Self(u64::from_le_bytes(blake3::hash(&wire::encode(properties)).as_bytes().as_chunks().0[0]))
    }
}

/// The keys under which a job may resemble earlier ones, closest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SimilarityKeys {
    /// Jobs of the same family that also have the same program and arguments.
    command: SimilarityKey,
    /// Jobs with the same user, name, cores and estimate.
    family: SimilarityKey,
    user: SimilarityKey,
}

impl SimilarityKeys {
    pub fn command(self) -> SimilarityKey {
        self.command
    }

    pub fn of(spec: &JobSpec, name: &str, estimate: Option<Duration>) -> Self {
        let user = SimilarityKey::of(&spec.user.name);
        let family = SimilarityKey::of(&(user, name, spec.requirements.resources.cores, estimate));
        Self { command: SimilarityKey::of(&(family, &spec.program, &spec.args)), family, user }
    }
}

/// What has been learned under one [`SimilarityKey`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LearnedRunTime {
    /// The mean run time in seconds, at this site's speed. Under a user's key, it is the fraction of their
    /// estimates that their tasks take.
    mean: f64,
    /// How many tasks had ended at the site when this was last updated.
    seen: u64,
}

/// All the run times that a site has learned.
#[derive(Clone, Debug, Default)]
pub struct RunTimeHistory {
    /// Each learned run time, with its mean when it was last stored.
    run_times: IndexMap<SimilarityKey, (LearnedRunTime, f64), FxBuildHasher>,
    seen: u64,
}

impl RunTimeHistory {
    pub fn load(&mut self, similarity: SimilarityKey, learned: LearnedRunTime) {
        self.seen = self.seen.max(learned.seen);
        self.run_times.insert(similarity, (learned, learned.mean));
    }

    /// Returns the closest key that has a run time, or else the one that the next task to end may give one.
    pub fn closest(&self, similarity_keys: SimilarityKeys) -> SimilarityKey {
        if self.run_times.contains_key(&similarity_keys.command) {
            similarity_keys.command
        } else {
            similarity_keys.family
        }
    }

    pub fn length(&self, similarity: SimilarityKey) -> Option<Duration> {
        self.run_times.get(&similarity).map(|(learned, _)| scale(Duration::from_secs(1), learned.mean))
    }

    /// Corrects an estimate by how this user's earlier estimates have turned out.
    pub fn discount(&self, similarity_keys: SimilarityKeys, estimate: Duration) -> Duration {
        self.run_times
            .get(&similarity_keys.user)
            .map_or(estimate, |(learned, _)| scale(estimate, learned.mean))
    }

    /// Learns from a task that has ended, and returns the two keys whose [length](Self::length) has changed.
    /// `store` is called with each row to write or delete.
    pub fn learn(
        &mut self,
        similarity_keys: SimilarityKeys,
        estimate: Option<Duration>,
        took: Duration,
        mut store: impl FnMut(SimilarityKey, Option<LearnedRunTime>),
    ) -> [SimilarityKey; 2] {
        self.seen += 1;
        let seconds = took.as_secs_f64();
        // One wild miss must not spoil all of a user's estimates.
        let share = estimate.map(|estimate| (seconds / estimate.as_secs_f64().max(1e-3)).min(4.0));
        let samples =
            [(similarity_keys.command, seconds, seconds), (similarity_keys.family, seconds, seconds)];
        for (similarity, sample, prior) in
            samples.into_iter().chain(share.map(|share| (similarity_keys.user, share, 1.0)))
        {
            let (learned, stored) =
                self.run_times.entry(similarity).or_insert((LearnedRunTime { mean: prior, seen: 0 }, -1.0));
            *learned = LearnedRunTime {
                mean: learned.mean + (sample - learned.mean) * NEW_SAMPLE_WEIGHT,
                seen: self.seen,
            };
            if !(*stored / REWRITE_FACTOR..=*stored * REWRITE_FACTOR).contains(&learned.mean) {
                *stored = learned.mean;
                store(similarity, Some(*learned));
            }
        }
        if self.run_times.len() > MAX_KEYS {
            let mut ages: Vec<_> = self.run_times.values().map(|(learned, _)| learned.seen).collect();
            let median = *ages.select_nth_unstable(MAX_KEYS / 2).1;
            let old = self.run_times.extract_if(.., |_, (learned, _)| learned.seen <= median);
            for (similarity, _) in old {
                store(similarity, None);
            }
        }
        [similarity_keys.command, similarity_keys.family]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn similarity_keys(command: u64, family: u64) -> SimilarityKeys {
        SimilarityKeys {
            command: SimilarityKey(command),
            family: SimilarityKey(family),
            user: SimilarityKey(0),
        }
    }

    fn record_run(
        history: &mut RunTimeHistory,
        similarity_keys: SimilarityKeys,
        seconds: u64,
    ) -> Vec<(SimilarityKey, Option<LearnedRunTime>)> {
        let (mut rows, estimate) = (Vec::new(), Some(Duration::from_secs(1_000)));
        history.learn(similarity_keys, estimate, Duration::from_secs(seconds), |similarity, row| {
            rows.push((similarity, row))
        });
        rows
    }

    #[test]
    fn the_same_command_counts_before_the_same_name() {
        let mut history = RunTimeHistory::default();
        record_run(&mut history, similarity_keys(1, 9), 10);
        record_run(&mut history, similarity_keys(2, 9), 110);
        let length =
            |similarity_keys| history.length(history.closest(similarity_keys)).map(|length| length.as_secs());
        assert_eq!(
            [similarity_keys(1, 9), similarity_keys(3, 9), similarity_keys(4, 8)].map(length),
            [Some(10), Some(35), None]
        );
    }

    #[test]
    fn a_user_who_overestimates_is_believed_less_and_less() {
        let mut history = RunTimeHistory::default();
        for job in 0..20 {
            record_run(&mut history, similarity_keys(100 + job, 200 + job), 100);
        }
        assert_eq!(history.discount(similarity_keys(1, 2), Duration::from_secs(50)).as_secs(), 5);
    }

    #[test]
    fn a_settled_run_time_is_not_written_again_and_the_oldest_are_deleted() {
        let mut history = RunTimeHistory::default();
        assert_eq!(record_run(&mut history, similarity_keys(1, 2), 1_000).len(), 3);
        assert_eq!(record_run(&mut history, similarity_keys(1, 2), 1_010), []);
        let rows = (3..)
            .take(MAX_KEYS)
            .flat_map(|command| record_run(&mut history, similarity_keys(command, 2), 1_000));
        assert!(rows.collect::<Vec<_>>().contains(&(SimilarityKey(1), None)));
        assert!(history.run_times.len() <= MAX_KEYS && history.length(SimilarityKey(2)).is_some());
    }
}
