//! The scheduler behind its lock. Every change goes through here, so that its effects are carried out, its rows
//! are written and its timer is set, as the contract in the `scheduler` crate demands.

mod backlog;
mod clock;
mod durability;
mod effects;
mod job_changes;
mod notices;
#[cfg(test)]
pub mod testing;

use std::sync::{Arc, Mutex, OnceLock};

use common::{JobNo, Now, SiteId, SiteName, Time};
use scheduler::{Event, Site};
use tokio::sync::{Notify, watch};

pub use backlog::QueueLoadPace;
pub use clock::AgentClock;
pub use durability::DiskFull;
use durability::{CommitStatus, FlushSchedule};
pub use effects::{BackendCommand, BackendQueue, EffectHandler};
pub use job_changes::{ChangedJobs, JobChanges, JobSubscription};
pub use notices::Notices;

use crate::activity::ActivityRecorder;
use crate::lock;
use crate::logging::{LogQueue, SiteLog};
use crate::store::Store;

/// The scheduler, and the means to read it, change it and wait for its changes to reach the disk.
pub struct AgentCore {
    pub id: SiteId,
    pub store: Store,
    pub notices: Notices,
    pub job_changes: JobChanges,
    clock: AgentClock,
    locked: Mutex<LockedSite>,
    effect_handler: OnceLock<Arc<dyn EffectHandler>>,
    commit_status: watch::Sender<CommitStatus>,
    /// Wakes [`Self::run_timer`] when the next deadline has moved closer.
    timer_waker: Notify,
}

/// The scheduler, and all that must change in step with it. Nothing waits for anything while it holds this.
struct LockedSite {
    site: Site,
    backend: BackendQueue,
    /// When the timer will next fire.
    timer_at: Time,
    flush: FlushSchedule,
    log: SiteLog,
    activity: ActivityRecorder,
}

impl LockedSite {
    fn handle(&mut self, now: Now, event: Event) {
        self.log.on_event(now.time, &event);
        self.site.handle(now, event);
    }

    fn deadline(&self) -> Time {
        match self.flush.deadline() {
            Some(flush_at) => flush_at.min(self.site.deadline()),
            None => self.site.deadline(),
        }
    }
}

impl AgentCore {
    pub fn new(site: Site, clock: AgentClock, store: Store, log: LogQueue) -> Arc<Self> {
        let log = SiteLog::new(site.id(), log);
        Arc::new(Self {
            id: site.id(),
            store,
            notices: Notices::default(),
            job_changes: JobChanges::default(),
            clock,
            locked: Mutex::new(LockedSite {
                site,
                backend: BackendQueue::default(),
                timer_at: Time(0),
                flush: FlushSchedule::default(),
                log,
                activity: ActivityRecorder::default(),
            }),
            effect_handler: OnceLock::new(),
            commit_status: watch::Sender::default(),
            timer_waker: Notify::new(),
        })
    }

    /// Names the one handler of the scheduler's effects. Until this is called, they wait in the scheduler.
    pub fn set_effect_handler(&self, handler: Arc<dyn EffectHandler>) {
        assert!(self.effect_handler.set(handler).is_ok(), "a core has only one effect handler");
    }

    /// Reads the scheduler's state, under its lock.
    pub fn view<T>(&self, read: impl FnOnce(&Site) -> T) -> T {
        read(&lock(&self.locked).site)
    }

    /// Reads the record of the grid's recent past, brought up to this moment.
    pub fn view_activity<T>(&self, read: impl FnOnce(&mut ActivityRecorder, &Site, Now) -> T) -> T {
        let LockedSite { activity, site, .. } = &mut *lock(&self.locked);
        let now = self.clock.now();
        activity.record(site, now);
        read(activity, site, now)
    }

    /// The name of a member of the grid.
    pub fn name_of(&self, member: SiteId) -> Option<SiteName> {
        self.view(|site| site.roster().name(member).cloned())
    }

    pub fn handle(&self, event: Event) {
        self.step(|locked, now| locked.handle(now, event));
    }

    /// Gives the scheduler several events, after all of which it decides once.
    pub fn handle_all(&self, events: impl IntoIterator<Item = Event>) {
        self.step(|LockedSite { site, log, .. }, now| {
            site.handle_all(now, events.into_iter().inspect(|event| log.on_event(now.time, event)));
        });
    }

    /// Reads the scheduler's state and then gives it an event, with nothing in between.
    pub fn view_then_handle<T>(&self, read: impl FnOnce(&Site) -> T, event: Event) -> T {
        self.step(|locked, now| {
            let seen = read(&locked.site);
            locked.handle(now, event);
            seen
        })
    }

    /// Calls one of the scheduler's commands, and carries out what follows.
    pub fn change<T>(&self, command: impl FnOnce(&mut Site, Now) -> T) -> T {
        self.step(|locked, now| command(&mut locked.site, now))
    }

    /// Like [`Self::change`], for a command that may queue a new job. `new_job` finds that job in the command's
    /// result, so that it is logged before anything happens to it.
    pub fn submit<T>(
        &self,
        command: impl FnOnce(&mut Site, Now) -> T,
        new_job: impl FnOnce(&T) -> Option<JobNo>,
    ) -> T {
        self.step(|locked, now| {
            let result = command(&mut locked.site, now);
            if let Some(job) = new_job(&result) {
                locked.log.on_submit(now.time, job);
            }
            result
        })
    }

    /// Sends commands to another backend from the very moment at which `event` tells the scheduler about it.
    pub fn switch_backend(&self, backend: BackendQueue, event: Event) {
        self.step(|locked, now| {
            locked.backend = backend;
            locked.handle(now, event);
        });
    }

    /// Gives the scheduler a tick at each of its deadlines, and starts the writes that were put off.
    pub async fn run_timer(self: Arc<Self>) {
        loop {
            self.step(|locked, now| {
                locked.timer_at = Time(0);
                if now.time >= locked.site.deadline() {
                    locked.site.handle(now, Event::Tick);
                }
            });
            let timer_at = {
                let locked = &mut *lock(&self.locked);
                locked.timer_at = locked.deadline();
                locked.timer_at
            };
            let at = self.clock.instant_of(timer_at);
            let _ = tokio::time::timeout_at(at.into(), self.timer_waker.notified()).await;
        }
    }

    fn step<T>(&self, change: impl FnOnce(&mut LockedSite, Now) -> T) -> T {
        let locked = &mut *lock(&self.locked);
        let now = self.clock.now();
        let result = change(locked, now);
        if let Some(handler) = self.effect_handler.get() {
            while let Some(effect) = locked.site.poll_effect() {
                locked.log.on_effect(&locked.site, now.time, &effect);
                handler.carry_out(effect, &locked.backend);
            }
        }
        self.flush_if_due(locked, now.time);
        if locked.deadline() < locked.timer_at {
            locked.timer_at = locked.deadline();
            self.timer_waker.notify_one();
        }
        locked.log.after_step(&locked.site);
        locked.activity.record_if_due(&locked.site, now);
        result
    }
}
