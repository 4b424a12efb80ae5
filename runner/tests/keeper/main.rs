//! Tests against a real keeper. Each runs in a process of its own, once for each kind of machine.

mod cgroups;
mod executable_inputs;
mod files;
mod guests;
mod helper_processes;
mod machines;
mod old_linux;
mod recovery;
mod running;
mod test_site;
mod versions;

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Failed, Trial};
use test_site::is_root;

/// Names the test for a child process to run.
const ONE_TEST: &str = "GRIDLB_TEST";
const UNPRIVILEGED: u32 = 54321;

type Tests = &'static [(&'static str, fn())];

#[macro_export]
macro_rules! tests {
    ($($test:ident),* $(,)?) => { &[$((stringify!($test), $test)),*] };
}

fn main() -> ExitCode {
    if env::args_os().nth(1).is_some_and(|arg| arg == "internal") {
        return gridlb_runner::internal_main(env::args_os().skip(2).collect());
    }
    if let Ok(wanted) = env::var(ONE_TEST) {
        old_linux::imitate_if_asked();
        let suites = [false, true].into_iter().flat_map(|root| machines::suites(root, true));
        let mut all = suites.flat_map(|suite| suite.tests).flatten();
        all.find(|(name, _)| *name == wanted).expect("no such test").1();
        return ExitCode::SUCCESS;
    }
    let mut trials = Vec::new();
    for root in [false, true].into_iter().filter(|&root| !root || is_root()) {
        let who = if root { "root" } else { "user" };
        for suite in machines::suites(root, machines::can_unshare(|command| set_account(command, root))) {
            for &(name, _) in suite.tests.iter().copied().flatten() {
                let variables = suite.variables.clone();
                let trial = Trial::test(format!("{who}::{}{name}", suite.machine), move || {
                    run(name, root, variables)
                });
                trials.push(trial.with_ignored_flag(suite.is_ignored));
            }
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn set_account(command: &mut Command, root: bool) {
    command.current_dir("/");
    if is_root() && !root {
        command.uid(UNPRIVILEGED).gid(UNPRIVILEGED);
    }
}

fn run(name: &str, root: bool, variables: Vec<(&str, String)>) -> Result<(), Failed> {
    let mut command = Command::new(test_site::EXE);
    command.env(ONE_TEST, name).env("AGENTS_SECRET", "1").envs(variables);
    set_account(&mut command, root);
    let output = command.output()?;
    print!("{}", String::from_utf8_lossy(&output.stdout));
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}
