//! sbatch's options, and what becomes of each here.

use OptionSupport::{Ignored, Mapped, Redundant, Refused};
use ValueRule::{Attached, Nothing, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueRule {
    Nothing,
    Value,
    /// A value may follow `=`.
    Attached,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptionSupport {
    Mapped,
    /// It asks for what gridlb does anyway.
    Redundant,
    /// The job's results do not depend on it, so it gets a notice.
    Ignored,
    /// With the cause and the next step.
    Refused(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub struct SbatchOption {
    pub name: &'static str,
    pub value_rule: ValueRule,
    pub support: OptionSupport,
}

const NO_EQUIVALENT: OptionSupport = Refused("gridlb has nothing like it: remove the line");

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
    (Refused("a job gets no warning before its time limit: remove the line"), Value, "signal"),
    (Refused("the script is the command: use `gridlb submit -- sh -c COMMAND`"), Value, "wrap"),
    (Refused("`submit` does not wait: remove the line, and use `gridlb run`"), Nothing, "wait/W"),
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

fn all() -> impl Iterator<Item = (SbatchOption, &'static str)> {
    GROUPS.iter().flat_map(|&(support, value_rule, names)| {
        names.split(' ').map(move |entry| {
            let (name, letter) = entry.split_once('/').unwrap_or((entry, ""));
            (SbatchOption { name, value_rule, support }, letter)
        })
    })
}

/// As with sbatch, any start of a name will do if no other shares it.
pub fn by_name(given: &str) -> Result<SbatchOption, String> {
    let name = ALIASES.iter().find(|(alias, _)| *alias == given).map_or(given, |(_, name)| name);
    let near: Vec<SbatchOption> =
        all().map(|(option, _)| option).filter(|option| option.name.starts_with(name)).collect();
    match (near.iter().find(|option| option.name == name), near.as_slice()) {
        (Some(option), _) | (None, [option]) => Ok(*option),
        (None, []) => Err(format!("--{given} is not an option of sbatch: check its spelling, or remove it")),
        (None, [one, other, ..]) => {
            Err(format!("--{given} could be --{} or --{}: write it in full", one.name, other.name))
        }
    }
}

pub fn by_letter(given: char) -> Result<SbatchOption, String> {
    let found = all().find(|(_, letter)| letter.starts_with(given)).map(|(option, _)| option);
    found.ok_or_else(|| format!("-{given} is not an option of sbatch: check it, or remove it"))
}
