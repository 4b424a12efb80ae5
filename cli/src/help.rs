//! Groups the commands by task, for `gridlb --help`, the man page and the reference.
//!
//! clap has one heading for all subcommands, so the list is written into a help template. No command is hidden to
//! achieve that, so completions and suggestions still know them all.

use clap::{Command, CommandFactory};

use crate::args::Cli;

/// A heading in the help, and the names of the commands under it.
pub struct CommandGroup {
    pub heading: &'static str,
    names: &'static [&'static str],
}

/// The groups and their commands, in the order in which they are shown.
pub const GROUPS: [CommandGroup; 6] = [
    CommandGroup { heading: "Run jobs", names: &["run", "submit", "snakemake"] },
    CommandGroup {
        heading: "Follow and change jobs",
        names: &[
            "jobs", "show", "logs", "wait", "explain", "cancel", "retry", "hold", "release", "priority",
            "prune",
        ],
    },
    CommandGroup {
        heading: "Run a site",
        names: &["start", "stop", "status", "guests", "invite", "site", "doctor", "agent"],
    },
    CommandGroup { heading: "Share cores", names: &["queues", "reserve", "credits"] },
    CommandGroup { heading: "Use a browser or the HTTP API", names: &["dashboard", "token", "api"] },
    CommandGroup { heading: "Tools that need no site", names: &["demo", "plan", "sim", "generate"] },
];

impl CommandGroup {
    /// Finds this group's commands among the subcommands of `root`.
    pub fn commands<'a>(&self, root: &'a Command) -> impl Iterator<Item = &'a Command> {
        self.names.iter().filter_map(|name| root.find_subcommand(name))
    }
}

/// Returns clap's description of the whole command line, with the commands in their groups.
pub fn command_line() -> Command {
    let root = Cli::command().mut_subcommands(|command| {
        match all_names().position(|name| name == command.get_name()) {
            Some(position) => command.display_order(position),
            None => command,
        }
    });
    let template = template(&root);
    root.help_template(template)
}

fn all_names() -> impl Iterator<Item = &'static str> {
    GROUPS.iter().flat_map(|group| group.names).copied()
}

/// Returns clap's usual template, with the groups in place of its single list of commands.
fn template(root: &Command) -> String {
    let header = root.get_styles().get_header();
    let literal = root.get_styles().get_literal();
    let width = all_names().map(str::len).max().unwrap_or(0);
    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for group in &GROUPS {
        template += &format!("\n{header}{}:{header:#}\n", group.heading);
        for command in group.commands(root) {
            let summary = command.get_about().map(ToString::to_string).unwrap_or_default();
            template += &format!("  {literal}{:width$}{literal:#}  {summary}\n", command.get_name());
        }
    }
    template + &format!("\n{header}Options:{header:#}\n{{options}}{{after-help}}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_in_exactly_one_group() {
        let root = Cli::command();
        let mut commands: Vec<&str> = root.get_subcommands().map(Command::get_name).collect();
        let mut grouped: Vec<&str> = all_names().collect();
        commands.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(grouped, commands);
    }

    #[test]
    fn every_way_of_asking_for_help_lists_the_groups_with_jobs_first() {
        for line in ["gridlb", "gridlb help", "gridlb -h", "gridlb --help"] {
            let words: Vec<_> = line.split(' ').map(Into::into).collect();
            let help = Cli::read(&words).unwrap_err().to_string();
            let headings: Vec<&str> = help.lines().filter_map(|line| line.strip_suffix(':')).collect();
            assert_eq!(headings[..GROUPS.len()], GROUPS.map(|group| group.heading), "{line}");
            assert!(help.contains("<COMMAND>\n\nRun jobs:\n  run  ") && help.contains("--dir"), "{help}");
        }
    }

    /// clap does not wrap a template's own text.
    #[test]
    fn the_list_of_commands_fits_eighty_columns() {
        for line in template(&Cli::command()).lines() {
            assert!(console::measure_text_width(line) <= 80, "{line}");
        }
    }
}
