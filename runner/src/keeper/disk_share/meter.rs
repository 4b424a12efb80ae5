//! Knows how much guests hold of the site's disks, and sets room aside for their inputs.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use common::RunId;
use common::cause::{StartDelay, StartFailure};
use files::tree::usage::DiskAmount;
use rustix::fs::statvfs;

use super::gauge::{Gauge, Reading, Unit, percent_of};
use super::holdings::{self, Holding};
use crate::keeper::{jobs_dir, lock};
use crate::{DiskShare, KeeperDirs};

/// A measurement is trusted for this long, or for a hundred times as long as it took. The gauges cannot see what
/// guests write while someone else frees as much.
const LEAST_VALIDITY: Duration = Duration::from_secs(10);
const VALIDITY_PER_WALK_TIME: u32 = 100;
/// Unless a disk is filling fast, the pause between two walks is at least this many times their length.
const PAUSE_PER_WALK_TIME: u32 = 10;

/// A gauge for each unit of each disk, by the disk's device number.
pub(super) type Gauges = BTreeMap<(u64, Unit), Gauge>;

/// Measures guests' part of the disk of the state directory, and of the disk of the run directories. Its methods block.
pub struct GuestDiskMeter {
    dirs: KeeperDirs,
    /// A cluster's node measures only its own run. Thousands of nodes must not all walk each other's directories.
    only_run: Option<RunId>,
    state: Mutex<MeterState>,
    /// One walk at a time holds this. The state stays free meanwhile.
    walking: Mutex<()>,
}

#[derive(Default)]
struct MeterState {
    gauges: Gauges,
    /// When the last walk ended, and how long it took.
    last_walk: Option<(Instant, Duration)>,
}

/// Why a guest's inputs may not be written.
#[derive(Debug, thiserror::Error)]
pub enum ShareRefusal {
    #[error(transparent)]
    ForNow(StartDelay),
    #[error(transparent)]
    ForGood(StartFailure),
}

/// Room within the share, which no other inputs are given until this is dropped.
pub struct DiskReservation {
    meter: Arc<GuestDiskMeter>,
    device: u64,
    amount: DiskAmount,
}

impl GuestDiskMeter {
    pub fn new(dirs: KeeperDirs) -> Arc<Self> {
        Self::limited_to(dirs, None)
    }

    pub(super) fn limited_to(dirs: KeeperDirs, only_run: Option<RunId>) -> Arc<Self> {
        Arc::new(Self { dirs, only_run, state: Mutex::default(), walking: Mutex::default() })
    }

    /// Sets room aside for inputs that are to be stored in the state directory, and for their first copy if that will
    /// be on the same disk.
    pub fn reserve_for_fetch(
        self: &Arc<Self>,
        share: DiskShare,
        inputs: DiskAmount,
    ) -> Result<DiskReservation, ShareRefusal> {
        let (device, in_all) = (device_of(self.dirs.state()), self.with_copy(inputs));
        self.check_size(share, device, in_all)?;
        self.reserve(share, device, in_all).ok_or_else(|| no_room_for(inputs))
    }

    /// Sets room aside for the copy of stored inputs in a run directory.
    pub(super) fn reserve_for_copy(
        self: &Arc<Self>,
        share: DiskShare,
        inputs: DiskAmount,
    ) -> Result<DiskReservation, ShareRefusal> {
        let device = device_of(&self.dirs.scratch());
        self.check_size(share, device, self.with_copy(inputs))?;
        self.reserve(share, device, inputs).ok_or_else(|| no_room_for(inputs))
    }

    /// What stored inputs and one copy of them take of either disk.
    fn with_copy(&self, inputs: DiskAmount) -> DiskAmount {
        let (mut in_all, jobs) = (inputs, jobs_dir(self.dirs.state()));
        if !jobs.exists() || device_of(&jobs) == device_of(self.dirs.state()) {
            in_all += inputs;
        }
        in_all
    }

    /// Refuses what would not fit in the share even of an empty disk.
    fn check_size(&self, share: DiskShare, device: u64, amount: DiskAmount) -> Result<(), ShareRefusal> {
        let Some(&Gauge { reading, .. }) = self.read().get(&(device, Unit::Bytes)) else { return Ok(()) };
        let most = percent_of(reading.used.saturating_add(reading.free), share.percent);
        if amount.bytes > most {
            return Err(ShareRefusal::ForGood(StartFailure::InputsOverShare {
                needed: amount.bytes,
                share: most,
            }));
        }
        Ok(())
    }

