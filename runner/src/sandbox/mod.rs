//! Confines a guest: a Landlock domain, a seccomp filter and, where the system allows, a mount namespace.
//!
//! Landlock decides what a guest may open, signal and trace. It does not cover `chmod` and similar calls, so
//! the namespace makes all else read-only. The filter refuses what neither of them covers here.

mod allowed_paths;
mod denial;
mod reusable;
mod seccomp_filter;

use std::error::Error;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, io};

use files::is_shortage;
use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope,
    make_bitflags,
};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use common::Sandbox;
use common::cause::NoSandbox;

use crate::Account;
use crate::sys::{self, MountPlan};
pub(crate) use allowed_paths::{AllowedPaths, SYSTEM_PATHS};
pub(crate) use denial::denial;
pub(crate) use reusable::{ReusableSandbox, SandboxKey};
use seccomp_filter::ExtraRestrictions;

/// The variable that caps the Landlock ABI, so that the keeper behaves as on an older kernel.
const ABI_CAP: &str = "GRIDLB_LANDLOCK_ABI";
/// When this variable is set, the keeper behaves as on a system that allows no namespaces.
const NO_NAMESPACES: &str = "GRIDLB_NO_NAMESPACES";
/// All that the keeper gets of the agent's environment. It needs `HOME` only to hide it.
pub(crate) const KEEPER_VARIABLES: [&str; 3] = [ABI_CAP, NO_NAMESPACES, "HOME"];

const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];
/// What CUDA opens besides the GPUs themselves.
const GPU_CONTROLS: [&str; 3] = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];
const SHM: &str = "/dev/shm";

static LANDLOCK: LazyLock<ABI> = LazyLock::new(|| {
    let cap = env::var(ABI_CAP).ok().and_then(|cap| cap.parse().ok());
    // Version 9 is the last that adds anything used here.
    ABI::from(sys::landlock_abi().min(cap.unwrap_or(i32::MAX)).min(9))
});
static NAMESPACES: LazyLock<AtomicBool> = LazyLock::new(|| env::var_os(NO_NAMESPACES).is_none().into());

/// Finds out which sandbox this machine can give to guests. The first call blocks for a few milliseconds.
pub fn probe_sandbox() -> Sandbox {
    match check(true) {
        Ok(()) if namespaces_allowed() => Sandbox::Full,
        Ok(()) => Sandbox::Plain { no_namespaces: "GRIDLB_NO_NAMESPACES is set".into() },
        Err(why) => Sandbox::None(why),
    }
}

pub(crate) fn check(_separate_account: bool) -> Result<(), NoSandbox> {
    match *LANDLOCK {
        _ if seccomp_filter::ARCH.is_none() => Err(NoSandbox::Architecture(env::consts::ARCH.into())),
        ABI::Unsupported => {
            Err(NoSandbox::NoLandlock { no_namespaces: "GRIDLB_NO_NAMESPACES is set".into() })
        }
        _ => Ok(()),
    }
}

/// The account to change to, if any. A guest is never root.
pub(crate) fn account_for(account: Option<&Account>, confined: bool) -> Option<Account> {
    let other = account.filter(|account| account.is_other()).cloned();
    other.or_else(|| (confined && geteuid().is_root()).then(Account::guest))
}

fn namespaces_allowed() -> bool {
    NAMESPACES.load(Ordering::Relaxed)
}

/// Saves later guests the attempt, if this one failed for a reason that lasts.
pub(crate) fn namespace_failed(errno: Errno) {
    if matches!(errno, Errno::PERM | Errno::ACCESS | Errno::NOSYS) {
        NAMESPACES.store(false, Ordering::Relaxed);
    }
}

/// All that decides how one guest's sandbox is built.
pub(crate) struct SandboxSpec<'a> {
    pub allowed_paths: AllowedPaths,
    /// The directory that holds its own directories.
    pub run_dir: &'a Path,
    /// The N of each `/dev/nvidiaN` that is its own.
    pub gpus: &'a [u32],
    pub separate_account: bool,
    /// Whether file modes alone keep other guests out of its run directory, and it out of theirs.
    pub has_private_gid: bool,
}

