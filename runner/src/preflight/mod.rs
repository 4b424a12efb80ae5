//! Whether a job could run here, asked before a site takes it.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use common::{JobSpec, Place, Program};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;
use uuid::Uuid;

use crate::sandbox::{self, Reach};
use crate::{Account, Confinement, HungMount, KeeperDirs, check_mounts, shebang};

/// Could this job start here, as that account and under that confinement? The error is a short cause.
pub fn preflight(
    dirs: &KeeperDirs,
    spec: &JobSpec,
    account: Option<&Account>,
    confinement: Option<&Confinement>,
) -> Result<(), String> {
    spec.validate().map_err(|error| error.to_string())?;
    let account = sandbox::account_for(account, confinement.is_some());
    if confinement.is_some() {
        sandbox::check(account.is_some())?;
    }
    let access = JobAccess(confinement.map(|confinement| Reach::new(dirs, confinement)));
    Account::act(account.as_ref(), || access.job(spec))
        .map_err(|error| format!("cannot act as the job's account: {error}"))?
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
        Some(name) => first_match(name.as_ref(), env),
        None => Ok(None),
    }
}

fn search_path(env: &BTreeMap<String, String>) -> impl Iterator<Item = &Path> {
    let search = env.get("PATH").map_or("/bin:/usr/bin", String::as_str);
    search.split(':').map(Path::new).filter(|dir| dir.is_absolute())
}

/// Counts a program that only others may run: `env` would pass over it, and run another.
pub fn first_match(name: &Path, env: &BTreeMap<String, String>) -> Result<Option<PathBuf>, HungMount> {
    let is_program = |found: fs::Metadata| found.is_file() && found.permissions().mode() & 0o111 != 0;
    for path in search_path(env).map(|dir| dir.join(name)) {
        check_mounts(&path)?;
        if path.metadata().is_ok_and(is_program) {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

/// A needed program on the job's `PATH` must be the one that its name leads to.
fn check_first_on_path(path: &Path, env: &BTreeMap<String, String>) -> Result<(), String> {
    let is_searched = path.is_file() && search_path(env).any(|dir| Some(dir) == path.parent());
    let Some(name) = path.file_name().filter(|_| is_searched) else { return Ok(()) };
    match first_match(name.as_ref(), env).map_err(|hung| hung.to_string())? {
        Some(first) if first == path => Ok(()),
        Some(first) => Err(format!("{} would run instead of {}", first.display(), path.display())),
        None => Err(format!("{} is not a program", path.display())),
    }
}

/// Leaves a token in `dir`. A site that can read it there shares the directory with this one.
pub fn write_proof(dir: &Path, proof: Uuid, account: Option<&Account>) -> io::Result<()> {
    check_mounts(dir)?;
    Account::act(account, || {
        let mut file = match File::create_new(proof_path(dir, proof)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && holds_proof(dir, proof) => {
                return Ok(());
            }
            other => other?,
        };
        // Guests run as another account, whatever the umask. Some file systems have no modes.
        let _ = file.set_permissions(Permissions::from_mode(0o644));
        file.write_all(proof.to_string().as_bytes())
    })?
}

/// Succeeds if the token is already gone.
pub fn remove_proof(dir: &Path, proof: Uuid, account: Option<&Account>) -> io::Result<()> {
    check_mounts(dir)?;
    match Account::act(account, || fs::remove_file(proof_path(dir, proof)))? {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

fn proof_path(dir: &Path, proof: Uuid) -> PathBuf {
    dir.join(format!(".gridlb-{proof}"))
}

fn holds_proof(dir: &Path, proof: Uuid) -> bool {
    read_start(&proof_path(dir, proof)).is_ok_and(|text| text == proof.to_string())
}

/// The start of a file. Does not wait on a pipe.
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

/// The file system as the job would find it.
struct JobAccess(Option<Reach>);

impl JobAccess {
    fn job(&self, spec: &JobSpec) -> Result<(), String> {
        match &spec.program {
            Program::Path(path) => {
                self.program(path)?;
                if let Some(line) = shebang::parse(&read_start(path).unwrap_or_default()) {
                    self.interpreter(line, spec)?;
                }
            }
            Program::Script { text, .. } => {
                self.interpreter(shebang::parse(text).unwrap_or((shebang::SHELL, None)), spec)?;
            }
        }
        for path in &spec.needs {
            self.check(path, Access::READ_OK, "read")?;
            check_first_on_path(path, &spec.env)?;
        }
        let Place::InPlace { dir, proof } = &spec.place else { return Ok(()) };
        self.check(dir, Access::READ_OK | Access::EXEC_OK, "entered")?;
        if !dir.is_dir() {
            return Err(format!("{} is not a directory", dir.display()));
        }
        if proof.is_some_and(|proof| !holds_proof(dir, proof)) {
            return Err(format!("{} is not the same directory as at the job's origin", dir.display()));
        }
        // A guest's account is not the submitter's, who most likely writes there.
        if self.0.is_some() { self.check(dir, Access::WRITE_OK, "written") } else { Ok(()) }
    }

    fn interpreter(&self, line @ (path, _): (&str, Option<&str>), spec: &JobSpec) -> Result<(), String> {
        let path = match &spec.place {
            Place::InPlace { dir, .. } => dir.join(path),
            Place::Fresh if path.starts_with('/') => path.into(),
            Place::Fresh => return Err(format!("the interpreter {path} is not an absolute path")),
        };
        self.program(&path)?;
        let Some(name) = shebang::env_name(line) else { return Ok(()) };
        match first_match(name.as_ref(), &spec.env).map_err(|hung| hung.to_string())? {
            Some(path) => self.program(&path),
            None => Err(format!("{name} is not on the job's PATH")),
        }
    }

    fn program(&self, path: &Path) -> Result<(), String> {
        self.check(path, Access::EXEC_OK, "run")?;
        if path.is_file() { Ok(()) } else { Err(format!("{} is not a program", path.display())) }
    }

    fn check(&self, path: &Path, access: Access, verb: &str) -> Result<(), String> {
        let shown = path.display();
        check_mounts(path).map_err(|hung| format!("{shown} cannot be {verb}: {hung}"))?;
        match accessat(CWD, path, access, AtFlags::EACCESS) {
            Ok(()) => {}
            // Before Linux 5.8 only the real user's rights can be asked about.
            Err(Errno::NOSYS) if path.exists() => {}
            Err(Errno::NOENT | Errno::NOTDIR | Errno::NOSYS) => {
                return Err(format!("{shown} does not exist"));
            }
            Err(Errno::ACCESS) => return Err(format!("{shown} cannot be {verb} by the job's account")),
            Err(error) => return Err(format!("{shown} cannot be {verb}: {error}")),
        }
        let Some(reach) = &self.0 else { return Ok(()) };
        let write = access.contains(Access::WRITE_OK);
        if path.canonicalize().is_ok_and(|real| reach.allows(&real, write)) {
            Ok(())
        } else {
            Err(format!("{shown} is not shared with guests"))
        }
    }
}
