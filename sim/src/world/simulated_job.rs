//! Describes a job that a simulated user submits.

use std::time::Duration;

use common::{JobClass, JobNo, JobSpec, Program, Requirements, Resources, User, WorkingDirectory};
use uuid::Uuid;

use crate::secs;

/// A job as its owner asks for it, and what its command will do.
#[derive(Clone, Debug)]
pub struct SimulatedJob {
    pub tasks: u32,
    pub cores: u32,
    pub memory: u64,
    pub gpus: u32,
    /// Whether the job requires [`SimulatedJob::label`].
    pub needs_label: bool,
    pub priority: i32,
    pub queue: Option<&'static str>,
    pub user: u32,
    pub budget: Option<f64>,
    pub class: Option<JobClass>,
    /// How many bytes each task reads and writes in a second.
    pub disk_rate: u64,
    pub reservation: Option<JobNo>,
    /// The deadline, counted from the submit.
    pub deadline: Option<Duration>,
    pub at_once: Option<u32>,
    pub after: Vec<JobNo>,
    /// Whether one of the job's inputs is made by its parents.
    pub late_input: bool,
    /// The size of its other inputs, in bytes.
    pub input: u64,
    pub estimate: Option<Duration>,
    pub pin: Option<usize>,
    pub retries: u32,
    pub movable: bool,
    /// Each task runs for `length`, and up to `spread` more.
    pub length: Duration,
    pub spread: Duration,
    /// Tasks with a higher index run for ten seconds instead.
    pub stalls_after: u32,
    /// The chance that a task fails.
    pub fails: f64,
    /// Whether its output must be fetched, and does not come with the message that a task has ended.
    pub spooled: bool,
    /// How long each of its tasks takes to fetch its inputs as a guest, before it can start.
    pub fetch_time: Duration,
    /// Whether its tasks end as guests by passing the guests' share of the disk.
    pub fills_disk: bool,
}

impl Default for SimulatedJob {
    fn default() -> Self {
        Self {
            tasks: 1,
            cores: 1,
            memory: 0,
            gpus: 0,
            needs_label: false,
            priority: 0,
            queue: None,
            user: 1_000,
            budget: None,
            class: None,
            disk_rate: 0,
            reservation: None,
            deadline: None,
            at_once: None,
            after: Vec::new(),
            late_input: false,
            input: 0,
            estimate: None,
            pin: None,
            retries: 0,
            movable: true,
            length: secs(1),
            spread: Duration::ZERO,
            stalls_after: u32::MAX,
            fails: 0.0,
            spooled: false,
            fetch_time: Duration::ZERO,
            fills_disk: false,
        }
    }
}

impl SimulatedJob {
    pub fn label() -> (String, String) {
        ("disk".into(), "fast".into())
    }

    pub fn spec(&self, uuid: Uuid, number: JobNo) -> JobSpec {
        let resources = Resources { cores: self.cores, memory: self.memory, gpus: self.gpus };
        JobSpec {
            uuid,
            number,
            user: User { uid: self.user, name: "ada".into() },
            program: Program::Path("/bin/work".into()),
            args: Vec::new(),
            env: Default::default(),
            readable_paths: Vec::new(),
            place: if self.movable {
                WorkingDirectory::Fresh
            } else {
                WorkingDirectory::InPlace { dir: "/home".into(), proof: None }
            },
            requirements: Requirements::new(
                resources,
                self.needs_label.then(Self::label).into_iter().collect(),
            )
            .into(),
            time_limit: None,
            inputs: (self.input > 0).then(|| common::Digest([uuid.as_bytes()[0]; 32])),
            outputs: Vec::new(),
            slurm: None,
            process: Default::default(),
            stdin: false,
            reservation: self.reservation,
        }
    }
}
