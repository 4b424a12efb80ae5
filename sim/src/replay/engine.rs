//! Drives every site through one agenda, and notes when and where each job ran.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use common::message::{Balance, Message};
use common::{Exit, Now, Outcome, RunId, Time, Usage, Wall};
use scheduler::{Effect, Event, KeeperState, Omitted, Site, Start};
use uuid::Uuid;

use super::node::{self, Node, id, index};
use super::process::Process;
use super::{Grid, Policy, Run, Schedule};
use crate::secs;
use crate::world::{Agenda, Seal};

/// The grid gets this long to form before the traces' time zero.
const FORMING: Duration = secs(600);
/// Heartbeats start this long before a failure, and run for at least this long after a change.
const LEAD: Duration = secs(3);
const SETTLING: Duration = secs(12);
/// A grid that has not agreed on its roles after this much more goes on as it is.
const UNSETTLED: Duration = secs(300);
const PROGRESS_EVERY: u64 = 1_024;

#[expect(clippy::large_enum_variant, reason = "nearly every step is the large one")]
enum Step {
    /// Void unless the site is still in this life.
    At {
        site: usize,
        life: u32,
        what: Local,
    },
    Down(usize),
    Up(usize),
    /// Heartbeats are needed until then.
    Wake(Time),
    Doze,
}

enum Local {
    Tell(Event),
    Alarm,
    Begin(RunId),
    /// Void if the run has been suspended since.
    Finish(RunId),
    Stop(RunId),
}

struct Engine<'a> {
    grid: &'a Grid,
    policy: Policy,
    nodes: Vec<Node>,
    now: Time,
    agenda: Agenda<Step>,
    /// What takes no time, which is most things.
    instant: VecDeque<Step>,
    /// `None` while the sites doze.
    awake_until: Option<Time>,
    give_up: Time,
    schedule: Schedule,
    ended: u64,
}

/// `progress` is called now and then with the number of jobs that have ended.
pub fn replay(grid: &Grid, policy: Policy, progress: &mut dyn FnMut(u64)) -> Schedule {
    let runs = grid.sites.iter().map(|site| vec![None; site.jobs.len()]).collect();
    let mut engine = Engine {
        grid,
        policy,
        nodes: Vec::new(),
        now: Time(0),
        agenda: Agenda::default(),
        instant: VecDeque::new(),
        awake_until: None,
        give_up: Time(0),
        schedule: Schedule { runs, ..Schedule::default() },
        ended: 0,
    };
    engine.form();
    let jobs = grid.sites.iter().enumerate().flat_map(|(at, site)| {
        site.jobs
            .iter()
            .enumerate()
            .map(move |(position, job)| (Time(0) + FORMING + job.submit, at, position))
    });
    let mut jobs: Vec<_> = jobs.collect();
    jobs.sort_unstable();

    let (mut shown, total) = (0, jobs.len() as u64);
    let mut jobs = jobs.into_iter().peekable();
    while engine.ended < total {
        // What ends at the moment of a submit ends first.
        if let Some(step) = engine.next(jobs.peek().map_or(Time(u64::MAX), |job| job.0)) {
            engine.take(step);
        } else if let Some((time, at, position)) = jobs.next() {
            engine.now = time;
            engine.submit(at, position);
        } else {
            break;
        }
        if engine.ended >= shown + PROGRESS_EVERY {
            shown = engine.ended;
            progress(shown);
        }
    }
    progress(total);
    engine.schedule
}

