//! Chooses the one step that would most improve a machine's sandbox. It reads nothing itself.
//!
//! Each step is for the machine's owner to take. gridlb never works round a system's refusal.

use std::fmt::Write;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use common::Sandbox;
use common::cause::NoSandbox;

use super::facts::{BootTool, MachineFacts};

/// The profile that the Debian package installs.
const PACKAGED_PROFILE: &str = include_str!("../../../../packaging/apparmor-profile");
const PACKAGED_PROGRAM: &str = "/usr/bin/gridlb";
/// Later files override earlier ones, and hardening guides use names that begin with 99.
const SYSCTL_FILE: &str = "/etc/sysctl.d/zz-gridlb.conf";
/// A task needs one namespace of each kind, and the limit is for each user.
const NAMESPACE_LIMIT: u32 = 16_384;
const OLDEST_FULL_KERNEL: (u32, u32) = (4, 18);

/// What to do, and the shell command that does it, if one can.
#[derive(Debug, PartialEq)]
pub struct Remedy {
    pub advice: String,
    pub command: Option<String>,
}

impl Remedy {
    fn advice(advice: impl Into<String>) -> Self {
        Self { advice: advice.into(), command: None }
    }

    fn command(advice: impl Into<String>, command: impl Into<String>) -> Self {
        Self { advice: advice.into(), command: Some(command.into()) }
    }
}

/// Returns `None` if there is nothing to improve.
pub fn choose(sandbox: &Sandbox, facts: &MachineFacts) -> Option<Remedy> {
    match sandbox {
        Sandbox::Full => open_tun(facts).or_else(|| enable_landlock(facts, "a second barrier round guests")),
        Sandbox::Plain { .. } | Sandbox::None(NoSandbox::PlainFailed { .. }) => {
            Some(allow_namespaces(facts).unwrap_or_else(|| without_a_command(facts)))
        }
        Sandbox::None(NoSandbox::Architecture(_)) => None,
        Sandbox::None(NoSandbox::NoLandlock { .. }) => {
            let known = allow_namespaces(facts).or_else(|| enable_landlock(facts, "a plain sandbox"));
            Some(known.unwrap_or_else(|| without_a_command(facts)))
        }
    }
}

/// Lifts every refusal of namespaces that the facts show, so that one command is enough.
fn allow_namespaces(facts: &MachineFacts) -> Option<Remedy> {
    if facts.imitations.contains(&"GRIDLB_NO_NAMESPACES") {
        let advice =
            "gridlb has been told to imitate an older Linux: run this, and restart the agent from that shell"
                .to_owned();
        return Some(Remedy::command(advice, format!("unset {}", facts.imitations.join(" "))));
    }
    // A container sees its host's settings, but is refused by its own, and can change neither.
    if facts.in_container || is_too_old(facts) {
        return None;
    }
    let mut settings: Vec<_> = facts
        .zero_limits
        .iter()
        .map(|kind| format!("user.max_{kind}_namespaces={NAMESPACE_LIMIT}"))
        .collect();
    if facts.userns_clone_off && !facts.is_root {
        settings.push("kernel.unprivileged_userns_clone=1".into());
    }
    let (mut causes, mut commands, mut risk) = (Vec::new(), Vec::new(), "");
    if !settings.is_empty() {
        causes.push("namespaces are switched off for all users here, perhaps on purpose");
        let lines = settings.join(" ");
        commands.push(format!(
            "printf '%s\\n' {lines} | sudo tee -a {SYSCTL_FILE} && sudo sysctl -p {SYSCTL_FILE}"
        ));
    }
    if facts.apparmor_restricts && !facts.is_root {
        causes.push("AppArmor allows user namespaces only to programs whose profile says `userns`");
        commands.push(install_profile(&facts.program));
        if facts.program_is_replaceable {
            risk = ". Accounts other than root can replace gridlb's file, and any program put there would get the \
                    same right: to avoid that, install the Debian package instead";
        }
    }
    if commands.is_empty() {
        return None;
    }
    let advice =
        format!("{}: for a full sandbox, run this and restart the agent{risk}", causes.join(", and "));
    Some(Remedy::command(advice, commands.join(" && ")))
}

fn is_too_old(facts: &MachineFacts) -> bool {
    facts.kernel.is_some_and(|kernel| kernel < OLDEST_FULL_KERNEL)
}

fn without_a_command(facts: &MachineFacts) -> Remedy {
    Remedy::advice(if is_too_old(facts) {
        "a full sandbox needs Linux 4.18 or later"
    } else if facts.in_container {
        "this is a container, which may not make namespaces: for a full sandbox, run the agent on its host, or have the \
         container started with nesting allowed"
    } else {
        "no setting that gridlb can read explains it: ask the machine's administrator whether a seccomp filter, \
         SELinux or a service's RestrictNamespaces= refuses Linux namespaces"
    })
}

