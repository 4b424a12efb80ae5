//! Simulates what people do: found and join a grid, and submit, cancel and retry jobs.

use std::sync::Arc;
use std::time::Duration;

use common::{Credits, JobNo, Period, RosterRecord, SiteId, WallTime};
use scheduler::{GuestSelection, InputPath, Invitation, Job, TaskStage, founding_rows, joining_rows};
use uuid::Uuid;

use super::agent::PendingReply;
use super::machine::MachineEvent;
use super::{FakeSigner, MachineSetup, Observation, Observer, SimulatedJob, SimulatedStore, World};
use crate::ms;

impl<W: Observer> World<W> {
    /// Adds a founder, and members that it invites as admins. The world must then run for them to meet.
    pub fn found_grid(&mut self, setups: impl IntoIterator<Item = MachineSetup>) {
        for setup in setups {
            match self.add_machine(&format!("s{}", self.machines.len()), setup) {
                0 => self.found(0),
                at => self.join(at, 0, true),
            }
        }
    }

    pub fn found(&mut self, at: usize) {
        let wall = self.clocks(at).wall;
        let machine = &mut self.machines[at];
        machine.disk =
            Some(SimulatedStore::new(founding_rows(&FakeSigner(machine.id), machine.name.clone(), wall)));
        self.boot(at);
    }

    /// Has `admin` invite a machine, which keeps asking until it is let in or turned away.
    pub fn join(&mut self, at: usize, admin: usize, as_admin: bool) {
        let secret = self.id(at).0;
        let invitation = Invitation { uses: 1, expires: WallTime(u64::MAX), admin: as_admin };
        if self.call(admin, |site, now| site.invite(now, secret, invitation)).is_some() {
            self.enrol(at, admin, secret);
        }
    }

    /// Redeems an invitation. A refusal is left in the machine's `denial`.
    pub fn enrol(&mut self, at: usize, admin: usize, secret: [u8; 32]) {
        let machine = &self.machines[at];
        if machine.disk.is_some() {
            return;
        }
        let (id, name) = (machine.id, machine.name.clone());
        match self.call(admin, |site, now| site.enrol(now, id, name, secret)) {
            Some(Err(denial)) => {
                self.machines[at].denial = Some(denial);
                return;
            }
            Some(Ok(records)) => self.reply(admin, PendingReply::Enrolled(at, records)),
            None => {}
        }
        self.plan(at, ms(500), MachineEvent::Enrol { admin, secret });
    }

    /// Returns `None` if the agent is down or refuses the job. The job's parents must not have ended.
    pub fn submit(&mut self, at: usize, work: SimulatedJob) -> Option<JobNo> {
        let uuid = self.rng.uuid();
        let site = work.pin.map(|pin| self.id(pin));
        let make = |number, submitted: WallTime| Job {
            spec: Arc::new(work.spec(uuid, number)),
            name: "work".into(),
            tasks: vec![(1, work.tasks)].into(),
            is_array: work.tasks > 1,
            estimate: work.estimate,
            site,
            retries: work.retries,
            submitted,
            results: None,
            at_once: work.at_once,
            priority: work.priority,
            queue: work.queue.map(Into::into),
            budget: work.budget.map(Credits::new),
            class: work.class,
            deadline: work.deadline.map(|span| submitted + span),
            after: work.after.clone(),
            late_inputs: if work.late_input {
                vec![InputPath { source: "/made".into(), name: "made".into() }]
            } else {
                Vec::new()
            },
            lines: [].into(),
            has_lines: false,
            sources: None,
            real_results: None,
            input_bytes: work.input,
            held: false,
        };
        let number =
            self.enter(at, |site, now| site.submit(now, None, |number| make(number, now.wall)))?.ok()?;
        self.note(at, format_args!("is given {number:?} {uuid}: {work:?}"));
        self.show(at, Observation::Submitted(&make(number, self.clocks(at).wall)));
        self.work.insert(uuid, work);
        self.reply(at, PendingReply::Submitted(number, uuid));
        self.flush(at);
        Some(number)
    }

