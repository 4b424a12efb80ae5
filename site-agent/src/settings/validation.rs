//! Values that are well formed and still will not do, whether an option or the config file gave them.

use std::net::SocketAddr;

use common::{Labels, Requirements, limits};

use super::Settings;

impl Settings {
    /// The key of the first such value, and why.
    pub(super) fn first_invalid_value(&self) -> Option<(String, String)> {
        let at_most = |key: &str, limit: usize, what| {
            (key.into(), format!("a site has at most {limit} {what}: give fewer"))
        };
        Some(if let Some(address) = self.advertise.iter().find(|address| !is_dialable(address)) {
            let advice = "write HOST:PORT, as in lab.example.org:7411 or [2001:db8::1]:7411";
            ("advertise".into(), format!("cannot advertise {address:?}: {advice}"))
        } else if self.advertise.len() > limits::ADDRESSES {
            at_most("advertise", limits::ADDRESSES, "addresses")
        } else if self.cores.is_some_and(|cores| cores > limits::CORES) {
            at_most("cores", limits::CORES as usize, "cores")
        } else if self.gpus.is_some_and(|gpus| gpus > limits::GPUS) {
            at_most("gpus", limits::GPUS as usize, "GPUs")
        } else if self.labels.len() > limits::LABELS {
            at_most("labels", limits::LABELS, "labels")
        } else if let Some((key, _)) = self.labels.iter().find(|(key, value)| !is_label(key, value)) {
            let advice =
                format!("give it a name without '=', and at most {} bytes in all", limits::LABEL_BYTES);
            (format!("labels.{key}"), format!("cannot use the label {key:?}: {advice}"))
        } else if let Some(word) =
            self.slurm.iter().flat_map(|slurm| &slurm.options).find(|word| !is_long_option(word))
        {
            (
                "slurm.options".into(),
                format!("cannot give sbatch {word:?}: write each option in one piece, as in \"--qos=low\""),
            )
        } else if ![self.load.light, self.load.medium, self.load.heavy].is_sorted() {
            (
                "load".into(),
                "the load thresholds must rise from light to medium to heavy: correct them".into(),
            )
        } else {
            return None;
        })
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

/// A bare word would be taken for the script.
fn is_long_option(word: &str) -> bool {
    word.len() > 2 && word.starts_with("--")
}
