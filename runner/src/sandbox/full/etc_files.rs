//! Writes the files of `/etc` that must differ from the host's for a guest to find its own account and address.

use std::fs;
use std::path::Path;

use rustix::process::{getegid, geteuid};
use serde::{Deserialize, Serialize};

use crate::Account;

/// The account's name if the submitter's own could not stand in `/etc/passwd`.
const FALLBACK_NAME: &str = "guest";
const MAX_NAME_BYTES: usize = 255;
/// A longer `/etc/hosts` is a list of hosts to block, and would slow every start.
const MAX_HOSTS_BYTES: u64 = 1 << 20;

/// A file that takes the place of the host's.
#[derive(Serialize, Deserialize)]
pub(super) struct EtcFile {
    /// Its name in `/etc`.
    pub name: String,
    pub text: String,
}

impl EtcFile {
    pub fn new(name: &str, text: String) -> Self {
        Self { name: name.into(), text }
    }
}

/// A guest cannot ask the site's directory server, and programs such as `ssh` and R look their home up by account.
pub(super) fn generate(submitter: &str, account: Option<&Account>, home: &Path) -> Vec<EtcFile> {
    let (uid, gid) = account.map_or((geteuid().as_raw(), getegid().as_raw()), |it| (it.uid, it.gid));
    let name = if is_account_name(submitter) { submitter } else { FALLBACK_NAME };
    let home = home.to_str().filter(|home| !home.contains([':', '\n'])).unwrap_or("/");
    let mut passwd = format!("{name}:x:{uid}:{gid}:{name}:{home}:/bin/sh\n");
    let mut group = format!("{name}:x:{gid}:\n");
    // In a user namespace, every other account's files appear as nobody's.
    for (other, id) in [("root", 0), ("nobody", Account::guest().uid)] {
        passwd += &format!("{other}:x:{id}:{id}:{other}:/:/bin/false\n");
        group += &format!("{other}:x:{id}:\n");
    }
    let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let is_short = fs::metadata("/etc/hosts").is_ok_and(|found| found.len() <= MAX_HOSTS_BYTES);
    let listed = if is_short { fs::read("/etc/hosts").unwrap_or_default() } else { Vec::new() };
    let hosts = hosts(&host_name, &String::from_utf8_lossy(&listed));
    vec![EtcFile::new("passwd", passwd), EtcFile::new("group", group), EtcFile::new("hosts", hosts)]
}

fn is_account_name(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(|first: char| first.is_alphanumeric() || first == '_')
        && !name.contains(|it: char| it == ':' || it.is_control())
}

/// The host's own names lead to the guest's loopback, since programs such as MPI listen on the address of that name.
fn hosts(host_name: &str, listed: &str) -> String {
    let (mut own_names, mut others) = (vec![host_name], String::new());
    for line in listed.lines() {
        let entry = line.split('#').next().unwrap_or_default();
        let names: Vec<_> = entry.split_ascii_whitespace().skip(1).collect();
        if names.iter().any(|name| name.eq_ignore_ascii_case(host_name)) {
            own_names.extend(names.into_iter().filter(|&name| name != host_name));
        } else if !names.is_empty() {
            others.extend([entry.trim_end(), "\n"]);
        }
    }
    format!("127.0.0.1 localhost\n127.0.0.1 {}\n::1 localhost\n{others}", own_names.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_own_names_lead_to_loopback_and_other_machines_keep_theirs() {
        let listed = "# the lab\n10.1.1.5 ws1.lab ws1 # mine\r\n10.1.1.6 nas\n";
        assert_eq!(
            hosts("ws1", listed),
            "127.0.0.1 localhost\n127.0.0.1 ws1 ws1.lab\n::1 localhost\n10.1.1.6 nas\n"
        );
    }

    #[test]
    fn a_submitters_name_cannot_add_to_the_list_of_accounts() {
        for name in ["", "+", "a:x:0:0", "a\nroot"] {
            assert!(generate(name, None, "/home".as_ref())[0].text.starts_with("guest:x:"), "{name:?}");
        }
    }
}
