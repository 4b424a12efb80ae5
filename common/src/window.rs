//! The room that a site has now. Local backfill and both ends of a handoff share this one test.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What scheduling needs to know of a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shape {
    pub cores: u32,
    /// The owner's word. Only this lets a task go ahead of another.
    pub estimate: Option<Duration>,
    /// What the job's ended tasks took. This only sizes batches.
    pub typical: Option<Duration>,
}

impl Shape {
    /// Core time, if the task's length is known.
    pub fn work(self) -> Option<Duration> {
        self.typical.filter(|typical| !typical.is_zero())?.checked_mul(self.cores)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// Cores that are idle now.
    pub free: u32,
    /// Those of them that the first waiting job will not need when its turn comes.
    pub spare: u32,
    /// The time until that turn. Whatever ends sooner may use any free core.
    pub until: Duration,
    /// Cores whose tasks are so short that waiting a round trip for the next would waste them.
    pub quick: u32,
    /// The core time that may queue for those cores.
    pub ahead: Duration,
}

impl Window {
    /// The room where nothing waits.
    pub fn open(free: u32) -> Self {
        Self { free, spare: free, ..Self::default() }
    }

    pub fn is_shut(self) -> bool {
        self.free == 0 && self.ahead.is_zero()
    }

    pub fn fits(mut self, shape: Shape) -> bool {
        self.take(shape)
    }

    /// Uses up the room for one task, if there is enough.
    pub fn take(&mut self, shape: Shape) -> bool {
        let ends_in_time = shape.estimate.is_some_and(|estimate| estimate < self.until);
        if shape.cores <= self.free && (ends_in_time || shape.cores <= self.spare) {
            self.free -= shape.cores;
            self.spare -= if ends_in_time { 0 } else { shape.cores };
            return true;
        }
        let work = shape.work().filter(|_| shape.cores <= self.quick);
        work.and_then(|work| self.ahead.checked_sub(work)).map(|left| self.ahead = left).is_some()
    }
}
