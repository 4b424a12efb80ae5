//! Simulates what people do: found and join a grid, and submit, cancel and retry jobs.

use std::sync::Arc;
use std::time::Duration;

use common::{
    Credits, JobClass, JobNo, JobSpec, Period, Place, Program, Requirements, Resources, RosterRecord, SiteId,
    User, WallTime,
};
use scheduler::{InputPath, Invitation, Job, TaskStage, founding_rows, joining_rows};
use uuid::Uuid;

use super::agent::PendingReply;
use super::machine::MachineEvent;
use super::{FakeSigner, MachineSetup, Observation, Observer, SimulatedStore, World};
use crate::{ms, secs};

/// A job as its owner asks for it, and what its command will do.
#[derive(Clone, Debug)]
pub struct SimulatedJob {
    pub tasks: u32,
    pub cores: u32,
    pub memory: u64,
    pub gpus: u32,
    /// Whether the job requires [`SimulatedJob::label`].
    pub needs_label: bool,
    pub priority: i32,
    pub queue: Option<&'static str>,
    pub user: u32,
    pub budget: Option<f64>,
    pub class: Option<JobClass>,
    /// How many bytes each task reads and writes in a second.
    pub disk_rate: u64,
    pub reservation: Option<JobNo>,
    /// The deadline, counted from the submit.
    pub deadline: Option<Duration>,
    pub at_once: Option<u32>,
    pub after: Vec<JobNo>,
    /// Whether one of the job's inputs is made by its parents.
    pub late_input: bool,
    /// The size of its other inputs, in bytes.
    pub input: u64,
    pub estimate: Option<Duration>,
    pub pin: Option<usize>,
    pub retries: u32,
    pub movable: bool,
    /// Each task runs for `length`, and up to `spread` more.
    pub length: Duration,
    pub spread: Duration,
    /// Tasks with a higher index run for ten seconds instead.
    pub stalls_after: u32,
    /// The chance that a task fails.
    pub fails: f64,
    /// Whether its output must be fetched, and does not come with the message that a task has ended.
    pub spooled: bool,
}

impl Default for SimulatedJob {
    fn default() -> Self {
        Self {
            tasks: 1,
            cores: 1,
            memory: 0,
            gpus: 0,
            needs_label: false,
            priority: 0,
            queue: None,
            user: 1_000,
            budget: None,
            class: None,
            disk_rate: 0,
            reservation: None,
            deadline: None,
            at_once: None,
            after: Vec::new(),
            late_input: false,
            input: 0,
            estimate: None,
            pin: None,
            retries: 0,
            movable: true,
            length: secs(1),
            spread: Duration::ZERO,
            stalls_after: u32::MAX,
            fails: 0.0,
            spooled: false,
        }
    }
}

impl SimulatedJob {
    pub fn label() -> (String, String) {
        ("disk".into(), "fast".into())
    }

    pub fn spec(&self, uuid: Uuid, number: JobNo) -> JobSpec {
        let resources = Resources { cores: self.cores, memory: self.memory, gpus: self.gpus };
        JobSpec {
            uuid,
            number,
            user: User { uid: self.user, name: "ada".into() },
            program: Program::Path("/bin/work".into()),
            args: Vec::new(),
            env: Default::default(),
            needs: Vec::new(),
            place: if self.movable {
                Place::Fresh
            } else {
                Place::InPlace { dir: "/home".into(), proof: None }
            },
            requirements: Requirements::new(
                resources,
                self.needs_label.then(Self::label).into_iter().collect(),
            )
            .into(),
            time_limit: None,
            inputs: (self.input > 0).then(|| common::Digest([uuid.as_bytes()[0]; 32])),
            outputs: Vec::new(),
            slurm: None,
            process: Default::default(),
            stdin: false,
            reservation: self.reservation,
        }
    }
}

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
            Some(Err(denial)) => return self.machines[at].denial = Some(denial),
            Some(Ok(records)) => self.reply(admin, PendingReply::Enrolled(at, records)),
            None => {}
        }
        self.plan(at, ms(500), MachineEvent::Enrol { admin, secret });
    }

    /// Returns `None` if the agent is down or refuses the job. The job's parents must not have ended.
    pub fn submit(&mut self, at: usize, work: SimulatedJob) -> Option<JobNo> {
        let (uuid, site) = (self.dice.uuid(), work.pin.map(|pin| self.id(pin)));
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
            late_inputs: Vec::from_iter(
                work.late_input.then(|| InputPath { source: "/made".into(), name: "made".into() }),
            ),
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
        let (user, sites) = (
            SimulatedJob::default().spec(Uuid::nil(), JobNo(0)).user,
            sites.iter().map(|&site| self.id(site)).collect(),
        );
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

    pub fn retry(&mut self, at: usize, job: JobNo, only: Option<u32>) {
        if self.machines[at].is_awake() {
            self.agent(at).into_iter().for_each(|agent| agent.retries.push((job, only)));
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
