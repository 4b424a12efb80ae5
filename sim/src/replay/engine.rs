//! The event loop of a replay: it drives every site's scheduler, and carries their messages.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use common::message::{BalanceMessage, Message};
use common::{Exit, Now, RunId, Time, WallTime};
use scheduler::{Effect, Event, KeeperState, OmittedRows, Site};
use uuid::Uuid;

use super::node::{self, ReplayNode, id, index};
use super::outages::HEARTBEAT_TAIL;
use super::{GridModel, ReplayPolicy, ReplaySchedule};
use crate::secs;
use crate::world::{EventQueue, FakeSigner};

/// The grid gets this long to form before the traces' time zero.
pub(super) const FORMATION_TIME: Duration = secs(600);
const PROGRESS_EVERY: u64 = 1_024;

/// Something that is due to happen in a replay.
#[expect(clippy::large_enum_variant, reason = "nearly every step is the large one")]
pub(super) enum ReplayEvent {
    /// An event for one site. It is dropped if the site has gone down or restarted since.
    At {
        site: usize,
        boot_count: u32,
        what: SiteEvent,
    },
    Down(usize),
    Up(usize),
    /// Turns heartbeats on, until at least this time.
    ResumeHeartbeats(Time),
    PauseHeartbeats,
}

/// Something that is due to happen at one site.
pub(super) enum SiteEvent {
    Tell(Event),
    Alarm,
    Begin(RunId),
    /// The run has done its work. This is ignored if the run has been suspended since.
    Finish(RunId),
    Stop(RunId),
}

/// The state of a replay in progress.
pub(super) struct ReplayEngine<'a> {
    pub grid: &'a GridModel,
    policy: ReplayPolicy,
    pub nodes: Vec<ReplayNode>,
    pub now: Time,
    pub events: EventQueue<ReplayEvent>,
    /// The events that are due at once. Most are, so they bypass the ordered queue.
    instant: VecDeque<ReplayEvent>,
    /// This is `None` while heartbeats are paused.
    pub heartbeats_until: Option<Time>,
    /// When heartbeats are paused even if the sites still disagree on their roles.
    pub agreement_deadline: Time,
    pub schedule: ReplaySchedule,
    pub ended: u64,
}

