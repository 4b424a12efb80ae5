//! Watches the disks while guests run, and stops those that grow past the share.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use common::cause::{EvictionCause, StartStep};
use common::{Exit, RunId};
use files::BlobStore;
use files::tree::usage::{DiskAmount, DiskUsage};
use rustix::process::Pid;

use super::gauge::{Gauge, Reading, Unit, percent_of};
use super::growth::Growth;
use super::holdings::{self, Holding};
use super::meter::{DiskReservation, Gauges, GuestDiskMeter, ShareRefusal, device_of};
use super::unlinked_files;
use crate::keeper::run_control::RunControl;
use crate::keeper::shortage::{StartError, StartShortage};
use crate::keeper::{lock, processes};
use crate::{Confinement, DiskShare, KeeperDirs, Launch};

/// The free space is read as often as a fast writer could use up the room that is left, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// While guests are over the share, they are measured this often, to see whether they still are.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The thread ends when no guest has run or waited for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// When one part in so many of the free space has gone since the last walk, the next does not wait for its pause.
const URGENT_FRACTION: u64 = 16;
/// A guest that holds less than one part in so many of the free space is not worth its lost work.
const NEGLIGIBLE_FRACTION: u64 = 100;

/// The guests that run in one keeper, and the thread that watches them.
pub(in crate::keeper) struct DiskWatch {
    dirs: KeeperDirs,
    meter: Arc<GuestDiskMeter>,
    state: Mutex<WatchState>,
    /// Whether guests were over the share at the last measurement.
    is_over: AtomicBool,
    /// One thread at a time holds this, to measure the guests and choose among them.
    enforcing: Mutex<()>,
}

#[derive(Default)]
struct WatchState {
    guests: HashMap<RunId, Guest>,
    /// The share that the latest guest was given, and when. It is `None` while there is no thread.
    latest: Option<(DiskShare, Instant)>,
}

struct Guest {
    control: Arc<RunControl>,
    confinement: Arc<Confinement>,
    /// The process from which all of the guest's descend, while they run.
    root: Option<Pid>,
    growth: BTreeMap<(u64, Unit), Growth>,
    is_evicted: bool,
}

/// A guest's place in the watch, which it leaves when this is dropped.
pub(in crate::keeper) struct WatchedGuest<'a> {
    watch: &'a DiskWatch,
    run: RunId,
    share: DiskShare,
}

impl DiskWatch {
    /// With `only_run`, no other run's files count.
    pub fn new(dirs: KeeperDirs, only_run: Option<RunId>) -> Arc<Self> {
        Arc::new(Self {
            meter: GuestDiskMeter::limited_to(dirs.clone(), only_run),
            dirs,
            state: Mutex::default(),
            is_over: false.into(),
            enforcing: Mutex::default(),
        })
    }

    /// Whether a guest must wait, because those before it hold the whole share.
    pub fn is_over(self: &Arc<Self>, share: DiskShare) -> bool {
        // Only a running thread can find out that there is room again.
        self.is_over.load(Ordering::Relaxed) && self.keep_watching(&mut lock(&self.state), share).is_ok()
    }

    /// Sets room aside for the copy of a guest's inputs. Also returns the size of the copy.
    pub fn reserve_for_inputs(
        &self,
        launch: &Launch,
    ) -> Result<(Option<DiskReservation>, DiskAmount), StartError> {
        let (Some(confinement), Some(inputs)) = (&launch.confinement, launch.spec.inputs) else {
            return Ok(Default::default());
        };
        let amount = BlobStore::new(&self.dirs, launch.run.origin).copy_size(inputs);
        let amount = amount.map_err(StartError::of(StartStep::CopyInputs))?;
        match self.meter.reserve_for_copy(confinement.disk, amount) {
            Ok(reservation) => Ok((Some(reservation), amount)),
            Err(ShareRefusal::ForNow(cause)) => {
                // The next try must not count the deleted files of guests that have ended since they were measured.
                self.meter.set_unlinked(&self.unlinked_files());
                Err(StartError::Short(StartShortage { cause, needed_bytes: 0 }))
            }
            Err(ShareRefusal::ForGood(cause)) => Err(StartError::Failed(cause)),
        }
    }

