//! Looks up accounts, and does file work with their rights.
//!
//! A static binary cannot load NSS modules, so this reads the files itself and asks `getent` about the rest.

use std::time::Duration;
use std::{fs, io, thread};

use files::FileRights;
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::Account;
use crate::getent::getent;

const NOBODY: u32 = 65534;
/// How long a directory server may take to answer.
const GETENT_TIMEOUT: Duration = Duration::from_secs(10);

impl Account {
    /// Finds an account and its name. An error means that the system did not say whether there is one.
    pub fn of_uid(uid: u32) -> io::Result<Option<(String, Self)>> {
        let Some(entry) = PasswdEntry::of_uid(uid)? else { return Ok(None) };
        Ok(Some((entry.name.clone(), entry.account()?)))
    }

    pub fn of_name(name: &str) -> io::Result<Option<Self>> {
        PasswdEntry::find(name, |entry| entry.name == name)?.map(PasswdEntry::account).transpose()
    }

    /// The account `nobody`, whether or not the system has a name for it.
    pub fn guest() -> Self {
        Self { uid: NOBODY, gid: NOBODY, groups: Vec::new() }
    }

    /// Runs `work` with the account's rights over files, in a thread that ends with it.
    pub fn act<T: Send>(account: Option<&Self>, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        let Some(account) = account.filter(|account| account.is_other()) else { return Ok(work()) };
        thread::scope(|scope| {
            let actor = thread::Builder::new().spawn_scoped(scope, || account.assume().map(|()| work()))?;
            actor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    pub(crate) fn is_other(&self) -> bool {
        self.uid != geteuid().as_raw()
    }

    /// To the kernel an id of -1 means "leave as it is", which would leave the job as root.
    pub(crate) fn check(&self) -> io::Result<()> {
        if [self.uid, self.gid].iter().chain(&self.groups).any(|&id| id == u32::MAX) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "-1 is no user or group id"));
        }
        Ok(())
    }

    /// Changes the effective ids alone: with the real one, the user could signal the agent.
    pub(crate) fn assume(&self) -> io::Result<()> {
        self.check()?;
        set_thread_groups(&self.groups.iter().map(|&gid| Gid::from_raw(gid)).collect::<Vec<_>>())?;
        set_thread_res_gid(None, Gid::from_raw(self.gid), None)?;
        Ok(set_thread_res_uid(None, Uid::from_raw(self.uid), None)?)
    }
}

impl FileRights for Account {
    fn act_as<T: Send>(user: Option<&Self>, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        Self::act(user, work)
    }
}

/// The home directory that the system records for this process's account.
pub fn own_home() -> Option<String> {
    Some(PasswdEntry::of_uid(geteuid().as_raw()).ok()??.home)
}

struct PasswdEntry {
    name: String,
    uid: u32,
    gid: u32,
    home: String,
}

impl PasswdEntry {
    fn of_uid(uid: u32) -> io::Result<Option<Self>> {
        Self::find(&uid.to_string(), |entry| entry.uid == uid)
    }

    fn find(key: &str, wanted: impl Fn(&Self) -> bool) -> io::Result<Option<Self>> {
        let search = |text: String| text.lines().filter_map(Self::parse).find(&wanted);
        match read("/etc/passwd").and_then(search) {
            Some(entry) => Ok(Some(entry)),
            None => Ok(getent("passwd", key, GETENT_TIMEOUT)?.and_then(search)),
        }
    }

    fn parse(line: &str) -> Option<Self> {
        let [name, _, uid, gid, _, home, ..] = line.split(':').collect::<Vec<_>>()[..] else { return None };
        Some(Self { name: name.into(), uid: uid.parse().ok()?, gid: gid.parse().ok()?, home: home.into() })
    }

    fn account(self) -> io::Result<Account> {
        let mut groups: Vec<u32> = match getent("initgroups", &self.name, GETENT_TIMEOUT)? {
            Some(text) => text.split_whitespace().skip(1).filter_map(|gid| gid.parse().ok()).collect(),
            None => read("/etc/group").unwrap_or_default().lines().filter_map(|l| self.member(l)).collect(),
        };
        groups.push(self.gid);
        groups.sort_unstable();
        groups.dedup();
        Ok(Account { uid: self.uid, gid: self.gid, groups })
    }

    fn member(&self, group: &str) -> Option<u32> {
        let [_, _, gid, members] = group.split(':').collect::<Vec<_>>()[..] else { return None };
        members.split(',').any(|member| member == self.name).then(|| gid.parse().ok())?
    }
}

fn read(path: &str) -> Option<String> {
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}
