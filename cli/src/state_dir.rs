//! Which site a command means.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use site_agent::StateDir;

/// Where the system service keeps its site.
const SYSTEM: &str = "/var/lib/gridlb";

/// The site to call: [`own`], but the system service's for a user who names none and has none.
pub fn choose(given: Option<PathBuf>) -> Result<PathBuf> {
    if let Some(dir) = named(given) {
        return Ok(dir);
    }
    let own = usual();
    let has_own = own.as_deref().is_ok_and(StateDir::has_site);
    if !has_own && StateDir::has_site(Path::new(SYSTEM)) { Ok(SYSTEM.into()) } else { own }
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
