//! Users at each origin, who submit an array, wait for it, and submit the next, whatever befalls their agent.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;

use crate::ORIGINS;
use crate::harness::{BINARY, Grid, Ran};

const USERS_PER_ORIGIN: usize = 2;
const GLANCE: Duration = Duration::from_millis(20);

/// A task prints its job and index. One in four also leaves them in a file, which must be brought home.
const WORK: &str = "sleep 0.0$((GRIDLB_TASK_ID % 8)); echo $GRIDLB_JOB_ID.$GRIDLB_TASK_ID
                    [ $((GRIDLB_TASK_ID % 4)) != 0 ] || echo $GRIDLB_JOB_ID.$GRIDLB_TASK_ID > result";

pub fn leaves_a_file(index: u32) -> bool {
    index.is_multiple_of(4)
}

pub struct Load {
    stop: Arc<AtomicBool>,
    users: Vec<JoinHandle<Vec<String>>>,
}

struct User {
    dir: PathBuf,
    cwd: PathBuf,
    script: String,
    dice: Rng,
    stop: Arc<AtomicBool>,
}

impl Load {
    pub fn start(grid: &Grid, ledger: &Path, seed: u64) -> Self {
        let (stop, mut dice) = (Arc::<AtomicBool>::default(), Rng::with_seed(!seed));
        let entry = "$GRIDLB_JOB_ID.$GRIDLB_TASK_ID $GRIDLB_ATTEMPT $GRIDLB_SITE";
        let users = (0..ORIGINS * USERS_PER_ORIGIN).map(|count| {
            let site = &grid[count % ORIGINS];
            let user = User {
                dir: site.dir.clone(),
                cwd: site.cwd.clone(),
                script: format!("echo {entry} >> {}; {WORK}", ledger.display()),
                dice: dice.fork(),
                stop: stop.clone(),
            };
            thread::spawn(move || user.work())
        });
        Self { users: users.collect(), stop }
    }

    /// The id of every job whose submit succeeded.
    pub fn finish(mut self) -> Vec<String> {
        self.stop.store(true, Ordering::Relaxed);
        self.users.drain(..).flat_map(|user| user.join().unwrap()).collect()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

impl User {
    fn work(mut self) -> Vec<String> {
        let mut acknowledged = Vec::new();
        while !self.must_stop() {
            let (array, retries) = (format!("1-{}", self.dice.u8(1..40)), self.dice.u8(..2).to_string());
            let args = ["submit", "--array", &array, "--retries", &retries, "--", "sh", "-c", &self.script];
            let ran = Ran::from(self.command(&args).output().unwrap());
            if ran.code == Some(0) {
                self.wait_for(ran.stdout.trim());
                acknowledged.push(ran.stdout.trim().to_owned());
            } else {
                ran.failed_with("no agent is running");
                thread::sleep(GLANCE);
            }
        }
        acknowledged
    }

    /// Gives up when the load stops: whether the job ever ends is for the judge to say.
    fn wait_for(&self, id: &str) {
        let mut waiting = self.command(&["wait", id]).stderr(Stdio::null()).spawn().unwrap();
        while waiting.try_wait().unwrap().is_none() && !self.must_stop() {
            thread::sleep(GLANCE);
        }
        let _ = waiting.kill();
        waiting.wait().unwrap();
    }

    fn must_stop(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(BINARY);
        command.args(args).current_dir(&self.cwd).stdin(Stdio::null());
        command.env_clear().env("PATH", "/usr/bin:/bin").env("GRIDLB_DIR", &self.dir);
        command
    }
}
