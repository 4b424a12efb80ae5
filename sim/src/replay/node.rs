//! One site of a replay: its settings, its store, and its trace's jobs as the scheduler sees them.

use std::collections::BTreeMap;
use std::sync::Arc;

use common::{
    Capacity, Digest, JobNo, JobSpec, Now, Program, RosterChange, RosterRecord, RunId, SiteId, SiteProfile,
    Speed, User, WallTime, WorkingDirectory, limits,
};
use scheduler::{BalanceRule, Job, QueueOrder, Roster, Site, SiteConfig, founding_rows};
use uuid::Uuid;

use super::process::ReplayProcess;
use super::{GridModel, ReplayPolicy, TraceJob};
use crate::world::{FakeSigner, SimulatedStore};

/// Under the published rule, a site takes other sites' jobs only up to this load, in percent.
const PUBLISHED_ACCEPT_UP_TO: u32 = 80;

/// The scheduler and the machine of one site in a replay.
pub(super) struct ReplayNode {
    pub config: SiteConfig,
    /// All sites share one roster, which is left out of their stores to save memory.
    pub roster: Arc<Roster>,
    /// This is `None` while the machine is down.
    pub site: Option<Box<Site>>,
    /// The store is kept only if the site has an outage, and so must restart from it.
    pub disk: Option<SimulatedStore>,
    /// How many times the machine has started.
    pub boot_count: u32,
    /// Each peer's `boot_count` when the connection to it was opened, or zero if there is no connection.
    pub peer_boot_counts: Vec<u32>,
    pub alarm: Option<common::Time>,
    pub runs: BTreeMap<RunId, ReplayProcess>,
    pub used: common::Resources,
    pub queue: policy::StartQueue<scheduler::StartRun, common::Time>,
    /// Jobs whose owners found the site down, and will submit them when it is back.
    pub backlog: Vec<usize>,
}

pub(super) fn id(at: usize) -> SiteId {
    let mut id = SiteId([0; 32]);
    id.0[..2].copy_from_slice(&(at as u16).to_be_bytes());
    id
}

pub(super) fn index(site: SiteId) -> usize {
    u16::from_be_bytes([site.0[0], site.0[1]]).into()
}

/// A job's origin and its position in that site's trace.
pub(super) fn position(spec: &JobSpec) -> (usize, usize) {
    let (origin, job) = spec.uuid.as_u64_pair();
    (origin as usize, job as usize)
}

fn config(grid: &GridModel, at: usize, policy: ReplayPolicy) -> SiteConfig {
    let model = &grid.sites[at];
    let usual = SiteConfig {
        capacity: Capacity::cores(model.cores),
        speed: Speed::new(model.speed),
        addresses: vec![format!("{}:1", model.name)],
        neighbours: model.neighbours.iter().map(|&site| grid.sites[site].name.clone()).collect(),
        queues: model.queues.clone(),
        suspend_guests: model.suspends_guests,
        ..SiteConfig::default()
    };
    match policy {
        ReplayPolicy::Default => usual,
        ReplayPolicy::Published | ReplayPolicy::Isolated => SiteConfig {
            order: QueueOrder::Arrival,
            rule: BalanceRule::Published,
            suspend_guests: false,
            accept_up_to: PUBLISHED_ACCEPT_UP_TO,
            ..usual
        },
    }
}

/// Makes a node for each site. All are members of one grid, and none has started yet.
pub(super) fn nodes(grid: &GridModel, policy: ReplayPolicy) -> impl Iterator<Item = ReplayNode> {
    let configs: Vec<_> = (0..grid.sites.len()).map(|at| config(grid, at, policy)).collect();
    let mut records = Vec::new();
    for (at, SiteConfig { capacity, addresses, .. }) in configs.iter().enumerate() {
        let join = RosterChange::Join {
            site: id(at),
            name: grid.sites[at].name.clone(),
            admin: at == 0,
            at: WallTime(0),
        };
        let profile = SiteProfile {
            capacity: capacity.clone(),
            addresses: addresses.clone(),
            reachability: common::Reachability::Dialable,
            ..SiteProfile::default()
        };
        records.push(RosterRecord::sign(&FakeSigner(id(0)), id(0), join));
        records.push(RosterRecord::sign(
            &FakeSigner(id(at)),
            id(0),
            RosterChange::Profile { profile, version: 1 },
        ));
    }
    let (first, _) = founding_rows(&FakeSigner(id(0)), grid.sites[0].name.clone(), WallTime(0));
    let roster = Arc::new(Roster::of(id(0), records));
    configs.into_iter().map(move |config| ReplayNode {
        config,
        site: None,
        roster: roster.clone(),
        disk: Some(SimulatedStore::new((first, Vec::new()))),
        boot_count: 0,
        peer_boot_counts: vec![0; grid.sites.len()],
        alarm: None,
        runs: BTreeMap::new(),
        used: Default::default(),
        queue: policy::StartQueue::default(),
        backlog: Vec::new(),
    })
}

/// Builds the scheduler's job for an entry of a trace. The default policy is never told the run time. The others
/// cannot learn, so they get it in place of an estimate that is missing or too low.
pub(super) fn job(
    grid: &GridModel,
    (at, position): (usize, usize),
    policy: ReplayPolicy,
    number: JobNo,
    now: Now,
) -> Job {
    let home = &grid.sites[at];
    let TraceJob { run, estimate, cores, user, input, .. } = home.jobs[position];
    let estimate = if policy == ReplayPolicy::Default { estimate } else { estimate.max(Some(run)) };
    let uuid = Uuid::from_u64_pair(at as u64, position as u64);
    let mut inputs = Digest([0; 32]);
    inputs.0[..16].copy_from_slice(uuid.as_bytes());
    let spec = JobSpec {
        uuid,
        number,
        user: User { uid: user, name: user.to_string() },
        program: Program::Path("/job".into()),
        args: Vec::new(),
        env: Default::default(),
        readable_paths: Vec::new(),
        place: WorkingDirectory::Fresh,
        requirements: Arc::new(common::Requirements::cores(cores)),
        time_limit: None,
        inputs: (input > 0).then_some(inputs),
        outputs: Vec::new(),
        slurm: None,
        process: Default::default(),
        stdin: false,
        reservation: None,
    };
    Job {
        spec: Arc::new(spec),
        name: String::new(),
        tasks: common::Indices::one(1),
        is_array: false,
        // Owners estimate for the machine that they know.
        estimate: estimate.map(|estimate| common::scale(estimate, 1.0 / home.speed)),
        site: (policy == ReplayPolicy::Isolated).then_some(id(at)),
        retries: limits::RETRIES,
        submitted: now.wall,
        results: None,
        at_once: None,
        priority: 0,
        held: false,
        queue: if home.queues.is_configured { home.queue_of(user).map(Into::into) } else { None },
        deadline: None,
        budget: None,
        class: None,
        after: Vec::new(),
        late_inputs: Vec::new(),
        sources: None,
        real_results: None,
        input_bytes: input,
        lines: Arc::default(),
        has_lines: false,
    }
}
