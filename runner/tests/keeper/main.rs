//! Tests against a real keeper. Each runs in a process of its own, once for each kind of machine.

mod executable_inputs;
mod files;
mod guests;
mod helper_processes;
mod old_linux;
mod recovery;
mod running;
mod test_site;
mod versions;

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Failed, Trial};
use test_site::{PYTHON, is_root};

/// Names the test for a child process to run.
const ONE_TEST: &str = "GRIDLB_TEST";
const OLD_LINUX: &str = "GRIDLB_TEST_OLD_LINUX";
const UNPRIVILEGED: u32 = 54321;

type Tests = &'static [(&'static str, fn())];
type Settings = &'static [(&'static str, &'static str)];

#[macro_export]
macro_rules! tests {
    ($($test:ident),* $(,)?) => { &[$((stringify!($test), $test)),*] };
}

const NO_NAMESPACES: (&str, &str) = ("GRIDLB_NO_NAMESPACES", "1");
const ABI: &str = "GRIDLB_LANDLOCK_ABI";

fn main() -> ExitCode {
    if env::args_os().nth(1).is_some_and(|arg| arg == "internal") {
        return gridlb_runner::internal_main(env::args_os().skip(2).collect());
    }
    let ordinary = [
        running::TESTS,
        helper_processes::TESTS,
        executable_inputs::TESTS,
        recovery::TESTS,
        files::TESTS,
        versions::TESTS,
    ];
    if let Ok(wanted) = env::var(ONE_TEST) {
        if env::var_os(OLD_LINUX).is_some() {
            old_linux::refuse_newer_calls();
            // glibc has already found those calls here, and would abort on losing one.
            panic!("{}", Command::new(test_site::EXE).env_remove(OLD_LINUX).exec());
        }
        let all = ordinary.into_iter().chain([
            guests::TESTS,
            guests::OLD_KERNEL,
            helper_processes::SLOW,
            running::BENCHMARKS,
        ]);
        all.flatten().find(|(name, _)| *name == wanted).expect("no such test").1();
        return ExitCode::SUCCESS;
    }

    let no_guests =
        matches!(gridlb_runner::probe_sandbox(), common::Sandbox::None(_)) || !Path::new(PYTHON).exists();
    let mut trials = Vec::new();
    for root in [false, true].into_iter().filter(|&root| !root || is_root()) {
        let mut add = |machine: &str, settings: Settings, tests: Tests, ignored: bool| {
            let who = if root { "root" } else { "user" };
            trials.extend(tests.iter().map(|&(name, _)| {
                Trial::test(format!("{who}::{machine}{name}"), move || run(name, root, settings))
                    .with_ignored_flag(ignored)
            }));
        };
        for tests in ordinary {
            add("", &[], tests, false);
        }
        if !root {
            add("", &[], helper_processes::SLOW, false);
            for tests in ordinary {
                add("linux_3_10::", &[(OLD_LINUX, "1")], tests, false);
            }
        }
        add("", &[], running::BENCHMARKS, true);
        add("", &[], guests::TESTS, no_guests);
        add("no_namespaces::", &[NO_NAMESPACES], guests::TESTS, no_guests);
        add("abi_6::", &[(ABI, "6")], guests::TESTS, no_guests);
        add("abi_2::", &[(ABI, "2"), NO_NAMESPACES], guests::OLD_KERNEL, no_guests);
        add("abi_0::", &[(ABI, "0")], guests::OLD_KERNEL, no_guests);
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn run(name: &str, root: bool, settings: Settings) -> Result<(), Failed> {
    let mut command = Command::new(test_site::EXE);
    command.env(ONE_TEST, name).env("AGENTS_SECRET", "1").envs(settings.iter().copied()).current_dir("/");
    if is_root() && !root {
        command.uid(UNPRIVILEGED).gid(UNPRIVILEGED);
    }
    let output = command.output()?;
    print!("{}", String::from_utf8_lossy(&output.stdout));
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}
