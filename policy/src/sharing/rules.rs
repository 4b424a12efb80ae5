//! A site's queues, as its owner has set them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fair_share::ShareOwner;

/// The queue for users whom no other queue names. Unless it is configured, it has the quota that the others leave.
const DEFAULT_QUEUE: &str = "default";
/// The queue that holds every job from another site.
pub const GUESTS: &str = "guests";
const MAX_QUEUES: usize = 256;
const MAX_NAME_BYTES: usize = 63;

/// How a queue chooses among its own jobs. A higher priority always comes first, but under `Fair` only among one
/// user's jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum QueueDiscipline {
    /// Jobs start in order of arrival, and none overtakes.
    Fifo,
    /// Jobs start in the site's own order, with backfill, to keep the quota full.
    Capacity,
    /// Users get equal shares, and each user's jobs start as under `Capacity`.
    #[default]
    Fair,
    /// The earliest deadline starts first. Lent cores are taken back in time for it, however long the grace time
    /// is.
    Deadline,
}

impl std::fmt::Display for QueueDiscipline {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The configuration of one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueRules {
    /// The users who may use the queue. If there are none, anyone may.
    pub members: Vec<String>,
    /// The percentage of the site's cores that the queue can count on.
    pub quota: u32,
    /// The percentage of the site's cores that the queue may hold, including what it borrows.
    pub limit: u32,
    /// Whether the queue lends the cores that it leaves idle.
    pub shareable: bool,
    pub policy: QueueDiscipline,
}

impl Default for QueueRules {
    fn default() -> Self {
        Self {
            members: Vec::new(),
            quota: 0,
            limit: 100,
            shareable: true,
            policy: QueueDiscipline::default(),
        }
    }
}

/// A queue's index in [`SharingRules`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueId(pub(super) u8);

/// The tasks that take turns as one. All are in the same group at a site without queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskGroup {
    pub queue: QueueId,
    /// The user's id in a fair queue, and otherwise zero.
    pub(super) user: u32,
    /// A number unique to the job if it bids, and otherwise zero.
    pub bidder: u64,
    pub is_in_arrival_order: bool,
    /// Whether the tasks are disk-bound. This is set only at a site that mixes the classes.
    pub is_disk: bool,
}

impl TaskGroup {
    /// Groups that differ only in class have the same owner, and so share a turn.
    pub(super) fn owner(self) -> ShareOwner {
        (self.queue, Some((self.user, self.bidder)))
    }
}

/// A site's queues, checked for consistency.
#[derive(Clone, Debug)]
pub struct SharingRules {
    /// The queues, sorted by name. [`DEFAULT_QUEUE`] and [`GUESTS`] are always among them.
    queues: Vec<(String, QueueRules)>,
    /// How long a queue waits for its lent cores before it suspends their holders.
    pub grace: Duration,
    /// Whether the site's owner has set up any queue.
    pub is_configured: bool,
}

/// Why a site's queues cannot be set up as configured.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRules {
    #[error("the queues' quotas add up to {0}%: lower them to 100% or less")]
    OverFull(u64),
    #[error("the queue {0} has a limit below its quota: raise the limit, or lower the quota")]
    Limit(String),
    #[error("cannot name a queue {0:?}: use up to {MAX_NAME_BYTES} letters, digits, '-' and '_'")]
    Name(String),
    #[error(
        "the queue {0} would not hold other sites' jobs: name it {GUESTS} if it should, or else something unlike that"
    )]
    NearGuests(String),
    #[error("a site has at most {MAX_QUEUES} queues: join some")]
    TooMany,
    #[error("the queue {GUESTS} is for other sites' jobs, so it has no members or policy: remove them")]
    Guests,
}

/// Why a job cannot go into a queue.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadQueue {
    #[error("this site has no queue named {0:?}")]
    Unknown(String),
    #[error("{user} is not a member of the queue {queue}")]
    NotMember { user: String, queue: String },
    #[error("the queue {GUESTS} is for other sites' jobs")]
    Guests,
    #[error("the queue {queue} can use at most {most} of this site's cores")]
    TooWide { queue: String, most: u32 },
}

impl Default for SharingRules {
    fn default() -> Self {
        Self::new(BTreeMap::new(), Duration::from_secs(30)).expect("no queues are valid ones")
    }
}

