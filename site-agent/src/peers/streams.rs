//! Reads the request that opens each of a peer's bulk streams, and has the right part answer it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use common::SiteId;
use scheduler::Event;

use super::FlowCounter;
use crate::bandwidth::{BandwidthProber, TransferMeter};
use crate::core::AgentCore;
use crate::net::{RecvStream, SendStream, read_frame};
use crate::transfer::{REQUEST_BYTES, RunData, StreamRequest, TransferServer, send_chunks};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves the bulk streams that other sites open.
pub struct StreamServer {
    core: Arc<AgentCore>,
    transfers: Arc<TransferServer>,
    prober: Arc<BandwidthProber>,
    flows: Arc<FlowCounter>,
    meter: TransferMeter,
}

impl StreamServer {
    pub fn new(
        core: &Arc<AgentCore>,
        transfers: &Arc<TransferServer>,
        prober: &Arc<BandwidthProber>,
        flows: &Arc<FlowCounter>,
    ) -> Arc<Self> {
        Arc::new(Self {
            core: core.clone(),
            transfers: transfers.clone(),
            prober: prober.clone(),
            flows: flows.clone(),
            meter: TransferMeter::default(),
        })
    }

    pub(super) async fn serve(self: Arc<Self>, peer: SiteId, send: SendStream, mut recv: RecvStream) {
        let request = tokio::time::timeout(REQUEST_TIMEOUT, read_frame(&mut recv, REQUEST_BYTES)).await;
        let Ok(Ok(request)) = request else { return };
        match request {
            StreamRequest::Probe(max_bytes) => self.prober.serve(peer, max_bytes, send, recv).await,
            StreamRequest::Flows(query) => self.flows.serve(query, send).await,
            StreamRequest::RunData { ticket, data: data @ RunData::Inputs(_), skip } => {
                self.meter.begin(peer, Instant::now());
                let delivered = send_chunks(self.transfers.read(peer, ticket, data, skip), send).await;
                if let Some(rate) = self.meter.end(peer, Instant::now(), delivered) {
                    self.core.handle(Event::Bandwidth(peer, rate));
                }
            }
            StreamRequest::RunData { ticket, data, skip } => {
                let chunks = self.transfers.read(peer, ticket, data, skip);
                // A refusal loses the task, so it waits until no crash could undo its cause.
                if chunks.is_ok() || self.core.durable().await.is_ok() {
                    send_chunks(chunks, send).await;
                }
            }
        }
    }
}
