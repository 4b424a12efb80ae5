//! The scheduler behind a lock, and the carrying out of its effects.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use common::{JobNo, Now, SiteId, Time};
use runner::slurm::Slurm;
use scheduler::{Effect, Event, RoleView, RowKey, Site, WriteBatch};
use tokio::sync::{Notify, mpsc, watch};

use crate::activity::{Census, Recorder};
use crate::bandwidth::{Meters, Probes};
use crate::collect::Collector;
use crate::gpus::Gpus;
use crate::net::Net;
use crate::offer::Offer;
use crate::settings::Settings;
use crate::state_dir::StateDir;
use crate::store::Store;
use crate::trust::Trust;
use crate::{keeper, lock};

/// How long a write that nothing waits for is put off, in the hope of sharing the next.
const LINGER: Duration = Duration::from_millis(30);

pub struct Agent {
    pub id: SiteId,
    pub grid: SiteId,
    pub settings: Settings,
    pub gpus: Gpus,
    pub dir: StateDir,
    pub runner: runner::KeeperDirs,
    /// Where jobs go, if not to processes of this machine.
    pub slurm: Option<Arc<Slurm>>,
    pub store: Store,
    pub trust: Trust,
    pub collector: Collector,
    pub inputs: crate::inputs::Inputs,
    pub meters: Meters,
    pub probes: Probes,
    pub feed: crate::feed::Feed,
    pub census: Census,
    /// Set once, as soon as the network has been given this agent.
    pub net: OnceLock<Net>,
    /// Held while ended jobs are revived or deleted, as each acts on what it has just read from the store.
    pub history: tokio::sync::Mutex<()>,
    /// What the owner should know, by subject.
    notices: Mutex<HashMap<String, String>>,
    clock: Clock,
    core: Mutex<Core>,
    disk: watch::Sender<Disk>,
    /// Woken after each commit that changes the job.
    watchers: Mutex<HashMap<JobNo, watch::Sender<()>>>,
    timer: Notify,
    runtime: tokio::runtime::Handle,
}

/// What an agent is made of.
pub struct Parts {
    pub site: Site,
    pub grid: SiteId,
    pub clock: Clock,
    pub settings: Settings,
    pub offer: Offer,
    pub dir: StateDir,
    pub runner: runner::KeeperDirs,
    pub store: Store,
}

struct Core {
    site: Site,
    keeper: Option<mpsc::UnboundedSender<keeper::Order>>,
    /// When the timer will next fire.
    armed: Time,
    /// The store has been asked for a commit that it has not finished.
    flushing: bool,
    /// When a batch that is not urgent must be written after all.
    flush_at: Option<Time>,
    logged: Option<RoleView>,
    recorder: Recorder,
}

impl Core {
    fn deadline(&self) -> Time {
        self.flush_at
            .filter(|_| !self.flushing)
            .map_or(self.site.deadline(), |at| at.min(self.site.deadline()))
    }
}

#[derive(Clone, Copy, Default)]
struct Disk {
    commits: u64,
    full: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the disk that holds this site's state is full: free some space, and the site will carry on")]
pub struct DiskFull;

#[derive(Clone, Copy)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn now(self) -> Now {
        Now { time: Time(0) + self.0.elapsed(), wall: SystemTime::now().into() }
    }
}

impl Agent {
    pub fn new(Parts { site, grid, clock, settings, offer, dir, runner, store }: Parts) -> Arc<Self> {
        Arc::new(Self {
            id: site.id(),
            grid,
            settings,
            gpus: offer.hardware.gpus,
            dir,
            runner,
            slurm: offer.slurm,
            store,
            trust: Trust::new(),
            collector: Collector::default(),
            inputs: Default::default(),
            meters: Meters::default(),
            probes: Probes::default(),
            feed: Default::default(),
            census: Census::default(),
            net: OnceLock::new(),
            history: Default::default(),
            notices: Mutex::default(),
            clock,
            core: Mutex::new(Core {
                site,
                keeper: None,
                armed: Time(0),
                flushing: false,
                flush_at: None,
                logged: None,
                recorder: Recorder::default(),
            }),
            disk: watch::Sender::default(),
            watchers: Mutex::default(),
            timer: Notify::new(),
            runtime: tokio::runtime::Handle::current(),
        })
    }