impl SharingRules {
    pub fn new(mut queues: BTreeMap<String, QueueRules>, grace: Duration) -> Result<Self, BadRules> {
        let is_configured = !queues.is_empty();
        let given: u64 = queues.values().map(|queue| u64::from(queue.quota)).sum();
        let left = 100u64.checked_sub(given).ok_or(BadRules::OverFull(given))? as u32;
        queues.entry(DEFAULT_QUEUE.into()).or_insert(QueueRules { quota: left, ..QueueRules::default() });
        let guests = queues.entry(GUESTS.into()).or_default();
        if !guests.members.is_empty() || guests.policy != QueueDiscipline::default() {
            return Err(BadRules::Guests);
        } else if queues.len() > MAX_QUEUES {
            return Err(BadRules::TooMany);
        }
        for (name, queue) in &queues {
            let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
            if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_plain) {
                return Err(BadRules::Name(name.clone()));
            } else if name != GUESTS && ["guest", GUESTS].iter().any(|like| name.eq_ignore_ascii_case(like)) {
                return Err(BadRules::NearGuests(name.clone()));
            } else if queue.limit < queue.quota {
                return Err(BadRules::Limit(name.clone()));
            }
        }
        Ok(Self { queues: queues.into_iter().collect(), grace, is_configured })
    }

    pub fn iter(&self) -> impl Iterator<Item = (QueueId, &str, &QueueRules)> {
        self.queues.iter().enumerate().map(|(at, (name, rules))| (QueueId(at as u8), name.as_str(), rules))
    }

    pub fn name(&self, id: QueueId) -> &str {
        &self.queues[usize::from(id.0)].0
    }

    pub fn get(&self, id: QueueId) -> &QueueRules {
        &self.queues[usize::from(id.0)].1
    }

    /// The queue for a new job: the one that was `asked` for, or else the first that names its user.
    pub fn choose(&self, asked: Option<&str>, user: &str, may_use_any: bool) -> Result<&str, BadQueue> {
        let names = |queue: &QueueRules| queue.members.iter().any(|member| member == user);
        let own = self.iter().find(|(.., queue)| names(queue)).map_or(DEFAULT_QUEUE, |(_, name, _)| name);
        let wanted = asked.unwrap_or(own);
        let id = self.find(wanted).ok_or_else(|| BadQueue::Unknown(wanted.into()))?;
        match self.get(id) {
            _ if wanted == GUESTS => Err(BadQueue::Guests),
            queue if may_use_any || queue.members.is_empty() || names(queue) => Ok(self.name(id)),
            _ => Err(BadQueue::NotMember { user: user.into(), queue: wanted.into() }),
        }
    }

    /// Returns the group of a user's tasks in a queue. A job whose queue has since been removed is in the default
    /// one.
    pub fn group(&self, queue: Option<&str>, user: u32) -> TaskGroup {
        let queue = queue.and_then(|name| self.find(name)).or(self.find(DEFAULT_QUEUE)).unwrap_or_default();
        let policy = if self.is_configured { self.get(queue).policy } else { QueueDiscipline::Capacity };
        TaskGroup {
            queue,
            user: if policy == QueueDiscipline::Fair { user } else { 0 },
            is_in_arrival_order: matches!(policy, QueueDiscipline::Fifo | QueueDiscipline::Deadline),
            ..TaskGroup::default()
        }
    }

    pub fn guests(&self) -> TaskGroup {
        self.group(Some(GUESTS), 0)
    }

    /// The whole cores of a queue's quota, at a site with `cores`.
    pub fn quota(&self, id: QueueId, cores: u32) -> u32 {
        percent_of(cores, self.get(id).quota)
    }

    /// The most cores that a queue can ever hold, at a site with `cores`.
    pub fn ceiling(&self, id: QueueId, cores: u32) -> u32 {
        let others = self.iter().filter(|&(other, _, queue)| other != id && !queue.shareable);
        percent_of(cores, self.get(id).limit)
            .min(cores - others.map(|(other, ..)| self.quota(other, cores)).sum::<u32>())
    }

    fn find(&self, name: &str) -> Option<QueueId> {
        self.queues.binary_search_by(|(other, _)| other.as_str().cmp(name)).ok().map(|at| QueueId(at as u8))
    }
}

fn percent_of(cores: u32, percent: u32) -> u32 {
    (u64::from(cores) * u64::from(percent.min(100)) / 100) as u32
}
