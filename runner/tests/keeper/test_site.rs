//! A stand-in for the agent, with blocking calls and a state directory of its own.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::{
    Channel, Exit, JobNo, JobSpec, Outcome, Output, Program, RunId, SiteId, Ticket, User, WorkingDirectory,
};
use gridlb_runner::{KeeperClient, KeeperDirs, KeeperEvent, KeeperEvents, KeeperSnapshot, Launch};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};
use uuid::Uuid;

pub const EXE: &str = "/proc/self/exe";
pub const PYTHON: &str = "/usr/bin/python3";
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// A state directory, and a connection to its keeper.
pub struct TestSite {
    pub dirs: KeeperDirs,
    pub state: PathBuf,
    /// The program that the stand-in takes for its own.
    pub exe: PathBuf,
    connection: Option<(KeeperClient, KeeperEvents)>,
    ended: BTreeMap<RunId, Outcome>,
    runtime: Runtime,
    root: TempDir,
}

impl TestSite {
    pub fn new() -> Self {
        Self::at("state")
    }

    pub fn at(state: &str) -> Self {
        let root = TempDir::new_in("/tmp").unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        let state = root.path().join(state);
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let dirs = KeeperDirs::new(&state).unwrap();
        let mut site =
            Self { dirs, state, exe: EXE.into(), connection: None, ended: BTreeMap::new(), runtime, root };
        site.connect();
        site
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// A directory whose mode stops no account.
    pub fn open_dir(&self, name: &str) -> PathBuf {
        let path = self.root().join(name);
        fs::create_dir_all(&path).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o777)).unwrap();
        path
    }

    pub fn connect(&mut self) -> KeeperSnapshot {
        let (keeper, snapshot, events) =
            self.runtime.block_on(KeeperClient::connect(&self.dirs, &self.exe)).unwrap();
        self.connection = Some((keeper, events));
        snapshot
    }

    /// Returns once the keeper has taken in all that was sent.
    pub fn disconnect(&mut self) {
        if let Some((keeper, mut events)) = self.connection.take() {
            drop(keeper);
            self.runtime.block_on(async { while events.next().await.is_some() {} });
        }
    }

    pub fn keeper(&self) -> &KeeperClient {
        &self.connection.as_ref().unwrap().0
    }

    pub fn start(&self, launch: &Launch) -> RunId {
        self.keeper().start(launch.clone());
        launch.run
    }

    pub fn event(&mut self) -> Option<KeeperEvent> {
        let events = &mut self.connection.as_mut().unwrap().1;
        self.runtime
            .block_on(async { tokio::time::timeout(WAIT_TIMEOUT, events.next()).await })
            .expect("no event")
    }

    pub fn outcome(&mut self, run: RunId) -> Outcome {
        while !self.ended.contains_key(&run) {
            if let KeeperEvent::Ended(run, outcome) = self.event().expect("the keeper went away") {
                self.ended.insert(run, outcome);
            }
        }
        self.ended.remove(&run).unwrap()
    }

    pub fn run(&mut self, launch: &Launch) -> Outcome {
        self.outcome(self.start(launch))
    }

    /// The output of a job that must succeed.
    #[track_caller]
    pub fn stdout(&mut self, launch: &Launch) -> String {
        let outcome = self.run(launch);
        let [stdout, stderr] =
            [Channel::Stdout, Channel::Stderr].map(|channel| self.printed(launch.run, channel));
        assert_eq!(outcome.exit, Exit::Code(0), "{stdout}{stderr}");
        stdout
    }

    pub fn printed(&self, run: RunId, channel: Channel) -> String {
        fs::read_to_string(self.dirs.output(run, channel)).unwrap_or_default()
    }

    /// Waits for a running job to print a line, and returns its words.
    pub fn first_line(&self, run: RunId) -> Vec<String> {
        until("the job prints a line", || self.printed(run, Channel::Stdout).contains('\n'));
        self.printed(run, Channel::Stdout).lines().next().unwrap().split(' ').map(Into::into).collect()
    }

    pub fn keeper_pid(&mut self) -> Pid {
        let probe = script("echo $PPID");
        let pid = pid(self.stdout(&probe).trim());
        self.keeper().forget(probe.run);
        pid
    }

    pub fn signal_keeper(&mut self, keeper: Pid, signal: Signal) {
        kill_process(keeper, signal).unwrap();
        while self.event().is_some() {}
        self.await_keepers_exit();
    }

    pub fn await_keepers_exit(&self) {
        let first = self.state.join("keeper");
        for dir in names(&first).iter().map(|name| first.join(name)).chain([first.clone()]) {
            if let Ok(lock) = File::open(dir.join("lock")) {
                until("the keeper exits", || lock.try_lock().is_ok());
            }
        }
    }
}

impl Drop for TestSite {
    fn drop(&mut self) {
        let KeeperSnapshot { running, ended, .. } = self.connect();
        for &(run, _) in &running {
            self.keeper().cancel(run);
        }
        for &(run, _) in &running {
            drop(self.outcome(run));
        }
        let runs = running.iter().map(|(run, _)| run).chain(ended.iter().map(|(run, _)| run));
        for &run in runs {
            self.keeper().forget(run);
        }
        self.disconnect();
        self.await_keepers_exit();
    }
}

pub fn script(text: &str) -> Launch {
    launch(Program::Script { name: "job".into(), text: text.into() })
}

pub fn program(path: impl Into<PathBuf>) -> Launch {
    launch(Program::Path(path.into()))
}

fn launch(program: Program) -> Launch {
    let uuid = Uuid::new_v4();
    let spec = JobSpec {
        uuid,
        number: JobNo(1),
        user: User { uid: 1000, name: "ada".into() },
        program,
        args: Vec::new(),
        env: [("PATH".into(), "/usr/bin:/bin".into())].into(),
        readable_paths: Vec::new(),
        place: WorkingDirectory::Fresh,
        requirements: Arc::new(common::Requirements::cores(1)),
        time_limit: None,
        inputs: None,
        outputs: Vec::new(),
        slurm: None,
        process: Default::default(),
        stdin: false,
        reservation: None,
    };
    Launch {
        gpus: Vec::new(),
        redirect: None,
        room: None,
        patience: None,
        line: None,
        run: RunId { origin: SiteId([7; 32]), ticket: Ticket(uuid.as_u64_pair().1) },
        spec: Arc::new(spec),
        env: BTreeMap::new(),
        account: None,
        confinement: None,
        output_limit: 1 << 20,
    }
}

pub fn with(mut launch: Launch, change: impl FnOnce(&mut JobSpec)) -> Launch {
    change(Arc::make_mut(&mut launch.spec));
    launch
}

pub fn inline(stdout: &str, stderr: &str) -> Output {
    Output::Inline { stdout: stdout.into(), stderr: stderr.into() }
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn pid(text: &str) -> Pid {
    Pid::from_raw(text.parse().unwrap()).unwrap()
}

pub fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}