    pub fn net(&self) -> &Net {
        self.net.wait()
    }

    pub fn view<T>(&self, look: impl FnOnce(&Site) -> T) -> T {
        look(&lock(&self.core).site)
    }

    /// The record of the recent past, brought up to this moment.
    pub fn recall<T>(&self, look: impl FnOnce(&mut Recorder, &Site, Now) -> T) -> T {
        let Core { recorder, site, .. } = &mut *lock(&self.core);
        let now = self.clock.now();
        recorder.look(site, now);
        look(recorder, site, now)
    }

    pub fn handle(self: &Arc<Self>, event: Event) {
        self.change(|site, now| site.handle(now, event));
    }

    pub fn handle_all(self: &Arc<Self>, events: impl IntoIterator<Item = Event>) {
        self.change(|site, now| site.handle_all(now, events));
    }

    /// Changes the site, and carries out what follows. Nothing under the lock waits for anything.
    pub fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut Site, Now) -> T) -> T {
        self.step(|core, now| change(&mut core.site, now))
    }

    /// Sends orders to a new keeper from the moment at which the scheduler learns what it holds.
    pub fn set_keeper(self: &Arc<Self>, orders: Option<mpsc::UnboundedSender<keeper::Order>>, event: Event) {
        self.step(|core, now| {
            core.keeper = orders;
            core.site.handle(now, event);
        });
    }

    /// Waits until all that has been decided so far is on disk.
    pub async fn durable(&self) -> Result<(), DiskFull> {
        let barrier = {
            let core = &mut *lock(&self.core);
            core.flush_at = core.site.has_batch().then_some(Time(0));
            self.flush_if_due(core, Time(0));
            core.site.barrier()
        };
        let mut disk = self.disk.subscribe();
        let reached = disk.wait_for(|disk| disk.commits >= barrier || disk.full).await;
        reached.ok().filter(|disk| disk.commits >= barrier).map(drop).ok_or(DiskFull)
    }

    pub fn watch(&self, job: JobNo) -> watch::Receiver<()> {
        let mut watchers = lock(&self.watchers);
        // Sweeping only when the map is about to grow keeps the cost constant for each call.
        if watchers.len() == watchers.capacity() {
            watchers.retain(|_, watcher| !watcher.is_closed());
        }
        watchers.entry(job).or_default().subscribe()
    }

    /// Sets or clears the notice on one subject. A new one is also logged.
    pub fn notice(&self, subject: &str, text: Option<String>) {
        let mut notices = lock(&self.notices);
        match text {
            Some(text) if notices.get(subject) != Some(&text) => {
                tracing::warn!("{text}");
                notices.insert(subject.into(), text);
            }
            Some(_) => {}
            None => drop(notices.remove(subject)),
        }
    }

    /// Each after its subject.
    pub fn notices(&self) -> Vec<(String, String)> {
        let mut notices: Vec<_> = lock(&self.notices).clone().into_iter().collect();
        notices.sort();
        notices
    }

    pub fn name_of(&self, site: SiteId) -> Option<common::SiteName> {
        self.view(|view| view.roster().name(site).cloned())
    }

    pub fn take_batch(&self) -> Option<WriteBatch> {
        let mut core = lock(&self.core);
        let batch = core.site.take_batch();
        (core.flushing, core.flush_at) = (batch.is_some(), None);
        batch
    }

    pub fn synced(self: &Arc<Self>, batch: &WriteBatch) {
        self.step(|core, now| {
            core.flushing = false;
            core.site.handle(now, Event::Synced(batch.site.position));
        });
        if self.disk.send_replace(Disk { commits: batch.site.position.commits, full: false }).full {
            self.notice("disk", None);
        }
        let changed = batch.changes.range(RowKey::Progress(JobNo(0))..=RowKey::Progress(JobNo(u64::MAX)));
        let changed =
            changed.filter_map(|(key, _)| if let RowKey::Progress(job) = key { Some(*job) } else { None });
        self.feed.publish(changed.clone());
        let watchers = lock(&self.watchers);
        changed.filter_map(|job| watchers.get(&job)).for_each(|watcher| watcher.send_replace(()));
    }

    pub fn disk_is_full(&self) {
        self.disk.send_modify(|disk| disk.full = true);
        self.notice("disk", Some(DiskFull.to_string()));
    }

    pub fn is_disk_full(&self) -> bool {
        self.disk.borrow().full
    }

    /// Whether no job can be taken for want of space.
    pub fn lacks_room(&self) -> bool {
        self.is_disk_full() || self.runner.is_short_of_room()
    }

    pub fn commits(&self) -> u64 {
        self.disk.borrow().commits
    }

    pub async fn run_timers(self: Arc<Self>) {
        loop {
            self.step(|core, now| {
                core.armed = Time(0);
                if now.time >= core.site.deadline() {
                    core.site.handle(now, Event::Tick);
                }
            });
            let armed = {
                let core = &mut *lock(&self.core);
                core.armed = core.deadline();
                core.armed
            };
            let at = self.clock.0 + Duration::from_micros(armed.0);
            let _ = tokio::time::timeout_at(at.into(), self.timer.notified()).await;
        }
    }

    fn step<T>(self: &Arc<Self>, change: impl FnOnce(&mut Core, Now) -> T) -> T {
        let core = &mut *lock(&self.core);
        let now = self.clock.now();
        let result = change(core, now);
        while let Some(effect) = core.site.poll_effect() {
            self.carry_out(core, effect);
        }
        self.flush_if_due(core, now.time);
        if core.deadline() < core.armed {
            core.armed = core.deadline();
            self.timer.notify_one();
        }
        self.log_roles(core);
        core.recorder.observe(&core.site, now);
        result
    }

    fn flush_if_due(&self, core: &mut Core, now: Time) {
        if core.site.has_batch() {
            let is_due = *core.flush_at.get_or_insert(now + LINGER) <= now || core.site.is_batch_urgent();
            if is_due && !std::mem::replace(&mut core.flushing, true) {
                self.store.flush();
            }
        }
    }

    fn carry_out(self: &Arc<Self>, core: &Core, effect: Effect) {
        // With no keeper an order is dropped: the next one's snapshot shows what is still to do.
        let order = |order| _ = core.keeper.as_ref().is_some_and(|keeper| keeper.send(order).is_ok());
        match effect {
            Effect::Send(to, message) => self.net().send(to, message),
            Effect::Disconnect(peer) => self.net().disconnect(peer),
            Effect::Start(start) => order(keeper::Order::Start(start)),
            Effect::FixInputs(job) => drop(self.runtime.spawn(self.clone().fix_inputs(job))),
            Effect::Stop(run) => order(keeper::Order::Stop(run)),
            Effect::Suspend(run, is_suspended) => {
                if let Some(line) = crate::suspension::log_line(&core.site, run).filter(|_| is_suspended) {
                    // A log that blocks must not hold the lock.
                    self.runtime.spawn_blocking(move || tracing::info!("{line}"));
                }
                order(keeper::Order::Suspend(run, is_suspended))
            }
            Effect::Withdraw(run) => order(keeper::Order::Withdraw(run)),
            Effect::Forget(run) => order(keeper::Order::Forget(run)),
            Effect::Preflight { origin, spec } => drop(self.runtime.spawn(self.clone().vet(origin, spec))),
            Effect::Collect(collect) => drop(self.runtime.spawn(self.clone().collect(collect))),
            Effect::Land(land) => drop(self.runtime.spawn(self.clone().land(land))),
            Effect::Probe(peer) => drop(self.runtime.spawn(self.clone().probe(peer))),
            Effect::JobEnded(job) => {
                if let common::Place::InPlace { proof: Some(_), .. } = job.spec.place {
                    self.runtime.spawn(self.clone().remove_proof(job.spec.clone()));
                }
            }
        }
    }

    fn log_roles(&self, core: &mut Core) {
        let roles = core.site.roles();
        if core.logged.replace(roles) == Some(roles) {
            return;
        }
        let name = |site: Option<SiteId>| {
            site.and_then(|site| core.site.roster().name(site)).map_or("none".into(), ToString::to_string)
        };
        let (master, backup) = (name(roles.master), name(roles.backup));
        // A log that blocks, such as a full pipe, must not hold the lock.
        self.runtime.spawn_blocking(move || {
            tracing::info!("epoch {}: master {master}, backup {backup}", roles.epoch)
        });
    }
}
