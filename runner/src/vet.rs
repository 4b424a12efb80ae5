//! Whether a job could run here, asked before a site takes it.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use common::{JobSpec, Place, Program};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;
use uuid::Uuid;

use crate::sandbox::{self, Reach};
use crate::{Account, Confinement, Dirs, shebang};

/// Could this job start here, as that account and under that confinement? The error is a short cause.
pub fn vet(
    dirs: &Dirs,
    spec: &JobSpec,
    account: Option<&Account>,
    confinement: Option<&Confinement>,
) -> Result<(), String> {
    spec.validate().map_err(|error| error.to_string())?;
    if confinement.is_some() {
        can_confine_as(account)?;
    }
    let view = View(confinement.map(|confinement| Reach::new(dirs, confinement)));
    let account = sandbox::account_for(account, confinement.is_some());
    Account::act(account.as_ref(), || view.job(spec))
        .map_err(|error| format!("cannot act as the job's account: {error}"))?
}

/// Leaves a token in `dir`. A site that can read it there shares the directory with this one.
pub fn write_proof(dir: &Path, proof: Uuid, account: Option<&Account>) -> io::Result<()> {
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
    match Account::act(account, || fs::remove_file(proof_path(dir, proof)))? {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

fn can_confine_as(account: Option<&Account>) -> Result<(), String> {
    sandbox::check(sandbox::account_for(account, true).is_some())
}

fn proof_path(dir: &Path, proof: Uuid) -> PathBuf {
    dir.join(format!(".gridlb-{proof}"))
}

fn holds_proof(dir: &Path, proof: Uuid) -> bool {
    head(&proof_path(dir, proof)).is_ok_and(|text| text == proof.to_string())
}

/// The start of a file. Does not wait on a pipe.
fn head(path: &Path) -> io::Result<String> {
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
struct View(Option<Reach>);

impl View {
    fn job(&self, spec: &JobSpec) -> Result<(), String> {
        match &spec.program {
            Program::Path(path) => {
                self.program(path)?;
                if let Some(line) = shebang::parse(&head(path).unwrap_or_default()) {
                    self.interpreter(line, spec)?;
                }
            }
            Program::Script { text, .. } => {
                self.interpreter(shebang::parse(text).unwrap_or((shebang::SHELL, None)), spec)?;
            }
        }
        for path in &spec.needs {
            self.check(path, Access::READ_OK, "read")?;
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

    fn interpreter(&self, (path, argument): (&str, Option<&str>), spec: &JobSpec) -> Result<(), String> {
        let path = match &spec.place {
            Place::InPlace { dir, .. } => dir.join(path),
            Place::Fresh if path.starts_with('/') => path.into(),
            Place::Fresh => return Err(format!("the interpreter {path} is not an absolute path")),
        };
        self.program(&path)?;
        let name = argument.filter(|name| !name.starts_with('-') && !name.contains([' ', '=', '/']));
        let Some(name) = name.filter(|_| path.ends_with("env")) else { return Ok(()) };
        // Only the first match will do: `env` would pass over one that is closed, and run another.
        let search = spec.env.get("PATH").map_or("/bin:/usr/bin", String::as_str);
        let mut found = search.split(':').map(|dir| Path::new(dir).join(name));
        match found.find(|path| path.is_absolute() && path.is_file()) {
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
