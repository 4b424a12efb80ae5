//! Run times, learned from the tasks that have ended.

use std::time::Duration;

use common::{JobSpec, scale, wire};
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

/// Habits remembered. Past this, the half that was seen longest ago goes.
const HABITS: usize = 20_000;
/// The weight of the newest sample.
const GAIN: f64 = 0.25;
/// A lesson is stored again once it has drifted by this factor.
const DRIFT: f64 = 1.1;

/// Names jobs that are alike in some way. It is stored, so the hash must never change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Habit(pub u64);

impl Habit {
    pub fn of(traits: &impl Serialize) -> Self {
        Self(u64::from_le_bytes(blake3::hash(&wire::encode(traits)).as_bytes().as_chunks().0[0]))
    }
}

/// The ways in which a job can be like earlier ones, closest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Habits {
    /// The same family, with the same script and arguments.
    command: Habit,
    /// The same user, name, width and estimate.
    family: Habit,
    user: Habit,
}

impl Habits {
    pub fn command(self) -> Habit {
        self.command
    }

    pub fn of(spec: &JobSpec, name: &str, estimate: Option<Duration>) -> Self {
        let user = Habit::of(&spec.user.name);
        let family = Habit::of(&(user, name, spec.kit.resources.cores, estimate));
        Self { command: Habit::of(&(family, &spec.program, &spec.args)), family, user }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lesson {
    /// Seconds at this site's speed. For a user, the share of their estimates that their tasks take.
    mean: f64,
    /// Rises with each task that ends.
    seen: u64,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    /// Each lesson, and its mean when it was last stored.
    lessons: IndexMap<Habit, (Lesson, f64), FxBuildHasher>,
    seen: u64,
}

impl History {
    pub fn load(&mut self, habit: Habit, lesson: Lesson) {
        self.seen = self.seen.max(lesson.seen);
        self.lessons.insert(habit, (lesson, lesson.mean));
    }

    /// The closest likeness that has been seen, or else the one that the next task to end may teach.
    pub fn closest(&self, habits: Habits) -> Habit {
        if self.lessons.contains_key(&habits.command) { habits.command } else { habits.family }
    }

    pub fn length(&self, habit: Habit) -> Option<Duration> {
        self.lessons.get(&habit).map(|(lesson, _)| scale(Duration::from_secs(1), lesson.mean))
    }

    /// An estimate, corrected by how this user's have turned out.
    pub fn discount(&self, habits: Habits, estimate: Duration) -> Duration {
        self.lessons.get(&habits.user).map_or(estimate, |(lesson, _)| scale(estimate, lesson.mean))
    }

    /// Returns the two habits whose [length](Self::length) has changed. `store` is given what to write or delete.
    pub fn learn(
        &mut self,
        habits: Habits,
        estimate: Option<Duration>,
        took: Duration,
        mut store: impl FnMut(Habit, Option<Lesson>),
    ) -> [Habit; 2] {
        self.seen += 1;
        let seconds = took.as_secs_f64();
        // One wild miss must not spoil all of a user's estimates.
        let share = estimate.map(|estimate| (seconds / estimate.as_secs_f64().max(1e-3)).min(4.0));
        let samples = [(habits.command, seconds, seconds), (habits.family, seconds, seconds)];
        for (habit, sample, prior) in samples.into_iter().chain(share.map(|share| (habits.user, share, 1.0)))
        {
            let (lesson, stored) =
                self.lessons.entry(habit).or_insert((Lesson { mean: prior, seen: 0 }, -1.0));
            *lesson = Lesson { mean: lesson.mean + (sample - lesson.mean) * GAIN, seen: self.seen };
            if !(*stored / DRIFT..=*stored * DRIFT).contains(&lesson.mean) {
                *stored = lesson.mean;
                store(habit, Some(*lesson));
            }
        }
        if self.lessons.len() > HABITS {
            let mut ages: Vec<_> = self.lessons.values().map(|(lesson, _)| lesson.seen).collect();
            let median = *ages.select_nth_unstable(HABITS / 2).1;
            let old = self.lessons.extract_if(.., |_, (lesson, _)| lesson.seen <= median);
            old.for_each(|(habit, _)| store(habit, None));
        }
        [habits.command, habits.family]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn habits(command: u64, family: u64) -> Habits {
        Habits { command: Habit(command), family: Habit(family), user: Habit(0) }
    }

    fn teach(history: &mut History, habits: Habits, seconds: u64) -> Vec<(Habit, Option<Lesson>)> {
        let (mut rows, estimate) = (Vec::new(), Some(Duration::from_secs(1_000)));
        history.learn(habits, estimate, Duration::from_secs(seconds), |habit, row| rows.push((habit, row)));
        rows
    }

    #[test]
    fn the_same_command_counts_before_the_same_name() {
        let mut history = History::default();
        teach(&mut history, habits(1, 9), 10);
        teach(&mut history, habits(2, 9), 110);
        let length = |habits| history.length(history.closest(habits)).map(|length| length.as_secs());
        assert_eq!([habits(1, 9), habits(3, 9), habits(4, 8)].map(length), [Some(10), Some(35), None]);
    }

    #[test]
    fn a_user_who_overestimates_is_believed_less_and_less() {
        let mut history = History::default();
        (0..20).for_each(|job| drop(teach(&mut history, habits(100 + job, 200 + job), 100)));
        assert_eq!(history.discount(habits(1, 2), Duration::from_secs(50)).as_secs(), 5);
    }

    #[test]
    fn a_settled_lesson_is_not_written_again_and_the_oldest_are_deleted() {
        let mut history = History::default();
        assert_eq!(teach(&mut history, habits(1, 2), 1_000).len(), 3);
        assert_eq!(teach(&mut history, habits(1, 2), 1_010), []);
        let rows = (3..).take(HABITS).flat_map(|command| teach(&mut history, habits(command, 2), 1_000));
        assert!(rows.collect::<Vec<_>>().contains(&(Habit(1), None)));
        assert!(history.lessons.len() <= HABITS && history.length(Habit(2)).is_some());
    }
}
