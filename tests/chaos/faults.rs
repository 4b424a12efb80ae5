//! Chooses victims, strikes them, and brings them back. Faults overlap.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;

use crate::fillable_disk::Disk;
use crate::harness::signal;
use crate::isolated_sites::{LOST_AFTER, Lab, SITES};
use crate::{Scope, attempt_log};

/// The last site's keeper never dies, so nothing may be lost there.
const MORTAL_KEEPERS: usize = SITES.len() - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    AgentKill,
    AgentFreeze,
    /// Longer than `lost_after`.
    LongFreeze,
    KeeperKill,
    KeeperFreeze,
    FullStateDisk,
    FullResultsDisk,
}

#[derive(Clone, Copy)]
enum Victims {
    Any,
    Master,
    Backup,
    MasterAndBackup,
    All,
    /// Any site whose keeper may die. Its agent is killed as well.
    WithItsAgent,
}

/// The faults that have struck.
#[derive(Default)]
pub struct Harm(Vec<Fault>);

struct Fault {
    kind: Kind,
    site: usize,
    from: Instant,
    /// `None` until it is cured.
    until: Option<Instant>,
}

/// Wakes on drop, so that a failed test can still stop it.
struct FrozenKeeper(i32);

impl Drop for FrozenKeeper {
    fn drop(&mut self) {
        signal(self.0, Signal::CONT);
    }
}

struct Cure {
    due: Instant,
    /// The position of its fault in [`Harm`].
    fault: usize,
    keeper: Option<FrozenKeeper>,
}

pub struct Faults<'a> {
    lab: &'a mut Lab,
    scope: Scope,
    dice: Rng,
    cures: Vec<Cure>,
    harm: Harm,
}

impl Harm {
    pub fn by_kind(&self) -> BTreeMap<Kind, usize> {
        let mut counts = BTreeMap::new();
        for fault in &self.0 {
            *counts.entry(fault.kind).or_default() += 1;
        }
        counts
    }

    pub fn count(&self, kind: Kind, site: &str) -> usize {
        self.at(kind, site).count()
    }

    /// Whether the site had such a fault at some time in this period.
    pub fn struck(&self, kind: Kind, site: &str, period: &RangeInclusive<Instant>) -> bool {
        self.at(kind, site).any(|fault| {
            fault.from <= *period.end() && fault.until.is_none_or(|until| until >= *period.start())
        })
    }

    fn at(&self, kind: Kind, site: &str) -> impl Iterator<Item = &Fault> {
        self.0.iter().filter(move |fault| fault.kind == kind && SITES[fault.site] == site)
    }
}

impl<'a> Faults<'a> {
    pub fn new(lab: &'a mut Lab, scope: Scope, seed: u64) -> Self {
        Self { lab, scope, dice: Rng::with_seed(seed), cures: Vec::new(), harm: Harm::default() }
    }

    /// Leaves every agent running, and every disk with room.
    pub fn inflict(mut self, count: usize) -> Harm {
        // They are dealt like cards, so that even a short run has every kind.
        let mut deck = Vec::new();
        while self.harm.0.len() < count {
            if deck.is_empty() {
                deck = self.deck();
                self.dice.shuffle(&mut deck);
            }
            let next = Instant::now() + Duration::from_millis(self.dice.u64(..500));
            self.cure_until(next);
            let (kind, victims) = deck.pop().unwrap();
            self.deal(kind, victims);
        }
        self.cure_all();
        self.harm
    }

    fn deck(&self) -> Vec<(Kind, Victims)> {
        use {Kind::*, Victims::*};
        let mut deck = Vec::from([Any, Any, Master, Backup, MasterAndBackup, All].map(|at| (AgentKill, at)));
        deck.extend([(AgentFreeze, Any), (AgentFreeze, Master), (KeeperFreeze, Any)]);
        if self.scope != Scope::Agents {
            deck.extend([(KeeperKill, Any), (KeeperKill, Any), (KeeperKill, WithItsAgent)]);
        }
        if self.scope == Scope::Everything {
            deck.extend([(LongFreeze, Any); 2]);
        }
        if !self.lab.disks.is_empty() {
            deck.extend([(FullStateDisk, Any), (FullResultsDisk, Any)].repeat(2));
        }
        deck
    }

