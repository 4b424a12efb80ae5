//! One agent, and the commands that a user gives it.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use api::{Job, State, Status};
use rustix::process::{Pid, Signal, kill_process};

use super::{BINARY, is_alive, until, until_some};

pub struct Site {
    pub name: String,
    /// The state directory.
    pub dir: PathBuf,
    /// Where its user's commands run.
    pub cwd: PathBuf,
    pub binary: PathBuf,
    /// For `gridlb agent`. `--name`, `--listen` and `--speed 1` are added unless they are here.
    pub options: Vec<String>,
    /// Leaves out `--speed 1`, so that where jobs go may vary from run to run.
    pub measures_speed: bool,
    pub agent_env: Vec<(String, String)>,
    /// Runs the agent and its commands as this user and group, from a test that is root.
    pub uid: Option<u32>,
    /// Runs the agent in this network namespace, from a test that is root.
    pub netns: Option<String>,
    log: PathBuf,
    agent: Option<Child>,
    frozen: bool,
}

/// How a command ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub fn failed_with(&self, words: &str) {
        assert!(
            self.code == Some(1) && self.stderr.contains(words),
            "expected exit 1 and {words:?}: {self:#?}"
        );
    }
}

impl Site {
    pub fn new(root: &Path, name: &str, options: &[&str]) -> Self {
        let cwd = root.join(name).join("work");
        fs::create_dir_all(&cwd).unwrap();
        Self {
            name: name.into(),
            dir: root.join(name).join("state"),
            cwd,
            binary: BINARY.into(),
            options: options.iter().map(|&option| option.into()).collect(),
            measures_speed: false,
            agent_env: Vec::new(),
            uid: None,
            netns: None,
            log: root.join(name).join("agent.log"),
            agent: None,
            frozen: false,
        }
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        if let (Some(netns), ["agent" | "doctor", ..]) = (&self.netns, args) {
            command = Command::new("ip");
            command.args(["netns", "exec", netns]).arg(&self.binary);
        }
        command.args(args).current_dir(&self.cwd).stdin(Stdio::null());
        command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").env("GRIDLB_DIR", &self.dir);
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        command
    }

    pub fn agent_command(&self) -> Command {
        let mut command = self.command(&["agent"]);
        let speed = (!self.measures_speed).then_some(("--speed", "1"));
        for (option, value) in
            [("--name", self.name.as_str()), ("--listen", "127.0.0.1:0")].into_iter().chain(speed)
        {
            if !self.options.iter().any(|given| given == option) {
                command.args([option, value]);
            }
        }
        command.args(&self.options).envs(self.agent_env.iter().cloned());
        command
    }

    /// Returns once the agent answers.
    #[track_caller]
    pub fn start(&mut self) {
        assert!(self.agent.is_none(), "{} is running already", self.name);
        let log = File::options().create(true).append(true).open(&self.log).unwrap();
        self.agent = Some(self.agent_command().stdout(Stdio::null()).stderr(log).spawn().unwrap());
        until("the agent answers", || {
            let exit = self.agent.as_mut().unwrap().try_wait().unwrap();
            assert!(exit.is_none(), "{} exited with {exit:?}", self.name);
            self.try_status().is_some()
        });
    }

    /// Starts an agent that is expected to give up.
    pub fn start_in_vain(&self) -> Ran {
        let mut child = self.agent_command().stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let exited = std::panic::AssertUnwindSafe(|| {
            until("the agent gives up", || child.try_wait().unwrap().is_some())
        });
        let _ = std::panic::catch_unwind(exited);
        let _ = child.kill();
        child.wait_with_output().unwrap().into()
    }

    pub fn is_running(&self) -> bool {
        self.agent.is_some() && !self.frozen
    }

    pub fn pid(&self) -> i32 {
        self.agent.as_ref().expect("the agent is running").id() as i32
    }

    pub fn kill(&mut self) {
        self.end(Signal::KILL);
    }

    pub fn stop(&mut self) {
        self.end(Signal::TERM);
    }

    pub fn freeze(&mut self) {
        signal(self.pid(), Signal::STOP);
        self.frozen = true;
    }

    pub fn thaw(&mut self) {
        signal(self.pid(), Signal::CONT);
        self.frozen = false;
    }

    /// The keeper that this site's agent started, known by the state directory in its arguments.
    pub fn keeper(&self) -> Option<i32> {
        let wanted = format!("gridlb\0internal\0keeper\0{}\0", self.dir.canonicalize().ok()?.display());
        let pids =
            fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        // A job between its fork and its exec has the same arguments, and a keeper for its parent.
        let mut found: Vec<i32> = pids
            .filter(|pid| {
                fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line == wanted.as_bytes())
            })
            .collect();
        let all = found.clone();
        found.retain(|&pid| parent(pid).is_some_and(|parent| !all.contains(&parent)));
        found.pop()
    }

    pub fn signal_keeper(&self, which: Signal) {
        if let Some(keeper) = self.keeper() {
            signal(keeper, which);
            until("the keeper has gone", || !is_alive(keeper));
        }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        self.command(args).output().unwrap().into()
    }

    /// The output of a command that must succeed.
    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> String {
        let ran = self.run(args);
        assert_eq!(ran.code, Some(0), "{args:?} at {}: {ran:#?}", self.name);
        ran.stdout
    }

    /// Submits a shell command, and returns the job's id.
    #[track_caller]
    pub fn submit(&self, options: &[&str], script: &str) -> String {
        self.ok(&[&["submit"], options, &["--", "sh", "-c", script]].concat()).trim().into()
    }

    /// [`Site::submit`], for a job that must have its cores before the next is submitted.
    #[track_caller]
    pub fn submit_running(&self, options: &[&str], script: &str) -> String {
        let id = self.submit(options, script);
        self.until_state(&id, State::Running);
        id
    }

    pub fn try_status(&self) -> Option<Status> {
        serde_json::from_str(&self.run(&["status", "--json"]).stdout).ok()
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        serde_json::from_str(&self.ok(&["status", "--json"])).unwrap()
    }

    #[track_caller]
    pub fn show(&self, id: &str) -> Job {
        serde_json::from_str(&self.ok(&["show", id, "--json"])).unwrap()
    }

    #[track_caller]
    pub fn until_state(&self, id: &str, state: State) -> Job {
        until_some(&format!("{id} is {state:?}"), || {
            Some(self.show(id)).filter(|job| job.summary.state == state)
        })
    }

    /// Waits until `gridlb explain` says all of these. What it says of other sites rests on their last word.
    #[track_caller]
    pub fn until_explains(&self, id: &str, phrases: &[&str]) {
        let mut last = String::new();
        until(&format!("{id} is explained by {phrases:?}"), || {
            let said = self.ok(&["explain", id]);
            if said != last {
                println!("{said}");
            }
            last = said;
            phrases.iter().all(|phrase| last.contains(phrase))
        });
    }

    fn end(&mut self, which: Signal) {
        if let Some(mut agent) = self.agent.take() {
            if agent.try_wait().unwrap().is_none() {
                signal(agent.id() as i32, which);
            }
            agent.wait().unwrap();
        }
        self.frozen = false;
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.kill();
        self.signal_keeper(Signal::TERM);
        if std::thread::panicking() {
            eprintln!("--- the log of {}\n{}", self.name, self.log());
        }
    }
}

pub fn signal(pid: i32, which: Signal) {
    let _ = kill_process(Pid::from_raw(pid).unwrap(), which);
}

fn parent(pid: i32) -> Option<i32> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()
}
