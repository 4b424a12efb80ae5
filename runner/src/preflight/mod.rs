//! Checks that a job could run here, before a site takes it.

mod program_search;
mod shared_dir_proof;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use common::cause::{CauseText, PathUse, UnfitCause};
use common::{JobSpec, Program, Sandbox, WorkingDirectory};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;

use self::program_search::search_path;
pub use self::program_search::{ProgramSearch, find_program, first_match};
use self::shared_dir_proof::holds_proof;
pub use self::shared_dir_proof::{remove_proof, write_proof};
use crate::sandbox::{self, AllowedPaths};
use crate::{Account, Confinement, HungMount, KeeperDirs, check_mounts, gpu_devices, shebang};

/// Checks that the job could start here, as that account and under that confinement.
pub fn preflight(
    dirs: &KeeperDirs,
    spec: &JobSpec,
    account: Option<&Account>,
    confinement: Option<&Confinement>,
) -> Result<(), UnfitCause> {
    spec.validate().map_err(|error| UnfitCause::InvalidJob { error: CauseText::of(error) })?;
    let account = sandbox::account_for(account, confinement.is_some());
    if confinement.is_some() {
        let gpus = spec.requirements.resources.gpus;
        match sandbox::probe_sandbox() {
            Sandbox::None(why) => return Err(UnfitCause::NoSandbox(why)),
            Sandbox::Plain { .. } if gpus > 0 => return Err(UnfitCause::GpuInPlainSandbox),
            _ => gpu_devices::check_for_guests(gpus, account.as_ref())?,
        }
    }
    let access = JobAccess { sandbox: confinement.map(|confinement| AllowedPaths::new(dirs, confinement)) };
    Account::act(account.as_ref(), || access.check_job(spec))
        .map_err(|error| UnfitCause::AccountUnusable { error: CauseText::of(error) })?
}

/// What `#!/usr/bin/env NAME` finds here for the script, or else the program. Among a job's needs, it
/// keeps the job from sites where `env` would find another.
pub fn env_interpreter(
    script: Option<&str>,
    program: &Path,
    env: &BTreeMap<String, String>,
) -> Result<Option<PathBuf>, HungMount> {
    let text = script.map(String::from).or_else(|| read_start(program).ok()).unwrap_or_default();
    match shebang::parse(&text).and_then(shebang::env_name) {
        Some(name) => first_match(name.as_ref(), env, None),
        None => Ok(None),
    }
}

/// A needed program on the job's `PATH` must be the one that its name leads to.
fn check_first_on_path(path: &Path, env: &BTreeMap<String, String>) -> Result<(), UnfitCause> {
    let is_searched =
        path.is_file() && std::env::split_paths(search_path(env)).any(|dir| Some(&*dir) == path.parent());
    let (true, Some(name)) = (is_searched, path.file_name()) else { return Ok(()) };
    match first_match(name.as_ref(), env, None)? {
        Some(first) if first == path => Ok(()),
        Some(first) => {
            Err(UnfitCause::ProgramShadowed { first: first.as_path().into(), wanted: path.into() })
        }
        None => Err(UnfitCause::NotAProgram { path: path.into() }),
    }
}

/// Reads as much of a file as a `#!` line can take. It does not wait on a pipe.
fn read_start(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(256);
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?
        .take(256)
        .read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Checks paths as the job would find them. The calling thread must be acting as the job's account.
struct JobAccess {
    /// The paths that a confined job may use.
    sandbox: Option<AllowedPaths>,
}

impl JobAccess {
    fn check_job(&self, spec: &JobSpec) -> Result<(), UnfitCause> {
        match &spec.program {
            Program::Path(path) => {
                self.check_program(path)?;
                if let Some(line) = shebang::parse(&read_start(path).unwrap_or_default()) {
                    self.check_interpreter(line, spec)?;
                }
            }
            Program::Script { text, .. } => {
                self.check_interpreter(shebang::parse(text).unwrap_or((shebang::SHELL, None)), spec)?;
            }
        }
        for path in &spec.readable_paths {
            self.check_path(path, PathUse::Read)?;
            check_first_on_path(path, &spec.env)?;
        }
        let WorkingDirectory::InPlace { dir, proof } = &spec.place else { return Ok(()) };
        self.check_path(dir, PathUse::Enter)?;
        if !dir.is_dir() {
            return Err(UnfitCause::NotADirectory { path: dir.as_path().into() });
        }
        if proof.is_some_and(|proof| !holds_proof(dir, proof)) {
            return Err(UnfitCause::OtherDirectory { dir: dir.as_path().into() });
        }
        // The job most likely writes there, and a guest does not run under the submitter's account.
        if self.sandbox.is_some() { self.check_path(dir, PathUse::Write) } else { Ok(()) }
    }

    fn check_interpreter(
        &self,
        line @ (path, _): (&str, Option<&str>),
        spec: &JobSpec,
    ) -> Result<(), UnfitCause> {
        let path = match &spec.place {
            WorkingDirectory::InPlace { dir, .. } => dir.join(path),
            WorkingDirectory::Fresh if path.starts_with('/') => path.into(),
            WorkingDirectory::Fresh => return Err(UnfitCause::RelativeInterpreter { path: path.into() }),
        };
        self.check_program(&path)?;
        let Some(name) = shebang::env_name(line) else { return Ok(()) };
        let dir = match &spec.place {
            WorkingDirectory::InPlace { dir, .. } => Some(dir.as_path()),
            WorkingDirectory::Fresh => None,
        };
        match find_program(name.as_ref(), search_path(&spec.env), dir)? {
            ProgramSearch::Found(path) | ProgramSearch::NotExecutable(path) => self.check_program(&path),
            ProgramSearch::NotFound => Err(UnfitCause::NotOnPath { name: name.into() }),
        }
    }

    fn check_program(&self, path: &Path) -> Result<(), UnfitCause> {
        self.check_path(path, PathUse::Run)?;
        if path.is_file() { Ok(()) } else { Err(UnfitCause::NotAProgram { path: path.into() }) }
    }

    fn check_path(&self, path: &Path, wanted: PathUse) -> Result<(), UnfitCause> {
        let access = match wanted {
            PathUse::Read => Access::READ_OK,
            PathUse::Write => Access::WRITE_OK,
            PathUse::Enter => Access::READ_OK | Access::EXEC_OK,
            PathUse::Run => Access::EXEC_OK,
        };
        if let Err(hung) = check_mounts(path) {
            return Err(UnfitCause::PathOnHungMount { path: path.into(), wanted, mount: hung.mount() });
        }
        match accessat(CWD, path, access, AtFlags::EACCESS) {
            Ok(()) => {}
            // Before Linux 5.8 only the real user's rights can be asked about.
            Err(Errno::NOSYS) if path.exists() => {}
            Err(Errno::NOENT | Errno::NOTDIR | Errno::NOSYS) => {
                return Err(UnfitCause::PathMissing { path: path.into() });
            }
            Err(Errno::ACCESS) => return Err(UnfitCause::PathDenied { path: path.into(), wanted }),
            Err(error) => {
                return Err(UnfitCause::PathUnusable {
                    path: path.into(),
                    wanted,
                    error: CauseText::of(error),
                });
            }
        }
        let Some(sandbox) = &self.sandbox else { return Ok(()) };
        let write = wanted == PathUse::Write;
        if path.canonicalize().is_ok_and(|real| sandbox.allows(&real, write)) && sandbox.has_links_to(path) {
            Ok(())
        } else {
            Err(UnfitCause::HiddenFromGuests { path: path.into() })
        }
    }
}
