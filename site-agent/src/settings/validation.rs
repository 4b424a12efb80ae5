//! Rejects values that parse but cannot be used, whether an option or the config file gave them.

use std::net::SocketAddr;

use common::{Labels, Requirements, limits};

use super::Settings;

impl Settings {
    /// Returns the key of the first value that cannot be used, and a message that says why.
    pub(super) fn first_invalid_value(&self) -> Option<(String, String)> {
        let invalid = |key: &str, problem: String| Some((key.into(), problem));
        let too_many =
            |key, limit: usize, what| invalid(key, format!("a site has at most {limit} {what}: give fewer"));
        if let Some(address) = self.advertise.iter().find(|address| !is_dialable(address)) {
            let advice = "write HOST:PORT, as in lab.example.org:7411 or [2001:db8::1]:7411";
            return invalid("advertise", format!("cannot advertise {address:?}: {advice}"));
        }
        if self.advertise.len() > limits::ADDRESSES {
            return too_many("advertise", limits::ADDRESSES, "addresses");
        }
        if self.cores.is_some_and(|cores| cores > limits::CORES) {
            return too_many("cores", limits::CORES as usize, "cores");
        }
        if self.gpus.is_some_and(|gpus| gpus > limits::GPUS) {
            return too_many("gpus", limits::GPUS as usize, "GPUs");
        }
        if self.guest_ports.len() > limits::GUEST_PORTS {
            return too_many("guest_ports", limits::GUEST_PORTS, "ports for guests");
        }
        if self.labels.len() > limits::LABELS {
            return too_many("labels", limits::LABELS, "labels");
        }
        if let Some((key, _)) = self.labels.iter().find(|(key, value)| !is_label(key, value)) {
            let advice =
                format!("give it a name without '=', and at most {} bytes in all", limits::LABEL_BYTES);
            return invalid(&format!("labels.{key}"), format!("cannot use the label {key:?}: {advice}"));
        }
        let mut sbatch_options = self.slurm.iter().flat_map(|slurm| &slurm.options);
        if let Some(word) = sbatch_options.find(|word| !is_long_option(word)) {
            let advice = "write each option in one piece, as in \"--qos=low\"";
            return invalid("slurm.options", format!("cannot give sbatch {word:?}: {advice}"));
        }
        if ![self.load.light, self.load.medium, self.load.heavy].is_sorted() {
            let problem = "the load thresholds must rise from light to medium to heavy: correct them";
            return invalid("load", problem.into());
        }
        None
    }
}

fn is_dialable(address: &str) -> bool {
    let Some((host, port)) = address.rsplit_once(':') else { return false };
    let name = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    let host = address.parse::<SocketAddr>().map_or(name, |at| !at.ip().is_unspecified());
    host && port.parse::<u16>().is_ok_and(|port| port > 0) && address.len() <= limits::ADDRESS_BYTES
}

fn is_label(key: &str, value: &str) -> bool {
    let labels = Labels::from([(key.into(), value.into())]);
    !key.contains('=') && Requirements { labels, ..Requirements::default() }.is_within_limits()
}

/// Only long options are passed to `sbatch`, which would take a bare word for the script.
fn is_long_option(word: &str) -> bool {
    word.len() > 2 && word.starts_with("--")
}
