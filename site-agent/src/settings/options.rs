//! The options of `gridlb agent`, and how they override the config file.

use std::path::PathBuf;

use common::{SiteName, Speed};

use super::{BadSettings, Settings, SlurmSettings};
use crate::machine;

/// The options of `gridlb agent`.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub dir: PathBuf,
    pub name: Option<SiteName>,
    pub listen: Option<String>,
    pub advertise: Vec<String>,
    pub cores: Option<u32>,
    pub memory: Option<u64>,
    pub gpus: Option<u32>,
    pub speed: Option<Speed>,
    pub accept_up_to: Option<u32>,
    pub labels: Vec<(String, String)>,
    pub join: Option<String>,
    pub neighbours: Vec<SiteName>,
    pub share: Vec<PathBuf>,
    pub trust: Vec<SiteName>,
    pub guest_network: Option<bool>,
    pub guest_ports: Vec<u16>,
    pub guest_disk: Option<u8>,
    pub suspend_guests: Option<bool>,
    pub keep_awake: Option<bool>,
    pub http: Option<String>,
    pub slurm: bool,
    pub partition: Option<String>,
    pub account: Option<String>,
    pub config: Option<PathBuf>,
}

impl Options {
    /// Replaces each value of the config file for which an option was given.
    pub(super) fn apply_to(self, mut file: Settings) -> Result<Settings, BadSettings> {
        for key in self.overridden_keys() {
            file.key_locations.remove(&key);
        }
        let slurm = if self.slurm || file.slurm.is_some() {
            let table = file.slurm.unwrap_or_default();
            Some(SlurmSettings {
                partition: self.partition.or(table.partition),
                account: self.account.or(table.account),
                ..table
            })
        } else if self.partition.is_some() || self.account.is_some() {
            return Err(BadSettings::Value(
                "--partition and --account are for a Slurm site: add --slurm".into(),
            ));
        } else {
            None
        };
        Ok(Settings {
            slurm,
            name: self.name.or(file.name),
            listen: self.listen.or(file.listen),
            http: self.http.or(file.http),
            advertise: given_or(self.advertise, file.advertise),
            cores: self.cores.or(file.cores),
            memory: self.memory.or(file.memory),
            gpus: self.gpus.or(file.gpus),
            speed: self.speed.or(file.speed),
            accept_up_to: self.accept_up_to.unwrap_or(file.accept_up_to),
            labels: machine::labels().into_iter().chain(file.labels).chain(self.labels).collect(),
            neighbours: given_or(self.neighbours, file.neighbours),
            share: given_or(self.share, file.share),
            trust: given_or(self.trust, file.trust),
            guest_network: self.guest_network.unwrap_or(file.guest_network),
            guest_ports: given_or(self.guest_ports, file.guest_ports),
            guest_disk: self.guest_disk.unwrap_or(file.guest_disk),
            suspend_guests: self.suspend_guests.unwrap_or(file.suspend_guests),
            keep_awake: self.keep_awake.unwrap_or(file.keep_awake),
            ..file
        })
    }

    /// Returns the keys that an error may name, and whose values now come from an option and not from the file.
    fn overridden_keys(&self) -> Vec<String> {
        let mut keys: Vec<_> = self.labels.iter().map(|(key, _)| format!("labels.{key}")).collect();
        for (key, is_given) in [
            ("name", self.name.is_some()),
            ("listen", self.listen.is_some()),
            ("http", self.http.is_some()),
            ("advertise", !self.advertise.is_empty()),
            ("cores", self.cores.is_some()),
            ("gpus", self.gpus.is_some()),
            ("slurm", self.slurm || self.partition.is_some() || self.account.is_some()),
            ("share", !self.share.is_empty()),
            ("guest_ports", !self.guest_ports.is_empty()),
        ] {
            if is_given {
                keys.push(key.into());
            }
        }
        keys
    }
}

fn given_or<T>(given: Vec<T>, from_file: Vec<T>) -> Vec<T> {
    if given.is_empty() { from_file } else { given }
}
