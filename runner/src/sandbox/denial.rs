//! Finds, in a failed guest's standard error, the sign that its sandbox was the cause.

use std::path::Path;

use common::{NetworkLimit, Sandbox};
use guest_network::NetworkPolicy;

use super::{AllowedPaths, probe_sandbox};

/// How programs report what Landlock and read-only mounts answer, and a path that a guest's own root lacks.
const REFUSALS: [&str; 5] = [
    "permission denied",
    "read-only file system",
    "no such file or directory",
    "directory nonexistent",
    "not found",
];
/// How programs report a name or a server that they could not reach.
const NETWORK_ERRORS: [&str; 9] = [
    "could not resolve",
    "failure in name resolution",
    "network is unreachable",
    "no route to host",
    "connection refused",
    "failed to connect",
    "could not connect",
    "failed to establish a new connection",
    "urlopen error",
];
const LINE_CHARS: usize = 300;

/// The last line that reports a refusal, and names a path outside `allowed_paths` and the guest's own `run_dir`.
pub(crate) fn denial(stderr: &[u8], allowed_paths: &AllowedPaths, run_dir: &Path) -> Option<String> {
    let hidden = |word: &str| {
        let path = Path::new(word);
        // Two slashes are what is left of a URL.
        let absolute = word.len() > 1 && word.starts_with('/') && !word.starts_with("//");
        word.starts_with("../../") || absolute && !path.starts_with(run_dir) && allowed_paths.hides(path)
    };
    let tells = |line: &&str| {
        let lower = line.to_lowercase();
        let mut words = line.split(|c: char| c.is_whitespace() || "'\"`‘’“”:,=()[]<>".contains(c));
        REFUSALS.iter().any(|text| lower.contains(text)) && words.any(hidden)
    };
    let text = String::from_utf8_lossy(stderr);
    let line = text.rsplit(['\n', '\r']).find(tells)?;
    Some(line.trim().chars().filter(|c| !c.is_control()).take(LINE_CHARS).collect())
}

/// The limit on its network that a guest may have run into, if its errors mention the network.
pub(crate) fn network_limit(stderr: &[u8], policy: &NetworkPolicy) -> Option<NetworkLimit> {
    let text = String::from_utf8_lossy(stderr).to_lowercase();
    if !NETWORK_ERRORS.iter().any(|error| text.contains(error)) {
        return None;
    }
    if ["localhost", "127.0.0.1"].iter().any(|name| text.contains(name)) {
        Some(NetworkLimit::OwnLoopback)
    } else if !policy.outbound {
        Some(NetworkLimit::Off)
    } else {
        (probe_sandbox() != Sandbox::Full).then_some(NetworkLimit::FewPorts)
    }
}