fn install_profile(program: &Path) -> String {
    let bytes = program.as_os_str().as_bytes();
    // Each path gets its own profile, so that one user's does not replace another's, or the package's.
    let name = if program == Path::new(PACKAGED_PROGRAM) {
        "gridlb".into()
    } else {
        let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
        format!("gridlb-{}", data_encoding::HEXLOWER.encode(&digest.as_ref()[..4]))
    };
    let rules: Vec<_> =
        PACKAGED_PROFILE.lines().filter(|line| !line.starts_with('#')).map(str::trim).collect();
    let profile = rules.join(" ").replace("profile gridlb", &format!("profile {name}"));
    let profile = profile.replace(PACKAGED_PROGRAM, &escape_for_apparmor(bytes));
    let file = format!("/etc/apparmor.d/{name}");
    format!("printf '%s\\n' '{profile}' | sudo tee {file} && sudo apparmor_parser -r {file}")
}

/// AppArmor reads `\xHH` as that byte and never as a wildcard. The result has no quote that could end a shell's.
fn escape_for_apparmor(path: &[u8]) -> String {
    let mut escaped = String::new();
    for &byte in path {
        if byte.is_ascii_alphanumeric() || b"/._-".contains(&byte) {
            escaped.push(byte.into());
        } else {
            let _ = write!(escaped, "\\x{byte:02x}");
        }
    }
    escaped
}

fn enable_landlock(facts: &MachineFacts, gain: &str) -> Option<Remedy> {
    let modules = facts.modules_without_landlock.as_ref().filter(|_| !facts.in_container)?;
    let option = format!("lsm=landlock,{modules}");
    let cause = format!("Landlock is missing from the kernel's list of security modules: for {gain}");
    let command = match facts.boot_tool {
        Some(BootTool::Grubby) => format!("sudo grubby --update-kernel=ALL --args={option}"),
        Some(BootTool::UpdateGrub) => format!(
            "sudo mkdir -p /etc/default/grub.d && \
             echo 'GRUB_CMDLINE_LINUX_DEFAULT=\"$GRUB_CMDLINE_LINUX_DEFAULT {option}\"' | \
             sudo tee /etc/default/grub.d/zz-gridlb.cfg && sudo update-grub"
        ),
        None => return Some(Remedy::advice(format!("{cause}, boot Linux with the option {option}"))),
    };
    Some(Remedy::command(format!("{cause}, run this and reboot"), command))
}

