//! Saves the agent's options, which stay in force from one start to the next until they are changed or dropped.
//!
//! A restart that forgot `--slurm` or `--cores` would run jobs where their owner did not mean them to.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, ValueHint};

use crate::agent::AgentArgs;
use crate::output::text;

/// The file in the state directory that holds the options. Each word in it ends with a NUL.
const OPTIONS_FILE: &str = "options";
/// These options apply to one start only. The token of `--join` is also a secret.
const NOT_SAVED: [&str; 4] = ["join", "detach", "unset", "reset"];

/// A list of the agent's options. It is in the order of the help, so that two lists of the same options are equal.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SavedOptions(Vec<SavedOption>);

/// One use of an option. A flag has no value.
#[derive(Clone, Debug, PartialEq)]
struct SavedOption {
    name: String,
    value: Option<OsString>,
}

/// What `--unset` drops: every value of an option, or just one.
#[derive(Clone, Debug)]
pub struct UnsetOption(SavedOption);

impl SavedOptions {
    /// Returns the options that were given on this command line.
    pub fn typed(matches: &ArgMatches) -> Self {
        let mut typed = Vec::new();
        for option in saveable_options() {
            let id = option.get_id().as_str();
            if matches.value_source(id) == Some(ValueSource::CommandLine) {
                for value in matches.get_raw(id).into_iter().flatten() {
                    typed
                        .push(SavedOption::new(&option, option.get_action().takes_values().then_some(value)));
                }
            }
        }
        Self(typed)
    }

    pub fn load(dir: &Path) -> Result<Self> {
        let path = dir.join(OPTIONS_FILE);
        let bytes = match std::fs::read(&path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                Vec::new()
            }
            read => read.with_context(|| {
                format!("cannot read {}: give the options again, with --reset", text::path(&path))
            })?,
        };
        Ok(Self(
            bytes
                .split(|&byte| byte == 0)
                .filter(|word| !word.is_empty())
                .map(SavedOption::from_word)
                .collect(),
        ))
    }

    /// Drops the options that `unset` names, and puts each `typed` option in place of its earlier values.
    pub fn with_changes(mut self, typed: &Self, unset: &[UnsetOption]) -> Result<Self> {
        for UnsetOption(unwanted) in unset {
            // A mistyped `--unset trust=lab` must not leave the site trusted without a word.
            if unwanted.value.is_some() && !self.0.iter().any(|saved| saved.is_named_by(unwanted)) {
                bail!("cannot unset {unwanted}, which is not among the kept options: {self}");
            }
        }
        self.0.retain(|saved| !unset.iter().any(|UnsetOption(unwanted)| saved.is_named_by(unwanted)));
        let mut replaced: Vec<_> = typed.0.iter().map(SavedOption::key).collect();
        // An option wins over its key in a file, but a file that is named now wins over what was typed before.
        if let Some(file) =
            typed.0.iter().find(|saved| saved.name == "config").and_then(|saved| saved.value.as_ref())
        {
            replaced.extend(site_agent::Options::keys_in(Path::new(file)));
        }
        self.0.retain(|saved| !replaced.contains(&saved.key()));
        self.0.extend(typed.0.iter().cloned());
        let order = saveable_options();
        self.0.sort_by_key(|saved| order.iter().position(|option| option.get_long() == Some(&saved.name)));
        Ok(self)
    }

    /// Returns the options that are in this list and not in `other`.
    pub fn without(&self, other: &Self) -> Self {
        Self(self.0.iter().filter(|saved| !other.0.contains(saved)).cloned().collect())
    }

    /// Writes the options to `dir`. A failure is only logged, since the site must start even on a full disk.
    pub fn save(&self, dir: &Path) {
        let bytes: Vec<u8> = self.words().flat_map(|word| [word.as_bytes(), b"\0"].concat()).collect();
        let path = dir.join(OPTIONS_FILE);
        if !std::fs::read(&path).is_ok_and(|saved| saved == bytes)
            && let Err(error) = files::write_atomically(&path, &bytes)
        {
            tracing::warn!(%error, "cannot record the options: give this change again at the next start");
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn words(&self) -> impl Iterator<Item = OsString> {
        self.0.iter().map(SavedOption::word)
    }
}

impl fmt::Display for SavedOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<_> = self.0.iter().map(SavedOption::to_string).collect();
        if shown.is_empty() { f.write_str("none") } else { f.write_str(&shown.join(" ")) }
    }
}

impl SavedOption {
    /// A path is made absolute, since the next start may be in another directory.
    fn new(option: &Arg, value: Option<&OsStr>) -> Self {
        let value = value.map(|value| match std::path::absolute(value) {
            Ok(path) if option.get_value_hint() == ValueHint::AnyPath => path.into(),
            _ => value.to_owned(),
        });
        Self { name: option.get_long().unwrap_or_default().into(), value }
    }

    fn from_word(word: &[u8]) -> Self {
        let mut parts = word.strip_prefix(b"--").unwrap_or(word).splitn(2, |&byte| byte == b'=');
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default()).into();
        Self { name, value: parts.next().map(|value| OsStr::from_bytes(value).into()) }
    }

    fn word(&self) -> OsString {
        let mut word = OsString::from(format!("--{}", self.name));
        if let Some(value) = &self.value {
            word.push("=");
            word.push(value);
        }
        word
    }

    /// Returns the key of the config file that this option sets. Each label has its own, so one label does not
    /// replace another.
    fn key(&self) -> String {
        match self.name.as_str() {
            "label" => {
                let label = self.value.as_deref().unwrap_or_default().to_string_lossy();
                format!("labels.{}", label.split('=').next().unwrap_or_default())
            }
            "neighbour" => "neighbours".into(),
            "guest-port" => "guest_ports".into(),
            "partition" | "account" => format!("slurm.{}", self.name),
            name => name.replace('-', "_"),
        }
    }

    fn is_named_by(&self, unwanted: &Self) -> bool {
        match (&self.value, &unwanted.value) {
            _ if self.name != unwanted.name => false,
            (_, None) => true,
            _ if self.name == "label" => self.key() == unwanted.key(),
            // They are compared as paths, so that a slash at the end makes no difference.
            (value, Some(unwanted)) => value.as_deref().map(Path::new) == Some(Path::new(unwanted)),
        }
    }
}

impl fmt::Display for SavedOption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::quote(&self.word().to_string_lossy()))
    }
}

impl FromStr for UnsetOption {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let SavedOption { name, value } = SavedOption::from_word(text.as_bytes());
        let options = saveable_options();
        let is_named = |option: &&Arg| {
            option.get_long() == Some(&name) || option.get_all_aliases().unwrap_or_default().contains(&&*name)
        };
        let Some(option) = options.iter().find(is_named) else {
            let names: Vec<_> = options.iter().filter_map(Arg::get_long).collect();
            bail!("give one of {}", names.join(", "));
        };
        Ok(Self(SavedOption::new(option, value.as_deref())))
    }
}

fn saveable_options() -> Vec<Arg> {
    let command = AgentArgs::augment_args(clap::Command::default());
    command.get_arguments().filter(|option| !NOT_SAVED.contains(&option.get_id().as_str())).cloned().collect()
}
