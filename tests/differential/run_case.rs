//! The sites, and the ways in which a case is run: by hand, at home and as a guest.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use api::{JobPage, State};

use crate::case::{Case, Launch, Stdin};
use crate::compare::Differences;
use crate::expected_results::{ByHand, HOME, WORK};
use crate::harness::{Grid, Site, UNPRIVILEGED, install, is_root, until};
use crate::output_patterns::{self, Output};
use crate::{WORKERS, folder_contents, inputs};

/// The most differences that are shown for one run.
const SHOWN: usize = 8;
/// Only a run that hangs takes this long.
const TIMEOUT: &str = "120s";

pub struct Lab {
    /// Every command is typed at the first site.
    grid: Grid,
    /// What a report calls a run at each site.
    ways: Vec<&'static str>,
}

/// How a command ended, and what it printed.
struct Outcome {
    code: Option<i32>,
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

impl Lab {
    pub fn start() -> Self {
        let accounts = if is_root() {
            vec![
                ("at home", Some(UNPRIVILEGED)),
                ("as a guest of another account", Some(UNPRIVILEGED + 1)),
                ("as a guest of root", None),
            ]
        } else {
            vec![("at home", None), ("as a guest", None)]
        };
        let mut lab = Self { grid: Grid::empty(), ways: Vec::new() };
        for (way, uid) in accounts {
            let site = lab.grid.prepare_as(uid, &["--cores", &WORKERS.to_string()]);
            if uid.is_some() {
                fs::set_permissions(site.home(), Permissions::from_mode(0o700)).unwrap();
            }
            lab.grid.enter(site);
            lab.ways.push(way);
        }
        lab.grid.settle();
        lab
    }

    /// The error says how the runs through gridlb differ from the run by hand.
    pub fn check(&self, case: &Case) -> Result<(), String> {
        let origin = &self.grid[0];
        let trial =
            Trial { case, origin, dir: origin.cwd.canonicalize().unwrap().join(case.number.to_string()) };
        trial.prepare();
        let (by_hand, files) = trial.run_by_hand()?;
        let outputs = output_patterns::choose(case.outputs_seed, &files.written());
        let results = files.results(&outputs, case.exit_code != 0, case.umask);
        let project = folder_contents::read(&trial.project());

        // Sites that differ in the same way are reported together.
        let mut failures: Vec<(String, Vec<String>)> = Vec::new();
        let sites = if case.home_only.is_some() { &self.grid.sites[..1] } else { &self.grid.sites };
        for (site, way) in sites.iter().zip(&self.ways) {
            let mut differences = trial.run_at(site, &outputs, &by_hand);
            differences.folders("results", &results, &folder_contents::read(&trial.results(site)));
            differences.folders("project", &project, &folder_contents::read(&trial.project()));
            match failures.last_mut() {
                _ if differences.0.is_empty() => {}
                Some((ways, last)) if *last == differences.0 => *ways += &format!(", and {way}"),
                _ => failures.push((way.to_string(), differences.0)),
            }
        }
        if failures.is_empty() {
            return Ok(());
        }
        let mut report = format!("  {}\n", trial.line(&format!("gridlb run {}", trial.arguments(&outputs))));
        for (ways, differences) in failures {
            report += &format!("  Run {ways}:\n");
            for difference in differences.iter().take(SHOWN) {
                report += &format!("    {difference}\n");
            }
            if differences.len() > SHOWN {
                report += &format!("    and {} more\n", differences.len() - SHOWN);
            }
        }
        Err(report)
    }
}

/// One case, and the folder that holds all its files until it is dropped.
struct Trial<'a> {
    case: &'a Case,
    origin: &'a Site,
    dir: PathBuf,
}