impl Engine<'_> {
    fn form(&mut self) {
        let grid = self.grid;
        self.take(Step::Wake(Time(0) + SETTLING));
        for (at, node) in node::nodes(grid, self.policy).enumerate() {
            self.nodes.push(node);
            self.boot(at);
            self.nodes[at].disk.take_if(|_| grid.failures.iter().all(|failure| failure.site != at));
        }
        (0..self.nodes.len()).for_each(|at| self.flush(at));
        for failure in &grid.failures {
            let down = Time(0) + FORMING + failure.at;
            let (up, lost_after) = (down + failure.lasts, self.nodes[failure.site].config.lost_after);
            // Others give up on its guests some time after it fails, and it gives up on theirs as long after its return.
            for change in [down, down + lost_after, up, up + lost_after] {
                self.agenda.push(Time(0) + (change - (Time(0) + LEAD)), Step::Wake(change + SETTLING));
            }
            self.agenda.push(down, Step::Down(failure.site));
            self.agenda.push(up, Step::Up(failure.site));
        }
    }

    fn next(&mut self, end: Time) -> Option<Step> {
        self.instant.pop_front().or_else(|| {
            let step;
            (self.now, step) = self.agenda.pop(end)?;
            Some(step)
        })
    }

    fn clocks(&self) -> Now {
        Now { time: self.now, wall: Wall(self.now.0 / 1_000) }
    }

    fn later(&mut self, delay: Duration, site: usize, what: Local) {
        let step = Step::At { site, life: self.nodes[site].life, what };
        if delay.is_zero() { self.instant.push_back(step) } else { self.agenda.push(self.now + delay, step) }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::At { site, life, .. }
                if self.nodes[site].life != life || self.nodes[site].site.is_none() => {}
            Step::At { site, what: Local::Tell(event), .. } => self.tell(site, event),
            Step::At { site, what: Local::Alarm, .. } => {
                if self.nodes[site].alarm.take_if(|alarm| *alarm <= self.now).is_some() {
                    self.call(site, |site, now| {
                        if site.deadline() <= now.time {
                            site.handle(now, Event::Tick);
                        }
                    });
                }
            }
            Step::At { site, what: Local::Begin(run), .. } => self.begin(site, run),
            Step::At { site, what: Local::Finish(run), .. } => {
                if self.nodes[site].runs.get(&run).is_some_and(|process| process.is_done(self.now)) {
                    self.end(site, run, Exit::Code(0));
                }
            }
            Step::At { site, what: Local::Stop(run), .. } => self.end(site, run, Exit::Cancelled),
            Step::Down(site) => self.fail(site),
            Step::Up(site) => {
                self.boot(site);
                self.flush(site);
                std::mem::take(&mut self.nodes[site].backlog)
                    .into_iter()
                    .for_each(|job| self.submit(site, job));
            }
            Step::Wake(until) => {
                self.agenda.push(until, Step::Doze);
                self.give_up = self.give_up.max(until + UNSETTLED);
                if self.awake_until.replace(until.max(self.awake_until.unwrap_or(until))).is_none() {
                    self.set_dozing(false);
                }
            }
            Step::Doze if self.awake_until.is_none_or(|until| self.now < until) => {}
            Step::Doze if self.now >= self.give_up || self.is_settled() => {
                self.awake_until = None;
                self.set_dozing(true);
            }
            Step::Doze => self.agenda.push(self.now + LEAD, Step::Doze),
        }
    }

    fn set_dozing(&mut self, dozing: bool) {
        (0..self.nodes.len()).for_each(|at| self.call(at, |site, now| site.set_dozing(now, dozing)));
    }

    /// Whether all that are up follow one master, which knows just who they are.
    fn is_settled(&self) -> bool {
        let mut sites = self.nodes.iter().filter_map(|node| node.site.as_deref());
        let Some(roles) = sites.clone().next().map(Site::roles) else { return true };
        let master = roles.master.and_then(|master| self.nodes[index(master)].site.as_deref());
        let knows =
            |master: &Site| master.members().all(|it| it.up == self.nodes[index(it.site)].site.is_some());
        master.is_some_and(knows) && sites.all(|site| site.roles() == roles)
    }

    /// The caller must [`flush`](Self::flush).
    fn boot(&mut self, at: usize) {
        let (now, node) = (self.clocks(), &mut self.nodes[at]);
        let Some(disk) = &node.disk else { return };
        let rows = disk.rows.values().cloned().collect();
        let omitted = Omitted { roster: Some(node.roster.clone()), unread: None };
        let mut site =
            Site::restore_part(now, node.config.clone(), Arc::new(Seal(id(at))), disk.site, rows, omitted);
        node.life += 1;
        let lineage = Uuid::from_u128(node.life.into());
        site.handle(now, Event::KeeperUp(KeeperState { lineage, ..KeeperState::default() }));
        node.site = Some(Box::new(site));
    }

    fn fail(&mut self, at: usize) {
        let node = &mut self.nodes[at];
        (node.site, node.alarm, node.queue, node.used) = Default::default();
        let started = std::mem::take(&mut node.runs).into_values().filter(|run| run.start.is_some());
        self.schedule.reruns += started.count() as u64;
        for peer in 0..self.nodes.len() {
            self.nodes[at].met[peer] = 0;
            if self.nodes[peer].met[at] > 0 {
                self.later(Duration::ZERO, peer, Local::Tell(Event::Disconnected(id(at))));
            }
        }
    }

    fn submit(&mut self, at: usize, position: usize) {
        if self.nodes[at].site.is_none() {
            return self.nodes[at].backlog.push(position);
        }
        let (grid, policy, home) = (self.grid, self.policy, &self.grid.sites[at]);
        let mut refused = home.queues.is_configured && home.queue_of(home.jobs[position].user).is_none();
        self.call(at, |site, now| {
            let job = |number| node::job(grid, (at, position), policy, number, now);
            refused = refused || site.submit(now, None, job).is_err();
        });
        self.ended += u64::from(refused);
    }

    fn tell(&mut self, at: usize, event: Event) {
        self.call(at, |site, now| site.handle(now, event));
    }

    fn call(&mut self, at: usize, call: impl FnOnce(&mut Site, Now)) {
        let now = self.clocks();
        if let Some(site) = &mut self.nodes[at].site {
            call(site, now);
            self.flush(at);
        }
    }

    fn flush(&mut self, at: usize) {
        let (now, node) = (self.clocks(), &mut self.nodes[at]);
        let Some(site) = &mut node.site else { return };
        while let Some(batch) = site.take_batch() {
            node.disk.iter_mut().for_each(|disk| disk.apply(&batch));
            site.handle(now, Event::Synced(batch.site.mark));
        }
        let deadline = site.deadline().max(now.time);
        if deadline < node.alarm.unwrap_or(Time(u64::MAX)) {
            node.alarm = Some(deadline);
            self.later(deadline - now.time, at, Local::Alarm);
        }
        while let Some(effect) = self.nodes[at].site.as_mut().and_then(|site| site.poll_effect()) {
            self.perform(at, effect);
        }
    }

    fn perform(&mut self, at: usize, effect: Effect) {
        match effect {
            Effect::Send(to, message) => self.send(at, index(to), message),
            Effect::Start(start) => {
                self.nodes[at].queue.push_back(start);
                self.start_queued(at);
            }
            Effect::Stop(run) => self.later(Duration::ZERO, at, Local::Stop(run)),
            Effect::Suspend(run, is_suspended) => self.suspend(at, run, is_suspended),
            Effect::Vet { origin, spec } => {
                self.later(
                    Duration::ZERO,
                    at,
                    Local::Tell(Event::Vetted { origin, job: spec.uuid, verdict: Ok(()) }),
                );
            }
            Effect::Probe(peer) => {
                let link = self.grid.link(at, index(peer));
                self.later(
                    link.delay * 4,
                    at,
                    Local::Tell(Event::Bandwidth(peer, link.bandwidth.unwrap_or(u64::MAX))),
                );
            }
            Effect::Disconnect(_)
            | Effect::Withdraw(_)
            | Effect::Forget(_)
            | Effect::Collect(_)
            | Effect::FixInputs(_)
            | Effect::JobEnded(_) => {}
        }
    }

    /// With no connection, the message is dropped and one is opened.
    fn send(&mut self, from: usize, to: usize, message: Message) {
        let delay = self.grid.link(from, to).delay;
        if self.nodes[to].site.is_none() {
            return;
        } else if self.nodes[from].met[to] != self.nodes[to].life {
            for (near, far) in [(from, to), (to, from)] {
                self.nodes[near].met[far] = self.nodes[far].life;
                self.later(delay, near, Local::Tell(Event::Connected(id(far))));
            }
            return;
        }
        if matches!(message, Message::Balance(_) | Message::Handoff(_)) && self.now >= Time(0) + FORMING {
            self.schedule.messages += 1;
            self.schedule.reports += u64::from(matches!(message, Message::Balance(Balance::Report { .. })));
        }
        self.later(delay, to, Local::Tell(Event::Message(id(from), message)));
    }

    /// Tasks that were claimed ahead wait here for cores, as they do at a keeper.
    fn start_queued(&mut self, at: usize) {
        loop {
            let node = &mut self.nodes[at];
            let fits = |start: &mut Start| start.room.covers(node.used + start.spec.kit.resources);
            let Some(Start { run, spec, .. }) = node.queue.pop_front_if(fits) else { return };
            let size = spec.kit.resources;
            node.used = node.used + size;

            let (origin, position) = node::position(&spec);
            let (link, bytes) = (self.grid.link(origin, at), self.grid.sites[origin].jobs[position].input);
            let sending = link
                .bandwidth
                .map_or(Duration::ZERO, |rate| common::scale(secs(1), bytes as f64 / rate as f64));
            let fetch = if origin == at || bytes == 0 { Duration::ZERO } else { link.delay * 2 + sending };
            self.nodes[at].runs.insert(run, Process::new((origin, position), size));
            self.later(fetch, at, Local::Begin(run));
        }
    }

    fn begin(&mut self, at: usize, run: RunId) {
        let Some(process) = self.nodes[at].runs.get_mut(&run) else { return };
        let (origin, position) = process.job;
        let length =
            common::scale(self.grid.sites[origin].jobs[position].run, 1.0 / self.grid.sites[at].speed);
        process.begin(self.now, length);
        self.later(length, at, Local::Finish(run));
        self.tell(at, Event::Started(run, self.clocks().wall));
    }

    fn suspend(&mut self, at: usize, run: RunId, is_suspended: bool) {
        let node = &mut self.nodes[at];
        let Some(process) = node.runs.get_mut(&run) else { return };
        let others = node.used - process.holds();
        let left = if is_suspended {
            process.suspend(self.now);
            None
        } else {
            process.resume(self.now)
        };
        node.used = others + process.holds();
        match left {
            Some(left) => self.later(left, at, Local::Finish(run)),
            None => self.start_queued(at),
        }
    }

    fn end(&mut self, at: usize, run: RunId, exit: Exit) {
        let Some(mut process) = self.nodes[at].runs.remove(&run) else { return };
        self.nodes[at].used = self.nodes[at].used - process.holds();
        self.start_queued(at);
        // One that is stopped while suspended has a pause to close.
        process.resume(self.now);
        let ((origin, position), zero) = (process.job, Time(0) + FORMING);
        let pauses = process.pauses.iter().map(|pause| pause.start - zero..pause.end - zero).collect();
        let ran =
            Run { site: at, start: process.start.unwrap_or(self.now) - zero, end: self.now - zero, pauses };
        let usage = Usage { elapsed: ran.length(), ..Usage::default() };
        let result = &mut self.schedule.runs[origin][position];
        if exit == Exit::Code(0) && result.is_none() {
            *result = Some(ran);
            self.ended += 1;
        }
        self.tell(at, Event::Ended(run, Outcome { usage, ..Outcome::bare(exit) }));
    }
}
