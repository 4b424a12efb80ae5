//! Generates `docs/reference/commands.md` from clap's description of the command line.

use clap::{Arg, Command};

use super::page::{cell, expect_generated};
use crate::help::{self, GROUPS};

const HEAD: &str = "# Commands

`gridlb COMMAND --help` says the same. Results go to stdout, and progress and logs to stderr. Exit 0 is success, 1 a
failure and 2 wrong usage. Every command takes:
";

fn subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|command| !command.is_hide_set() && command.get_name() != "help")
}

fn row(arg: &Arg) -> String {
    let mut meaning = arg.get_long_help().or(arg.get_help()).map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        let describe = |value: &clap::builder::PossibleValue| match value.get_help() {
            Some(help) => format!("`{}` ({help})", value.get_name()),
            None => format!("`{}`", value.get_name()),
        };
        let values: Vec<_> = arg.get_possible_values().iter().map(describe).collect();
        if !values.is_empty() {
            meaning += &format!(" [one of: {}]", values.join(", "));
        }
        if let [default] = arg.get_default_values()
            && !arg.is_hide_default_value_set()
        {
            meaning += &format!(" [default: {}]", default.display());
        }
    }
    if let Some(variable) = arg.get_env() {
        meaning += &format!(" [env: {}]", variable.display());
    }
    let short = arg.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    format!("| {} | {} |\n", cell(&format!("`{short}{arg}`")), cell(&meaning))
}

fn rows(command: &Command, global: bool) -> Vec<String> {
    let args = command.get_arguments().filter(|arg| arg.is_global_set() == global && !arg.is_hide_set());
    args.filter(|arg| arg.get_id() != "help").map(row).collect()
}

fn table(rows: &[String]) -> String {
    let head = if rows.is_empty() { "" } else { "\n| Argument | Meaning |\n| --- | --- |\n" };
    format!("{head}{}", rows.concat())
}

/// Lists a command's options. A command that has all of another's long list refers to that list.
fn options(cli: &Command, command: &Command) -> String {
    let mut own = rows(command, false);
    let is_within = |rows: &[String]| {
        rows.len() > 10 && rows.len() < own.len() && rows.iter().all(|row| own.contains(row))
    };
    let Some(base) = subcommands(cli).find(|other| is_within(&rows(other, false))) else {
        return table(&own);
    };
    let shared = rows(base, false);
    own.retain(|row| !shared.contains(row));
    format!("\nIt takes all that {} does, and:\n{}", link(base), table(&own))
}

/// Adds the sections of `command` and of those under it.
fn describe(cli: &Command, command: &Command, text: &mut String) {
    let name = command.get_bin_name().unwrap();
    let about = command.get_long_about().or(command.get_about()).unwrap().to_string();
    *text += &format!("\n{} {name}\n", "#".repeat(name.split(' ').count() + 1));
    for paragraph in about.split("\n\n") {
        *text += &match paragraph.starts_with(' ') {
            true => format!("\n```text\n{paragraph}\n```\n"),
            false => format!("\n{}\n", cell(paragraph)),
        };
    }
    let usage = command.clone().render_usage().to_string();
    *text += &format!("\n```text\n{usage}\n\n{}\n```\n", command.get_after_help().unwrap());
    *text += &options(cli, command);
    for subcommand in subcommands(command) {
        describe(cli, subcommand, text);
    }
}

fn link(command: &Command) -> String {
    let name = command.get_bin_name().unwrap();
    format!("[`{name}`](#{})", name.replace(' ', "-"))
}

#[test]
fn the_commands_are_those_of_the_command_line() {
    let mut cli = help::command_line();
    cli.build();
    let mut text = format!("{HEAD}{}", table(&rows(&cli, true)));
    for group in &GROUPS {
        text += &format!("\n| {} | What it does |\n| --- | --- |\n", group.heading);
        for command in group.commands(&cli) {
            let about = cell(&command.get_about().unwrap().to_string());
            text += &format!("| {} | {about} |\n", link(command));
        }
    }
    for group in &GROUPS {
        text += &format!("\n## {}\n", group.heading);
        for command in group.commands(&cli) {
            describe(&cli, command, &mut text);
        }
    }
    expect_generated("docs/reference/commands.md", "the help in cli/src", &text);
}
