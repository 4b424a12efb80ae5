//! The agent's options, which each agent records for the next `start`.
//!
//! A restart that forgot `--slurm` or `--cores` would run jobs where their owner did not mean them to.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, Result};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, ValueHint};

use crate::agent::AgentArgs;
use crate::output::{self, text};

/// Each word ends with a NUL, as in a command line. The user service starts only where this file is.
const FILE: &str = "options";

#[derive(Debug, Default)]
pub struct KeptOptions(Vec<OsString>);

impl KeptOptions {
    /// With paths made absolute, and without the token, which is a secret and needed only once.
    pub fn typed(matches: &ArgMatches) -> Self {
        let mut words = Vec::new();
        for option in AgentArgs::augment_args(clap::Command::default()).get_arguments() {
            let (id, long) = (option.get_id().as_str(), option.get_long().unwrap_or_default());
            if ["join", "detach"].contains(&id) || matches.value_source(id) != Some(ValueSource::CommandLine)
            {
                continue;
            }
            for value in matches.get_raw(id).into_iter().flatten() {
                let mut word = OsString::from(format!("--{long}"));
                if option.get_action().takes_values() {
                    let path = std::path::absolute(value)
                        .ok()
                        .filter(|_| option.get_value_hint() == ValueHint::AnyPath);
                    word.push("=");
                    word.push(path.as_deref().map_or(value, Path::as_os_str));
                }
                words.push(word);
            }
        }
        Self(words)
    }

    /// These, or with none, those of the last start.
    pub fn or_last(self, dir: &Path) -> Result<Self> {
        let last = Self::load(dir)?;
        let shown: Vec<_> = last.0.iter().map(|word| text::quote(&word.to_string_lossy())).collect();
        if !last.is_empty() && self.0 != last.0 {
            let verb = if self.is_empty() { "using" } else { "replacing" };
            output::notice(format!("{verb} the options of the last start: {}", shown.join(" ")));
        }
        Ok(if self.is_empty() { last } else { self })
    }

    fn load(dir: &Path) -> Result<Self> {
        let path = dir.join(FILE);
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read.with_context(|| {
                format!("cannot read {}: remove it, and give the options again", text::path(&path))
            })?,
        };
        let words = bytes.split(|&byte| byte == 0).filter(|word| !word.is_empty());
        Ok(Self(words.map(|word| OsString::from_vec(word.into())).collect()))
    }

    /// A failure must not stop the site, which may be starting on a full disk.
    pub fn save(&self, dir: &Path) {
        let bytes: Vec<u8> = self.0.iter().flat_map(|word| [word.as_bytes(), b"\0"].concat()).collect();
        let path = dir.join(FILE);
        if !std::fs::read(&path).is_ok_and(|kept| kept == bytes)
            && let Err(error) = site_agent::replace(&path, &bytes)
        {
            tracing::warn!(%error, "cannot record the options: give them again at the next start");
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn words(&self) -> &[OsString] {
        &self.0
    }
}
