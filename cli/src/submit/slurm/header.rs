//! Reads a script's `#SBATCH` lines by sbatch's rules, into options under their full names.

use std::collections::BTreeMap;

use super::sbatch_options::{self, ValueRule};

const MARK: &str = "#SBATCH";

#[derive(Debug, PartialEq, Eq)]
pub struct SbatchDirective {
    pub line: usize,
    pub value: String,
}

#[derive(Debug, Default)]
pub struct SbatchHeader {
    /// Whether any `#SBATCH` line counts.
    pub has_directives: bool,
    /// The last of each option.
    pub directives: BTreeMap<&'static str, SbatchDirective>,
    /// What is wrong, by line.
    pub faults: Vec<(usize, String)>,
    /// The first `#SBATCH` line that sbatch would take for a comment.
    pub first_ignored_line: Option<usize>,
}

impl SbatchHeader {
    pub fn read(script: &str) -> Self {
        let (mut header, mut has_begun) = (Self::default(), false);
        for (line, text) in (1..).zip(script.lines()) {
            match text.strip_prefix(MARK).filter(|_| !has_begun) {
                Some(options) => {
                    header.has_directives = true;
                    if let Err(fault) = split(options).and_then(|words| header.add(line, words)) {
                        header.faults.push((line, fault));
                    }
                }
                None if text.trim_start().starts_with(MARK) => {
                    _ = header.first_ignored_line.get_or_insert(line)
                }
                None => has_begun |= text.trim_start().chars().next().is_some_and(|first| first != '#'),
            }
        }
        header
    }

    fn add(&mut self, line: usize, words: Vec<String>) -> Result<(), String> {
        let mut words = words.into_iter();
        let mut cluster = None;
        while let Some(word) = cluster.take().or_else(|| words.next()) {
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
                        cluster = rest.map(|rest| format!("-{rest}"));
                    }
                    (option, rest.filter(|_| cluster.is_none()))
                }
                _ if matches!(word.as_str(), "hetjob" | "packjob" | ":") => {
                    return Err(format!("{word} joins several allocations: submit each part as its own job"));
                }
                _ => {
                    return Err(format!("{word:?} is not an option: write --name=VALUE, with plain hyphens"));
                }
            };
            let value = match (attached, option.value_rule) {
                (Some(value), _) => value.into(),
                (None, ValueRule::Value) => {
                    words.next().ok_or_else(|| format!("{word} has no value: add one"))?
                }
                (None, _) => String::new(),
            };
            self.directives.insert(option.name, SbatchDirective { line, value });
        }
        Ok(())
    }
}

/// Unlike a shell, sbatch starts a comment at a `#` within a word, and heeds a backslash in any quotes.
fn split(text: &str) -> Result<Vec<String>, String> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        match (letter, quote) {
            ('\\', _) => word.get_or_insert_default().extend(letters.next()),
            ('#', None) => break,
            ('"' | '\'', None) => (quote, _) = (Some(letter), word.get_or_insert_default()),
            _ if quote == Some(letter) => quote = None,
            (_, None) if letter.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    words.extend(word);
    quote.map_or(Ok(words), |quote| Err(format!("a {quote} is left open: close it")))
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
