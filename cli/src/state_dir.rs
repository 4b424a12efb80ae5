//! Which site a command means.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// `--dir`, else `GRIDLB_DIR`, else a directory for this host, since homes are often shared.
pub fn choose(given: Option<PathBuf>) -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(dir) = given.or_else(|| variable("GRIDLB_DIR")) {
        return Ok(std::path::absolute(&dir).unwrap_or(dir));
    }
    let state = variable("XDG_STATE_HOME")
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env::home_dir().filter(|home| home.is_absolute())?.join(".local/state")))
        .context("this account has no home directory: choose a state directory with --dir or GRIDLB_DIR")?;
    let host = rustix::system::uname().nodename().to_string_lossy().replace('/', "_");
    Ok(state.join("gridlb").join(host))
}