impl Trial<'_> {
    fn project(&self) -> PathBuf {
        self.dir.join("project")
    }

    fn results(&self, site: &Site) -> PathBuf {
        self.dir.join(format!("results-{}", site.name))
    }

    fn prepare(&self) {
        inputs::write(self.case, &self.project(), &self.dir.join("stdin"));
        install(&self.dir.join("job.sh"), &self.case.script);
        // A task's own directories are private, whatever the project's mode.
        let mut script = format!(
            "mkdir -p hand/parent hand/tmp hand/{HOME}; cp -a project hand/{WORK}; chmod 700 hand/* hand/{WORK}"
        );
        if let Some(uid) = self.origin.uid {
            script += &format!("; chown -hR {uid}:{uid} .");
        }
        assert!(Command::new("sh").args(["-ec", &script]).current_dir(&self.dir).status().unwrap().success());
    }

    fn run_by_hand(&self) -> Result<(Outcome, ByHand), String> {
        let root = self.dir.join("hand");
        let before = folder_contents::read(&root);
        let (latest, clock) = (before.values().map(|entry| entry.changed).max(), self.dir.join("clock"));
        until("a write would show in an input's time of change", || {
            fs::write(&clock, "tick").unwrap();
            let found = clock.metadata().unwrap();
            Some((found.ctime(), found.ctime_nsec())) > latest
        });

        let mut shell = self.shell(&self.command(), &root.join(WORK));
        let outcome = self.finish(shell.env("HOME", root.join(HOME)).env("TMPDIR", root.join("tmp")));
        if outcome.code != Some(self.case.exit_code) {
            return Err(format!(
                "  By hand it should exit with {}, and gave {:?}. A tool is missing, or a recipe is wrong:\n{}\n",
                self.case.exit_code,
                outcome.code,
                String::from_utf8_lossy(&outcome.stderr)
            ));
        }
        Ok((outcome, ByHand { after: folder_contents::read(&root), before, root }))
    }

    /// Compares what `run` passes on, and what the task's record holds.
    fn run_at(&self, site: &Site, outputs: &[Output], by_hand: &Outcome) -> Differences {
        let name = format!("case-{}-at-{}", self.case.number, site.name);
        let command = format!(
            "\"$gridlb\" run --name {name} --site {} --results \"$results\" {}",
            site.name,
            self.arguments(outputs)
        );
        let mut shell = self.shell(&command, &self.project());
        shell.env("gridlb", &self.origin.binary).env("results", self.results(site));
        let ran = self.finish(shell.env("GRIDLB_DIR", &self.origin.dir).env("HOME", self.origin.home()));

        let mut differences = Differences::default();
        let (stderr, notices) = split_notices(&ran.stderr);
        differences.value("exit code", by_hand.code, ran.code);
        if by_hand.code != ran.code {
            differences.0.extend(notices);
        }
        differences.bytes("stdout", &by_hand.stdout, &ran.stdout);
        differences.bytes("stderr", &by_hand.stderr, &stderr);
        if differences.0.is_empty() {
            self.compare_record(&name, site, by_hand, &mut differences);
        }
        differences
    }

    fn compare_record(&self, name: &str, site: &Site, by_hand: &Outcome, differences: &mut Differences) {
        let (_, page) = self.origin.http("GET", &format!("jobs?name={name}"), "");
        let Some(job) = serde_json::from_str::<JobPage>(&page).unwrap().jobs.pop() else {
            return differences.0.push("no job was submitted".into());
        };
        let id = job.id.to_string();
        let task = &self.origin.show(&id).tasks[0];
        let state = if by_hand.code == Some(0) { State::Succeeded } else { State::Failed };
        differences.value("state", state, task.state);
        differences.value("site", Some(site.name.clone()), task.site.as_ref().map(ToString::to_string));
        for note in task.notes.iter().filter(|note| note.loss) {
            differences.0.push(format!("a loss is noted: {}", note.message));
        }
        // Nothing is taken out of these, so they show a notice that was written into the task's output.
        let logs =
            |options: &[&str]| self.origin.command(&["logs", &id]).args(options).output().unwrap().stdout;
        differences.bytes("`logs`", &by_hand.stdout, &logs(&[]));
        differences.bytes("`logs --stderr`", &by_hand.stderr, &logs(&["--stderr"]));
    }

    /// The command as it is typed by hand.
    fn command(&self) -> String {
        match &self.case.launch {
            Launch::Inline { shell } => format!("{shell} -c \"$(cat $case/job.sh)\""),
            Launch::Script => "$case/job.sh".into(),
            Launch::Input => "./job".into(),
            Launch::Python { file } => format!("python3 {file}"),
        }
    }

    /// What follows `gridlb run` at any site.
    fn arguments(&self, outputs: &[Output]) -> String {
        let mut inputs = vec![".".to_string()];
        if !self.case.declares_dot {
            let entries = self.project().read_dir().unwrap();
            inputs = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
            inputs.sort();
        }
        let mut words = Vec::new();
        for (option, values) in
            [("--input", inputs), ("--output", outputs.iter().map(Output::text).collect())]
        {
            words.extend(values.iter().map(|value| format!("{option}={}", shlex::try_quote(value).unwrap())));
        }
        if !matches!(self.case.launch, Launch::Script) {
            words.push("--".into());
        }
        format!("{} {}", words.join(" "), self.command())
    }

    /// The shell line that gives `command` the case's process state and standard input.
    fn line(&self, command: &str) -> String {
        let command = format!("({}; exec {command})", self.case.setup);
        match self.case.stdin {
            Stdin::Absent => command,
            Stdin::Piped => format!("cat $case/stdin | {command}"),
            Stdin::Redirected => format!("{command} < $case/stdin"),
        }
    }

    /// The user's own shell makes the pipes, or the command could not open `/dev/stdout`. Background processes
    /// inherit descriptors 7 and 8, so each `cat` stays until the last of them has ended.
    fn shell(&self, command: &str, cwd: &Path) -> Command {
        let script = format!(
            "IFS=; exec 7> >(cat >$case/stdout) 8> >(cat >$case/stderr); {} >&7 2>&8; exit $?",
            self.line(command)
        );
        let mut shell = Command::new("timeout");
        shell
            .args(["--signal=KILL", TIMEOUT, "env", "--default-signal", "bash", "-c", &script])
            .current_dir(cwd)
            .stdin(Stdio::null());
        shell.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").env("case", &self.dir);
        if let Some(uid) = self.origin.uid {
            shell.uid(uid).gid(uid);
        }
        shell
    }

    /// Each `cat` holds the shell's standard error open, so this waits for them too.
    fn finish(&self, shell: &mut Command) -> Outcome {
        let code = shell.output().unwrap().status.code();
        let read = |name| fs::read(self.dir.join(name)).unwrap();
        Outcome { code, stdout: read("stdout"), stderr: read("stderr") }
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        // Only root could empty a read-only folder.
        let _ = Command::new("chmod").args(["-R", "u+rwx"]).arg(&self.dir).status();
        let _ = fs::remove_dir_all(&self.dir);
    }
}

/// Parts what the task printed from the notices that `run` adds, which may follow an unfinished line.
fn split_notices(stderr: &[u8]) -> (Vec<u8>, Vec<String>) {
    const PREFIX: &[u8] = b"gridlb: ";
    let (mut printed, mut notices) = (Vec::new(), Vec::new());
    for line in stderr.split_inclusive(|&byte| byte == b'\n') {
        let start = line.windows(PREFIX.len()).position(|bytes| bytes == PREFIX).unwrap_or(line.len());
        printed.extend(&line[..start]);
        if start < line.len() {
            notices.push(String::from_utf8_lossy(&line[start..]).trim_end().into());
        }
    }
    (printed, notices)
}