fn open_tun(facts: &MachineFacts) -> Option<Remedy> {
    const RULE: &str = r#"KERNEL=="tun", MODE="0666", OPTIONS+="static_node=net/tun""#;
    let error = facts.tun_error?;
    Some(if facts.in_container {
        Remedy::advice("have the container started with `--device /dev/net/tun`, open to the agent's account")
    } else if error == ErrorKind::PermissionDenied {
        Remedy::command(
            "to give it the mode that most distributions do, run this and restart the agent",
            format!(
                "echo '{RULE}' | sudo tee /etc/udev/rules.d/99-gridlb-tun.rules && sudo chmod 0666 /dev/net/tun"
            ),
        )
    } else {
        Remedy::command(
            "to load its driver now and at each boot, run this and restart the agent",
            "sudo modprobe tun && echo tun | sudo tee /etc/modules-load.d/gridlb.conf",
        )
    })
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::process::Command;

    use super::*;

    fn plain() -> Sandbox {
        Sandbox::Plain { no_namespaces: "refused".into() }
    }

    fn none() -> Sandbox {
        Sandbox::None(NoSandbox::NoLandlock { no_namespaces: "refused".into() })
    }

    fn linux(major: u32, minor: u32) -> MachineFacts {
        MachineFacts { kernel: Some((major, minor)), program: PACKAGED_PROGRAM.into(), ..Default::default() }
    }

    fn ubuntu_24_04() -> MachineFacts {
        MachineFacts { apparmor_restricts: true, ..linux(6, 8) }
    }

    /// Runs the remedy's command with a `sudo` that only prints its arguments, and what `tee` is given.
    fn effects(sandbox: &Sandbox, facts: &MachineFacts) -> Vec<String> {
        let command = choose(sandbox, facts).unwrap().command.unwrap();
        let script = format!(r#"sudo() {{ echo "$*"; [ "$1" != tee ] || cat; }}; {command}"#);
        let output = Command::new("sh").args(["-c", &script]).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{command}: {output:?}");
        String::from_utf8(output.stdout).unwrap().lines().map(Into::into).collect()
    }

    #[test]
    fn stock_rhel_debian_and_older_ubuntu_need_nothing() {
        for (major, minor) in [(4, 18), (5, 4), (5, 10), (5, 14), (5, 15), (6, 1), (6, 12)] {
            assert_eq!(choose(&Sandbox::Full, &linux(major, minor)), None);
        }
    }

    #[test]
    fn ubuntu_24_04_gets_the_packages_profile_and_needs_nothing_once_it_is_loaded() {
        assert_eq!(
            effects(&plain(), &ubuntu_24_04()),
            [
                "tee /etc/apparmor.d/gridlb",
                r#"abi <abi/4.0>, profile gridlb "/usr/bin/gridlb" flags=(unconfined) { userns, }"#,
                "apparmor_parser -r /etc/apparmor.d/gridlb"
            ]
        );
        assert!(!choose(&plain(), &ubuntu_24_04()).unwrap().advice.contains("replace"));
        assert_eq!(choose(&Sandbox::Full, &ubuntu_24_04()), None);
    }

    #[test]
    fn any_path_reaches_apparmor_as_itself_under_a_name_of_its_own() {
        let program = OsStr::from_bytes(b"/home/o'b \"$(id)\"/*\\\n\xff/gridlb").into();
        let facts = MachineFacts { program, program_is_replaceable: true, ..ubuntu_24_04() };
        let effects = effects(&plain(), &facts);
        let name = effects[0].strip_prefix("tee /etc/apparmor.d/gridlb-").unwrap();
        let path = r"/home/o\x27b\x20\x22\x24\x28id\x29\x22/\x2a\x5c\x0a\xff/gridlb";
        assert!(effects[1].contains(&format!(r#"profile gridlb-{name} "{path}" "#)), "{effects:?}");
        assert!(choose(&plain(), &facts).unwrap().advice.contains("can replace gridlb's file"));
    }

    #[test]
    fn one_command_lifts_every_refusal_and_outlasts_a_reboot() {
        let facts =
            MachineFacts { userns_clone_off: true, zero_limits: vec!["user", "net"], ..ubuntu_24_04() };
        for sandbox in [plain(), none()] {
            let effects = effects(&sandbox, &facts);
            let expected = [
                "tee -a /etc/sysctl.d/zz-gridlb.conf",
                "user.max_user_namespaces=16384",
                "user.max_net_namespaces=16384",
                "kernel.unprivileged_userns_clone=1",
                "sysctl -p /etc/sysctl.d/zz-gridlb.conf",
                "tee /etc/apparmor.d/gridlb",
            ];
            assert_eq!(effects[..6], expected);
        }
    }

    #[test]
    fn no_command_is_given_where_none_would_help() {
        for (facts, words) in [
            (MachineFacts { in_container: true, ..ubuntu_24_04() }, "container"),
            (MachineFacts { zero_limits: vec!["user"], ..linux(3, 10) }, "4.18"),
            (MachineFacts { is_root: true, userns_clone_off: true, ..ubuntu_24_04() }, "administrator"),
        ] {
            let remedy = choose(&none(), &facts).unwrap();
            assert!(remedy.command.is_none() && remedy.advice.contains(words), "{remedy:?}");
        }
    }

    #[test]
    fn an_imitation_comes_before_any_real_refusal() {
        let facts = MachineFacts { imitations: vec!["GRIDLB_NO_NAMESPACES"], ..ubuntu_24_04() };
        assert_eq!(choose(&plain(), &facts).unwrap().command.unwrap(), "unset GRIDLB_NO_NAMESPACES");
    }

    #[test]
    fn landlock_is_added_to_the_active_modules_unless_namespaces_can_be_had() {
        let with = |tool| MachineFacts {
            modules_without_landlock: Some("capability,yama".into()),
            boot_tool: Some(tool),
            ..linux(5, 15)
        };
        let grubby = "grubby --update-kernel=ALL --args=lsm=landlock,capability,yama";
        assert_eq!(effects(&none(), &with(BootTool::Grubby)), [grubby]);
        let line = r#"GRUB_CMDLINE_LINUX_DEFAULT="$GRUB_CMDLINE_LINUX_DEFAULT lsm=landlock,capability,yama""#;
        assert_eq!(effects(&none(), &with(BootTool::UpdateGrub))[2..], [line, "update-grub"]);
        let hardened = MachineFacts { zero_limits: vec!["user"], ..with(BootTool::Grubby) };
        assert_eq!(effects(&none(), &hardened)[1], "user.max_user_namespaces=16384");
    }

    #[test]
    fn a_closed_tun_device_is_opened_and_a_missing_one_is_loaded() {
        let with = |error| MachineFacts { tun_error: Some(error), ..linux(6, 1) };
        assert_eq!(effects(&Sandbox::Full, &with(ErrorKind::PermissionDenied))[2], "chmod 0666 /dev/net/tun");
        assert_eq!(effects(&Sandbox::Full, &with(ErrorKind::NotFound))[0], "modprobe tun");
    }
}
