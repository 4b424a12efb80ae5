//! Checks that no site is overbooked, a reservation is held at all of its sites or none, nobody overspends, and
//! quotas hold.

use std::collections::BTreeMap;

use common::{Credits, JobNo, SiteId, WallTime};
use scheduler::{CoreHold, CreditEntryId, ReservationPhase, Row, RowKey, WriteBatch};

use crate::world::Machine;

/// Remembers the reservations, budgets and charges that sites have written to disk.
#[derive(Default)]
pub struct SharingChecker {
    /// The key is the site that holds the cores, the site that asked for them, and the reservation's number.
    holds: BTreeMap<(SiteId, SiteId, JobNo), CoreHold>,
    /// What each site has charged a job. The key is the job's origin and number.
    charges: BTreeMap<(SiteId, JobNo), BTreeMap<SiteId, Credits>>,
    budgets: BTreeMap<(SiteId, JobNo), Credits>,
    /// A restored store has forgotten what it promised, so most of these checks no longer apply.
    pub any_store_rolled_back: bool,
}

impl SharingChecker {
    pub fn wrote(&mut self, machine: &Machine, batch: &WriteBatch) {
        for row in batch.changes.values().flatten() {
            match row {
                Row::Hold(asker, number, hold) => {
                    let old = self.holds.insert((machine.id, *asker, *number), hold.clone());
                    let is_revived = old.is_some_and(|old| old.void.is_some()) && hold.void.is_none();
                    assert!(
                        !is_revived || self.any_store_rolled_back,
                        "{:?} holds {number:?} again",
                        machine.id
                    );
                    check_calendar(machine);
                }
                Row::Run(run, row) if run.origin == machine.id && row.suspension.is_some() => {
                    let config = &machine.setup.config;
                    let own = (machine.id, machine.id, JobNo(0))..=(machine.id, machine.id, JobNo(u64::MAX));
                    let has_own_cause = config.queues.is_configured || self.holds.range(own).next().is_some();
                    assert!(
                        has_own_cause || config.others_may_suspend,
                        "{run:?} is suspended for another site"
                    );
                }
                Row::Job(job) => {
                    if let Some(budget) = job.budget {
                        self.budgets.insert((machine.id, job.spec.number), budget);
                    }
                }
                Row::Entry(CreditEntryId::Charge(origin, job), entry) => {
                    let charges = self.charges.entry((*origin, *job)).or_default();
                    let before = charges.insert(machine.id, entry.amount).unwrap_or_default();
                    let is_sound = before <= entry.amount
                        && Some(&charges.values().copied().sum()) <= self.budgets.get(&(*origin, *job));
                    assert!(
                        is_sound || self.any_store_rolled_back,
                        "{origin:?} {job:?} has been charged {charges:?}"
                    );
                }
                Row::Account(name, account) => {
                    self.check_account(machine, name, account.spent, account.granted)
                }
                _ => {}
            }
        }
        self.check_confirmations(machine, batch);
    }

    /// Checks that an account has spent just what it was charged, and no more than it was granted.
    fn check_account(&self, machine: &Machine, name: &str, spent: Credits, granted: Credits) {
        let charges = rows(machine).filter_map(|row| match row {
            Row::Entry(CreditEntryId::Charge(..), entry) if entry.account == name => Some(entry.amount),
            _ => None,
        });
        let adds_up = self.any_store_rolled_back || charges.sum::<Credits>() == spent;
        assert!(
            adds_up && spent <= granted,
            "{:?} says that {name} spent {spent:?} of {granted:?}",
            machine.id
        );
    }

    /// Checks that a reservation is confirmed only once all of its sites have its cores on disk.
    fn check_confirmations(&self, machine: &Machine, batch: &WriteBatch) {
        for row in batch.changes.values().flatten() {
            if let Row::Reservation(number, row) = row
                && row.state == ReservationPhase::Confirmed
            {
                let is_held = |&site: &SiteId| {
                    self.holds.get(&(site, machine.id, *number)).is_some_and(|hold| hold.period == row.period)
                };
                assert!(
                    row.sites.iter().all(is_held) || self.any_store_rolled_back,
                    "{:?} confirms {number:?} too soon",
                    machine.id
                );
            }
        }
    }
}

/// Whether `host` holds cores for exactly those of `asker`'s reservations that are confirmed.
pub fn are_holds_settled(asker: &Machine, host: &Machine, now: WallTime) -> bool {
    let (Some(site), Some(disk)) = (asker.site(), &host.disk) else { return true };
    let mut open =
        site.reservations().filter(|(_, row)| row.sites.contains(&host.id) && now < row.period.end);
    open.all(|(number, row)| {
        let stored = disk.rows.get(&RowKey::Hold(asker.id, number));
        let is_held = matches!(stored, Some(Row::Hold(.., hold)) if hold.void.is_none());
        is_held == (row.state == ReservationPhase::Confirmed)
    })
}

/// Checks that no queue passes its limit, or holds cores that another queue does not lend. A site with reservations
/// or credits is skipped, since those override quotas.
pub fn check(machine: &Machine) {
    if rows(machine).any(|row| matches!(row, Row::Hold(..) | Row::Account(..))) {
        return;
    }
    let (rules, cores) = (&machine.setup.config.queues, machine.setup.config.capacity.resources.cores);
    let mut claimed = 0;
    for (id, name, queue) in rules.iter() {
        let own = machine.keeper.at_work().filter(|&(asked, _)| rules.group(asked, 0).queue == id);
        let held: u32 = own.map(|(_, cores)| cores).sum();
        assert!(
            held * 100 <= cores * queue.limit,
            "{:?} gives {name} {held} cores, past its limit",
            machine.id
        );
        claimed += if queue.shareable { held } else { held.max(cores * queue.quota / 100) };
    }
    assert!(claimed <= cores, "{:?} has lent cores of a queue that is not shareable", machine.id);
}

/// Checks that reservations never hold more cores than the site has. The peak is always at the start of one.
fn check_calendar(machine: &Machine) {
    let holds: Vec<_> = rows(machine)
        .filter_map(|row| match row {
            Row::Hold(.., hold) if hold.void.is_none() => Some(hold),
            _ => None,
        })
        .collect();
    for last in &holds {
        let held: u32 =
            holds.iter().filter(|hold| hold.period.contains(last.period.start)).map(|hold| hold.cores).sum();
        assert!(
            held <= machine.setup.config.capacity.resources.cores,
            "{:?} is overbooked: {holds:?}",
            machine.id
        );
    }
}

/// The machine's stored rows for reservations and credits.
fn rows(machine: &Machine) -> impl Iterator<Item = &Row> {
    machine
        .disk
        .iter()
        .flat_map(|disk| disk.rows.range(RowKey::Reservation(JobNo(0))..RowKey::Job(JobNo(0))))
        .map(|(_, row)| row)
}
