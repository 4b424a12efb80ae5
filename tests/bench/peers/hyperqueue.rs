//! A HyperQueue server with a journal, and its workers, on loopback and stopped on drop.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::{command, compile, flush_disk};
use crate::harness::until;
use crate::measure::seconds;

pub struct HyperQueue {
    program: PathBuf,
    /// The server comes first.
    processes: Vec<Child>,
    root: tempfile::TempDir,
}

impl HyperQueue {
    /// One worker for each number of slots. `None` unless `hq` is on the PATH.
    pub fn start(slots: &[u32]) -> Option<Self> {
        let path = std::env::var_os("PATH")?;
        let program = std::env::split_paths(&path).map(|dir| dir.join("hq")).find(|file| file.is_file())?;
        let root = tempfile::tempdir().unwrap();
        compile(root.path(), "loopback", include_str!("loopback.c"), &["-shared", "-fPIC"]);
        let mut hq = Self { program: program.canonicalize().unwrap(), processes: Vec::new(), root };
        hq.spawn(&["server", "start", "--host", "127.0.0.1", "--journal", "journal"]);
        until("HyperQueue answers", || hq.command(&["server", "info"]).output().unwrap().status.success());
        for slots in slots {
            hq.spawn(&["worker", "start", "--cpus", &slots.to_string()]);
        }
        until("its workers have joined", || hq.list("worker", &[]).len() == slots.len());
        hq.processes.iter().for_each(|process| check_loopback(process.id()));
        Some(hq)
    }

    pub fn server(&self) -> i32 {
        self.processes[0].id() as i32
    }

    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> Vec<u8> {
        let output = self.command(args).output().unwrap();
        assert!(output.status.success(), "hq {args:?}: {output:?}");
        output.stdout
    }

    /// Tasks a second.
    pub fn rate(&self, tasks: usize) -> f64 {
        flush_disk();
        let array = format!("1-{tasks}");
        let seconds = seconds(|| drop(self.ok(&["submit", "--array", &array, "--wait", "--", "/bin/true"])));
        assert_eq!(self.latest("finished"), tasks as u64);
        tasks as f64 / seconds
    }

    /// How many of the latest job's tasks are in this state.
    pub fn latest(&self, state: &str) -> u64 {
        let job = self.list("job", &["--all"]).into_iter().max_by_key(|job| job["id"].as_u64()).unwrap();
        job["task_stats"][state].as_u64().unwrap()
    }

    fn list(&self, what: &str, options: &[&str]) -> Vec<Value> {
        serde_json::from_slice(&self.ok(&[&["--output-mode", "json", what, "list"], options].concat()))
            .unwrap()
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = command(&self.program);
        command.args(args).env("HQ_SERVER_DIR", self.root.path().join("server"));
        command.current_dir(self.root.path()).stdin(Stdio::null());
        command
    }

    fn spawn(&mut self, args: &[&str]) {
        let mut command = self.command(args);
        // Workers keep their own files under TMPDIR.
        command.env("LD_PRELOAD", self.root.path().join("loopback")).env("TMPDIR", self.root.path());
        self.processes.push(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    }
}

impl Drop for HyperQueue {
    fn drop(&mut self) {
        for process in self.processes.iter_mut().rev() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}

/// A static build would ignore the preloaded library.
fn check_loopback(pid: u32) {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let open: Vec<_> = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok()).collect();
    for socket in fs::read_to_string("/proc/net/tcp").unwrap().lines() {
        let fields: Vec<_> = socket.split_whitespace().collect();
        let is_its = open.contains(&format!("socket:[{}]", fields[9]).into());
        assert!(!(is_its && fields[1].starts_with("00000000:")), "hq listens widely: use a dynamic build");
    }
}
