//! The agent's settings: the config file and the command line's options, merged and checked.

mod file;
mod options;
mod queues;
mod sharing;
mod validation;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use common::{Labels, LoadThresholds, SiteId, SiteName, Speed};
use guest_network::NetworkPolicy;
use runner::{Confinement, DiskShare};
use scheduler::sharing::SharingRules;
use scheduler::{Algorithm, QueueOrder};
use serde::Deserialize;

pub use options::Options;
pub use values::{parse_disk_share, parse_percentage, parse_port, parse_speed, parse_switch};

/// The agent's settings. Each field is a key of the config file, unless serde skips it. An option on the command
/// line replaces the key of the same name.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub name: Option<SiteName>,
    pub listen: Option<String>,
    pub advertise: Vec<String>,
    #[serde(deserialize_with = "values::count")]
    pub cores: Option<u32>,
    #[serde(deserialize_with = "values::size")]
    pub memory: Option<u64>,
    #[serde(deserialize_with = "values::count")]
    pub gpus: Option<u32>,
    #[serde(deserialize_with = "values::labels")]
    pub labels: Labels,
    #[serde(alias = "neighbors")]
    pub neighbours: Vec<SiteName>,
    pub share: Vec<PathBuf>,
    /// The shared directories that were named through a symbolic link, by those names.
    #[serde(skip)]
    pub share_aliases: Vec<PathBuf>,
    pub trust: Vec<SiteName>,
    /// Whether guests may connect to other machines.
    #[serde(deserialize_with = "values::switch")]
    pub guest_network: bool,
    /// The TCP ports of this machine that guests may reach.
    #[serde(deserialize_with = "values::ports")]
    pub guest_ports: Vec<u16>,
    /// The percentage that guests together may take of the disk space that would be free without them.
    #[serde(deserialize_with = "values::disk_share")]
    pub guest_disk: u8,
    /// Whether guests are suspended for the site's own waiting jobs.
    #[serde(deserialize_with = "values::switch")]
    pub suspend_guests: bool,
    /// Whether the machine is kept from sleeping while tasks run.
    #[serde(deserialize_with = "values::switch")]
    pub keep_awake: bool,
    pub http: Option<String>,
    pub tls: Option<TlsFiles>,
    pub slurm: Option<SlurmSettings>,
    #[serde(deserialize_with = "values::duration")]
    pub lost_after: Duration,
    #[serde(deserialize_with = "values::byte_size")]
    pub output_limit: ByteSize,
    #[serde(deserialize_with = "values::duration")]
    pub keep_for: Duration,
    pub keep_tasks: u64,
    #[serde(deserialize_with = "values::duration")]
    pub keep_at_least: Duration,
    pub load: LoadThresholds,
    #[serde(deserialize_with = "values::speed")]
    pub speed: Option<Speed>,
    #[serde(deserialize_with = "values::percentage")]
    pub accept_up_to: u32,
    #[serde(deserialize_with = "values::order")]
    pub order: QueueOrder,
    pub planner: Algorithm,
    #[serde(deserialize_with = "values::period")]
    pub sample_every: Duration,
    /// The most bytes that a bandwidth probe sends. `None` turns probes off.
    #[serde(deserialize_with = "values::probe")]
    pub probe: Option<u64>,
    queues: BTreeMap<String, queues::QueueSettings>,
    #[serde(deserialize_with = "values::duration")]
    grace: Duration,
    /// The sharing rules, built from `queues` and `grace`.
    #[serde(skip)]
    pub rules: Arc<SharingRules>,
    pub classes: Option<sharing::ClassSettings>,
    pub reservations: sharing::ReservationSettings,
    /// The file and line of each key, unless an option has replaced it.
    #[serde(skip)]
    key_locations: BTreeMap<String, String>,
}

/// The `[slurm]` table, which makes the site a cluster.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmSettings {
    pub partition: Option<String>,
    pub account: Option<String>,
    #[serde(deserialize_with = "values::time_limit")]
    pub time: Option<Duration>,
    pub options: Vec<String>,
    #[serde(deserialize_with = "values::period")]
    pub poll: Duration,
}

impl Default for SlurmSettings {
    fn default() -> Self {
        Self {
            partition: None,
            account: None,
            time: None,
            options: Vec::new(),
            poll: Duration::from_secs(10),
        }
    }
}

