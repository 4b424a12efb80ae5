//! The command line's options and the config file, checked and merged.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use common::{SiteName, Thresholds, limits};
use serde::{Deserialize, Deserializer, de};

/// The options of `gridlb agent`.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub dir: PathBuf,
    pub name: Option<SiteName>,
    pub listen: Option<String>,
    pub advertise: Vec<String>,
    pub cores: Option<u32>,
    pub join: Option<String>,
    pub neighbours: Vec<SiteName>,
    pub share: Vec<PathBuf>,
    pub trust: Vec<SiteName>,
    pub config: Option<PathBuf>,
}

/// The config file. An option on the command line replaces the key of the same name.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub name: Option<SiteName>,
    pub listen: Option<String>,
    pub advertise: Vec<String>,
    pub cores: Option<u32>,
    #[serde(alias = "neighbors")]
    pub neighbours: Vec<SiteName>,
    pub share: Vec<PathBuf>,
    pub trust: Vec<SiteName>,
    #[serde(deserialize_with = "span")]
    pub lost_after: Duration,
    pub output_limit: ByteSize,
    #[serde(deserialize_with = "span")]
    pub keep_for: Duration,
    pub keep_tasks: u64,
    pub load: Thresholds,
}

#[derive(Debug, thiserror::Error)]
pub enum BadSettings {
    #[error("cannot read {0}: {1}: --config takes a TOML file in UTF-8")]
    Unreadable(PathBuf, std::io::Error),
    #[error("{0}: {1}")]
    Malformed(PathBuf, Box<toml::de::Error>),
    #[error("cannot share {0}: {1}: give a directory that exists")]
    Share(PathBuf, std::io::Error),
    #[error("cannot advertise {0:?}: write HOST:PORT, as in lab.example.org:7411 or [2001:db8::1]:7411")]
    Address(String),
    #[error("a site advertises at most {} addresses: leave some out", limits::ADDRESSES)]
    TooManyAddresses,
    #[error("a site offers at most {} cores: lower `cores`", limits::CORES)]
    Cores,
    #[error("the load thresholds must rise from light to medium to heavy: correct them")]
    Thresholds,
}

impl Default for Settings {
    fn default() -> Self {
        let scheduler::Config { lost_after, thresholds, .. } = scheduler::Config::default();
        Self {
            name: None,
            listen: None,
            advertise: Vec::new(),
            cores: None,
            neighbours: Vec::new(),
            share: Vec::new(),
            trust: Vec::new(),
            lost_after,
            output_limit: ByteSize::gib(1),
            keep_for: Duration::from_secs(30 * 24 * 3600),
            keep_tasks: 1_000_000,
            load: thresholds,
        }
    }
}

impl Settings {
    pub fn new(options: Options) -> Result<Self, BadSettings> {
        fn either<T>(given: Vec<T>, file: Vec<T>) -> Vec<T> {
            if given.is_empty() { file } else { given }
        }
        let file = options.config.as_deref().map(Self::read).transpose()?.unwrap_or_default();
        let share = either(options.share, file.share).into_iter();
        let share =
            share.map(|path| path.join(".").canonicalize().map_err(|error| BadSettings::Share(path, error)));
        let settings = Self {
            name: options.name.or(file.name),
            listen: options.listen.or(file.listen),
            advertise: either(options.advertise, file.advertise),
            cores: options.cores.or(file.cores),
            neighbours: either(options.neighbours, file.neighbours),
            share: share.collect::<Result<_, _>>()?,
            trust: either(options.trust, file.trust),
            ..file
        };
        settings.check().map(|()| settings)
    }

    /// Whether `dir`, a path without links, is the same file system at other sites.
    pub fn shares(&self, dir: &Path) -> bool {
        self.share.iter().any(|shared| dir.starts_with(shared))
    }

    fn read(path: &Path) -> Result<Self, BadSettings> {
        let text =
            std::fs::read_to_string(path).map_err(|error| BadSettings::Unreadable(path.into(), error))?;
        let mut file: Self =
            toml::from_str(&text).map_err(|error| BadSettings::Malformed(path.into(), error.into()))?;
        for shared in &mut file.share {
            *shared = path.parent().unwrap_or(path).join(&*shared);
        }
        Ok(file)
    }

    fn check(&self) -> Result<(), BadSettings> {
        let dialable = |address: &str| {
            let Some((host, port)) = address.rsplit_once(':') else { return false };
            let name =
                !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
            let host = address.parse::<std::net::SocketAddr>().map_or(name, |at| !at.ip().is_unspecified());
            host && port.parse::<u16>().is_ok_and(|port| port > 0) && address.len() <= limits::ADDRESS_BYTES
        };
        if let Some(address) = self.advertise.iter().find(|address| !dialable(address)) {
            Err(BadSettings::Address(address.clone()))
        } else if self.advertise.len() > limits::ADDRESSES {
            Err(BadSettings::TooManyAddresses)
        } else if self.cores.is_some_and(|cores| cores > limits::CORES) {
            Err(BadSettings::Cores)
        } else if ![self.load.light, self.load.medium, self.load.heavy].is_sorted() {
            Err(BadSettings::Thresholds)
        } else {
            Ok(())
        }
    }
}

fn span<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    api::duration::parse(&String::deserialize(deserializer)?).map_err(de::Error::custom)
}
