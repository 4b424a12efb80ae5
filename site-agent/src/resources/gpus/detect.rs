//! Finds the machine's working NVIDIA GPUs when the agent starts.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::Gpu;
use super::nvidia_smi::{self, Fault, GpuRow};

/// After this long without an answer, the question is asked again, and also of each GPU by itself.
const SLOW_ANSWER: Duration = Duration::from_secs(3);
/// How many indices are tried where the driver does not list its GPUs.
const GUESSED_GPUS: usize = 8;

/// The GPUs that work, and what `nvidia-smi` said if some may not.
pub struct Detection {
    pub gpus: Vec<Gpu>,
    pub fault: Option<Fault>,
}

pub async fn detect() -> Detection {
    let devices = runner::gpu_devices();
    let (mut rows, mut fault) = list(if devices.is_empty() { GUESSED_GPUS } else { devices.len() }).await;
    if rows.is_empty() && fault == Some(Fault::Timeout) {
        // The monitor gives these no tasks until `nvidia-smi` answers. A GPU that is asleep may have no UUID yet.
        let listed = (0..).zip(&devices).filter(|(_, device)| !device.uuid.contains('?'));
        rows.extend(listed.map(|(index, device)| GpuRow { index, uuid: device.uuid.clone() }));
        if !rows.is_empty() && rows.len() == devices.len() {
            fault = None;
        }
    }
    let gpu = |GpuRow { index, uuid }| {
        let device = devices.iter().find(|device| device.uuid == uuid).map_or(index, |device| device.number);
        Gpu { name: index.to_string(), device: Some(device), uuid: Some(uuid) }
    };
    Detection { gpus: rows.into_iter().map(gpu).collect(), fault }
}

/// Asks for all GPUs. If that fails or is slow, it asks again, and also for each of `count` indices.
async fn list(count: usize) -> (BTreeSet<GpuRow>, Option<Fault>) {
    let ask = |only: Option<u32>| async move { (only, nvidia_smi::gpus(only).await) };
    let mut questions = FuturesUnordered::from_iter([ask(None)]);
    let (mut rows, mut fault, mut has_asked_again) = (BTreeSet::new(), None, false);
    while !questions.is_empty() {
        if let Ok(Some((only, answer))) = tokio::time::timeout(SLOW_ANSWER, questions.next()).await {
            rows.extend(answer.rows);
            if only.is_none() {
                fault = answer.fault;
                if matches!(fault, None | Some(Fault::NotInstalled)) {
                    break;
                }
            }
        }
        if !has_asked_again {
            has_asked_again = true;
            questions.push(ask(None));
            questions.extend((0..count as u32).map(|index| ask(Some(index))));
        }
    }
    (rows, fault)
}
