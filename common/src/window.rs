//! The room that a site has now. Local backfill and both ends of a handoff share this one test.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What scheduling needs to know of a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shape {
    pub cores: u32,
    pub runtime: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// Cores that are idle now.
    pub free: u32,
    /// Those of them that the first waiting job will not need when its turn comes.
    pub spare: u32,
    /// The time until that turn. Whatever ends sooner may use any free core.
    pub until: Duration,
    /// Core time of short tasks that may queue, so that no core idles for a round trip.
    pub ahead: Duration,
}

impl Window {
    /// The room where nothing waits.
    pub fn open(free: u32) -> Self {
        Self { free, spare: free, ..Self::default() }
    }

    pub fn fits(mut self, shape: Shape) -> bool {
        self.take(shape)
    }

    /// Uses up the room for one task, if there is enough.
    pub fn take(&mut self, shape: Shape) -> bool {
        if shape.cores <= self.free {
            let ends_in_time = shape.runtime.is_some_and(|runtime| runtime < self.until);
            if ends_in_time || shape.cores <= self.spare {
                self.free -= shape.cores;
                self.spare -= if ends_in_time { 0 } else { shape.cores };
                return true;
            }
        }
        let work =
            shape.runtime.filter(|runtime| !runtime.is_zero()).and_then(|t| t.checked_mul(shape.cores));
        work.and_then(|work| self.ahead.checked_sub(work)).map(|left| self.ahead = left).is_some()
    }
}
