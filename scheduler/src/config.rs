//! What a site's owner chooses.

use std::time::Duration;

use common::{Kit, SiteName, Thresholds};

#[derive(Clone, Debug)]
pub struct Config {
    /// What the site offers.
    pub kit: Kit,
    /// Where others can dial this site, each as `HOST:PORT`.
    pub addresses: Vec<String>,
    /// If empty, the sites with the shortest round trip.
    pub neighbours: Vec<SiteName>,
    pub thresholds: Thresholds,
    /// How long a site may be out of reach before its guests with retries left get a new attempt.
    pub lost_after: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            kit: Kit::default(),
            addresses: Vec::new(),
            neighbours: Vec::new(),
            thresholds: Thresholds::default(),
            lost_after: Duration::from_secs(600),
        }
    }
}