    /// Begins to watch a run, if it is a guest's. The `inputs` that were just copied for it do not count as growth.
    pub fn add<'a>(
        self: &'a Arc<Self>,
        launch: &Launch,
        control: &Arc<RunControl>,
        inputs: DiskAmount,
    ) -> io::Result<Option<WatchedGuest<'a>>> {
        let Some(confinement) = launch.confinement.clone() else { return Ok(None) };
        let (share, mut growth) = (confinement.disk, BTreeMap::new());
        if inputs != DiskAmount::default() {
            let device = device_of(&self.dirs.scratch());
            growth.extend(Unit::ALL.map(|unit| ((device, unit), Growth::starting_at(unit.of(inputs)))));
        }
        let mut state = lock(&self.state);
        self.keep_watching(&mut state, share)?;
        let guest = Guest { control: control.clone(), confinement, root: None, growth, is_evicted: false };
        state.guests.insert(launch.run, guest);
        Ok(Some(WatchedGuest { watch: self, run: launch.run, share }))
    }

    fn keep_watching(self: &Arc<Self>, state: &mut WatchState, share: DiskShare) -> io::Result<()> {
        if state.latest.is_none() {
            let this = self.clone();
            thread::Builder::new().spawn(move || this.watch())?;
        }
        state.latest = Some((share, Instant::now()));
        Ok(())
    }

    fn watch(&self) {
        let mut enforced_at = Instant::now();
        while let Some(share) = self.share_while_needed() {
            let mut gauges = self.meter.read();
            let is_recheck_due = self.is_over.load(Ordering::Relaxed)
                && enforced_at.elapsed() >= RECHECK_INTERVAL
                && self.meter.is_rested();
            if is_recheck_due || gauges.iter().any(|(&(_, unit), gauge)| self.is_walk_due(gauge, unit, share))
            {
                gauges = self.enforce(share);
                enforced_at = Instant::now();
            }
            let time_to_fill = |(&(_, unit), gauge): (&(u64, Unit), &Gauge)| {
                Duration::from_millis(gauge.room(share.percent) / unit.per_millisecond())
            };
            let pause = gauges.iter().map(time_to_fill).min().unwrap_or(LONGEST_PAUSE);
            thread::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
    }

    fn share_while_needed(&self) -> Option<DiskShare> {
        let mut state = lock(&self.state);
        if state.guests.is_empty() && state.latest.take_if(|(_, at)| at.elapsed() > IDLE_TIMEOUT).is_some() {
            self.is_over.store(false, Ordering::Relaxed);
        }
        state.latest.map(|(share, _)| share)
    }

    fn is_walk_due(&self, gauge: &Gauge, unit: Unit, share: DiskShare) -> bool {
        if !gauge.may_be_over(share.percent) {
            return false;
        }
        let is_urgent = gauge.taken > gauge.reading.free / URGENT_FRACTION;
        let is_news = gauge.taken >= unit.least_growth() || !self.is_over.load(Ordering::Relaxed);
        gauge.measured.is_none() || is_news && (is_urgent || self.meter.is_rested())
    }

    /// Measures the guests, and evicts those that have grown past the share.
    fn enforce(&self, share: DiskShare) -> Gauges {
        let _enforcing = lock(&self.enforcing);
        let before = self.meter.read();
        let unlinked = self.unlinked_files();
        self.meter.set_unlinked(&unlinked);
        let (holdings, gauges) = self.meter.walk(share);
        let mut usage_by_run = HashMap::<_, DiskUsage>::new();
        for Holding { run, device, usage } in holdings.into_iter().chain(unlinked) {
            *usage_by_run.entry((run, device)).or_default() += usage;
        }
        let mut state = lock(&self.state);
        for (&key @ (device, unit), gauge) in &gauges {
            let (mut gauge, mut sizes) = (*gauge, Vec::new());
            for (run, guest) in &mut state.guests {
                let usage = usage_by_run.get(&(Some(run.to_string()), device)).copied().unwrap_or_default();
                let (mut held, mut recent) = (unit.of(usage.all), unit.of(usage.recent));
                if usage.is_partial {
                    // A guest that cannot be measured answers for all that has gone from the disk.
                    let taken = before.get(&key).map_or(0, |before| before.taken);
                    let last = guest.growth.get(&key).map_or(0, |growth| growth.last);
                    let unseen = last.saturating_add(taken).saturating_sub(held);
                    gauge.measured = gauge.measured.map(|measured| measured.saturating_add(unseen));
                    (held, recent) = (held + unseen, recent + unseen);
                }
                sizes.push(GuestSize { guest, held, recent });
            }
            evict_growing(sizes, key, gauge.excess(share.percent), gauge.reading.free);
        }
        self.is_over.store(gauges.values().any(|gauge| gauge.excess(share.percent) > 0), Ordering::Relaxed);
        gauges
    }

    fn unlinked_files(&self) -> Vec<Holding> {
        let running: Vec<_> = (lock(&self.state).guests.iter())
            .filter_map(|(&run, guest)| Some((run, guest.root?, guest.confinement.clone())))
            .collect();
        let device = device_of(&self.dirs.scratch());
        let measure = |(run, root, confinement): (RunId, Pid, Arc<Confinement>)| {
            let usage = unlinked_files::measure(&processes::tree_pids(root), device, &confinement.shared);
            Holding { run: Some(run.to_string()), device, usage }
        };
        running.into_iter().map(measure).collect()
    }
}

