//! Asks systemd for a delegated scope. The keeper changes no cgroup but one that it has got in this way.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Child, ChildStdin, Command, Stdio};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::geteuid;

use super::MOUNT;
use super::cgroup_dir::CgroupDir;
use crate::keeper::processes::read;

/// How long systemd has to answer. The agent waits for the keeper meanwhile.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The files in which an admin's limits on a unit show. Each begins with `max`, or is empty, if there is no limit.
const LIMIT_FILES: [&str; 5] = ["memory.max", "memory.high", "cpu.max", "cpuset.cpus", "io.max"];

/// A scope that is ready for tasks' cgroups.
pub(super) struct Scope {
    pub dir: CgroupDir,
    /// The keeper needs no holder for the scope that it is in itself.
    holder: Option<Holder>,
}

/// The process that a scope is made for. It copies its input, and so ends when the keeper does.
struct Holder {
    pid: u32,
    stdin: ChildStdin,
    /// The holder's parent. It is not the keeper's first thread, whose children count as jobs' leftovers.
    thread: JoinHandle<()>,
}

impl Scope {
    /// Makes the scope for unconfined tasks, and moves the keeper there.
    pub fn for_tasks(id: &str) -> io::Result<Self> {
        let (dir, holder) = Holder::start(&tasks_unit(id), &["--property=TasksMax=infinity".into()])?;
        let moved = move_to_leaf(&dir, "keeper", process::id());
        holder.stop();
        moved.and_then(|()| enable_controllers(&dir))?;
        Ok(Self { dir, holder: None })
    }

    /// Makes the scope for guests. A weight counts only among siblings, so the scope is as high up as it can be.
    pub fn for_guests(id: &str) -> io::Result<Self> {
        let options = [
            "--slice=-.slice".into(),
            "--property=CPUWeight=1".into(),
            "--property=IOWeight=1".into(),
            // At a shutdown the keeper is then told first, and knows why its guests end.
            format!("--property=Before={}", tasks_unit(id)),
        ];
        let (dir, holder) = Holder::start(&format!("gridlb-guests-{id}.scope"), &options)?;
        move_to_leaf(&dir, "holder", holder.pid)?;
        enable_controllers(&dir)?;
        Ok(Self { dir, holder: Some(holder) })
    }

    /// Once its holder has been killed, systemd may remove the scope at any moment.
    pub fn is_alive(&self) -> bool {
        self.holder.as_ref().is_none_or(|holder| !holder.thread.is_finished())
    }
}

fn tasks_unit(id: &str) -> String {
    format!("gridlb-tasks-{id}.scope")
}

/// A cgroup whose children have controllers can hold no process itself.
fn move_to_leaf(scope: &CgroupDir, name: &str, pid: u32) -> io::Result<()> {
    if !scope.read("cgroup.controllers")?.split_whitespace().any(|name| name == "memory") {
        return Err(ErrorKind::Unsupported.into());
    }
    scope.create_child(name)?.write("cgroup.procs", pid)
}

fn enable_controllers(scope: &CgroupDir) -> io::Result<()> {
    let _ = scope.write("cgroup.subtree_control", "+pids");
    scope.write("cgroup.subtree_control", "+memory")
}

impl Holder {
    /// Returns once the holder runs in a new scope of this name.
    fn start(unit: &str, options: &[String]) -> io::Result<(CgroupDir, Self)> {
        let mut command = Command::new("systemd-run");
        command.arg(if geteuid().is_root() { "--system" } else { "--user" });
        command.args(["--scope", "--quiet", "--collect", "--description=gridlb's running tasks"]);
        command.args([&format!("--unit={unit}"), "--property=Delegate=memory pids"]).args(options);
        command.args(["--", "cat"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let (report, started) = mpsc::channel();
        let thread = thread::Builder::new().spawn(move || {
            let Ok(mut child) = command.spawn() else { return };
            match await_echo(&mut child) {
                Some(stdin) => drop(report.send((child.id(), stdin))),
                None => drop(child.kill()),
            }
            let _ = child.wait();
        })?;
        let (pid, stdin) = started.recv().map_err(io::Error::other)?;
        let path = cgroup_of(pid).filter(|path| path.ends_with(unit)).ok_or(ErrorKind::NotFound)?;
        Ok((CgroupDir::open(path)?, Self { pid, stdin, thread }))
    }

    fn stop(self) {
        drop(self.stdin);
        let _ = self.thread.join();
    }
}

/// `systemd-run` becomes `cat` only once it is in the scope.
fn await_echo(child: &mut Child) -> Option<ChildStdin> {
    let (mut stdin, mut stdout) = child.stdin.take().zip(child.stdout.take())?;
    stdin.write_all(b"\n").ok()?;
    let ready = poll(&mut [PollFd::new(&stdout, PollFlags::IN)], ANSWER_TIMEOUT.try_into().ok().as_ref());
    (ready == Ok(1) && stdout.read_exact(&mut [0]).is_ok()).then_some(stdin)
}

fn cgroup_of(pid: u32) -> Option<PathBuf> {
    let text = read(pid, "cgroup")?;
    Some(Path::new(MOUNT).join(text.lines().find_map(|line| line.strip_prefix("0::/"))?))
}

/// Whether someone has limited the agent's unit or its slice. Jobs must then stay within it.
pub(super) fn would_escape_limits() -> bool {
    let Some(own) = cgroup_of(process::id()) else { return true };
    // The new scopes are still within a container, and within a user's own manager.
    let manager = format!("user@{}.service", geteuid().as_raw());
    let is_left = |dir: &&Path| *dir != Path::new(MOUNT) && (geteuid().is_root() || !dir.ends_with(&manager));
    let is_set =
        |path| fs::read_to_string(path).is_ok_and(|text| !text.trim().is_empty() && !text.starts_with("max"));
    own.ancestors().take_while(is_left).any(|dir| LIMIT_FILES.iter().any(|name| is_set(dir.join(name))))
}
