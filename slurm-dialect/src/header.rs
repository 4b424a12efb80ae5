//! Reads a script's `#SBATCH` lines by sbatch's rules, into options under their full names.

use std::collections::BTreeMap;

use crate::sbatch_options::{self, ValueRule};

/// What a line of directives begins with.
pub const DIRECTIVE_PREFIX: &str = "#SBATCH";

/// The value that a script gives one option, and the line on which it does.
#[derive(Debug, PartialEq, Eq)]
pub struct SbatchDirective {
    pub line: usize,
    pub value: String,
}

/// The `#SBATCH` lines at the top of a script. Lines are numbered from 1.
#[derive(Debug, Default)]
pub struct SbatchHeader {
    /// Whether the script has an `#SBATCH` line that sbatch would obey, even an empty or a faulty one.
    pub has_directives: bool,
    /// The directives by their options' names. If an option is repeated, the last one counts.
    pub directives: BTreeMap<&'static str, SbatchDirective>,
    /// The lines that could not be read, each with the cause.
    pub faults: Vec<(usize, HeaderError)>,
    /// The first `#SBATCH` line that sbatch would take for a comment.
    pub first_ignored_line: Option<usize>,
}

/// Why an `#SBATCH` line cannot be read. Each message names the next step.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeaderError {
    #[error("--{0} is not an option of sbatch: check its spelling, or remove it")]
    UnknownName(String),
    #[error("--{given} could be --{one} or --{other}: write it in full")]
    AmbiguousName { given: String, one: &'static str, other: &'static str },
    #[error("-{0} is not an option of sbatch: check it, or remove it")]
    UnknownLetter(char),
    #[error("{0} joins several allocations: submit each part as its own job")]
    HeterogeneousJob(String),
    #[error("{0:?} is not an option: write --name=VALUE, with plain hyphens")]
    NotAnOption(String),
    #[error("{0} has no value: add one")]
    MissingValue(String),
    #[error("a {0} is left open: close it")]
    OpenQuote(char),
}

impl SbatchHeader {
    pub fn read(script: &str) -> Self {
        let mut header = Self::default();
        let mut has_seen_command = false;
        for (line, text) in (1..).zip(script.lines()) {
            let trimmed = text.trim_start();
            if !has_seen_command && let Some(options) = text.strip_prefix(DIRECTIVE_PREFIX) {
                header.has_directives = true;
                if let Err(fault) = split_words(options).and_then(|words| header.add_line(line, words)) {
                    header.faults.push((line, fault));
                }
            } else if trimmed.starts_with(DIRECTIVE_PREFIX) {
                header.first_ignored_line.get_or_insert(line);
            } else if !trimmed.is_empty() && !trimmed.starts_with('#') {
                has_seen_command = true;
            }
        }
        header
    }

    fn add_line(&mut self, line: usize, words: Vec<String>) -> Result<(), HeaderError> {
        let mut words = words.into_iter();
        // Short options can share a word. After the `H` of `-HJ`, this holds `-J`.
        let mut further_letters = None;
        while let Some(word) = further_letters.take().or_else(|| words.next()) {
            let mut letters = word.chars();
            let (option, attached) = match (word.strip_prefix("--"), letters.next(), letters.next()) {
                (Some(long), ..) => match long.split_once('=') {
                    Some((name, value)) => (sbatch_options::by_name(name)?, Some(value)),
                    None => (sbatch_options::by_name(long)?, None),
                },
                (None, Some('-'), Some(letter)) => {
                    let option = sbatch_options::by_letter(letter)?;
                    let rest = Some(letters.as_str()).filter(|rest| !rest.is_empty());
                    if option.value_rule == ValueRule::Nothing {
                        further_letters = rest.map(|rest| format!("-{rest}"));
                        (option, None)
                    } else {
                        (option, rest)
                    }
                }
                _ if matches!(word.as_str(), "hetjob" | "packjob" | ":") => {
                    return Err(HeaderError::HeterogeneousJob(word));
                }
                _ => return Err(HeaderError::NotAnOption(word)),
            };
            let value = match (attached, option.value_rule) {
                (Some(value), _) => value.into(),
                (None, ValueRule::Value) => words.next().ok_or(HeaderError::MissingValue(word))?,
                (None, _) => String::new(),
            };
            self.directives.insert(option.name, SbatchDirective { line, value });
        }
        Ok(())
    }
}

/// Unlike a shell, sbatch starts a comment at a `#` within a word, and heeds a backslash in any quotes.
fn split_words(text: &str) -> Result<Vec<String>, HeaderError> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        match (letter, quote) {
            ('\\', _) => word.get_or_insert_default().extend(letters.next()),
            ('#', None) => break,
            ('"' | '\'', None) => {
                quote = Some(letter);
                // Quotes with nothing between them still make a word.
                word.get_or_insert_default();
            }
            _ if quote == Some(letter) => quote = None,
            (_, None) if letter.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    if let Some(quote) = quote {
        return Err(HeaderError::OpenQuote(quote));
    }
    words.extend(word);
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(script: &str) -> String {
        let header = SbatchHeader::read(script);
        assert_eq!(header.faults, []);
        header.directives.iter().map(|(name, directive)| format!("{name}={};", directive.value)).collect()
    }

    #[test]
    fn every_spelling_of_an_option_reads_the_same() {
        for line in [" --job-name=a", " --job-name a # it's", "\t-J a", " -Ja#b", " --job='a'", " -J b -J a"]
        {
            assert_eq!(options(&format!("#!/bin/sh\n#SBATCH{line}")), "job-name=a;", "{line}");
        }
        assert_eq!(options("#SBATCH -HJ 'a #b' --nice --mem 1"), "hold=;job-name=a #b;mem=1;nice=;");
    }

    #[test]
    fn directives_end_at_the_first_command() {
        let script = "#!/bin/sh\n\n  # note\n##SBATCH -c 1\n# SBATCH -c 2\n#SBATCH -t 5\ndate\n#SBATCH -c 3";
        assert_eq!(
            (options(script), SbatchHeader::read(script).first_ignored_line),
            ("time=5;".into(), Some(8))
        );
        assert!(!SbatchHeader::read("##SBATCH -c 1\n #SBATCH -c 1").has_directives);
    }

    #[test]
    fn a_malformed_line_is_named() {
        for line in
            ["--colour=red", "--m=1", "-Z", "-J", "-J 'a", "\u{2013}mem=1", "--mem = 1", "hetjob", "-", "--"]
        {
            let faults = SbatchHeader::read(&format!("#!/bin/sh\n#SBATCH {line}")).faults;
            assert!(matches!(faults[..], [(2, _)]), "{line}");
        }
    }
}
