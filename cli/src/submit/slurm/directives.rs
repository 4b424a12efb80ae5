//! Hands out a header's directives, and gathers every fault so that the user sees them all at once.

use anyhow::{Result, bail};

use super::header::{SbatchDirective, SbatchHeader};
use super::sbatch_options::{self, OptionSupport};

pub struct PendingDirectives<'a> {
    script: &'a str,
    header: SbatchHeader,
}

impl<'a> PendingDirectives<'a> {
    pub fn new(script: &'a str, header: SbatchHeader) -> Self {
        Self { script, header }
    }

    /// The directive's value, if the script has it and `parse` accepts it.
    pub fn take<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let SbatchDirective { line, value } = self.header.directives.remove(name)?;
        let equals = if value.is_empty() { "" } else { "=" };
        parse(&value).map_err(|why| self.refuse(line, format!("--{name}{equals}{value}: {why}"))).ok()
    }

    /// Forgets directives that the command line overrides, even those that could not be honoured.
    pub fn drop_if(&mut self, overridden: bool, names: &[&str]) {
        self.header.directives.retain(|name, _| !(overridden && names.contains(name)));
    }

    pub fn refuse(&mut self, line: usize, fault: String) {
        self.header.faults.push((line, fault));
    }

    /// Judges the directives that nothing took. Returns a notice of those that make no difference.
    pub fn finish(mut self) -> Result<Option<String>> {
        let mut ignored = Vec::new();
        for (name, line) in
            self.header.directives.iter().map(|(name, at)| (*name, at.line)).collect::<Vec<_>>()
        {
            match sbatch_options::by_name(name).map_or(OptionSupport::Ignored, |option| option.support) {
                OptionSupport::Redundant => {}
                OptionSupport::Refused(why) => _ = self.take(name, |_| Err::<(), _>(why.into())),
                OptionSupport::Mapped | OptionSupport::Ignored => ignored.push((line, name)),
            }
        }
        let Self { script, header: SbatchHeader { mut faults, .. } } = self;
        if !faults.is_empty() {
            faults.sort();
            let faults: Vec<_> =
                faults.iter().map(|(line, fault)| format!("{script}, line {line}: {fault}")).collect();
            bail!(faults.join("\n"));
        }
        ignored.sort();
        let ignored: Vec<_> = ignored.iter().map(|(line, name)| format!("--{name} (line {line})")).collect();
        Ok((!ignored.is_empty()).then(|| format!("{script}: gridlb ignores {}", ignored.join(", "))))
    }
}
