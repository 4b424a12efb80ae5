//! Lets a job that submits another tell what gridlb set for it from what its owner did.
//!
//! The job carries a short hash of each setting that gridlb made. One that the job has changed since no longer
//! matches its hash, and so counts as the owner's.

use std::collections::BTreeMap;
use std::ffi::OsStr;

use crate::{Launch, process_state};

pub(crate) const VARIABLE: &str = "GRIDLB_SET";
const HASH_DIGITS: usize = 12;
/// The name under which the niceness is hashed. No variable can have it.
const NICENESS: &str = "=nice";

/// What gridlb set for the job inside which this process runs. Outside a job, it is empty.
#[derive(Default)]
pub struct EnclosingJob {
    hashes: Vec<u8>,
}

impl EnclosingJob {
    pub fn find() -> Self {
        Self { hashes: std::env::var_os(VARIABLE).unwrap_or_default().into_encoded_bytes() }
    }

    /// Whether it was gridlb that gave the variable this value.
    pub fn was_given(&self, name: &str, value: &OsStr) -> bool {
        let hash = hash(name, value);
        name == VARIABLE || self.hashes.chunks(HASH_DIGITS).any(|given| given == hash)
    }

    pub(crate) fn was_given_niceness(&self, nice: i32) -> bool {
        self.was_given(NICENESS, nice.to_string().as_ref())
    }
}

/// The value of [`VARIABLE`] for a job that gets `env`.
pub(crate) fn record(launch: &Launch, env: &BTreeMap<&str, &OsStr>) -> String {
    let (spec, mut hashes) = (&launch.spec, Vec::new());
    for (&name, &value) in env {
        // A Slurm script's variables were added at its submit.
        let is_slurms = spec.slurm.is_some() && slurm_dialect::variables::describes_a_job(name);
        if is_slurms || spec.env.get(name).is_none_or(|own| value != own.as_str()) {
            hashes.extend(hash(name, value));
        }
    }
    let nice = process_state::job_niceness(launch);
    if nice != i32::from(spec.process.nice) {
        hashes.extend(hash(NICENESS, nice.to_string().as_ref()));
    }
    String::from_utf8(hashes).unwrap_or_default()
}

fn hash(name: &str, value: &OsStr) -> [u8; HASH_DIGITS] {
    let mut hasher = blake3::Hasher::new();
    let hex =
        hasher.update(name.as_bytes()).update(b"=").update(value.as_encoded_bytes()).finalize().to_hex();
    std::array::from_fn(|index| hex.as_bytes()[index])
}