impl SandboxSpec<'_> {
    fn filter(&self, namespace: bool) -> Vec<libc::sock_filter> {
        seccomp_filter::compile(ExtraRestrictions {
            unix_sockets: *LANDLOCK < ABI::V9,
            metadata: !namespace && !self.has_private_gid,
            truncate: !namespace && *LANDLOCK < ABI::V3,
            system_v: !namespace,
        })
    }

    fn ruleset(
        &self,
        private_shm: bool,
    ) -> Result<Option<std::os::fd::OwnedFd>, Box<dyn Error + Send + Sync>> {
        let mut ruleset = Ruleset::default().handle_access(AccessFs::from_all(*LANDLOCK))?;
        if *LANDLOCK >= ABI::V6 {
            ruleset = ruleset.scope(Scope::from_all(*LANDLOCK))?;
        }
        let mut grants = vec![(self.run_dir.to_owned(), writing())];
        grants.extend(self.allowed_paths.readable().map(|path| (path, AccessFs::from_read(*LANDLOCK))));
        grants.extend(self.allowed_paths.writable().map(|path| (path, writing())));
        grants.extend(DEVICES.map(|path| (path.into(), make_bitflags!(AccessFs::{ReadFile | WriteFile}))));
        if !self.gpus.is_empty() {
            let nodes = self.gpus.iter().map(|number| format!("/dev/nvidia{number}"));
            let rights =
                make_bitflags!(AccessFs::{ReadFile | WriteFile | IoctlDev}) & AccessFs::from_all(*LANDLOCK);
            grants.extend(nodes.chain(GPU_CONTROLS.map(Into::into)).map(|node| (node.into(), rights)));
        }
        if !private_shm && self.separate_account && !self.allowed_paths.hides_within(Path::new(SHM)) {
            // Semaphores need the common one. It cannot be listed, so a guest finds only names that it knows.
            grants.push((SHM.into(), writing() & !(AccessFs::ReadDir | AccessFs::Execute)));
        }
        let mut ruleset = ruleset.create()?;
        for (path, rights) in grants {
            // These paths are resolved already: a link in one was put there since, perhaps by a guest.
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            match openat2(CWD, &path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
                .map_err(io::Error::from)
            {
                // The crate drops the rights that do not apply to a plain file.
                Ok(fd) => ruleset = ruleset.add_rule(PathBeneath::new(fd, rights))?,
                // The guest would run without a path that it should have.
                Err(error) if is_shortage(&error) => return Err(error.into()),
                Err(_) => {}
            }
        }
        Ok(ruleset.into())
    }

    fn mounts(&self) -> io::Result<MountPlan> {
        let layers: Vec<_> = self.allowed_paths.layers().chain([(self.run_dir, true)]).collect();
        let shm = Path::new(SHM);
        let private_shm = !layers.iter().any(|(path, _)| path.starts_with(shm)) && shm.is_dir();
        let identity = |id: u32| format!("{id} {id} 1");
        Ok(MountPlan {
            id_maps: (!geteuid().is_root()).then(|| [geteuid().as_raw(), getegid().as_raw()].map(identity)),
            layers: (layers.into_iter())
                .map(|(path, writable)| Ok((CString::new(path.as_os_str().as_bytes())?, writable)))
                .collect::<io::Result<_>>()?,
            shm_rights: private_shm.then(|| writing().bits()),
            // CUDA gives up unless it can name its threads there. Only root can mount another.
            proc_rights: (!self.gpus.is_empty() && geteuid().is_root()).then(|| writing().bits()),
        })
    }
}

/// Sockets that the guest itself has made need no right, and no other is its business.
fn writing() -> BitFlags<AccessFs> {
    AccessFs::from_all(*LANDLOCK) & !make_bitflags!(AccessFs::{MakeChar | MakeBlock | IoctlDev | ResolveUnix})
}
