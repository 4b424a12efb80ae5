//! Chooses victims, strikes them, and brings them back. Faults overlap.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;

use crate::ORIGINS;
use crate::harness::{Grid, signal};

/// One origin and one receiver. The other keepers never die, so nothing may be lost at their sites.
const MORTAL_KEEPERS: [usize; 2] = [0, ORIGINS];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Agents,
    AgentsAndKeepers,
}

#[derive(Default)]
pub struct Harm {
    /// Processes that were sent SIGKILL.
    pub kills: u64,
    pub freezes: u64,
    /// By the site's name.
    pub keeper_kills: BTreeMap<String, u64>,
}

enum Cure {
    Start(usize),
    Thaw(usize),
    ThawKeeper(FrozenKeeper),
}

/// Wakes on drop, so that a failed test can still stop it.
struct FrozenKeeper(i32);

impl Drop for FrozenKeeper {
    fn drop(&mut self) {
        signal(self.0, Signal::CONT);
    }
}

pub struct Faults<'a> {
    grid: &'a mut Grid,
    scope: Scope,
    dice: Rng,
    cures: Vec<(Instant, Cure)>,
    harm: Harm,
}

impl<'a> Faults<'a> {
    pub fn new(grid: &'a mut Grid, scope: Scope, seed: u64) -> Self {
        Self { grid, scope, dice: Rng::with_seed(seed), cures: Vec::new(), harm: Harm::default() }
    }

    /// Leaves every agent running.
    pub fn until_kills(mut self, kills: u64) -> Harm {
        while self.harm.kills < kills {
            let next = Instant::now() + Duration::from_millis(self.dice.u64(..400));
            self.cure_until(next);
            self.strike();
        }
        let last = self.cures.iter().map(|&(due, _)| due).max();
        self.cure_until(last.unwrap_or_else(Instant::now));
        self.harm
    }

    fn strike(&mut self) {
        // Every throw is made whatever the grid's state, so that a seed always gives the same series.
        let (target, pick, freeze) = (self.dice.u8(..13), self.dice.usize(..60), self.dice.u8(..4) == 0);
        // Most absences are over before anyone has given up on the site, and some are not.
        let longest = if self.dice.u8(..6) == 0 { 2_500 } else { 300 };
        let sites = self.grid.sites.len();
        let absences: Vec<_> = (0..sites).map(|_| Duration::from_millis(self.dice.u64(..longest))).collect();
        let mortal = MORTAL_KEEPERS[pick % MORTAL_KEEPERS.len()];
        let [master, backup] = self.roles();
        let victims: Vec<usize> = match target {
            0..2 => master.into_iter().collect(),
            2..4 => backup.into_iter().collect(),
            4 => master.into_iter().chain(backup).collect(),
            5..7 => vec![pick % ORIGINS],
            7..9 => vec![ORIGINS + pick % (sites - ORIGINS)],
            9 => (0..sites).collect(),
            10..12 => return self.strike_keeper(mortal, freeze, absences[mortal]),
            _ => {
                self.strike_agent(mortal, freeze, absences[mortal]);
                return self.strike_keeper(mortal, freeze, absences[mortal]);
            }
        };
        victims.into_iter().for_each(|at| self.strike_agent(at, freeze, absences[at]));
    }

    fn strike_agent(&mut self, at: usize, freeze: bool, absence: Duration) {
        if !self.grid[at].is_running() {
            return;
        }
        let cure = if freeze {
            self.grid[at].freeze();
            self.harm.freezes += 1;
            Cure::Thaw(at)
        } else {
            self.grid[at].kill();
            self.harm.kills += 1;
            Cure::Start(at)
        };
        self.cures.push((Instant::now() + absence, cure));
    }

    fn strike_keeper(&mut self, at: usize, freeze: bool, absence: Duration) {
        let Some(keeper) = self.grid[at].keeper() else { return };
        if freeze || self.scope == Scope::Agents {
            signal(keeper, Signal::STOP);
            self.harm.freezes += 1;
            self.cures.push((Instant::now() + absence, Cure::ThawKeeper(FrozenKeeper(keeper))));
        } else {
            signal(keeper, Signal::KILL);
            self.harm.kills += 1;
            *self.harm.keeper_kills.entry(self.grid[at].name.clone()).or_default() += 1;
        }
    }

    /// The master and the backup, in the eyes of the first site that can answer.
    fn roles(&self) -> [Option<usize>; 2] {
        let sites = &self.grid.sites;
        let Some(status) = sites.iter().find(|site| site.is_running()).map(|site| site.status()) else {
            return [None; 2];
        };
        [status.master, status.backup].map(|name| {
            let name = name?.to_string();
            sites.iter().position(|site| site.name == name)
        })
    }

    fn cure_until(&mut self, end: Instant) {
        let sleep_until = |time: Instant| std::thread::sleep(time.saturating_duration_since(Instant::now()));
        self.cures.sort_by_key(|&(due, _)| due);
        for (due, cure) in self.cures.extract_if(.., |(due, _)| *due <= end) {
            sleep_until(due);
            match cure {
                Cure::Start(at) => self.grid[at].start(),
                Cure::Thaw(at) => self.grid[at].thaw(),
                Cure::ThawKeeper(keeper) => drop(keeper),
            }
        }
        sleep_until(end);
    }
}
