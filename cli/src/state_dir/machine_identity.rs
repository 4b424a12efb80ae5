//! Tells this machine from others that share its home directory, even if its host name changes.
//!
//! No one fact is enough. Clones have the same machine id, containers have the same boot, and a host's name can change.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};
use site_agent::StateDir;
use uuid::Uuid;

/// The file in a state directory that holds the [`MachineIdentity`] of where its agent last started.
const IDENTITY_FILE: &str = "machine";

/// The facts that identify a machine. A field is empty where the system does not give it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MachineIdentity {
    pub host: String,
    /// The contents of `/etc/machine-id`.
    id: String,
    /// The permanent addresses of the network cards.
    cards: BTreeSet<String>,
    boot: Option<Uuid>,
    /// The PID namespace and the start of its first process, which tell the containers of one boot apart.
    container: String,
    uts_namespace: String,
}

/// How sure a machine can be that a site is its own, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SiteOwnership {
    Foreign,
    Unknown,
    /// The site has run on this kernel, but perhaps under a host name that others still see.
    Likely,
    /// The site last ran on this machine, under another host name.
    Renamed,
    /// The site last ran under this host name, and nothing says that it was on another machine.
    SameName,
}

impl MachineIdentity {
    pub fn this() -> Self {
        // A namespace's number is used again once it has gone, so the start of its first process counts too.
        let init = read("/proc/1/stat");
        let init_started = init.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(19));
        Self {
            host: rustix::system::uname().nodename().to_string_lossy().replace('/', "_"),
            id: read("/etc/machine-id"),
            cards: cards(),
            boot: runner::boot_id(),
            container: format!("{} {}", namespace("self", "pid"), init_started.unwrap_or_default()),
            uts_namespace: namespace("self", "uts"),
        }
    }

    /// Writes this identity to `dir`. A failure is only logged, since the site must start even on a full disk.
    pub fn record(&self, dir: &Path) {
        if Self::recorded(dir).as_ref() == Some(self) {
            return;
        }
        let bytes = serde_json::to_vec(self).map_err(std::io::Error::from);
        if let Err(error) = bytes.and_then(|bytes| files::write_atomically(&dir.join(IDENTITY_FILE), &bytes))
        {
            tracing::warn!(%error, "cannot record which machine this site runs on");
        }
    }

    /// Judges whether the site in `dir` is this machine's. An agent must not ask about a directory that it has
    /// locked.
    pub fn ownership_of(&self, dir: &Path) -> SiteOwnership {
        match Self::recorded(dir) {
            Some(last) => self.compare(&last, || StateDir::is_in_use(dir)),
            None if dir.ends_with(&self.host) => SiteOwnership::SameName,
            None => self.ownership_without_record(dir),
        }
    }

    fn recorded(dir: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(dir.join(IDENTITY_FILE)).ok()?).ok()
    }

    fn compare(&self, last: &Self, is_running: impl Fn() -> bool) -> SiteOwnership {
        let is_same_boot = self.boot.is_some() && self.boot == last.boot;
        let is_same_id = self.id == last.id;
        let has_same_card = !self.cards.is_disjoint(&last.cards);
        if self.host == last.host {
            // A new system on the same hardware keeps its site, and so does the same system on new hardware.
            let has_other_cards = !has_same_card && !self.cards.is_empty() && !last.cards.is_empty();
            return if !is_same_id && has_other_cards {
                SiteOwnership::Unknown
            } else {
                SiteOwnership::SameName
            };
        }
        if is_same_boot && is_same_id && self.container == last.container {
            return if self.uts_namespace == last.uts_namespace {
                SiteOwnership::Renamed
            } else {
                SiteOwnership::Likely
            };
        }
        // An agent that still runs is in the boot and the container that it recorded, and those are not ours.
        if is_running() {
            return SiteOwnership::Foreign;
        }
        match (is_same_id, has_same_card) {
            (true, true) if !is_same_boot => SiteOwnership::Renamed,
            (true, _) => SiteOwnership::Unknown,
            (false, true) if !is_same_boot => SiteOwnership::Unknown,
            (false, _) => SiteOwnership::Foreign,
        }
    }

    /// Release 0.1.0 kept no record, but the first line of its keeper's journal names the boot.
    fn ownership_without_record(&self, dir: &Path) -> SiteOwnership {
        let journal = File::open(dir.join("keeper/journal")).ok();
        let line = journal.and_then(|file| BufReader::new(file).lines().next()?.ok()).unwrap_or_default();
        let line: serde_json::Value = serde_json::from_str(&line).unwrap_or_default();
        let is_same_boot = self.boot.is_some_and(|boot| line["Opened"]["boot"] == boot.to_string());
        match StateDir::lock_holder(dir) {
            None if is_same_boot => SiteOwnership::Likely,
            None => SiteOwnership::Unknown,
            Some(Some(agent)) if is_same_boot => {
                let is_beside_us = namespace(&agent.to_string(), "uts") == self.uts_namespace;
                if is_beside_us { SiteOwnership::Renamed } else { SiteOwnership::Likely }
            }
            // A Slurm site has no journal.
            Some(Some(_)) if line.is_null() => SiteOwnership::Unknown,
            Some(_) => SiteOwnership::Foreign,
        }
    }
}

