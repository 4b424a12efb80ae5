//! Which site a command means.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use site_agent::StateDir;

/// Where the system service keeps its site.
const SYSTEM: &str = "/var/lib/gridlb";

/// The site to call.
pub fn choose(given: Option<PathBuf>) -> Result<PathBuf> {
    if means_system(&given) { Ok(SYSTEM.into()) } else { own(given) }
}

/// Whether the user names no site and has none, on a machine whose system service has one.
pub fn means_system(given: &Option<PathBuf>) -> bool {
    named(given.clone()).is_none()
        && StateDir::has_site(Path::new(SYSTEM))
        && !usual().is_ok_and(|own| StateDir::has_site(&own))
}

/// The site to run: `--dir`, else `GRIDLB_DIR`, else a directory for this host, since homes are often shared.
pub fn own(given: Option<PathBuf>) -> Result<PathBuf> {
    named(given).map_or_else(usual, Ok)
}

fn named(given: Option<PathBuf>) -> Option<PathBuf> {
    given.or_else(|| variable("GRIDLB_DIR")).map(|dir| std::path::absolute(&dir).unwrap_or(dir))
}

fn usual() -> Result<PathBuf> {
    let home =
        || variable("HOME").or_else(|| runner::own_home().map(Into::into)).filter(|home| home.is_absolute());
    let state = variable("XDG_STATE_HOME")
        .filter(|path| path.is_absolute())
        .or_else(|| Some(home()?.join(".local/state")))
        .context("this account has no home directory: choose a state directory with --dir or GRIDLB_DIR")?;
    let host = rustix::system::uname().nodename().to_string_lossy().replace('/', "_");
    Ok(state.join("gridlb").join(host))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
