//! Builds the agent's parts over its core, and starts their background work.

mod effects;

use std::sync::Arc;

use common::SiteId;
use runner::KeeperDirs;

use self::effects::EffectRouter;
use crate::bandwidth::BandwidthProber;
use crate::core::AgentCore;
use crate::disk::StateDir;
use crate::doctor::Doctor;
use crate::execution::{BackendSupervisor, Launcher, Preflight, SharedDirProofs, StdinRelays};
use crate::inputs::{InputStore, ProducerFinder};
use crate::machine;
use crate::net::LateBoundNetwork;
use crate::peers::{AgentNetworkHandler, FlowCounter, StreamServer};
use crate::pruning::Pruner;
use crate::resources::{GpuMonitor, Gpus, SiteResources};
use crate::results::ResultsCollector;
use crate::settings::Settings;
use crate::stdin::StdinSpools;
use crate::transfer::{TransferClient, TransferServer};
use crate::users::{AccountCache, TrustPolicy};

/// The parts of a running site. The HTTP layer is given this, and picks from it the parts that a request needs.
pub struct Agent {
    pub core: Arc<AgentCore>,
    /// The id of the grid, which is that of its founder.
    pub grid: SiteId,
    pub settings: Arc<Settings>,
    pub dir: Arc<StateDir>,
    pub keeper_dirs: KeeperDirs,
    pub accounts: Arc<AccountCache>,
    pub stdin: Arc<StdinSpools>,
    pub transfers: Arc<TransferClient>,
    pub inputs: Arc<InputStore>,
    pub producers: ProducerFinder,
    pub collector: Arc<ResultsCollector>,
    pub proofs: SharedDirProofs,
    pub pruner: Arc<Pruner>,
    pub flows: Arc<FlowCounter>,
    pub gpus: Gpus,
    pub doctor: Doctor,
    pub peers: Arc<AgentNetworkHandler>,
    backend: Arc<BackendSupervisor>,
}

/// What the start of an agent has found or opened, and its parts are built from.
pub struct AgentSetup {
    pub core: Arc<AgentCore>,
    pub grid: SiteId,
    pub settings: Arc<Settings>,
    pub resources: SiteResources,
    pub dir: Arc<StateDir>,
    pub keeper_dirs: KeeperDirs,
    pub net: LateBoundNetwork,
}

impl Agent {
    /// Builds each part from those before it, and has the core hand its effects to them.
    pub fn new(
        AgentSetup { core, grid, settings, resources, dir, keeper_dirs, net }: AgentSetup,
    ) -> Arc<Self> {
        let SiteResources { gpus, sandbox, slurm, .. } = resources;
        let accounts = Arc::new(AccountCache::default());
        let trust = TrustPolicy::new(&core, &settings, &accounts, sandbox.clone());
        let proofs = SharedDirProofs::new(&accounts);

        let stdin = StdinSpools::new(&core, &dir);
        let transfer_server = TransferServer::new(&core, &keeper_dirs, &stdin);
        let transfers = TransferClient::new(core.id, &net, &transfer_server);
        let inputs = InputStore::new(&core, &settings, &dir, &keeper_dirs, &accounts, &transfers);
        let producers = ProducerFinder::new(&core);
        let collector = ResultsCollector::new(&core, &settings, &dir, &keeper_dirs, &accounts, &transfers);
        let pruner = Pruner::new(&core, &settings, &dir, &keeper_dirs, &accounts, &inputs, &stdin);

        let preflight = Preflight::new(&core, &settings, &keeper_dirs, &trust, slurm.clone());
        let relays = StdinRelays::new(&core, &keeper_dirs, &transfers, settings.lost_after);
        let gpu_monitor = GpuMonitor::new(&core, &keeper_dirs, &accounts, gpus.clone());
        let launcher =
            Launcher::new(&core, &trust, &inputs, relays, gpus.clone(), settings.output_limit.as_u64());
        let backend = BackendSupervisor::new(&core, &keeper_dirs, slurm, launcher, gpu_monitor);

        let prober = BandwidthProber::new(&core, &net, settings.probe);
        let flows = FlowCounter::new(&core, &net);
        let peers = AgentNetworkHandler::new(
            &core,
            &net,
            StreamServer::new(&core, &transfer_server, &prober, &flows),
        );
        let doctor = Doctor::new(&core, grid, &net, &settings, &dir, sandbox);

        core.set_effect_handler(Arc::new(EffectRouter {
            runtime: tokio::runtime::Handle::current(),
            net,
            inputs: inputs.clone(),
            collector: collector.clone(),
            proofs: proofs.clone(),
            preflight,
            prober,
        }));
        trust.warn_without_sandbox();
        Arc::new(Self {
            core,
            grid,
            settings,
            dir,
            keeper_dirs,
            accounts,
            stdin,
            transfers,
            inputs,
            producers,
            collector,
            proofs,
            pruner,
            flows,
            gpus,
            doctor,
            peers,
            backend,
        })
    }

    /// Starts the work that goes on for as long as the agent does.
    pub fn spawn_background_tasks(&self) {
        tokio::spawn(self.core.clone().run_timer());
        tokio::spawn(self.backend.clone().run());
        tokio::spawn(self.pruner.clone().run());
        if self.settings.keep_awake && self.settings.slurm.is_none() {
            tokio::spawn(crate::keep_awake::run(self.core.clone()));
        }
        if self.settings.cores.is_none() && self.settings.slurm.is_none() {
            let (core, dirs) = (self.core.clone(), self.keeper_dirs.clone());
            tokio::spawn(machine::sample_other_work(
                core,
                dirs,
                machine::cores(),
                self.settings.sample_every,
            ));
        }
    }

    /// Whether no job can be taken for want of disk space.
    pub fn lacks_room(&self) -> bool {
        self.core.is_disk_full() || self.keeper_dirs.is_short_of_room()
    }
}