    /// Asks for cores for `length`, between `from` and `by` from now. The sites decide later.
    pub fn reserve(
        &mut self,
        at: usize,
        (cores, sites): (u32, &[usize]),
        length: Duration,
        (from, by): (Duration, Option<Duration>),
    ) -> Option<JobNo> {
        let user = SimulatedJob::default().spec(Uuid::nil(), JobNo(0)).user;
        let sites = sites.iter().map(|&site| self.id(site)).collect();
        self.note(
            at,
            format_args!("is asked to reserve {cores} at {sites:?} for {length:?} from {from:?} by {by:?}"),
        );
        let window =
            |now: WallTime| Period { start: now + from, end: by.map_or(WallTime::END, |by| now + by) };
        self.call(at, |site, now| site.reserve(now, user, (cores, sites), (window(now.wall), length)))?.ok()
    }

    /// Grants credits at site `at` to the user who submits the jobs of `origin`.
    pub fn grant(&mut self, at: usize, origin: usize, credits: f64) {
        let account = format!("ada@{}", self.machines[origin].name);
        self.call(at, |site, now| site.grant(now, account, Credits::new(credits)));
    }

    pub fn cancel(&mut self, at: usize, job: JobNo, only: Option<u32>) {
        self.note(at, format_args!("is told to cancel {job:?} {only:?}"));
        self.show(at, Observation::Cancelled(job));
        self.call(at, |site, now| site.cancel(now, job, only));
    }

    /// The owner of a site ends some of its guests.
    pub fn evict(&mut self, at: usize, selection: GuestSelection) {
        self.note(at, format_args!("is told to evict {selection:?}"));
        self.call(at, |site, now| site.evict_guests(now, selection));
    }

    /// The owner of a site deletes what some of its guests have stored.
    pub fn clear(&mut self, at: usize, selection: GuestSelection) {
        self.note(at, format_args!("is told to clear {selection:?}"));
        for run in self.enter(at, |site, now| site.clear_guests(now, selection)).unwrap_or_default() {
            self.show(at, Observation::Cleared(run));
        }
        self.flush(at);
    }

    pub fn retry(&mut self, at: usize, job: JobNo, only: Option<u32>) {
        if self.machines[at].is_awake() {
            if let Some(agent) = self.agent(at) {
                agent.retries.push((job, only));
            }
            self.run_retries(at);
        }
    }

    pub(super) fn run_retries(&mut self, at: usize) {
        while let Some(agent) = self.agent(at).filter(|agent| agent.writing.is_none())
            && let Some((number, only)) = agent.retries.pop()
        {
            let Some(disk) = &self.machines[at].disk else { return };
            let Some((job, progress)) = disk.job(number) else { continue };
            let chosen = disk.tasks(number).filter(|&(index, _)| only.is_none_or(|only| only == index));
            let ended = chosen.filter(|(_, task)| task.end().is_some());
            let ended: Vec<_> = ended.map(|(index, task)| (index, task.clone())).collect();
            let stored = (job.clone(), progress.clone());
            let has_failed = |&parent: &JobNo| {
                disk.job(parent).is_some_and(|(_, it)| it.ended.is_some() && !it.has_succeeded())
            };
            if job.after.iter().any(has_failed) {
                continue;
            }
            self.note(at, format_args!("is told to retry {number:?} {only:?}"));
            self.show(at, Observation::Retried(stored.0.spec.uuid, only));
            for (index, _) in ended.iter().filter(|(_, task)| task.stage() != TaskStage::Succeeded) {
                self.set_results_aside(at, stored.0.spec.uuid, *index);
            }
            self.call(at, |site, now| site.retry(now, stored, ended, only));
        }
    }

    pub(super) fn finish_joining(&mut self, at: usize, grid: SiteId, records: Vec<RosterRecord>) {
        let machine = &mut self.machines[at];
        if machine.disk.is_none() {
            machine.disk = joining_rows(&FakeSigner(machine.id), grid, records).map(SimulatedStore::new);
            self.boot_after(at, Duration::ZERO);
        }
    }
}