    fn reserve(
        self: &Arc<Self>,
        share: DiskShare,
        device: u64,
        amount: DiskAmount,
    ) -> Option<DiskReservation> {
        self.try_reserve(share, device, amount).or_else(|| {
            if self.is_rested() {
                self.walk(share);
            }
            self.try_reserve(share, device, amount)
        })
    }

    fn try_reserve(
        self: &Arc<Self>,
        share: DiskShare,
        device: u64,
        amount: DiskAmount,
    ) -> Option<DiskReservation> {
        let mut state = lock(&self.state);
        for unit in Unit::ALL {
            if let Some(gauge) = state.gauges.get(&(device, unit))
                && gauge.room(share.percent) < gauge.reserved.saturating_add(unit.of(amount))
            {
                return None;
            }
        }
        for unit in Unit::ALL {
            state.gauges.entry((device, unit)).and_modify(|gauge| gauge.reserved += unit.of(amount));
        }
        Some(DiskReservation { meter: self.clone(), device, amount })
    }

    /// Whether guests hold more than half of their share of any disk.
    pub fn is_half_taken(&self, share: DiskShare) -> bool {
        let is_half_taken = || self.read().values().any(|gauge| gauge.held() > gauge.room(share.percent));
        if is_half_taken() && self.is_rested() {
            self.walk(share);
        }
        is_half_taken()
    }

    /// Reads the disks' free space. On a local disk this takes microseconds.
    pub(super) fn read(&self) -> Gauges {
        let mut state = lock(&self.state);
        for dir in [self.dirs.state(), &self.dirs.scratch()] {
            let (Ok(disk), device) = (statvfs(dir), device_of(dir)) else { continue };
            for unit in Unit::ALL {
                if let Some(reading) = Reading::of(&disk, unit) {
                    state.gauges.entry((device, unit)).or_default().update(reading);
                }
            }
        }
        let validity = |length: Duration| LEAST_VALIDITY.max(length * VALIDITY_PER_WALK_TIME);
        if state.last_walk.take_if(|(ended, length)| ended.elapsed() > validity(*length)).is_some() {
            for gauge in state.gauges.values_mut() {
                gauge.measured = None;
            }
        }
        state.gauges.clone()
    }

    /// Whether the last walk has been followed by a long enough pause.
    pub(super) fn is_rested(&self) -> bool {
        lock(&self.state)
            .last_walk
            .is_none_or(|(ended, length)| ended.elapsed() >= length * PAUSE_PER_WALK_TIME)
    }

    /// Records the deleted files that guests still hold, which no walk finds.
    pub(super) fn set_unlinked(&self, unlinked: &[Holding]) {
        for (&key, gauge) in &mut lock(&self.state).gauges {
            gauge.unlinked = total(unlinked, key);
        }
    }

    /// Measures all that guests hold. Returns that, with the gauges as they stand afterwards.
    pub(super) fn walk(&self, share: DiskShare) -> (Vec<Holding>, Gauges) {
        let _walking = lock(&self.walking);
        let (began, before) = (Instant::now(), self.read());
        let holdings = match self.only_run {
            Some(run) => holdings::of_run(&self.dirs, run),
            None => holdings::of_site(&self.dirs, share.host),
        };
        self.read();
        let mut state = lock(&self.state);
        for (&key, gauge) in &mut state.gauges {
            gauge.measured = Some(total(&holdings, key).saturating_add(gauge.unlinked));
            // The walk may have missed what was written while it went on.
            gauge.taken = gauge.taken.saturating_sub(before.get(&key).map_or(0, |before| before.taken));
        }
        state.last_walk = Some((Instant::now(), began.elapsed()));
        (holdings, state.gauges.clone())
    }
}

impl Drop for DiskReservation {
    fn drop(&mut self) {
        let mut state = lock(&self.meter.state);
        for unit in Unit::ALL {
            if let Some(gauge) = state.gauges.get_mut(&(self.device, unit)) {
                gauge.reserved = gauge.reserved.saturating_sub(unit.of(self.amount));
            }
        }
        drop(state);
        // The gauges must know of what was written before they promise its room again.
        self.meter.read();
    }
}

fn no_room_for(inputs: DiskAmount) -> ShareRefusal {
    ShareRefusal::ForNow(StartDelay::NoShareForInputs { bytes: inputs.bytes })
}

/// The sum of the holdings in one unit of one disk.
fn total(holdings: &[Holding], (device, unit): (u64, Unit)) -> u64 {
    let on_disk = holdings.iter().filter(|holding| holding.device == device);
    on_disk.fold(0, |sum, holding| sum.saturating_add(unit.of(holding.usage.all)))
}

pub(super) fn device_of(path: &Path) -> u64 {
    path.metadata().map_or(0, |found| found.dev())
}
