//! Says which part of the agent carries out each of the scheduler's effects.

use std::sync::Arc;

use common::WorkingDirectory;
use scheduler::Effect;

use crate::bandwidth::BandwidthProber;
use crate::core::{BackendCommand, BackendQueue, EffectHandler};
use crate::execution::{Preflight, SharedDirProofs};
use crate::inputs::InputStore;
use crate::net::LateBoundNetwork;
use crate::results::ResultsCollector;

/// Hands each effect to its part. Messages and backend commands are queued at once, and the rest are spawned.
pub struct EffectRouter {
    /// Effects also come on the store's thread, so the runtime is named here.
    pub runtime: tokio::runtime::Handle,
    pub net: LateBoundNetwork,
    pub inputs: Arc<InputStore>,
    pub collector: Arc<ResultsCollector>,
    pub proofs: SharedDirProofs,
    pub preflight: Arc<Preflight>,
    pub prober: Arc<BandwidthProber>,
}

impl EffectHandler for EffectRouter {
    fn carry_out(&self, effect: Effect, backend: &BackendQueue) {
        match effect {
            Effect::Send(to, message) => self.net.send(to, message),
            Effect::Disconnect(peer) => self.net.disconnect(peer),
            Effect::Start(start) => backend.send(BackendCommand::Start(start)),
            Effect::Stop(run) => backend.send(BackendCommand::Stop(run)),
            Effect::Suspend(run, is_suspended) => backend.send(BackendCommand::Suspend(run, is_suspended)),
            Effect::Withdraw(run) => backend.send(BackendCommand::Withdraw(run)),
            Effect::Forget(run) => backend.send(BackendCommand::Forget(run)),
            Effect::FixInputs(job) => self.spawn(self.inputs.clone().store_late_inputs(job)),
            Effect::Preflight { origin, spec } => self.spawn(self.preflight.clone().check(origin, spec)),
            Effect::Collect(collect) => self.spawn(self.collector.clone().collect(collect)),
            Effect::Land(land) => self.spawn(self.collector.clone().land(land)),
            Effect::Probe(peer) => self.spawn(self.prober.clone().probe(peer)),
            Effect::JobEnded(job) => {
                if let WorkingDirectory::InPlace { proof: Some(_), .. } = job.spec.place {
                    self.spawn(self.proofs.clone().remove(job.spec.clone()));
                }
            }
        }
    }
}

impl EffectRouter {
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(work);
    }
}
