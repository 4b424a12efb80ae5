//! Finds where a shell script runs a given command, as opposed to mentioning it.

use std::iter::Peekable;
use std::str::Chars;

/// After one of these words, the next may still be the name of a command.
const COMMAND_PREFIXES: [&str; 16] = [
    "!", "{", "command", "do", "elif", "else", "env", "eval", "exec", "if", "nice", "nohup", "then", "time",
    "until", "while",
];
/// A script that asks whether it has a command, or defines it, can do without it.
const EXISTENCE_CHECKS: [&str; 5] = ["command -v", "type", "hash", "which", "function"];
/// This bounds the recursion on a script that is all brackets.
const MAX_NESTING: usize = 100;

/// Returns the line on which the script first runs the command, unless it could do without that command.
pub fn first_use(script: &str, name: &str) -> Option<usize> {
    if !is_shell(script) {
        return None;
    }
    let mut scanner = ShellScanner {
        rest: script.chars().peekable(),
        line: 1,
        found: Vec::new(),
        here_document_ends: Vec::new(),
    };
    scanner.commands(None, 0);
    let mut first = None;
    for SimpleCommand { line, words } in scanner.found {
        let is_check = |check: &&str| words.join(" ").contains(&format!("{check} {name}"));
        if words == [name, "()"] || EXISTENCE_CHECKS.iter().any(is_check) && !words.contains(&"echo".into()) {
            return None;
        }
        let is_prefix = |word: &&String| {
            COMMAND_PREFIXES.contains(&word.as_str()) || word.contains('=') || word.starts_with('-')
        };
        let mut words = words.iter().skip_while(is_prefix);
        // Alone, the word is more likely a pattern of `case`.
        if words.next().is_some_and(|word| word.rsplit('/').next() == Some(name)) && words.next().is_some() {
            first = first.or(Some(line));
        }
    }
    first
}

fn is_shell(script: &str) -> bool {
    let line = script.lines().next().and_then(|line| line.strip_prefix("#!"));
    line.is_none_or(|line| line.split_whitespace().any(|word| word.ends_with("sh")))
}

/// A command without pipes or lists, as the shell's grammar has it. Quoted text in its words is reduced to one quote.
#[derive(Default)]
struct SimpleCommand {
    line: usize,
    words: Vec<String>,
}

impl SimpleCommand {
    fn end_word(&mut self, word: &mut String) {
        if !word.is_empty() {
            self.words.push(std::mem::take(word));
        }
    }
}

/// Splits a script into its simple commands.
struct ShellScanner<'a> {
    rest: Peekable<Chars<'a>>,
    line: usize,
    found: Vec<SimpleCommand>,
    /// The last lines of the here-documents that begin after this line.
    here_document_ends: Vec<String>,
}

