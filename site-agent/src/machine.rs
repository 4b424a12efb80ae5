//! The machine's other work, for a site that was not told how many cores to offer.

use std::sync::Arc;
use std::time::Duration;

use common::Load;
use scheduler::Event;

use crate::agent::Agent;

const PERIOD: Duration = Duration::from_secs(1);
/// Work counts once it has lasted this many samples, so that a flicker sends no report.
const LASTING: usize = 3;
const STEP: u64 = Load::CORE / 2;

pub fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}

/// Without its domain.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().split('.').next().unwrap_or_default().into()
}

/// Totals of the first line of `/proc/stat`, and how many processors they are for.
#[derive(Clone, Copy)]
struct Ticks {
    idle: u64,
    all: u64,
    processors: u64,
}

impl Ticks {
    fn read() -> Option<Self> {
        let text = std::fs::read_to_string("/proc/stat").ok()?;
        // user, nice, system, idle, iowait, irq, softirq and steal. Later fields repeat the first two.
        let fields: Vec<u64> =
            text.split_whitespace().skip(1).take(8).map_while(|field| field.parse().ok()).collect();
        let processors = text.lines().skip(1).take_while(|line| line.starts_with("cpu")).count() as u64;
        Some(Self { idle: fields.get(3)? + fields.get(4)?, all: fields.iter().sum(), processors })
    }

    /// In thousandths of a core.
    fn idle_since(self, earlier: Self) -> Option<u64> {
        (self.idle.saturating_sub(earlier.idle) * self.processors * Load::CORE)
            .checked_div(self.all.saturating_sub(earlier.all))
    }
}

impl Agent {
    pub async fn sample_machine(self: Arc<Self>) -> Option<()> {
        let (mut last, mut samples, mut background) = (Ticks::read()?, [0; LASTING], 0);
        loop {
            tokio::time::sleep(PERIOD).await;
            let ticks = Ticks::read()?;
            let load =
                self.view(|site| site.members().find(|view| view.site == self.id).map(|view| view.load))?;
            let idle = ticks.idle_since(std::mem::replace(&mut last, ticks)).unwrap_or(load.capacity);
            samples.rotate_left(1);
            // Whatever is neither idle nor given to jobs is someone else's.
            samples[0] = load.capacity.saturating_sub(idle).saturating_sub(load.demand - background);
            let lasting = (samples.iter().min()? + STEP / 2) / STEP * STEP;
            if std::mem::replace(&mut background, lasting) != lasting {
                self.handle(Event::Background(lasting));
            }
        }
    }
}