fn cards() -> BTreeSet<String> {
    let mut cards = BTreeSet::new();
    for interface in fs::read_dir("/sys/class/net").into_iter().flatten().flatten() {
        let path = interface.path();
        // Bridges and tunnels have no device, and any other type of address is random or borrowed.
        if path.join("device").exists() && read(path.join("addr_assign_type")) == "0" {
            cards.insert(read(path.join("address")));
        }
    }
    cards.remove("");
    cards
}

fn namespace(process: &str, kind: &str) -> String {
    fs::read_link(format!("/proc/{process}/ns/{kind}")).unwrap_or_default().to_string_lossy().into()
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(host: &str, id: &str, card: &str, boot: u128) -> MachineIdentity {
        let cards = card.split_whitespace().map(Into::into).collect();
        MachineIdentity {
            host: host.into(),
            id: id.into(),
            cards,
            boot: Some(Uuid::from_u128(boot)),
            ..MachineIdentity::default()
        }
    }

    /// Judges a site that last ran on `lab`, first while its agent is stopped and then while it runs.
    fn ownership(this: MachineIdentity) -> [SiteOwnership; 2] {
        [false, true].map(|is_running| this.compare(&machine("lab", "id", "card", 1), || is_running))
    }

    #[test]
    fn a_renamed_machine_knows_its_site_before_and_after_a_reboot() {
        assert_eq!(ownership(machine("new", "id", "card", 1)), [SiteOwnership::Renamed; 2]);
        assert_eq!(ownership(machine("new", "id", "card dongle", 2))[0], SiteOwnership::Renamed);
    }

    #[test]
    fn no_other_machine_clone_or_container_takes_it() {
        assert_eq!(ownership(machine("other", "other", "other", 2)), [SiteOwnership::Foreign; 2]);
        let container = MachineIdentity { container: "other".into(), ..machine("other", "id", "card", 1) };
        for this in [machine("clone", "id", "other", 2), machine("clone", "id", "", 2), container] {
            assert_eq!(ownership(this), [SiteOwnership::Unknown, SiteOwnership::Foreign]);
        }
    }

    #[test]
    fn the_same_name_is_enough_unless_both_system_and_hardware_differ() {
        assert_eq!(ownership(machine("lab", "reinstalled", "card", 2))[0], SiteOwnership::SameName);
        assert_eq!(ownership(machine("lab", "id", "replaced", 2))[0], SiteOwnership::SameName);
        assert_eq!(ownership(machine("lab", "other", "other", 2))[0], SiteOwnership::Unknown);
    }
}
