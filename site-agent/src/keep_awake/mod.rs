//! Keeps the machine from falling asleep while tasks run on it.
//!
//! No one lock covers every desktop, so this takes what it is allowed of three:
//!
//! - logind's `sleep` lock, which polkit grants to root and to a user who is logged in at the machine itself.
//! - Failing that, logind's `idle` lock, which it grants to anyone. GNOME ignores that one, and some desktops do not
//!   lock the screen under it, so it is never the first choice.
//! - GNOME's own lock, since logind lets a user's desktop override that same user's `sleep` lock.
//!
//! None of them is `handle-lid-switch`, and by default logind puts a closed lid above the others.

mod inhibitor;

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use runner::ProgramSearch;
use scheduler::Site;

use self::inhibitor::{ANSWER_TIMEOUT, Inhibitor};
use crate::blocking;
use crate::core::AgentCore;
use crate::users::is_root;

/// A machine takes minutes to fall asleep, so looking this often is enough, and costs the tasks nothing.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long the locks are kept after the last task, so that a stream of short ones needs them only once.
const LINGER: Duration = Duration::from_secs(5);
/// How often the locks are taken afresh. A login or a logout changes which of them can be had.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(300);
const REASON: &str = "Jobs are running";
const NOTICE: &str = "sleep";

/// Holds the locks whenever tasks run, for as long as the agent does.
pub async fn run(core: Arc<AgentCore>) {
    let Some(logind) = Logind::find().await else { return };
    let (mut held, mut taken, mut last_busy) = (Vec::new(), None::<Instant>, Instant::now());
    loop {
        let mut old = Vec::new();
        if core.view(Site::is_running_tasks) {
            last_busy = Instant::now();
            if taken.is_none_or(|taken| taken.elapsed() >= RENEWAL_INTERVAL) {
                let new = logind.take_best(&core).await.into_iter().chain(take_gnome_lock().await);
                old = std::mem::replace(&mut held, new.collect());
                taken = Some(Instant::now());
            }
        } else if last_busy.elapsed() >= LINGER {
            old = std::mem::take(&mut held);
            taken = None;
        }
        for inhibitor in old {
            inhibitor.release().await;
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}

/// The machine's `systemd-inhibit`, and what its version can do.
struct Logind {
    program: PathBuf,
    /// Only the versions that have this option would ever ask for a password.
    has_no_ask_password: bool,
    /// In the versions that have this mode, it is the one that the lock's own user can override, as with a lid.
    has_weak_mode: bool,
    /// A server has no desktop to put it to sleep, so a refused lock is not worth a notice there.
    may_suspend_by_itself: bool,
}

impl Logind {
    /// Returns `None` on a machine without logind, such as a container.
    async fn find() -> Option<Self> {
        let program = find_program("systemd-inhibit").await?;
        // The distribution's program is often installed where logind does not run. Any other knows its own way.
        let is_distributions = ["/usr/bin", "/bin"].iter().any(|dir| program.starts_with(dir));
        let has_logind =
            ["/run/systemd/system", "/run/systemd/seats"].iter().all(|dir| Path::new(dir).exists());
        if is_distributions && !has_logind {
            return None;
        }
        let mut command = tokio::process::Command::new(&program);
        command.arg("--help").stdin(Stdio::null()).kill_on_drop(true);
        let help = match tokio::time::timeout(ANSWER_TIMEOUT, command.output()).await {
            Ok(Ok(output)) => String::from_utf8_lossy(&output.stdout).into_owned(),
            _ => String::new(),
        };
        Some(Self {
            program,
            has_no_ask_password: help.contains("--no-ask-password"),
            may_suspend_by_itself: !is_distributions
                || Path::new("/etc/systemd/system/display-manager.service").exists(),
            has_weak_mode: help.contains("block-weak"),
        })
    }

    /// Takes the best lock that is allowed, and has a notice say so if that may not be enough.
    async fn take_best(&self, core: &AgentCore) -> Option<Inhibitor> {
        // Some desktops handle the lid themselves, and their user could not override root's lock.
        if !(is_root() && Path::new("/proc/acpi/button/lid").exists()) {
            let mode = if self.has_weak_mode { "--mode=block-weak" } else { "--mode=block" };
            match self.take("--what=sleep", mode).await {
                Ok(inhibitor) => {
                    core.notices.clear(NOTICE);
                    return Some(inhibitor);
                }
                Err(_) if !self.may_suspend_by_itself => {}
                Err(error) => core.notices.set(
                    NOTICE,
                    format!(
                        "this machine may fall asleep while jobs run, as the system refuses a lock against that \
                         ({error}): turn off automatic suspend, and start the site with --keep-awake off"
                    ),
                ),
            }
        }
        self.take("--what=idle", "--mode=block").await.ok()
    }

    async fn take(&self, what: &str, mode: &str) -> std::io::Result<Inhibitor> {
        let why = format!("--why={REASON}");
        let mut options = vec![what, mode, "--who=gridlb", &why];
        if self.has_no_ask_password {
            options.push("--no-ask-password");
        }
        Inhibitor::take(&self.program, &options).await
    }
}

/// This succeeds only while the agent's own user is logged in to GNOME.
async fn take_gnome_lock() -> Option<Inhibitor> {
    if ["DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR"].iter().all(|name| std::env::var_os(name).is_none()) {
        return None;
    }
    let program = find_program("gnome-session-inhibit").await?;
    Inhibitor::take(&program, &["--inhibit", "suspend", "--app-id", "gridlb", "--reason", REASON]).await.ok()
}

async fn find_program(name: &'static str) -> Option<PathBuf> {
    let search = std::env::var_os("PATH")?;
    match blocking(move || runner::find_program(name.as_ref(), &search, None)).await {
        Ok(ProgramSearch::Found(program)) => Some(program),
        _ => None,
    }
}
