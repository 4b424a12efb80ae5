//! The file that a background agent logs to.

use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::output::text;

/// A log that is larger than this is renamed at the next start, and a new one is begun.
const ROTATE_AT_BYTES: u64 = 8 << 20;

/// The log of the agent that is being started.
pub struct AgentLog {
    pub path: PathBuf,
    /// The offset at which this agent's lines begin.
    start: usize,
}

impl AgentLog {
    pub fn open(dir: &Path) -> Result<(Self, File)> {
        let path = dir.join("agent.log");
        let failed = || format!("cannot write {}: check that its disk has room", text::path(&path));
        if path.metadata().is_ok_and(|log| log.len() > ROTATE_AT_BYTES) {
            fs::rename(&path, dir.join("agent.log.old")).with_context(failed)?;
        }
        let file = site_agent::private_file().append(true).open(&path).with_context(failed)?;
        let start = file.metadata().with_context(failed)?.len() as usize;
        Ok((Self { path, start }, file))
    }

    /// Returns the error with which the agent exited, if it logged one.
    pub fn failure_message(&self) -> Option<String> {
        let all = fs::read(&self.path).ok()?;
        let said = format!("\n{}", String::from_utf8_lossy(all.get(self.start..)?).trim_end());
        // The JSON log has no such line, and ends with the cause.
        let (_, cause) = said.rsplit_once("\ngridlb: ").or_else(|| said.rsplit_once('\n'))?;
        (!cause.is_empty()).then(|| cause.replace("\n  ", "\n"))
    }
}

impl fmt::Display for AgentLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::path(&self.path))
    }
}
