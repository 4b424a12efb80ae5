//! Starts the agent outside the login session, since systemd may kill all of a session's processes at logout.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::output;

/// With `Delegate`, systemd does not end the whole scope when the kernel kills one job for its memory.
const SCOPE_ARGS: [&str; 5] =
    ["--scope", "--quiet", "--collect", "--description=gridlb", "--property=Delegate=yes"];

/// Returns a command that runs `program` where a logout leaves it alone. The spawned process becomes `program`
/// itself.
pub fn command_outliving_logout(program: &Path) -> Command {
    // Only logind gives a session this variable.
    if std::env::var_os("XDG_RUNTIME_DIR").is_none() || !Path::new("/run/systemd/system").is_dir() {
        return Command::new(program);
    }
    let is_root = rustix::process::geteuid().is_root();
    let scope = || {
        let mut command = Command::new("systemd-run");
        command.arg(if is_root { "--system" } else { "--user" }).args(SCOPE_ARGS).arg("--");
        command
    };
    if succeeds(scope().arg("true")) && (is_root || enable_linger()) {
        let mut command = scope();
        command.arg(program);
        if std::env::var_os(runner::CGROUPS_VARIABLE).is_none() {
            command.env(runner::CGROUPS_VARIABLE, "1");
        }
        return command;
    }
    output::notice(
        "systemd would not keep the agent apart from this login. If this machine ends your processes at \
         logout, ask its admin for `loginctl enable-linger` on your account",
    );
    Command::new(program)
}

/// Asks systemd to keep this user's units running after their last logout, and returns whether it will.
fn enable_linger() -> bool {
    let user = rustix::process::geteuid().as_raw().to_string();
    let shown = Command::new("loginctl").args(["show-user", "--property=Linger", &user]).output();
    if shown.is_ok_and(|shown| shown.stdout.trim_ascii() == b"Linger=yes") {
        return true;
    }
    let enabled = succeeds(Command::new("loginctl").args(["--no-ask-password", "enable-linger", &user]));
    if enabled {
        output::notice("ran `loginctl enable-linger`, so that the agent outlives your logout");
    }
    enabled
}

fn succeeds(command: &mut Command) -> bool {
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .is_ok_and(|end| end.success())
}
