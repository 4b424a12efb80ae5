//! Holds a run back while a mount that its start needs does not answer.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use common::{Program, WorkingDirectory};

use crate::keeper::run_control::RunControl;
use crate::sandbox::SYSTEM_PATHS;
use crate::{HungMount, Launch, check_mounts, shebang};

/// This is long enough for a file server to restart, so that a short outage does not fail every task in the queue.
const MOUNT_WAIT_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Waits until the mounts that a launch needs answer, or the run is asked to stop.
pub(super) fn wait_for_mounts(launch: &Launch, control: &RunControl) -> Result<(), HungMount> {
    let began = Instant::now();
    while let Err(hung) = check(launch) {
        if control.instead_of_starting().is_some() {
            break;
        }
        if began.elapsed() > MOUNT_WAIT_TIMEOUT {
            return Err(hung);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

fn check(launch: &Launch) -> Result<(), HungMount> {
    match &launch.spec.program {
        Program::Path(path) => check_mounts(path)?,
        Program::Script { text, .. } => {
            check_mounts(shebang::parse(text).map_or(shebang::SHELL, |(path, _)| path).as_ref())?;
        }
    }
    if let WorkingDirectory::InPlace { dir, .. } = &launch.spec.place {
        check_mounts(dir)?;
    }
    if let Some(confinement) = &launch.confinement {
        // A guest's sandbox is built without the paths that hang, which would then read as missing.
        let roots = confinement.shared.iter().map(PathBuf::as_path).chain(SYSTEM_PATHS.map(Path::new));
        roots.filter(|root| mentions(launch, root)).try_for_each(check_mounts)?;
    }
    let outputs = launch.redirect.iter().flat_map(|files| files.stderr.iter().chain([&files.stdout]));
    outputs.filter(|path| path.is_absolute()).try_for_each(|path| check_mounts(path))
}

/// Whether the job's arguments or its script have this path in them.
fn mentions(launch: &Launch, path: &Path) -> bool {
    let script = match &launch.spec.program {
        Program::Script { text, .. } => Some(text),
        Program::Path(_) => None,
    };
    let path = path.to_string_lossy();
    launch.spec.args.iter().chain(&launch.line).chain(script).any(|text| text.contains(&*path))
}
