//! The patterns that name a job's output files, as under "filename pattern" in sbatch(1).

use crate::TaskIdentity;

/// What `%a` gives outside an array: Slurm's `NO_VAL`.
const NO_INDEX: u64 = 4_294_967_294;
/// Slurm pads no number to more digits than this.
const MAX_WIDTH: usize = 10;

/// The file name that a pattern gives for one task.
#[derive(Debug, PartialEq, Eq)]
pub struct ExpandedPattern {
    pub name: String,
    /// Whether the name holds the task's id, so that no other task of the same site gets it.
    pub is_unique_to_task: bool,
}

/// The pattern for a script that has no `--output`.
pub fn default(is_array: bool) -> &'static str {
    if is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" }
}

/// Whether the text stands for itself, whatever the task.
pub fn is_literal(text: &str) -> bool {
    !text.contains(['%', '\\'])
}

/// Replaces each symbol by its value. An unknown symbol stays as it is, and a backslash turns all of them off.
pub fn expand(pattern: &str, task: &TaskIdentity) -> ExpandedPattern {
    if pattern.contains('\\') {
        return ExpandedPattern { name: pattern.replace('\\', ""), is_unique_to_task: false };
    }
    let mut name = String::new();
    let mut symbols = String::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        name.push_str(before);
        let (width, tail) = after.split_at(after.bytes().take_while(u8::is_ascii_digit).count());
        let mut tail = tail.chars();
        let symbol = tail.next();
        symbols.extend(symbol);
        let value = symbol.and_then(|symbol| symbol_value(symbol, width.parse().unwrap_or(0), task));
        rest = if value.is_some() { tail.as_str() } else { after };
        name.push_str(value.as_deref().unwrap_or("%"));
        // No system takes a longer name, and a long job name in a long pattern would fill the memory.
        if name.len() > common::limits::PATH_BYTES {
            rest = "";
        }
    }
    let is_unique_to_task = symbols.contains(['j', 'J'])
        || symbols.contains('A') && (symbols.contains('a') || task.array_index.is_none());
    ExpandedPattern { name: name + rest, is_unique_to_task }
}

/// A glob that matches every name that the pattern can give: `out-%3a.txt` gives `out-*.txt`.
pub fn to_glob(pattern: &str) -> String {
    let mut parts = pattern.split('%');
    let mut glob = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        if !glob.ends_with('*') {
            glob.push('*');
        }
        glob.extend(part.chars().skip_while(char::is_ascii_digit).skip(1));
    }
    glob
}

fn symbol_value(symbol: char, width: usize, task: &TaskIdentity) -> Option<String> {
    let padded = |number: u64| format!("{number:0width$}", width = width.min(MAX_WIDTH));
    Some(match symbol {
        'A' => padded(task.job_number),
        'a' => padded(task.array_index.unwrap_or(NO_INDEX)),
        'b' => padded(task.array_index.unwrap_or(NO_INDEX) % 10),
        'j' | 'J' => padded(task.job_id()),
        'n' | 't' => padded(0),
        'N' => task.node.into(),
        's' => "batch".into(),
        'u' => task.user.into(),
        'x' => task.job_name.into(),
        '%' => "%".into(),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TASK: TaskIdentity = TaskIdentity {
        job_number: 42,
        array_index: Some(7),
        restart_count: 0,
        job_name: "fit",
        user: "ada",
        node: "n1",
    };

    #[test]
    fn symbols_are_replaced_and_padded_unless_the_pattern_has_a_backslash() {
        assert_eq!(expand("%x-%u@%N.%A_%3a.%j.%%%q", &TASK).name, "fit-ada@n1.42_007.42000007.%%q");
        assert_eq!(expand("\\%j-%a", &TASK).name, "%j-%a");
        assert_eq!(to_glob("out-%A%3a.txt"), "out-*.txt");
    }

    #[test]
    fn the_tasks_of_an_array_share_a_name_that_has_only_its_number() {
        let is_unique = |pattern| expand(pattern, &TASK).is_unique_to_task;
        assert_eq!(["%j", "%A_%a", "%A", "%a"].map(is_unique), [true, true, false, false]);
        assert!(expand("%A", &TaskIdentity { array_index: None, ..TASK }).is_unique_to_task);
    }
}
