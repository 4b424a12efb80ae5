//! The files through which the agent and its batch jobs talk to each other.
//!
//! `RUN.ready` holds the launch, and is on disk before `sbatch` is called. The node renames it to `RUN.taken-TIME-ID`
//! before it starts anything, and the agent to `RUN.withdrawn` before it gives the run up. Only one rename can succeed,
//! on NFS too. The node leaves the outcome in `RUN.exit`, and Slurm's own messages go to `RUN.log`.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use common::{Outcome, RunId, WallTime};
use serde::Deserialize;
use uuid::Uuid;

use crate::keeper::wall_now;
use crate::{KeeperDirs, Launch};

/// How the names of the copies of this program begin.
const PROGRAM_PREFIX: &str = "gridlb-";
const MAX_LOG_BYTES: u64 = 64 << 10;

/// The directory that holds the launch, the outcome and the log of each run.
pub(super) struct RunSpool {
    pub dirs: KeeperDirs,
    pub runs: PathBuf,
}

/// What a listing shows of one run.
#[derive(Debug, Default)]
pub(super) struct SpooledRun {
    /// The name of its launch file, after the dot.
    pub launch_suffix: Option<String>,
    /// When a node took it.
    pub taken: Option<WallTime>,
    pub has_exit: bool,
}

impl SpooledRun {
    pub fn is_withdrawn(&self) -> bool {
        self.launch_suffix.as_deref() == Some("withdrawn")
    }
}

impl RunSpool {
    pub fn new(dirs: KeeperDirs) -> Self {
        Self { runs: dirs.slurm().join("runs"), dirs }
    }

    /// A launch is on disk before Slurm hears of it, so the spool serves as a keeper's journal does. Its id
    /// changes only if the directory is lost.
    pub fn journal_id(&self) -> io::Result<Uuid> {
        fs::create_dir_all(&self.runs)?;
        let path = self.runs.join(".lineage");
        match fs::read_to_string(&path).map(|text| text.parse()) {
            Ok(Ok(journal_id)) => return Ok(journal_id),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let journal_id = Uuid::new_v4();
        files::write_atomically(&path, journal_id.to_string().as_bytes())?;
        Ok(journal_id)
    }

    /// Installs the batch script and a copy of this program, and returns the script with its first arguments.
    ///
    /// No upgrade replaces the copy under a queued job. Older copies are deleted once the spool `is_idle`.
    pub fn install_batch_command(&self, is_idle: bool) -> io::Result<Vec<PathBuf>> {
        let root = self.dirs.slurm();
        let image = fs::read("/proc/self/exe")?;
        let script = root.join("job.sh");
        let program = root.join(format!("{PROGRAM_PREFIX}{:.16}", blake3::hash(&image).to_hex()));
        for old in fs::read_dir(&root)?.flatten() {
            if is_idle
                && old.path() != program
                && old.file_name().to_string_lossy().starts_with(PROGRAM_PREFIX)
            {
                let _ = fs::remove_file(old.path());
            }
        }
        if !program.exists() {
            files::write_atomically(&program, &image)?;
        }
        fs::set_permissions(&program, Permissions::from_mode(0o700))?;
        files::write_atomically(&script, b"#!/bin/sh\nexec \"$@\"\n")?;
        Ok(vec![script, program, "internal".into(), "node".into(), self.dirs.state().into()])
    }

    /// Lists all runs by their names. It reads the directory once and opens no file, to spare a shared file system.
    pub fn list(&self) -> io::Result<BTreeMap<String, SpooledRun>> {
        let mut all = BTreeMap::<_, SpooledRun>::new();
        for entry in fs::read_dir(&self.runs)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let Some((run, kind)) = name.split_once('.').filter(|(run, _)| !run.is_empty()) else { continue };
            let found = all.entry(run.to_owned()).or_default();
            let taken = kind
                .strip_prefix("taken-")
                .and_then(|rest| rest.split('-').next()?.parse().ok())
                .map(WallTime);
            // A listing that a rename crosses can show both names.
            if taken.is_some() || kind == "withdrawn" || kind == "ready" && found.launch_suffix.is_none() {
                found.launch_suffix = Some(kind.into());
                found.taken = taken;
            }
            found.has_exit |= kind == "exit";
        }
        Ok(all)
    }

    /// Reads only the id from a launch file, which another release may have written.
    pub fn read_run_id(&self, name: &str, launch_suffix: &str) -> io::Result<RunId> {
        #[derive(Deserialize)]
        struct LaunchFileRunId {
            run: RunId,
        }
        Ok(serde_json::from_slice::<LaunchFileRunId>(&fs::read(self.path(name, launch_suffix))?)?.run)
    }

    pub fn write_launch(&self, launch: &Launch) -> io::Result<()> {
        files::write_atomically(&self.path(launch.run, "ready"), &serde_json::to_vec(launch)?)
    }

    /// Takes a run for this node. Returns `None` if it has been withdrawn, or another batch job has taken it.
    pub fn take(&self, name: &str) -> io::Result<Option<Launch>> {
        let taken = self.path(name, &format!("taken-{}-{}", wall_now().0, Uuid::new_v4().simple()));
        if !self.rename_ready(name, &taken)? {
            return Ok(None);
        }
        Ok(Some(serde_json::from_slice(&fs::read(taken)?)?))
    }

    /// Returns whether the run will now never start.
    pub fn withdraw(&self, run: RunId) -> io::Result<bool> {
        self.rename_ready(&run.to_string(), &self.path(run, "withdrawn"))
    }

    pub fn write_outcome(&self, run: RunId, outcome: &Outcome) -> io::Result<()> {
        files::write_atomically(&self.path(run, "exit"), &serde_json::to_vec(outcome)?)
    }

    pub fn outcome(&self, run: RunId) -> io::Result<Option<Outcome>> {
        match fs::read(self.path(run, "exit")) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => Ok(serde_json::from_slice(&read?).ok()),
        }
    }

    /// An NFS client remembers that a log was absent until its directory is opened again.
    pub fn refresh_output_dir(&self) {
        let _ = File::open(self.dirs.spool());
    }

    /// Reads the start of what Slurm and the batch job have printed.
    pub fn log(&self, run: RunId) -> String {
        let mut bytes = Vec::new();
        let _ =
            File::open(self.path(run, "log")).and_then(|log| log.take(MAX_LOG_BYTES).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Deletes a run's files. The launch goes first, so that a late batch job finds nothing to take.
    pub fn remove(&self, name: &str, launch_suffix: Option<&str>) {
        for kind in launch_suffix.into_iter().chain(["ready", "withdrawn", "exit", "log", "new"]) {
            let _ = fs::remove_file(self.path(name, kind));
        }
    }

    /// Returns whether the launch now has the name `to`, and has it on disk.
    fn rename_ready(&self, name: &str, to: &Path) -> io::Result<bool> {
        match fs::rename(self.path(name, "ready"), to) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            // NFS repeats a request whose reply was lost, and then reports the second's failure.
            Err(_) if !to.try_exists()? => return Ok(false),
            _ => {}
        }
        File::open(&self.runs)?.sync_all()?;
        Ok(true)
    }

    fn path(&self, name: impl std::fmt::Display, kind: &str) -> PathBuf {
        self.runs.join(format!("{name}.{kind}"))
    }
}
