//! Placeholder.

use std::sync::Arc;

use common::Digest;
use scheduler::{Event, Input, Job};

use crate::agent::Agent;

impl Agent {
    pub async fn store_inputs(
        self: &Arc<Self>,
        _uid: u32,
        _base: Option<Digest>,
        _inputs: Vec<Input>,
    ) -> Result<Digest, String> {
        Err("not built".into())
    }

    pub async fn fix_inputs(self: Arc<Self>, job: Arc<Job>) {
        let inputs = self.store_inputs(job.spec.user.uid, job.spec.inputs, job.late_inputs.clone()).await;
        self.handle(Event::InputsFixed { job: job.spec.number, inputs });
    }

    pub async fn sweep_inputs(self: &Arc<Self>) {}
}