/// The owner's certificate chain and private key for the API over TCP, in PEM.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// Why the agent cannot start with these settings.
#[derive(Debug, thiserror::Error)]
pub enum BadSettings {
    #[error("cannot read {0}: {1}: --config takes a TOML file in UTF-8")]
    Unreadable(PathBuf, std::io::Error),
    #[error("{0}: {1}")]
    Malformed(PathBuf, Box<toml::de::Error>),
    /// A top-level key was written below a table's heading, which puts it in that table.
    #[error("{0}: {1}`{2}` is a key of the whole site: move it above the first [table]")]
    Misplaced(PathBuf, Box<toml::de::Error>, String),
    #[error("{0}")]
    Value(String),
}

impl Default for Settings {
    fn default() -> Self {
        let scheduler::SiteConfig {
            lost_after,
            thresholds,
            accept_up_to,
            order,
            planner,
            queues: rules,
            suspend_guests,
            ..
        } = scheduler::SiteConfig::default();
        let guests = Confinement::default();
        Self {
            name: None,
            listen: None,
            advertise: Vec::new(),
            cores: None,
            memory: None,
            gpus: None,
            labels: Labels::new(),
            neighbours: Vec::new(),
            share: Vec::new(),
            share_aliases: Vec::new(),
            trust: Vec::new(),
            guest_network: guests.network.outbound,
            guest_ports: guests.network.host_ports,
            guest_disk: guests.disk.percent,
            suspend_guests,
            keep_awake: true,
            http: None,
            tls: None,
            slurm: None,
            lost_after,
            output_limit: ByteSize::gib(1),
            keep_for: Duration::from_secs(30 * 24 * 3600),
            keep_tasks: 1_000_000,
            keep_at_least: Duration::from_secs(24 * 3600),
            load: thresholds,
            speed: None,
            accept_up_to,
            order,
            planner,
            sample_every: Duration::from_secs(1),
            probe: Some(values::DEFAULT_PROBE_BYTES),
            queues: BTreeMap::new(),
            grace: rules.grace,
            classes: None,
            reservations: Default::default(),
            rules,
            key_locations: BTreeMap::new(),
        }
    }
}

impl Settings {
    /// Reads the config file if there is one, applies the options over it, and checks the result.
    pub fn new(options: Options) -> Result<Self, BadSettings> {
        let file = match &options.config {
            Some(path) => Self::read(path)?,
            None => Self::default(),
        };
        let mut settings = options.apply_to(file)?;
        for named in std::mem::take(&mut settings.share) {
            let resolved = settings.resolve_shared_dir(&named)?;
            if named.is_absolute() && named != resolved {
                settings.share_aliases.push(named);
            }
            settings.share.push(resolved);
        }
        let rules = queues::rules(&settings.queues, settings.grace);
        settings.rules = rules.map_err(|(key, problem)| settings.blame(&key, problem))?.into();
        match settings.first_invalid_value() {
            Some((key, problem)) => Err(settings.blame(&key, problem)),
            None => Ok(settings),
        }
    }

    fn resolve_shared_dir(&self, path: &Path) -> Result<PathBuf, BadSettings> {
        if let Err(hung) = runner::check_mounts(path) {
            let problem = format!("cannot share {}: {hung}: mend the mount, or leave it out", path.display());
            return Err(self.blame("share", problem));
        }
        path.join(".").canonicalize().map_err(|error| {
            let problem = format!("cannot share {}: {error}: give a directory that exists", path.display());
            self.blame("share", problem)
        })
    }

    /// Makes an error about the value of `key`. It starts with the file and line if the value came from the config
    /// file.
    pub fn blame(&self, key: &str, problem: impl Display) -> BadSettings {
        BadSettings::Value(
            self.key_locations
                .get(key)
                .map_or(problem.to_string(), |location| format!("{location}: {problem}")),
        )
    }

    /// What a guest in the sandbox may reach and use.
    pub fn confinement(&self, host: SiteId) -> Confinement {
        let ports: BTreeSet<_> = self.guest_ports.iter().copied().collect();
        Confinement {
            shared: self.share.clone(),
            aliases: self.share_aliases.clone(),
            network: NetworkPolicy { outbound: self.guest_network, host_ports: ports.into_iter().collect() },
            disk: self.disk_share(host),
        }
    }

    pub fn disk_share(&self, host: SiteId) -> DiskShare {
        DiskShare { percent: self.guest_disk, host: Some(host) }
    }

    /// Whether `dir`, a path without symbolic links, is on a file system that other sites share.
    pub fn shares(&self, dir: &Path) -> bool {
        self.share.iter().any(|shared| dir.starts_with(shared))
    }
}
