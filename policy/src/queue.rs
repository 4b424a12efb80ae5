//! A site's waiting jobs, in order, grouped so that no decision has to scan them all.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use std::sync::Arc;

use common::{JobNo, Kit, Shape, SiteId};

/// Where a task may run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Home,
    Anywhere,
    /// One other site.
    Only(SiteId),
}

/// Tasks of one class are alike in which sites could ever take them. Narrower classes sort first.
/// The queue rounds a class's memory down, so a site that suits the class may yet be too small for an entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    pub kit: Arc<Kit>,
    pub reach: Reach,
}

impl Class {
    pub fn suits_home(&self, home: &Kit) -> bool {
        !matches!(self.reach, Reach::Only(_)) && home.covers(&self.kit)
    }

    pub fn allows(&self, site: SiteId) -> bool {
        self.reach == Reach::Anywhere || self.reach == Reach::Only(site)
    }

    pub fn suits(&self, site: SiteId, kit: &Kit) -> bool {
        self.allows(site) && kit.covers(&self.kit)
    }
}

/// The waiting tasks of one job that have the same reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Waiting {
    pub job: JobNo,
    pub reach: Reach,
    pub shape: Shape,
    pub tasks: u64,
    pub priority: i32,
}

/// The highest priority first, and then the oldest.
pub(crate) type Turn = (Reverse<i32>, JobNo);

impl Waiting {
    pub(crate) fn turn(&self) -> Turn {
        (Reverse(self.priority), self.job)
    }
}

#[derive(Debug, Default)]
pub struct Queue {
    classes: BTreeMap<Class, Line>,
    version: u64,
}

#[derive(Debug, Default)]
struct Line {
    jobs: BTreeMap<Turn, Waiting>,
    tasks: u64,
}

impl Queue {
    /// Adds or replaces an entry. One without tasks is removed, as it must be before its priority changes.
    pub fn set(&mut self, kit: &Arc<Kit>, waiting: Waiting) {
        let mut class = Class { kit: kit.clone(), reach: waiting.reach };
        // Jobs often each ask for their own amount of memory, which must not make a class of each.
        if let Some(bits) = kit.resources.memory.checked_ilog2() {
            Arc::make_mut(&mut class.kit).resources.memory = 1 << bits;
        }
        if waiting.tasks == 0 && !self.classes.contains_key(&class) {
            return;
        }
        let line = self.classes.entry(class.clone()).or_default();
        let new = (waiting.tasks > 0).then_some(waiting);
        let old = match new {
            Some(new) => line.jobs.insert(new.turn(), new),
            None => line.jobs.remove(&waiting.turn()),
        };
        line.tasks = line.tasks + waiting.tasks - old.map_or(0, |old| old.tasks);
        if line.jobs.is_empty() {
            self.classes.remove(&class);
        }
        if old.map(|old| old.shape) != new.map(|new| new.shape) {
            self.version += 1;
        }
    }

    /// Changes when the kinds of waiting task may have, but not when only their number has.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Each class, with the cores that its tasks ask for in all.
    pub fn demand(&self) -> impl Iterator<Item = (&Class, u64)> + '_ {
        self.classes
            .iter()
            .map(|(class, line)| (class, line.tasks.saturating_mul(class.kit.resources.cores.into())))
    }

    /// The entries of one class, in turn.
    pub fn line(&self, class: &Class) -> impl Iterator<Item = Waiting> + use<'_> {
        self.classes.get(class).into_iter().flat_map(|line| line.jobs.values().copied())
    }

    /// The entries that a site with `kit` could run as its own, in turn.
    pub fn for_home<'a>(&'a self, kit: &'a Kit) -> impl Iterator<Item = Waiting> + 'a {
        self.in_order(|class| class.suits_home(kit)).filter(|entry| kit.resources.covers(entry.shape.size))
    }

    /// The entries of the chosen classes, in turn.
    pub fn in_order<F: Fn(&Class) -> bool>(&self, chosen: F) -> impl Iterator<Item = Waiting> + use<'_, F> {
        let lines = self.classes.iter().filter(|(class, _)| chosen(class));
        let mut lines: Vec<_> = lines.map(|(_, line)| line.jobs.values().peekable()).collect();
        let heads =
            lines.iter_mut().enumerate().filter_map(|(at, line)| Some(Reverse((line.peek()?.turn(), at))));
        let mut heads: BinaryHeap<_> = heads.collect();
        std::iter::from_fn(move || {
            let Reverse((_, at)) = heads.pop()?;
            let next = lines[at].next().copied();
            heads.extend(lines[at].peek().map(|head| Reverse((head.turn(), at))));
            next
        })
    }
}
