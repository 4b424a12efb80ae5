//! Every option of `sbatch`, and whether gridlb supports it.

use OptionSupport::{Ignored, Mapped, Redundant, Refused};
use ValueRule::{Attached, Nothing, Value};

use crate::header::HeaderError;

/// Whether an option takes a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ValueRule {
    /// It takes none.
    Nothing,
    /// It needs one, after `=` or as the next word.
    Value,
    /// It may have one, but only after `=`.
    Attached,
}

/// What gridlb does with an option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptionSupport {
    /// It becomes one of gridlb's own options.
    Mapped,
    /// It asks for what gridlb does anyway.
    Redundant,
    /// The job's results do not depend on it, so the user only gets a notice.
    Ignored,
    /// The submit fails.
    Refused(OptionRefusal),
}

/// Why an option is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptionRefusal {
    /// A job gets no signal ahead of its time limit.
    NoWarningSignal,
    /// The option gives a command, where the script is one already.
    SecondCommand,
    /// A submit does not wait for its job.
    NoWaiting,
    NoEquivalent,
}

/// One option of `sbatch`.
#[derive(Clone, Copy, Debug)]
pub struct SbatchOption {
    /// The full long name, without its hyphens.
    pub name: &'static str,
    pub(crate) value_rule: ValueRule,
    pub support: OptionSupport,
}

const NO_EQUIVALENT: OptionSupport = Refused(OptionRefusal::NoEquivalent);

/// Options that are alike, each as `name` or `name/letter`.
const GROUPS: &[(OptionSupport, ValueRule, &str)] = &[
    (
        Mapped,
        Value,
        "array/a begin/b chdir/D clusters/M constraint/C cpus-per-gpu cpus-per-task/c dependency/d error/e \
         exclude/x export gpus/G gpus-per-node gpus-per-task gres input/i job-name/J mem mem-per-cpu \
         mem-per-gpu mincpus nodelist/w nodes/N ntasks/n ntasks-per-gpu ntasks-per-node open-mode output/o \
         partition/p priority time/t",
    ),
    (Mapped, Attached, "exclusive nice propagate"),
    (Mapped, Nothing, "hold/H"),
    (Redundant, Nothing, "contiguous ignore-pbs no-requeue parsable quiet/Q use-min-nodes verbose/v"),
    (
        Ignored,
        Value,
        "account/A acctg-freq comment core-spec/S cores-per-socket cpu-freq delay-boot distribution/m extra \
         extra-node-info/B gpu-bind gpu-freq gres-flags hint kill-on-invalid-dep mail-type mail-user mcs-label \
         mem-bind network ntasks-per-core ntasks-per-socket prefer profile qos/q sockets-per-node switches \
         thread-spec threads-per-core time-min tmp tres-bind wait-all-nodes wckey",
    ),
    (Ignored, Attached, "get-user-env no-kill/k"),
    (Ignored, Nothing, "overcommit/O oversubscribe/s requeue spread-job"),
    (Refused(OptionRefusal::NoWarningSignal), Value, "signal"),
    (Refused(OptionRefusal::SecondCommand), Value, "wrap"),
    (Refused(OptionRefusal::NoWaiting), Nothing, "wait/W"),
    (
        NO_EQUIVALENT,
        Value,
        "batch bb bbf cluster-constraint container container-id deadline export-file gid gpus-per-socket \
         licenses/L nodefile/F reservation tres-per-task uid",
    ),
    (NO_EQUIVALENT, Nothing, "reboot test-only"),
];

/// Names that older versions of Slurm took.
const ALIASES: [(&str, &str); 3] =
    [("workdir", "chdir"), ("tasks-per-node", "ntasks-per-node"), ("cluster", "clusters")];

/// Each option, with its letter or else an empty string.
fn all() -> impl Iterator<Item = (SbatchOption, &'static str)> {
    GROUPS.iter().flat_map(|&(support, value_rule, names)| {
        names.split(' ').map(move |entry| {
            let (name, letter) = entry.split_once('/').unwrap_or((entry, ""));
            (SbatchOption { name, value_rule, support }, letter)
        })
    })
}

/// Finds an option by its long name. As with `sbatch`, any start of a name will do if no other shares it.
pub fn by_name(given: &str) -> Result<SbatchOption, HeaderError> {
    let name = ALIASES.iter().find(|(alias, _)| *alias == given).map_or(given, |(_, name)| name);
    let matches: Vec<SbatchOption> =
        all().map(|(option, _)| option).filter(|option| option.name.starts_with(name)).collect();
    match (matches.iter().find(|option| option.name == name), matches.as_slice()) {
        (Some(option), _) | (None, [option]) => Ok(*option),
        (None, []) => Err(HeaderError::UnknownName(given.into())),
        (None, [one, other, ..]) => {
            Err(HeaderError::AmbiguousName { given: given.into(), one: one.name, other: other.name })
        }
    }
}

pub(crate) fn by_letter(given: char) -> Result<SbatchOption, HeaderError> {
    let found = all().find(|(_, letter)| letter.starts_with(given)).map(|(option, _)| option);
    found.ok_or(HeaderError::UnknownLetter(given))
}
