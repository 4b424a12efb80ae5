//! A busy site asks its neighbours and the master at once, and binds a task only when room appears.

use std::collections::BTreeMap;
use std::time::Duration;

use common::message::{Balance, Message, Need};
use common::{Kit, Level, Resources, Shape, SiteId, Stamp, Time, Window, limits};
use policy::{Class, Reach, Waiting};

use crate::grid::NOTHING;
use crate::{Effect, Site};

/// Jobs of one class looked at, and described, in one request.
const LOOK: usize = 1_000;
const DESCRIBE: usize = 4;
/// An open request is renewed after this long, then after twice as long, and so on up to a limit.
const FIRST_RENEWAL: Duration = Duration::from_secs(2);
const DOUBLINGS: u32 = 5;
/// A renewal may cost an introduction to each partner. Waiting this long for each keeps traffic linear.
const RENEWAL_PER_PARTNER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Asking {
    /// Sites that know, or are about to, that this one has work. Dropped when it has none.
    partners: BTreeMap<SiteId, Partner>,
    /// The request that is open at the master.
    need: Option<Need>,
    /// The open request's episode, and when that began.
    episode: Option<(Stamp, Time)>,
    renewals: u32,
    master_is_owed: bool,
    /// The queue's version, and whether the site was heavy, when the requests were last worked out.
    basis: Option<(u64, bool)>,
    /// A partner or the master is owed a message, though the queue may not have changed.
    owing: bool,
}

#[derive(Default)]
struct Partner {
    /// What it is looking out for.
    wanted: Vec<Shape>,
    /// It must be told again even if that has not changed.
    owed: bool,
}

impl Asking {
    pub fn partners(&self) -> impl Iterator<Item = SiteId> + '_ {
        self.partners.iter().filter(|(_, partner)| !partner.wanted.is_empty()).map(|(&site, _)| site)
    }

    /// Something besides the queue has changed which tasks could go where.
    pub fn stir(&mut self) {
        self.basis = None;
    }

    pub fn forget(&mut self, site: SiteId) {
        self.partners.remove(&site);
    }

    pub fn repeat_to(&mut self, site: SiteId) {
        if let Some(partner) = self.partners.get_mut(&site) {
            (partner.owed, self.owing) = (true, true);
        }
    }

    pub fn repeat_to_master(&mut self) {
        (self.master_is_owed, self.owing, self.renewals) = (true, true, 0);
    }

    /// An introduction can come to nothing in many ways, and neither the master nor this site would
    /// know. Ending an episode that has lasted heals them all.
    fn renew_if_due(&mut self, now: Time) {
        let backoff = FIRST_RENEWAL * (1 << self.renewals);
        let life = backoff.max(RENEWAL_PER_PARTNER * self.partners.len() as u32);
        if self.episode.take_if(|(_, began)| now - *began >= life).is_some() {
            (self.renewals, self.owing) = (DOUBLINGS.min(self.renewals + 1), true);
        }
    }
}

impl Site {
    pub(crate) fn ask_for_room(&mut self) {
        self.asking.renew_if_due(self.now.time);
        let heavy = self.config.thresholds.level(self.load_now()) == Level::Heavy;
        let basis = Some((self.ledger.queue().version(), heavy));
        let changed = self.asking.basis != basis;
        if !self.may_place() || !(changed || self.asking.owing) {
            return;
        }
        (self.asking.basis, self.asking.owing) = (basis, false);

        let need = self.need();
        if let Some(need) = &need {
            let neighbours = self.peers.neighbours().iter().filter(|_| !need.kinds.is_empty());
            for &site in neighbours.chain(&need.pinned) {
                self.asking.partners.entry(site).or_default();
            }
        }
        let due = self.asking.partners.iter().filter(|(_, partner)| changed || partner.owed);
        for site in due.map(|(&site, _)| site).collect::<Vec<_>>() {
            self.tell_partner(site);
        }
        if need.is_none() {
            self.asking.partners.clear();
            (self.asking.episode, self.asking.renewals) = (None, 0);
        }
        self.tell_master(need);
    }