    fn deal(&mut self, kind: Kind, victims: Victims) {
        // Each card has its own dice, so that a seed gives the same series whatever the grid's state.
        let mut dice = self.dice.fork();
        if kind == Kind::LongFreeze {
            self.cure_all();
        }
        let any = dice.usize(..if kind == Kind::KeeperKill { MORTAL_KEEPERS } else { SITES.len() });
        let sites: Vec<usize> = match victims {
            Victims::Any => vec![any],
            Victims::Master => self.roles()[0].into_iter().collect(),
            Victims::Backup => self.roles()[1].into_iter().collect(),
            Victims::MasterAndBackup => self.roles().into_iter().flatten().collect(),
            Victims::All => (0..SITES.len()).collect(),
            Victims::WithItsAgent => {
                self.strike(Kind::AgentKill, any, &mut dice);
                vec![any]
            }
        };
        if kind == Kind::LongFreeze || kind == Kind::FullStateDisk && dice.bool() {
            // These do the most harm while a task of another site is under way.
            attempt_log::await_a_guest(&self.lab.ledger, SITES[any], Duration::from_millis(700));
        }
        for site in sites {
            self.strike(kind, site, &mut dice);
        }
        if kind == Kind::LongFreeze {
            // An agent that restarts begins to count the silence anew, so the others are left alone meanwhile.
            self.cure_until(Instant::now() + LOST_AFTER + Duration::from_millis(300));
        }
    }

    /// Does nothing to what is down or full already.
    fn strike(&mut self, kind: Kind, site: usize, dice: &mut Rng) {
        let (from, mut frozen) = (Instant::now(), None);
        // Most absences are over before anyone has noticed, and some are not.
        let longest = if dice.u8(..6) == 0 { 2_500 } else { 300 };
        let mut lasts = Duration::from_millis(dice.u64(..longest));
        match kind {
            Kind::AgentKill | Kind::AgentFreeze | Kind::LongFreeze if !self.lab.grid[site].is_running() => {
                return;
            }
            Kind::AgentKill => self.lab.grid[site].kill(),
            Kind::AgentFreeze => self.lab.grid[site].freeze(),
            Kind::LongFreeze => {
                self.lab.grid[site].freeze();
                lasts = LOST_AFTER + Duration::from_millis(dice.u64(300..2_000));
            }
            Kind::KeeperKill => {
                let Some(keeper) = self.lab.grid[site].keeper() else { return };
                signal(keeper, Signal::KILL);
            }
            Kind::KeeperFreeze => {
                let Some(keeper) = self.lab.grid[site].keeper() else { return };
                signal(keeper, Signal::STOP);
                frozen = Some(FrozenKeeper(keeper));
            }
            Kind::FullStateDisk | Kind::FullResultsDisk if self.disk(kind, site).is_full() => return,
            Kind::FullStateDisk | Kind::FullResultsDisk => {
                self.disk(kind, site).fill([0, 0, 100 << 10, 5 << 20][dice.usize(..4)]);
                lasts = Duration::from_millis(dice.u64(300..2_500));
            }
        }
        self.cures.push(Cure { due: Instant::now() + lasts, fault: self.harm.0.len(), keeper: frozen });
        self.harm.0.push(Fault { kind, site, from, until: None });
    }

    fn disk(&self, kind: Kind, site: usize) -> &Disk {
        let disks = &self.lab.disks[site];
        if kind == Kind::FullStateDisk { &disks.state } else { &disks.results }
    }

    /// The master and the backup, in the eyes of the first site that can answer.
    fn roles(&self) -> [Option<usize>; 2] {
        let sites = &self.lab.grid.sites;
        let Some(status) = sites.iter().find(|site| site.is_running()).map(|site| site.status()) else {
            return [None; 2];
        };
        [status.master, status.backup].map(|name| {
            let name = name?.to_string();
            sites.iter().position(|site| site.name == name)
        })
    }

    /// Without waiting for their time.
    fn cure_all(&mut self) {
        let now = Instant::now();
        for cure in &mut self.cures {
            cure.due = cure.due.min(now);
        }
        self.cure_until(now);
    }

    fn cure_until(&mut self, end: Instant) {
        let sleep_until = |time: Instant| std::thread::sleep(time.saturating_duration_since(Instant::now()));
        self.cures.sort_by_key(|cure| cure.due);
        while self.cures.first().is_some_and(|cure| cure.due <= end) {
            let Cure { due, fault, keeper } = self.cures.remove(0);
            sleep_until(due);
            let Fault { kind, site, .. } = self.harm.0[fault];
            match kind {
                Kind::AgentKill => self.lab.grid[site].start(),
                Kind::AgentFreeze | Kind::LongFreeze => self.lab.grid[site].thaw(),
                // Its agent starts another.
                Kind::KeeperKill => {}
                Kind::KeeperFreeze => drop(keeper),
                Kind::FullStateDisk | Kind::FullResultsDisk => self.disk(kind, site).free(),
            }
            self.harm.0[fault].until = Some(Instant::now());
        }
        sleep_until(end);
    }
}