/// What one guest holds in one unit of one disk.
struct GuestSize<'a> {
    guest: &'a mut Guest,
    held: u64,
    recent: u64,
}

/// Evicts growing guests, the largest first, until the rest are within the share.
fn evict_growing(mut sizes: Vec<GuestSize>, key @ (_, unit): (u64, Unit), excess: u64, free: u64) {
    sizes.sort_by_key(|size| std::cmp::Reverse((size.guest.is_evicted, size.held)));
    let mut freed = 0u64;
    for GuestSize { guest, held, recent } in sizes {
        let grown = guest.growth.entry(key).or_default().update(held, recent, excess > 0);
        if freed < excess && grown >= unit.least_growth() && held > free / NEGLIGIBLE_FRACTION {
            guest.is_evicted = true;
            guest.control.request(Exit::Evicted(EvictionCause::DiskShare));
        }
        if guest.is_evicted {
            freed = freed.saturating_add(held);
        }
    }
}

impl WatchedGuest<'_> {
    pub fn set_root_process(&self, root: Option<Pid>) {
        lock(&self.watch.state).guests.entry(self.run).and_modify(|guest| guest.root = root);
    }

    /// Whether the guest has passed the share. Call it once its processes are gone: it may have written its files
    /// between two readings.
    pub fn is_evicted_at_end(&self) -> bool {
        let Self { watch, run, share } = *self;
        self.set_root_process(None);
        let is_evicted = || lock(&watch.state).guests.get(&run).is_some_and(|guest| guest.is_evicted);
        let is_large = |holding: &Holding| {
            Unit::ALL.iter().any(|unit| unit.of(holding.usage.all) >= unit.least_growth())
        };
        if !is_evicted()
            && watch.meter.read().values().any(|gauge| gauge.may_be_over(share.percent))
            && holdings::of_run(&watch.dirs, run).iter().any(is_large)
        {
            watch.enforce(share);
        }
        is_evicted()
    }
}

impl Drop for WatchedGuest<'_> {
    fn drop(&mut self) {
        let guest = lock(&self.watch.state).guests.remove(&self.run);
        if guest.is_some_and(|guest| guest.is_evicted) {
            // Its files are gone, so the next guest need not wait for them.
            self.watch.enforce(self.share);
        }
    }
}

/// The most that a guest may take in one `fallocate`, which no watch could interrupt.
pub(in crate::keeper) fn largest_allocation(run_dir: &Path, share: DiskShare) -> u64 {
    let reading = rustix::fs::statvfs(run_dir).ok().and_then(|disk| Reading::of(&disk, Unit::Bytes));
    let Some(Reading { free, .. }) = reading else { return u64::MAX };
    percent_of(free, share.percent).max(Unit::Bytes.least_growth())
}