    /// `from` could start these tasks now, so they no longer need their move for anything better.
    pub(super) fn on_room(&mut self, from: SiteId, mut window: Window, generation: u64) {
        if self.may_place() {
            let (movable, kit) = (self.movable(), self.open_kit_at(from));
            let jobs = self.ledger.queue().in_order(|class| movable(class) && class.suits(from, kit));
            let welcome =
                jobs.take(LOOK + window.free.cores as usize).filter(|job| self.is_welcome(job, from));
            let welcome = welcome.map(|job| Waiting { tasks: job.tasks.min(limits::BATCH as u64), ..job });
            let chosen = policy::fill(&mut window, welcome);
            drop(movable);
            for job in chosen {
                self.offer(from, generation, job);
            }
        }
        self.asking.partners.entry(from).or_default();
        self.asking.repeat_to(from);
    }

    /// Which waiting tasks should look elsewhere: the stranded, and the rest under heavy load.
    fn movable(&self) -> impl Fn(&Class) -> bool {
        let heavy = self.config.thresholds.level(self.load_now()) == Level::Heavy;
        move |class| class.reach != Reach::Home && (heavy || self.is_stranded(class))
    }

    /// It cannot run here, or may wait for something that load does not measure.
    fn is_stranded(&self, class: &Class) -> bool {
        let size = class.kit.resources;
        size != Resources::cores(size.cores) || !class.suits_home(self.open_kit())
    }

    fn need(&mut self) -> Option<Need> {
        let mut need = Need { episode: Stamp::default(), cores: 0, kinds: Vec::new(), pinned: Vec::new() };
        let movable = self.movable();
        for (class, cores) in self.ledger.queue().demand().filter(move |(class, _)| movable(class)) {
            if let Reach::Only(site) = class.reach {
                need.pinned.push(site);
                continue;
            }
            need.cores += cores;
            need.kinds.push((class.kit.clone(), self.is_stranded(class)));
        }
        need.kinds.truncate(limits::KINDS);
        if need.cores == 0 && need.pinned.is_empty() {
            return None;
        }
        need.pinned.sort();
        need.pinned.dedup();
        // Rounded, so that a queue which grows or shrinks is not announced task by task.
        need.cores = need.cores.next_power_of_two();
        let episode = self.asking.episode.unwrap_or_else(|| (self.stamp(), self.now.time));
        (need.episode, self.asking.episode) = (episode.0, Some(episode));
        Some(need)
    }

    fn tell_master(&mut self, need: Option<Need>) {
        if need == self.asking.need && !self.asking.master_is_owed {
            return;
        }
        (self.asking.need, self.asking.master_is_owed) = (need.clone(), false);
        // Also to a master that has gone quiet: if it is alive after all, it will not be told again.
        let (term, stamp) = (self.role.term(), self.stamp());
        self.advise(term.master, Balance::Ask { term, stamp, need });
    }

    fn tell_partner(&mut self, site: SiteId) {
        let (movable, kit, queue) = (self.movable(), self.open_kit_at(site), self.ledger.queue());
        let classes = queue.demand().filter(move |(class, _)| movable(class) && class.suits(site, kit));
        let welcome = |class| {
            queue
                .line(class)
                .take(LOOK)
                .filter(|job| kit.resources.covers(job.shape.size) && self.is_welcome(job, site))
                .take(DESCRIBE)
        };
        let mut shapes: Vec<_> = classes.flat_map(|(class, _)| welcome(class)).map(|job| job.shape).collect();
        shapes.sort();
        shapes.dedup();
        shapes.truncate(limits::SHAPES);

        let Some(partner) = self.asking.partners.get_mut(&site) else { return };
        let covered = shapes.is_empty() == partner.wanted.is_empty()
            && shapes.iter().all(|s| partner.wanted.contains(s));
        if covered && !partner.owed {
            return;
        }
        *partner = Partner { wanted: shapes.clone(), owed: false };
        let want = Balance::Want { stamp: self.stamp(), shapes };
        if self.out.is_greeted(site) {
            // Behind any offer just made, or the partner would announce the same cores again.
            self.out.once_durable(Effect::Send(site, Message::Balance(want)));
        } else {
            self.nudge(site);
        }
    }

    fn open_kit_at(&self, site: SiteId) -> &Kit {
        self.roster.get(site).filter(|_| self.is_peer(site)).map_or(&NOTHING, crate::Member::open_kit)
    }
}
