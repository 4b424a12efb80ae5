//! Which of the submitter's variables a job gets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result};
use common::BadJob;
use runner::EnclosingJob;

use crate::output;

/// A job gets these wherever it runs.
const ESSENTIAL_VARIABLES: [&str; 4] = ["PATH", "LANG", "LANGUAGE", "TZ"];
/// These name an active Python environment, without which the job must not run.
const PYTHON_ENV_VARIABLES: [&str; 2] = ["VIRTUAL_ENV", "CONDA_PREFIX"];

/// One `--env`. Without a value it copies the submitter's.
#[derive(Clone, Debug)]
pub struct EnvOption {
    pub name: String,
    pub value: Option<String>,
}

impl EnvOption {
    pub fn set(name: &str, value: impl Into<String>) -> Self {
        Self { name: name.into(), value: Some(value.into()) }
    }
}

impl FromStr for EnvOption {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
        if name.is_empty() {
            anyhow::bail!("{}: write --env NAME=VALUE", BadJob::Variable(text.into()));
        }
        Ok(Self { name: name.into(), value: value.map(Into::into) })
    }
}

/// Whether a job in a fresh directory gets the variable without asking for it.
pub fn is_essential(name: &str) -> bool {
    ESSENTIAL_VARIABLES.contains(&name) || PYTHON_ENV_VARIABLES.contains(&name) || name.starts_with("LC_")
}

/// Returns the job's environment. A job that runs in place gets all of the submitter's, but for what gridlb set
/// for an enclosing job. Any other job gets only the essential variables. Then `options` are applied.
pub fn build(
    submitter_env: BTreeMap<OsString, OsString>,
    enclosing: &EnclosingJob,
    workdir: Option<&Path>,
    options: Vec<EnvOption>,
) -> Result<BTreeMap<String, String>> {
    let wanted = |name: &str| match workdir {
        Some(_) => !runner::SECRET_VARIABLES.contains(&name) && !name.is_empty() && !name.contains('='),
        None => is_essential(name),
    };
    let mut env = BTreeMap::new();
    for (name, value) in submitter_env.iter().filter(|(name, _)| wanted(&name.to_string_lossy())) {
        match name.to_str().zip(value.to_str()) {
            Some((name, _)) if enclosing.was_given(name, value) => {
                // The enclosing job's home is deleted when that job ends, and programs expect to have one.
                if name == "HOME"
                    && let Some(home) = runner::own_home()
                {
                    env.insert(name.into(), home);
                }
            }
            Some((name, value)) => {
                env.insert(name.into(), value.into());
            }
            None => output::notice(format!("the variable {name:?} is not UTF-8, so the job does not get it")),
        }
    }
    if let Some(dir) = workdir {
        env.insert("PWD".into(), dir.to_string_lossy().into());
    }
    for EnvOption { name, value } in options {
        let value = value
            .or_else(|| Some(submitter_env.get(OsStr::new(&name))?.to_str()?.to_owned()))
            .with_context(|| format!("{name} is not set here, or is not UTF-8: write --env {name}=VALUE"))?;
        env.insert(name, value);
    }
    Ok(env)
}

/// Returns the Python environments that a site must have. One that has been deleted is left out, since it would
/// keep the job from running anywhere.
pub fn needs(env: &BTreeMap<String, String>) -> Vec<PathBuf> {
    let prefixes = PYTHON_ENV_VARIABLES.iter().filter_map(|name| env.get(*name)).map(PathBuf::from);
    prefixes.filter(|path| path.is_absolute() && path.exists()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn env(workdir: Option<&str>, options: &[&str]) -> Result<String> {
        let submitter_env =
            [("PATH", "/bin"), ("LC_ALL", "C"), ("PWD", "/old"), ("SECRET", "s"), ("GRIDLB_JOIN", "t")];
        let submitter_env = submitter_env.map(|(name, value)| (name.into(), value.into())).into();
        let env = build(
            submitter_env,
            &EnclosingJob::default(),
            workdir.map(Path::new),
            options.iter().map(|text| text.parse().unwrap()).collect(),
        )?;
        Ok(env.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_fresh_job_gets_the_path_the_locale_and_what_was_asked_for() {
        assert_eq!(env(None, &[]).unwrap(), "LC_ALL=C PATH=/bin");
        assert_eq!(env(None, &["SECRET", "PATH=a=b"]).unwrap(), "LC_ALL=C PATH=a=b SECRET=s");
        assert!(env(None, &["UNSET"]).is_err());
    }

    #[test]
    fn a_job_in_place_gets_everything_with_its_own_directory() {
        assert_eq!(env(Some("/new"), &[]).unwrap(), "LC_ALL=C PATH=/bin PWD=/new SECRET=s");
    }
}
