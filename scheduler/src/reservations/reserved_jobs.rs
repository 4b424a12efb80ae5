//! Sending a reservation's jobs to its cores. They stay out of the queue, and join it if they outlast the reservation.

use std::time::Duration;

use common::{JobNo, SiteId};
use policy::{DEPTH, QueueEntry};

use super::ReservationPhase;
use crate::Site;
use crate::handoff::{OfferGrounds, SettledOffer};

/// The first pause after a refusal. A site may refuse a task because its clock is a little behind, or its memory is
/// in use.
const FIRST_REFUSAL_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_REFUSAL_PAUSE: Duration = Duration::from_secs(8);

impl Site {
    pub(crate) fn use_reservations(&mut self) {
        if !self.job_table.has_reserved_jobs() || !self.may_plan() {
            return;
        }
        let current = self.reservations().filter(|(_, row)| {
            row.state == ReservationPhase::Confirmed && row.period.contains(self.now.wall)
        });
        let me = self.me;
        let holds = current.flat_map(|(number, row)| {
            row.sites.iter().map(move |&site| (site != me, site, number, row.cores))
        });
        let mut holds: Vec<_> = holds.collect();
        holds.sort();
        for (_, site, number, cores) in holds {
            self.fill_hold(site, number, cores);
        }
    }

    /// Backs off from a site that has refused a reservation's task, for twice as long after each refusal in a row.
    pub(crate) fn on_offer_settled(
        &mut self,
        SettledOffer { site, job, refused_reserved_task, was_forgotten }: SettledOffer,
    ) {
        let last = self.reservations.refusal_pauses.remove(&(job, site));
        if refused_reserved_task {
            let pause = last.map_or(FIRST_REFUSAL_PAUSE, |(_, pause)| (pause * 2).min(LONGEST_REFUSAL_PAUSE));
            self.reservations.refusal_pauses.insert((job, site), (self.now.time + pause, pause));
        }
        if was_forgotten {
            self.reservations.require_reconfirmation(site);
            self.repeat_reservations(site);
        }
    }

    /// A job joins the queue early if every site of its reservation has barred it, or a task may now run only at home.
    pub(super) fn review_reserved_jobs(&mut self) {
        self.reservations
            .refusal_pauses
            .retain(|&(job, _), _| self.job_table.get(job).is_some_and(|live| live.is_reserved));
        let mut stuck = Vec::new();
        for (number, row) in self.reservations().filter(|(_, row)| row.period.contains(self.now.wall)) {
            let is_stuck = |&job: &JobNo| {
                let is_barred =
                    |entry: QueueEntry| row.sites.iter().all(|&site| !self.is_allowed_at(&entry, site));
                self.job_table.main_entry(job).is_some_and(is_barred)
                    || self.job_table.get(job).is_some_and(|live| live.has_homebound())
            };
            stuck.extend(
                self.job_table.reserved_jobs(number).take(DEPTH).filter(is_stuck).map(|job| (number, job)),
            );
        }
        for (number, job) in stuck {
            self.job_table.unreserve(number, job);
        }
    }

    /// Gives `site` as many of a reservation's waiting tasks as fit the cores that it holds for them.
    fn fill_hold(&mut self, site: SiteId, number: JobNo, cores: u32) {
        let generation = self.reservations.all[&number].generations.get(&site).copied();
        if site != self.me && !self.out.is_greeted(site) {
            return;
        }
        let Some(generation) = generation else { return };
        let placed = self.job_table.jobs_at(site).filter(|live| live.job.spec.reservation == Some(number));
        let mut free =
            placed.fold(cores, |free, live| free.saturating_sub(live.job.spec.requirements.resources.cores));
        for job in
            self.job_table.reserved_jobs(number).take(if free > 0 { DEPTH } else { 0 }).collect::<Vec<_>>()
        {
            let Some((live, entry)) = self.job_table.get(job).zip(self.job_table.main_entry(job)) else {
                continue;
            };
            let wanted =
                entry.tasks.min((free / entry.task_size.size.cores).into()).min(common::limits::BATCH as u64);
            let is_paused = self
                .reservations
                .refusal_pauses
                .get(&(job, site))
                .is_some_and(|&(until, _)| self.now.time < until)
                || self.shortages.pause_left(self.now.time, site, job).is_some();
            let tasks = if wanted == 0 || is_paused {
                0
            } else if site == self.me {
                match self.room_set_aside(site, &live.job.spec) {
                    Some(mut room) if live.class().suits_home(self.open_capacity()) => {
                        room.take_up_to(wanted, entry.task_size)
                    }
                    _ => 0,
                }
            } else if live.class().suits(site, self.open_capacity_at(site))
                && self.is_allowed_at(&entry, site)
            {
                wanted
            } else {
                0
            };
            if tasks == 0 {
                continue;
            }
            free -= tasks as u32 * entry.task_size.size.cores;
            if site == self.me {
                self.place_here(QueueEntry { tasks, ..entry });
                self.start_queued();
            } else {
                self.offer(site, generation, QueueEntry { tasks, ..entry }, OfferGrounds::Reservation);
            }
        }
    }
}