/// Replays the grid's jobs under one policy. `progress` is called now and then with the number of jobs that have
/// ended.
pub fn replay(grid: &GridModel, policy: ReplayPolicy, progress: &mut dyn FnMut(u64)) -> ReplaySchedule {
    let runs = grid.sites.iter().map(|site| vec![None; site.jobs.len()]).collect();
    let mut engine = ReplayEngine {
        grid,
        policy,
        nodes: Vec::new(),
        now: Time(0),
        events: EventQueue::default(),
        instant: VecDeque::new(),
        heartbeats_until: None,
        agreement_deadline: Time(0),
        schedule: ReplaySchedule { runs, ..ReplaySchedule::default() },
        ended: 0,
    };
    engine.form();
    let jobs = grid.sites.iter().enumerate().flat_map(|(at, site)| {
        site.jobs
            .iter()
            .enumerate()
            .map(move |(position, job)| (Time(0) + FORMATION_TIME + job.submit, at, position))
    });
    let mut jobs: Vec<_> = jobs.collect();
    jobs.sort_unstable();

    let total = jobs.len() as u64;
    let mut shown = 0;
    let mut jobs = jobs.into_iter().peekable();
    while engine.ended < total {
        // A job that ends at the same moment as a submit is handled first.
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

impl ReplayEngine<'_> {
    fn form(&mut self) {
        let grid = self.grid;
        self.resume_heartbeats(Time(0) + HEARTBEAT_TAIL);
        for (at, node) in node::nodes(grid, self.policy).enumerate() {
            self.nodes.push(node);
            self.boot(at);
            if grid.failures.iter().all(|failure| failure.site != at) {
                self.nodes[at].disk = None;
            }
        }
        for at in 0..self.nodes.len() {
            self.flush(at);
        }
        self.plan_failures();
    }

    fn next(&mut self, end: Time) -> Option<ReplayEvent> {
        if let Some(step) = self.instant.pop_front() {
            return Some(step);
        }
        let (time, step) = self.events.pop(end)?;
        self.now = time;
        Some(step)
    }

    pub(super) fn clocks(&self) -> Now {
        Now { time: self.now, wall: WallTime(self.now.0 / 1_000) }
    }

    pub(super) fn later(&mut self, delay: Duration, site: usize, what: SiteEvent) {
        let step = ReplayEvent::At { site, boot_count: self.nodes[site].boot_count, what };
        if delay.is_zero() { self.instant.push_back(step) } else { self.events.push(self.now + delay, step) }
    }

    fn take(&mut self, step: ReplayEvent) {
        match step {
            ReplayEvent::At { site, boot_count, .. }
                if self.nodes[site].boot_count != boot_count || self.nodes[site].site.is_none() => {}
            ReplayEvent::At { site, what: SiteEvent::Tell(event), .. } => self.tell(site, event),
            ReplayEvent::At { site, what: SiteEvent::Alarm, .. } => {
                if self.nodes[site].alarm.take_if(|alarm| *alarm <= self.now).is_some() {
                    self.call(site, |site, now| {
                        if site.deadline() <= now.time {
                            site.handle(now, Event::Tick);
                        }
                    });
                }
            }
            ReplayEvent::At { site, what: SiteEvent::Begin(run), .. } => self.begin(site, run),
            ReplayEvent::At { site, what: SiteEvent::Finish(run), .. } => self.finish(site, run),
            ReplayEvent::At { site, what: SiteEvent::Stop(run), .. } => self.end(site, run, Exit::Cancelled),
            ReplayEvent::Down(site) => self.fail(site),
            ReplayEvent::Up(site) => self.recover(site),
            ReplayEvent::ResumeHeartbeats(until) => self.resume_heartbeats(until),
            ReplayEvent::PauseHeartbeats => self.pause_heartbeats_if_agreed(),
        }
    }

    /// Starts a site from its store. The caller must then call [`flush`](Self::flush).
    pub(super) fn boot(&mut self, at: usize) {
        let now = self.clocks();
        let node = &mut self.nodes[at];
        let Some(disk) = &node.disk else { return };
        let rows = disk.rows.values().cloned().collect();
        let omitted = OmittedRows { roster: Some(node.roster.clone()), unread: None };
        let mut site = Site::restore_part(
            now,
            node.config.clone(),
            Arc::new(FakeSigner(id(at))),
            disk.site,
            rows,
            omitted,
        );
        node.boot_count += 1;
        let journal_id = Uuid::from_u128(node.boot_count.into());
        site.handle(now, Event::KeeperUp(KeeperState { journal_id, ..KeeperState::default() }));
        node.site = Some(Box::new(site));
    }

    pub(super) fn submit(&mut self, at: usize, position: usize) {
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

    pub(super) fn tell(&mut self, at: usize, event: Event) {
        self.call(at, |site, now| site.handle(now, event));
    }

    pub(super) fn call(&mut self, at: usize, call: impl FnOnce(&mut Site, Now)) {
        let now = self.clocks();
        if let Some(site) = &mut self.nodes[at].site {
            call(site, now);
            self.flush(at);
        }
    }

    /// Commits a site's writes, sets its timer and carries out its effects.
    pub(super) fn flush(&mut self, at: usize) {
        let now = self.clocks();
        let node = &mut self.nodes[at];
        let Some(site) = &mut node.site else { return };
        while let Some(batch) = site.take_batch() {
            if let Some(disk) = &mut node.disk {
                disk.apply(&batch);
            }
            site.handle(now, Event::Synced(batch.site.position));
        }
        let deadline = site.deadline().max(now.time);
        if deadline < node.alarm.unwrap_or(Time(u64::MAX)) {
            node.alarm = Some(deadline);
            self.later(deadline - now.time, at, SiteEvent::Alarm);
        }
        while let Some(effect) = self.nodes[at].site.as_mut().and_then(|site| site.poll_effect()) {
            self.perform(at, effect);
        }
    }

    fn perform(&mut self, at: usize, effect: Effect) {
        match effect {
            Effect::Send(to, message) => self.send(at, index(to), message),
            Effect::Start(start) => self.enqueue(at, start),
            Effect::Stop(run) => self.later(Duration::ZERO, at, SiteEvent::Stop(run)),
            Effect::Suspend(run, is_suspended) => self.suspend(at, run, is_suspended),
            Effect::Preflight { origin, spec } => {
                self.later(
                    Duration::ZERO,
                    at,
                    SiteEvent::Tell(Event::PreflightDone { origin, job: spec.uuid, verdict: Ok(()) }),
                );
            }
            Effect::Probe(peer) => {
                let link = self.grid.link(at, index(peer));
                self.later(
                    link.delay * 4,
                    at,
                    SiteEvent::Tell(Event::Bandwidth(peer, link.bandwidth.unwrap_or(u64::MAX))),
                );
            }
            Effect::Disconnect(_)
            | Effect::Withdraw(_)
            | Effect::Forget(_)
            | Effect::Collect(_)
            | Effect::Land(_)
            | Effect::FixInputs(_)
            | Effect::JobEnded(_) => {}
        }
    }

    /// Sends a message. If there is no connection, the message is dropped and a connection is opened.
    fn send(&mut self, from: usize, to: usize, message: Message) {
        let delay = self.grid.link(from, to).delay;
        if self.nodes[to].site.is_none() {
            return;
        } else if self.nodes[from].peer_boot_counts[to] != self.nodes[to].boot_count {
            for (near, far) in [(from, to), (to, from)] {
                self.nodes[near].peer_boot_counts[far] = self.nodes[far].boot_count;
                self.later(delay, near, SiteEvent::Tell(Event::Connected(id(far))));
            }
            return;
        }
        if matches!(message, Message::Balance(_) | Message::Handoff(_))
            && self.now >= Time(0) + FORMATION_TIME
        {
            self.schedule.messages += 1;
            self.schedule.reports +=
                u64::from(matches!(message, Message::Balance(BalanceMessage::Report { .. })));
        }
        self.later(delay, to, SiteEvent::Tell(Event::Message(id(from), message)));
    }
}
