//! Checks that every `gridlb` command that the manual or the help quotes can be parsed, whether a test runs it or
//! not.

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use super::page;
use crate::args::Cli;

/// The `gridlb` commands in a line of shell, each up to the pipe, redirection or bracket that ends it.
fn commands(line: &str) -> Vec<Vec<String>> {
    let spaced = line.replace("$(", " ( ").replace(')', " ) ").replace("; ", " ; ");
    let words = shlex::split(&spaced).unwrap_or_else(|| panic!("a quote is left open in {line:?}"));
    let is_break =
        |word: &String| ["(", ")", ";", "|", "||", "&&", "&", ">", ">>", "2>", "<"].contains(&&**word);
    // Before the program may stand a prompt, `sudo`, variables, or `docker compose exec SERVICE`.
    let is_preamble = |word: &&String| word.ends_with('$') || word.contains('=') || *word == "sudo";
    let program = |part: &[String]| {
        let skipped = part.iter().position(|word| word == "exec").map_or(0, |at| at + 2);
        let rest: Vec<_> = part.iter().skip(skipped).skip_while(is_preamble).cloned().collect();
        (rest.len() > 1 && rest[0].rsplit('/').next() == Some("gridlb")).then_some(rest)
    };
    words.split(is_break).filter_map(program).collect()
}

/// Says why a command in `line` would be refused. A command within a sentence may be incomplete, and have
/// placeholders.
fn fault(line: &str, is_whole: bool) -> Option<String> {
    let error = |words: Vec<String>| {
        let error = Cli::try_parse_from(&words).err()?;
        let counts = match error.kind() {
            ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => false,
            ErrorKind::InvalidSubcommand => !words.iter().any(|word| word == "COMMAND"),
            ErrorKind::UnknownArgument => true,
            ErrorKind::ValueValidation => is_whole && !words.iter().any(|word| word.contains('$')),
            _ => is_whole,
        };
        counts.then(|| format!("{line}\n{error}"))
    };
    commands(line).into_iter().find_map(error)
}

#[test]
fn a_command_is_found_wherever_it_stands_in_a_line() {
    for line in [
        "lab$ sudo gridlb status --jsno  # it's wrong",
        "job=$(gridlb submit --cores many -- true)",
        "docker compose exec lima gridlb stats",
        "true && GRIDLB_LOG=debug ./gridlb wait | cat",
    ] {
        assert!(fault(line, true).is_some(), "{line}");
    }
    assert_eq!(fault("systemctl enable gridlb --now", true), None);
    assert_eq!(fault("gridlb retry ID", false), None);
}

#[test]
fn the_manual_quotes_only_real_commands() {
    let mut faults = Vec::new();
    for page in page::all() {
        let blocks = page.blocks.iter().filter(|block| block.language == "sh");
        let scripts: Vec<_> = blocks.map(|block| block.text.replace("\\\n", " ")).collect();
        let lines = scripts.iter().flat_map(|script| script.lines()).map(|line| (line, true));
        let quoted = lines.chain(page.spans.iter().map(|span| (span.as_str(), false)));
        let found = quoted
            .filter(|(line, _)| line.contains("gridlb "))
            .filter_map(|(line, is_whole)| fault(line, is_whole));
        faults.extend(found.map(|fault| format!("{}: {fault}", page.path.display())));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn the_helps_examples_are_real_commands() {
    fn check(command: &clap::Command) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        // A gap sets a remark apart from its example.
        for example in help.lines().filter_map(|line| line.strip_prefix("  ")?.split("  ").next()) {
            assert_eq!(fault(example, true), None);
        }
        for subcommand in command.get_subcommands() {
            check(subcommand);
        }
    }
    check(&Cli::command());
}
