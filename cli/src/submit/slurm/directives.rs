//! Hands out a script's directives one by one, and gathers every fault so that the user sees them all at once.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use slurm_dialect::header::{SbatchDirective, SbatchHeader};
use slurm_dialect::sbatch_options::{self, OptionRefusal, OptionSupport};
use slurm_dialect::values::SbatchValueError;

/// The directives of a script that have not yet been applied to the job.
pub struct PendingDirectives<'a> {
    script_path: &'a str,
    directives: BTreeMap<&'static str, SbatchDirective>,
    /// The messages for the user so far, each with its line.
    faults: Vec<(usize, String)>,
}

impl<'a> PendingDirectives<'a> {
    pub fn new(script_path: &'a str, header: SbatchHeader) -> Self {
        let faults = header.faults.iter().map(|(line, fault)| (*line, fault.to_string())).collect();
        Self { script_path, directives: header.directives, faults }
    }

    /// Returns the directive's value, if the script has it and `parse` accepts it. An error becomes a fault.
    pub fn take<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Option<T> {
        let directive = self.directives.remove(name)?;
        match parse(&directive.value) {
            Ok(value) => Some(value),
            Err(error) => {
                let why = match error.downcast_ref() {
                    Some(fault) => format!("{error}: {}", advice_on_value(fault)),
                    None => error.to_string(),
                };
                self.refuse_directive(name, &directive, &why);
                None
            }
        }
    }

    /// Like [`Self::take`], for a parser with an error type of its own.
    pub fn parse<T, E>(&mut self, name: &str, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T>
    where
        anyhow::Error: From<E>,
    {
        self.take(name, |text| Ok(parse(text)?))
    }

    /// Forgets these directives, even those that could not be honoured, if the command line overrides them.
    pub fn drop_if(&mut self, is_overridden: bool, names: &[&str]) {
        if is_overridden {
            self.directives.retain(|name, _| !names.contains(name));
        }
    }

    pub fn refuse(&mut self, line: usize, fault: String) {
        self.faults.push((line, fault));
    }

    /// Fails with every fault, including the unsupported directives that are left. Otherwise it returns a notice
    /// of the directives that gridlb ignores.
    pub fn finish(mut self) -> Result<Option<String>> {
        let mut ignored = Vec::new();
        for (name, directive) in std::mem::take(&mut self.directives) {
            match sbatch_options::by_name(name).map_or(OptionSupport::Ignored, |option| option.support) {
                OptionSupport::Redundant => {}
                OptionSupport::Refused(why) => self.refuse_directive(name, &directive, describe_refusal(why)),
                OptionSupport::Mapped | OptionSupport::Ignored => ignored.push((directive.line, name)),
            }
        }
        let Self { script_path, mut faults, .. } = self;
        if !faults.is_empty() {
            faults.sort();
            let faults: Vec<_> =
                faults.iter().map(|(line, fault)| format!("{script_path}, line {line}: {fault}")).collect();
            bail!(faults.join("\n"));
        }
        if ignored.is_empty() {
            return Ok(None);
        }
        ignored.sort();
        let ignored: Vec<_> = ignored.iter().map(|(line, name)| format!("--{name} (line {line})")).collect();
        Ok(Some(format!("{script_path}: gridlb ignores {}", ignored.join(", "))))
    }

    fn refuse_directive(&mut self, name: &str, SbatchDirective { line, value }: &SbatchDirective, why: &str) {
        let equals = if value.is_empty() { "" } else { "=" };
        self.refuse(*line, format!("--{name}{equals}{value}: {why}"));
    }
}

fn advice_on_value(fault: &SbatchValueError) -> &'static str {
    match fault {
        SbatchValueError::Time => "write minutes, HOURS:MM:SS or DAYS-HOURS:MM:SS",
        SbatchValueError::Count => "write a whole number from 1",
        SbatchValueError::Integer => "write it like 10",
        SbatchValueError::GpuCount => "write it like 2 or a100:2",
        SbatchValueError::SeveralResources => "keep one",
        SbatchValueError::UnknownResource => "remove the line, or ask with --gpus",
        SbatchValueError::DependencyKind => "write afterok:ID, or give --after",
        SbatchValueError::JobId(_) => "give one with --after",
    }
}

fn describe_refusal(refusal: OptionRefusal) -> &'static str {
    match refusal {
        OptionRefusal::NoWarningSignal => "a job gets no warning before its time limit: remove the line",
        OptionRefusal::SecondCommand => "the script is the command: use `gridlb submit -- sh -c COMMAND`",
        OptionRefusal::NoWaiting => "`submit` does not wait: remove the line, and use `gridlb run`",
        OptionRefusal::NoEquivalent => "gridlb has nothing like it: remove the line",
    }
}