impl ShellScanner<'_> {
    fn next(&mut self) -> Option<char> {
        self.rest.next().inspect(|&letter| self.line += usize::from(letter == '\n'))
    }

    fn eat(&mut self, letter: char) -> bool {
        self.rest.next_if_eq(&letter).is_some()
    }

    /// Reads up to the first letter for which `ends` holds, and leaves that letter unread.
    fn until(&mut self, ends: impl Fn(char) -> bool) -> String {
        let mut text = String::new();
        while self.rest.peek().is_some_and(|&letter| !ends(letter)) {
            text.extend(self.next());
        }
        text
    }

    fn skip_past(&mut self, end: char) {
        self.until(|letter| letter == end);
        self.next();
    }

    /// Reads commands up to and including the letter `end`, or else to the end of the script.
    fn commands(&mut self, end: Option<char>, depth: usize) {
        let mut command = SimpleCommand::default();
        let mut word = String::new();
        if depth > MAX_NESTING {
            return;
        }
        loop {
            if command.words.is_empty() && word.is_empty() {
                command.line = self.line;
            }
            let letter = self.next().filter(|&letter| Some(letter) != end);
            match letter {
                Some('\\') => word.extend(self.next().filter(|&letter| letter != '\n')),
                Some('#') if word.is_empty() => {
                    self.until(|letter| letter == '\n');
                }
                Some(quote @ ('\'' | '"' | '`')) => {
                    match quote {
                        '"' => self.quoted(depth),
                        '`' => self.commands(Some('`'), depth + 1),
                        _ => self.skip_past(quote),
                    }
                    word.push('"');
                }
                Some('<') if self.eat('<') => self.here_document(),
                Some('(') if self.eat(')') => {
                    command.end_word(&mut word);
                    command.words.push("()".into());
                    self.found.push(std::mem::take(&mut command));
                }
                Some('(') if word.ends_with('=') => self.skip_past(')'),
                Some('(') => self.bracket(depth),
                Some('&') if word.ends_with(['<', '>']) => word.push('&'),
                None | Some(' ' | '\t' | '\n' | ';' | '&' | '|' | ')') => {
                    command.end_word(&mut word);
                    if !matches!(letter, Some(' ' | '\t')) {
                        self.found.push(std::mem::take(&mut command));
                    }
                    match letter {
                        None => return,
                        Some('\n') => self.skip_here_documents(),
                        _ => {}
                    }
                }
                Some(letter) => word.push(letter),
            }
        }
    }

    /// Reads what follows `(`, which is arithmetic or more commands.
    fn bracket(&mut self, depth: usize) {
        if self.eat('(') {
            self.skip_past(')');
            self.eat(')');
        } else {
            self.commands(Some(')'), depth + 1);
        }
    }

    /// Reads what follows `"`, where only substitutions run commands.
    fn quoted(&mut self, depth: usize) {
        while let Some(letter) = self.next().filter(|&letter| letter != '"') {
            match letter {
                '\\' => {
                    self.next();
                }
                '`' => self.commands(Some('`'), depth + 1),
                '$' if self.eat('(') => self.bracket(depth),
                _ => {}
            }
        }
    }

    /// Reads what follows `<<`, and notes the line that will end the here-document.
    fn here_document(&mut self) {
        if !self.eat('<') {
            self.until(|letter| !matches!(letter, '-' | ' ' | '\t'));
            let end = self.until(|letter| letter.is_whitespace() || ";&|<>)".contains(letter));
            self.here_document_ends.push(end.replace(['\'', '"', '\\'], ""));
        }
    }

    fn skip_here_documents(&mut self) {
        for end in std::mem::take(&mut self.here_document_ends) {
            while self.until(|letter| letter == '\n').trim() != end && self.next().is_some() {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::first_use;

    #[test]
    fn a_command_is_found_wherever_a_shell_would_run_it() {
        for line in [
            "srun ./a",
            "cd x && time -p /usr/bin/srun ./a 2>&1",
            "for i in 1 2; do A=\"b c\" srun \"$i\" & done",
            "echo \"it's $(srun hostname)\"",
            "x=`srun hostname`",
            "case $1 in a) srun \\\n b;; esac",
            "echo $# $((1 << 2)); (srun a)",
            "go() { srun a; }",
        ] {
            assert_eq!(first_use(&format!("#!/bin/bash -l\n# don't\n{line}"), "srun"), Some(3), "{line}");
        }
        assert_eq!(first_use("cat <<-'END'\nit's\n\tEND\nmodule load gcc", "module"), Some(4));
    }

    #[test]
    fn a_mention_or_a_guarded_use_is_not_a_need() {
        for script in [
            "# module load gcc\necho module load # ; module load",
            "echo 'a\nmodule load' \"b; module load\"",
            "cat > x <<END\nmodule load gcc\nEND",
            "module=3; python -m module x \\\n module y; a=(module b)",
            "case $1 in module | x) ;; esac",
            "if command -v module > /dev/null; then module load gcc; fi",
            "module() { :; }\nmodule load gcc",
            "#!/usr/bin/env python3\nmodule = 3",
            &"$( ".repeat(100_000),
        ] {
            assert_eq!(first_use(script, "module"), None, "{script:.80}");
        }
    }
}
